"""`torchrelay inspect`."""

from typing import Any

import click

from torchrelay.cli import common
from torchrelay.weights import inspect


@click.command("inspect")
@click.argument("source", type=common.PATH)
@click.option("--check", is_flag=True, help="Read every tensor. Exit with status 1 on damage or NaN.")
@click.option("--tensors", is_flag=True, help="List every tensor's name, type and shape.")
@click.option("--depth", type=int, default=2, show_default=True, help="Levels of parts to list.")
@common.json_option
def command(as_json: bool, **options: Any) -> None:
    """Say what a checkpoint is, and why it is so big.

    \b
    Examples:
      torchrelay inspect last.ckpt
      torchrelay inspect run --check
      torchrelay inspect model.safetensors --tensors
      torchrelay inspect model.t7 --json
    """
    report = inspect(**options, progress=True)
    common.show(report, as_json=as_json)
    if not report.ok:
        raise SystemExit(1)
