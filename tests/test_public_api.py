"""No name, argument or flag changes by accident. `python -m tests.test_public_api` records a change."""

import dataclasses
import inspect
from pathlib import Path

import click
import pytest

import torchrelay as tr
from tests.support.api import core_names, integration_names
from torchrelay.cli import main
from torchrelay.cli.release_model import _OPTIONS as LUA_OPTIONS

RECORD = Path(__file__).with_name("public_api.txt")
REPORTS = (tr.ConvertReport, tr.DiffReport, tr.InspectReport, tr.ReleaseReport, tr.TuneReport, tr.VerifyReport)


def parameters(name, function):
    """A line for each parameter, so that adding an optional one leaves the old lines standing."""
    signature = inspect.signature(function)
    found = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name not in ("self", "cls")]
    required = [p.name for p in found if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(required)})"
    for position, p in enumerate(found):
        place = f" at {position}" if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else ""
        yield f"{name} takes {p}{place}{' only' * (p.kind is p.POSITIONAL_ONLY)}"


def members(name, cls):
    own = {
        k: v
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("torchrelay")
        for k, v in vars(base).items()
    }
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted({*own, *fields}):
        if inspect.isfunction(own.get(member)) and member in ("__init__", "__new__") and cls not in REPORTS:
            yield from parameters(name, own[member])
        elif not member.startswith("_"):
            is_method = inspect.isfunction(own.get(member))
            yield from parameters(f"{name}.{member}", own[member]) if is_method else [f"{name} has {member}"]


def described(names):
    for name, value in names.items():
        yield f"{name} exists"
        yield from members(name, value) if isinstance(value, type) else parameters(name, value)


def surface():
    yield from described(core_names())
    for report in REPORTS:
        yield from members(report.__name__, report)
    context = click.Context(main)
    for name in main.list_commands(context):
        for position, parameter in enumerate(main.get_command(context, name).params):
            if isinstance(parameter, click.Argument):
                yield f"command {name} takes {parameter.name} at {position}"
            else:
                yield from (
                    f"command {name} takes {flag}{'' if parameter.is_flag else ' VALUE'}" for flag in parameter.opts
                )
    yield from (f"command release_model takes -{flag}" for flag in LUA_OPTIONS)


def whole_surface():
    """Of the integrations only the constructors count, since their members are the frameworks' own hooks."""
    names = integration_names()
    return {*surface(), *(line for line in described(names) if line.split()[0] in names and " has " not in line)}


@pytest.mark.slow
def test_the_api_is_as_recorded():
    assert whole_surface() == set(RECORD.read_text().splitlines())
    assert [name for name in dir(tr) if not name.startswith("_")] == sorted(tr.__all__)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(whole_surface())))
