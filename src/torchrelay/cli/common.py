"""What the subcommands share: options, and the printing of reports."""

import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable

import click

from torchrelay._fs import Url
from torchrelay._text import printable
from torchrelay.weights.options import CAST_TYPES

# A missing file is a refusal and not wrong usage, so click does not check it. A URL must stay text.
PATH = click.Path(readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
force_option = click.option("--force", is_flag=True, help="Replace an existing output, once the new one is complete.")
select_option = click.option("--select", metavar="KEY", help="Dotted key of the weights, where there are several sets.")
keep_names_option = click.option("--keep-names", is_flag=True, help="Leave wrappers such as 'module.' in the names.")
strip_prefix_option = click.option(
    "--strip-prefix", metavar="PREFIX", help="Remove one more prefix from the names, such as Lightning's 'model.'."
)


def release_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those of `release` and `average`."""
    options = [
        # The output is text, because a trailing slash asks for a folder.
        click.option(
            "-o", "--output", type=click.Path(readable=False), help="A .safetensors or .pt file, or a folder."
        ),
        select_option,
        click.option(
            "--dtype", type=click.Choice(CAST_TYPES), help="Cast the floating tensors. An overflow is refused."
        ),
        _repeated("--keep-dtype", "GLOB", "Exempt these tensors from the cast."),
        keep_names_option,
        strip_prefix_option,
        _repeated("--exclude", "GLOB", "Leave these tensors out."),
        _repeated("--rename", "OLD=NEW", "Rename tensors. A * in NEW stands for what OLD's matched."),
        click.option(
            "--merge-into", type=PATH, metavar="BASE", help="Fold a LoRA adapter into this folder or cached model."
        ),
        _repeated("--metadata", "KEY=VALUE", "Record this in the output's metadata."),
        _repeated("--keep", "ITEM", "Record this saved plain data in the metadata, as JSON."),
        click.option(
            "--keep-metadata", is_flag=True, help="Keep all the source's metadata, not only what loaders need."
        ),
        click.option("--untie", is_flag=True, help="Store a tied tensor under each of its names."),
        click.option("--keep-gradients", is_flag=True, help="In a .t7, keep zeroed gradients, so Torch7 can train it."),
        click.option(
            "--config-from",
            type=PATH,
            metavar="DIR",
            help="Take the config and tokenizer from this folder or cached model.",
        ),
        click.option("--max-shard-size", metavar="SIZE", help="Split an output folder's weights, at 5GB for example."),
        force_option,
        json_option,
    ]
    for decorate in reversed(options):
        command = decorate(command)
    return command


def _repeated(flag: str, metavar: str, text: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(flag, metavar=metavar, multiple=True, help=f"{text} May be repeated.")


def show(report: object, *, as_json: bool) -> None:
    """Print a report, which is a dataclass, on standard output."""
    text = json.dumps(_plain(report), indent=2) if as_json else "\n".join(map(printable, str(report).split("\n")))
    try:
        click.echo(text)
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects.
    except OSError as error:
        sys.stdout = None  # Python would try to flush it again at exit.
        raise click.ClickException(f"The report could not be printed: {error.strerror}.") from None


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers
    return str(value) if isinstance(value, os.PathLike | Url) else value  # a URL's text holds no secret
