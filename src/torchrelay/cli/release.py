"""`torchrelay release`."""

from typing import Any

import click

from torchrelay.cli import common
from torchrelay.weights import release
from torchrelay.weights.edits.cast import TARGETS


@click.command("release")
@click.argument("source", type=common.PATH)
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),  # as text, because a trailing slash asks for a folder
    help="A .safetensors or .pt file, or a folder. [default: NAME_release.safetensors]",
)
@common.select_option
@click.option("--dtype", type=click.Choice(TARGETS), help="Cast the floating tensors. An overflow is refused.")
@common.keep_names_option
@common.strip_prefix_option
@click.option("--untie", is_flag=True, help="Store a tied tensor under each of its names.")
@click.option("--config-from", type=common.PATH, metavar="DIR", help="Take config and tokenizer files from DIR.")
@click.option("--max-shard-size", metavar="SIZE", help="Split an output folder's weights, at 5GB for example.")
@common.force_option
@common.json_option
def command(as_json: bool, **options: Any) -> None:
    """Write a checkpoint's weights, without its training state.

    SOURCE is a checkpoint file or folder. A transformers folder gives a folder, and a Torch7 file a Torch7 file.

    \b
    Examples:
      torchrelay release run -o model.safetensors
      torchrelay release last.pth --select state_dict_ema --dtype float16
      torchrelay release last.ckpt --strip-prefix model. --config-from base -o model/
    """
    common.show(release(**options, progress=True), as_json=as_json)
