"""The `torchrelay` command: one module a subcommand, which parses and prints, and decides nothing."""

import gc
import importlib
import io
import os
import re
import sys
import warnings
from typing import Any

import click

from torchrelay import __version__
from torchrelay._advice import advising_flags
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._text import printable

_COMMANDS = ["release", "average", "inspect", "diff", "convert", "release_model"]
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S*=[^\s)']*")  # a password, or a signed query


class _Commands(click.Group):
    """Imports a subcommand only when it is needed, and turns our errors into one line and an exit status."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The entry point, where the process is our own."""
        # A merge multiplies small blocks in two threads, and OpenBLAS's threads would only spin beside them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.set_threshold(100_000)  # a checkpoint's description is millions of objects, and none of them is garbage
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"torchrelay.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(), advising_flags():
                warnings.showwarning = lambda message, *_: click.echo(f"Warning: {_one_line(message)}", err=True)
                return super().invoke(ctx)
        except click.UsageError as error:  # it repeats the arguments
            if _URL_SECRETS.search(text := error.format_message()):
                raise click.UsageError(_URL_SECRETS.sub("", text), error.ctx) from None
            raise
        except TorchrelayError as error:
            click.echo(f"Error: {_one_line(error)}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


def _one_line(message: object) -> str:
    return " ".join(printable(line.strip(" ")) for line in str(message).split("\n"))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="torchrelay")
def main() -> None:
    """Release, average, inspect and compare checkpoints, with no GPU and without running their code.

    \b
    Examples:
      torchrelay inspect last.ckpt
      torchrelay release last.ckpt --dtype bfloat16
      torchrelay diff last.ckpt last_release.safetensors --rtol 0.01

    \b
    Shell completion (use zsh_source or fish_source for those shells):
      eval "$(_TORCHRELAY_COMPLETE=bash_source torchrelay)"

    Exit status: 0 for success, 1 for a refusal or a difference, 2 for wrong usage.
    """
