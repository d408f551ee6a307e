"""`torchrelay diff`."""

from typing import Any

import click

from torchrelay.cli import common
from torchrelay.weights import diff


@click.command("diff")
@click.argument("a", type=common.PATH)
@click.argument("b", type=common.PATH)
@click.option("--rtol", type=float, default=0.0, help="Tolerance, relative to B's element.")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance.")
@common.select_option
@click.option("--select-b", metavar="KEY", help="The key in B, where it is another than in A.")
@common.keep_names_option
@common.strip_prefix_option
@click.option("--state", is_flag=True, help="Compare every saved item. Of two runs, find the first step that differs.")
@common.json_option
def command(as_json: bool, **options: Any) -> None:
    """Compare the weights of two checkpoints, of any formats, or with --state all that they hold.

    Elements match if |a - b| <= atol + rtol * |b|. The exit status is 1 if there is a difference.

    \b
    Examples:
      torchrelay diff last.ckpt last_release.safetensors
      torchrelay diff run model.safetensors --rtol 0.01
      torchrelay diff run-a run-b --state
      torchrelay diff last.pth last.pth --select state_dict --select-b state_dict_ema
    """
    report = diff(**options, progress=True)
    common.show(report, as_json=as_json)
    if not report.ok:
        raise SystemExit(1)
