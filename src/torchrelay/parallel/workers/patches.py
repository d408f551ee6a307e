"""Makes a worker's functions and classes the caller's, where something has replaced them since they were imported.

The caller cannot tell a library's patch of another library from an ordinary import or a decorator. So it describes
what it has, and the worker compares that with its own untouched imports.
"""

import pkgutil
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from torchrelay._errors import TorchrelayError
from torchrelay.parallel import origins
from torchrelay.parallel.workers.dependencies import Binding

_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}


class Description(NamedTuple):
    kind: str
    author: str
    code: str  # its function's name before `functools.wraps`
    addresses: tuple[str, ...]  # where it may be imported from


def describe(value: Any) -> Description:
    inner = origins.innermost(value)
    has_name = isinstance(inner, FunctionType | BuiltinFunctionType | type)
    addresses = tuple(f"{inner.__module__}:{name}" for name in (inner.__qualname__, inner.__name__)) if has_name else ()
    code = inner.__code__.co_qualname if isinstance(inner, FunctionType) else ""
    return Description(type(value).__name__, origins.author(value), code, addresses)


def missing(described: list[Binding]) -> list[Binding]:
    """The patches that give this process what the caller has `described`. None may be in force meanwhile."""
    found = []
    for binding in described:
        owner, name, wanted = binding
        own = vars(owner).get(name)
        if describe(own) == wanted:
            continue
        if (value := _imported(wanted)) is not None:
            found.append(Binding(owner, name, value))
        elif not _is_housekeeping(binding, own):
            raise TorchrelayError(
                f"{owner.__name__}.{name} has been replaced by a {wanted.kind} from {wanted.author}, which the other "
                "replicas cannot import. Replace it with a function of your script's that calls that one, or start "
                "the script with torchrun, where every replica runs the script itself."
            )
    return found


def enforce(patches: list[Binding]) -> None:
    """Put these in force, and undo all others."""
    wanted = {(owner, name): value for owner, name, value in patches}
    for owner, name in _originals.keys() - wanted.keys():
        original = _originals.pop((owner, name))
        delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
    for (owner, name), value in wanted.items():
        if (own := vars(owner).get(name, _ABSENT)) is not value:
            setattr(owner, name, value)
            _originals.setdefault((owner, name), own)


def _imported(wanted: Description) -> Any:
    for address in wanted.addresses:
        with suppress(ImportError, AttributeError, ValueError):
            if describe(value := pkgutil.resolve_name(address)) == wanted:
                return value
    return None


def _is_housekeeping(binding: Binding, own: Any) -> bool:
    """True if the difference is lazy initialisation, or a library patching itself: the worker will do the same."""
    if own is None and not isinstance(binding.owner, type):
        return True
    home = binding.defining_module
    is_insider = origins.package_of(binding.value.author) == origins.package_of(home.__name__)
    return is_insider and origins.is_library(home) and binding.value.kind == "function"
