"""`torchrelay convert`."""

import re

import click

from torchrelay import torch7
from torchrelay.cli import common


def _shapes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[list[int]] | None:
    shapes = [re.split(r"\s*[,xX]\s*|\s+", text.strip("()[], ")) for text in texts]
    for text, sizes in zip(texts, shapes, strict=True):
        if not all(re.fullmatch(r"[1-9][0-9]{0,8}", size) for size in sizes):
            raise click.BadParameter(f"{text!r} is not a list of positive sizes, such as 1,3,224,224.")
    return [list(map(int, sizes)) for sizes in shapes] or None


@click.command("convert")
@click.argument("source", type=common.PATH)
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),  # as text, because a trailing slash asks for a folder
    required=True,
    help="An .onnx file, or a folder for model.py and model.safetensors.",
)
@click.option(
    "--input-shape",
    metavar="SHAPE",
    multiple=True,
    callback=_shapes,
    help="The input's shape, batch included. Repeat it for each tensor of a table. ONNX needs it.",
)
@click.option("--select", metavar="KEY", help="The network's dotted key, if the file has several. Lists count from 1.")
@common.force_option
@common.json_option
def command(
    source: str, output: str, input_shape: list[list[int]] | None, select: str | None, force: bool, as_json: bool
) -> None:
    """Turn a Torch7 network into ONNX, or into PyTorch source.

    The result needs neither Torch7 nor torchrelay, and is kept only if it agrees with the loaded network.

    \b
    Examples:
      torchrelay convert model.t7 -o model/
      torchrelay convert model.t7 -o model.onnx --input-shape 1,3,224,224
      torchrelay convert checkpoint.t7 --select models.decoder.modules.2 -o generator/
    """
    common.show(torch7.convert(source, output, input_shape=input_shape, select=select, force=force), as_json=as_json)
