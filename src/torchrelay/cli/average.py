"""`torchrelay average`."""

from typing import Any

import click

from torchrelay.cli import common
from torchrelay.weights import average

_EACH = "each"


def _best(context: click.Context, option: click.Parameter, text: str | None) -> int | bool:
    if text is None or text == _EACH:
        return text is not None
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter("Give a count. For the best of each of several runs, put --best last.") from None


@click.command("average")
@click.argument("sources", type=common.PATH, nargs=-1, required=True)
@click.option("--last", type=int, metavar="N", help="Take the N newest checkpoints in one run's folder.")
@click.option(
    "--best",
    is_flag=False,
    flag_value=_EACH,
    callback=_best,
    metavar="[K]",
    help="Take the K best checkpoints in one run's folder. With no K, take the best of each run.",
)
@click.option("--weight", type=float, multiple=True, metavar="W", help="How much a source counts. Give one for each.")
@common.release_options
def command(as_json: bool, **options: Any) -> None:
    """Release the mean of several checkpoints of one model.

    Floating tensors are added in float64, and the others come from the last source. By default the output is called
    NAME_average. Torch7 files give a Torch7 file.

    \b
    Examples:
      torchrelay average epoch8.pth epoch9.pth epoch10.pth -o mean.safetensors
      torchrelay average run --last 5 --dtype bfloat16
      torchrelay average run --best 3
      torchrelay average adapter1 adapter2 --weight 3 --weight 1 -o adapter/
    """
    common.show(average(**options, progress=True), as_json=as_json)
