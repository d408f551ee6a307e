"""What has been released keeps working. After adding to the API, run `python -m tests.test_public_api` to record it."""

import dataclasses
import inspect
from pathlib import Path

import click
import pytest

import torchrelay as tr
from torchrelay.cli import main
from torchrelay.cli.release_model import _OPTIONS as LUA_OPTIONS
from torchrelay.parallel.verify import VerifyReport
from torchrelay.torch7._export import ConvertReport
from torchrelay.tuning.report import TuneReport
from torchrelay.weights.comparing import DiffReport
from torchrelay.weights.inspecting import InspectReport
from torchrelay.weights.releasing import ReleaseReport

RECORD = Path(__file__).with_name("public_api.txt")
PUBLIC = {name: getattr(tr, name) for name in tr.__all__ if name != "torch7"}
PUBLIC |= {f"torch7.{name}": getattr(tr.torch7, name) for name in tr.torch7.__all__}
REPORTS = (ConvertReport, DiffReport, InspectReport, ReleaseReport, TuneReport, VerifyReport)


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


def surface():
    for name, value in PUBLIC.items():
        yield f"{name} exists"
        yield from members(name, value) if isinstance(value, type) else parameters(name, value)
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


def test_nothing_released_has_gone_or_changed():
    assert sorted(set(RECORD.read_text().splitlines()) - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - set(RECORD.read_text().splitlines())) == []
    assert [name for name in dir(tr) if not name.startswith("_")] == sorted(tr.__all__)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_name_has_an_example(name):
    assert "Example" in (PUBLIC[name].__doc__ or "")


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *surface()})))
