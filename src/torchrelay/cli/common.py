"""What the subcommands share: options, and the printing of reports."""

import dataclasses
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import click

from torchrelay._text import printable

# A missing file is a refusal and not wrong usage, so click does not check it.
PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
force_option = click.option("--force", is_flag=True, help="Replace an existing output, once the new one is complete.")
select_option = click.option("--select", metavar="KEY", help="Dotted key of the weights, where there are several sets.")
keep_names_option = click.option("--keep-names", is_flag=True, help="Leave wrappers such as 'module.' in the names.")
strip_prefix_option = click.option(
    "--strip-prefix", metavar="PREFIX", help="Remove one more prefix from the names, such as Lightning's 'model.'."
)


def show(report: Any, *, as_json: bool) -> None:
    """Print a report, which is a dataclass, on standard output."""
    if as_json:
        click.echo(json.dumps(_plain(report), indent=2))
        return
    text = "\n".join(printable(line) for line in str(report).split("\n"))
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return os.fspath(value) if isinstance(value, os.PathLike) else value
