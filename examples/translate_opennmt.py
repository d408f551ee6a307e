"""Translate with a model of OpenNMT for Lua, and print one translation a line. It needs no Lua and no GPU.

python examples/translate_opennmt.py -model model_release.t7 -src source.txt

The flags are those of OpenNMT's translate.lua. The source is UTF-8, tokenised as the training data was.
"""

import argparse
import sys

from torchrelay import TorchrelayError, torch7


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-model", required=True, help="a checkpoint, released or not")
    parser.add_argument("-src", required=True, help="the text to translate, one sentence a line")
    parser.add_argument("-beam_size", type=int, default=5, help="how many hypotheses to follow (default: 5)")
    parser.add_argument(
        "-max_sent_length", type=int, default=250, help="the most words in a translation (default: 250)"
    )
    options = parser.parse_args(arguments)
    try:
        with open(options.src, encoding="utf-8-sig") as file:
            lines = list(file)
        translations = torch7.load_opennmt(options.model).translate(lines, options.beam_size, options.max_sent_length)
    except UnicodeDecodeError as error:
        sys.exit(f"Error: {options.src} is not UTF-8 ({error.reason}). Save it again in that encoding.")
    except (OSError, TorchrelayError) as error:
        sys.exit(f"Error: {error}")
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    for translation in translations:
        print(translation)


if __name__ == "__main__":
    main()
