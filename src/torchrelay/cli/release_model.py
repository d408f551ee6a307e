"""`torchrelay release_model`: the command line of OpenNMT's `tools/release_model.lua`, which click cannot parse."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from charset_normalizer import from_bytes

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import atomic_file
from torchrelay._text import printable
from torchrelay.weights.releasing import release_torch7

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "NONE")
_CONFIG_BYTES = 1_000_000
_UNUSED = "Accepted and ignored: no GPU is needed."

# The default, which also gives the type, and the help.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "model": ("", "The trained model to release. Required."),
    "output_model": ("", "Where to write it. By default the model's name with _release added."),
    "force": (False, "Replace the output if it exists."),
    "log_file": ("", "Append the log to this file, not standard output. A .json file is replaced, and holds JSON."),
    "disable_logs": (False, "Log nothing."),
    "log_level": ("INFO", f"The least level to log: {', '.join(_LEVELS)}."),
    "log_tag": ("", "Text to put before each line of the log."),
    "config": ("", "Read `name = value` lines from this file. They override the command line."),
    "save_config": ("", "Write the options to this file."),
    "gpuid": ([0], _UNUSED),
    "fallback_to_cpu": (False, _UNUSED),
    "fp16": (False, _UNUSED),
    "no_nccl": (False, _UNUSED),
    "h": (False, "Show this help."),
    "md": (False, "Accepted and ignored."),
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _LuaCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return args

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        kinds = {str: "TEXT", bool: "[true|false]", list: "ID..."}
        rows = [
            (f"-{name}" if name in ("h", "md") else f"-{name} {kinds[type(default)]}", text)
            for name, (default, text) in _OPTIONS.items()
        ]
        with formatter.section("Options"):
            formatter.write_dl(rows)


@click.command("release_model", cls=_LuaCommand, context_settings={"allow_extra_args": True})
@click.pass_context
def command(ctx: click.Context) -> None:
    """Release a Torch7 model, with the flags of OpenNMT's Lua tool.

    \b
    Examples:
      torchrelay release_model -model model_epoch13.t7
      torchrelay release_model -model model.t7 -output_model cpu.t7 -force true -gpuid 1
    """
    if {"-h", "-help", "--help"} & set(ctx.args):
        click.echo(ctx.get_help())
        return
    options = {name: default for name, (default, _) in _OPTIONS.items()} | _command_line(ctx.args)
    config, save_config = options["config"], options["save_config"]
    if config:
        options |= _read_config(Path(config))
    model = options["model"]
    output = options["output_model"] or model.removesuffix(".t7") + "_release.t7"
    for name, path in (("save_config", save_config), ("log_file", options["log_file"])):
        if path and model and Path(path).resolve() in (Path(model).resolve(), Path(output).resolve()):
            raise UsageError(f"-{name} would overwrite the model {path}. Name another file.")
    if save_config:
        _write_config(Path(save_config), options | {"config": "", "save_config": ""})
    if not model:
        raise UsageError("The option -model is required. Give the path of the trained model.")
    if options["log_level"] not in _LEVELS:
        raise UsageError(f"The option -log_level cannot be {options['log_level']!r}. Use one of {', '.join(_LEVELS)}.")
    if not Path(model).exists():
        raise TorchrelayError(f"The model {model!r} does not exist. Check the path.")
    with _logger(options) as log:
        if not options["force"] and Path(output).exists():
            raise TorchrelayError(f"The output model already exists ({output}); use -force to overwrite.")
        log(f"Releasing model '{model}' to '{output}'...")
        for note in release_torch7(model, output, force=options["force"]).notes:
            log(note)
        log("... done.")


def _command_line(arguments: Sequence[str]) -> dict[str, Any]:
    """An option's values run up to the next word that starts with a hyphen and a letter."""
    groups: list[list[str]] = []
    for word in arguments:
        if re.match(r"--?[A-Za-z]", word):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise UsageError(f"{word!r} belongs to no option. Give the model with -model.")
    options: dict[str, Any] = {}
    for flag, *words in groups:
        if flag[1:] in options:
            raise UsageError(f"The option {flag} is given twice. Remove one.")
        options[flag[1:]] = _value(flag[1:], words)
    return options


def _value(name: str, words: Sequence[str]) -> Any:
    if name not in _OPTIONS:
        raise UsageError(f"There is no option {'-' + name!r}. See torchrelay release_model -h.")
    default = _OPTIONS[name][0]
    if isinstance(default, list):
        numbers = " ".join(words).replace(",", " ").split()
        if not numbers or not all(re.fullmatch(r"-?[0-9]{1,9}", number) for number in numbers):
            raise UsageError(f"The option -{name} takes one or more numbers, not {' '.join(words)!r}.")
        return list(map(int, numbers))
    if isinstance(default, bool) and not words:
        return True
    if len(words) != 1:
        raise UsageError(f"The option -{name} takes one value, and has {len(words)}. Quote a value that holds spaces.")
    if isinstance(default, bool) and words[0].lower() not in _BOOLEANS:
        raise UsageError(f"The option -{name} cannot be {words[0]!r}. Use true, false, 1 or 0.")
    return _BOOLEANS[words[0].lower()] if isinstance(default, bool) else words[0]


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_CONFIG_BYTES + 1)
    except OSError as error:
        raise TorchrelayError(f"The config file {path} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > _CONFIG_BYTES:
        raise UsageError(f"{path} is past the limit of {_CONFIG_BYTES:,} bytes for a config. Name the options' file.")
    # Only Unicode is taken, since a guessed code page would give the output another name.
    if (text := from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=math.inf).best()) is None:
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16. Name the options' file, or save it as UTF-8.")
    options = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", str(text)), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            name, equals, value = (part.strip() for part in line.partition("="))
            try:
                if not equals or "\0" in line:
                    raise UsageError("It is badly formatted. Write `name = value`, or start a comment with #.")
                options[name] = _value(name, [_unquoted(value)])
                os.fsencode(options[name] if name in ("model", "output_model", "log_file") else "")
            except UnicodeEncodeError as error:
                raise UsageError(
                    f"{path}, line {number}: The locale's encoding, {error.encoding}, cannot name this file. "
                    "Set PYTHONUTF8=1."
                ) from None
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
    return options


def _unquoted(value: str) -> str:
    """A config file's value, without quotes or a comment after it."""
    quoted = re.fullmatch(r"""(["'])(.*?)\1(\s+#.*)?""", value)
    return quoted[2] if quoted else re.sub(r"(^|\s+)#.*", "", value)


def _write_config(path: Path, options: dict[str, Any]) -> None:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return " ".join(map(str, value))
        if isinstance(value, bool):
            return str(value).lower()
        return value if _unquoted(value.strip()) == value else f'"{value}"'

    with atomic_file(path) as out:
        out.writelines(f"{name} = {text(value)}\n".encode(errors="surrogateescape") for name, value in options.items())


@contextlib.contextmanager
def _logger(options: dict[str, Any]) -> Iterator[Callable[[str], None]]:
    """Logs at the level INFO, in the Lua tool's forms. Like it, a JSON log ignores the level and ends with `[]`."""
    path, tag = options["log_file"], options["log_tag"]
    as_json = path.endswith(".json")
    visible = not options["disable_logs"] and options["log_level"] in ("DEBUG", "INFO")

    def write(line: str, mode: str = "a") -> None:
        if not path:
            click.echo(line)
            return
        try:
            with open(path, mode, encoding="utf-8") as file:
                file.write(line and f"{line}\n")
        except OSError as error:
            raise TorchrelayError(f"The log {path} cannot be written: {error.strerror}. Name another file.") from None

    def log(message: str) -> None:
        stamp = time.strftime("%x %X")
        if as_json:
            write(json.dumps(["INFO", stamp, message], separators=(",", ":")) + ",")
        elif visible:
            write(printable(f"{tag} [{stamp} INFO] {message}" if tag else f"[{stamp} INFO] {message}"))

    if path:
        write("[" if as_json else "", "w" if as_json else "a")
    try:
        yield log
    finally:
        if as_json:
            write("[]]")
