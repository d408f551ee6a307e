"""`torchrelay average`."""

from typing import Any

import click

from torchrelay.cli import common
from torchrelay.weights import average


@click.command("average")
@click.argument("sources", type=common.PATH, nargs=-1, required=True)
@click.option("--last", type=int, metavar="N", help="Take the N newest checkpoints in one run's folder.")
@common.release_options
def command(as_json: bool, **options: Any) -> None:
    """Release the mean of several checkpoints of one model.

    Floating tensors are added in float64, and the others come from the last source. By default the output is called
    NAME_average. Torch7 files give a Torch7 file.

    \b
    Examples:
      torchrelay average epoch8.pth epoch9.pth epoch10.pth -o mean.safetensors
      torchrelay average run --last 5 --dtype bfloat16
    """
    common.show(average(**options, progress=True), as_json=as_json)
