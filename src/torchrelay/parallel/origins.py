"""Where code comes from: the script, the user's own files, an installed library or Python itself."""

import functools
import importlib.metadata
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def file_of(module: Any) -> str | None:
    """The file that a worker would import `module` from."""
    path = vars(module).get("__file__") if type(module) is ModuleType and module.__name__ != "__main__" else None
    return path if isinstance(path, str) and os.path.isabs(path) else None


def package_of(name: str) -> str:
    return name.partition(".")[0]


def is_library(module: Any) -> bool:
    return (path := file_of(module)) is not None and (path.startswith(_LIBRARY_FOLDERS) or _is_installed(path))


@functools.cache
def _is_installed(path: str) -> bool:
    """Outside site-packages, as by `pip install --target`, Bazel or Nix."""
    file = Path(path)
    return any(file.relative_to(folder).as_posix() in _installed_files(folder) for folder in file.parents)


@functools.cache
def _installed_files(folder: Path) -> frozenset[str]:
    records = (package.read_text("RECORD") or "" for package in importlib.metadata.distributions(path=[str(folder)]))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())


def is_users(module: Any) -> bool:
    return file_of(module) is not None and not is_library(module) and package_of(module.__name__) != "torchrelay"


def is_tracked(module: Any) -> bool:
    """One of the user's files, or of a library other than Python's own and this one."""
    if not is_library(module):
        return is_users(module)
    return (package := package_of(module.__name__)) not in sys.stdlib_module_names and package != "torchrelay"


def innermost(value: Any) -> Any:
    """The callable inside a method, a property or a partial."""
    while True:
        if isinstance(value, staticmethod | classmethod | MethodType):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        elif isinstance(value, functools.partial):
            value = value.func
        else:
            return value


def author(value: Any) -> str:
    """The module that has a callable's code, whatever `functools.wraps` has made it claim."""
    value = innermost(value)
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_librarys(value: Any) -> bool:
    """Whether a callable's code is an installed library's, or this one's."""
    return is_library(sys.modules.get(name := author(value))) or package_of(name) == "torchrelay"


def is_patch(value: Any, home: Any) -> bool:
    """Whether a worker that imports the module `home` is sure not to find `value` in it."""
    if file_of(home) is None:
        return False
    name = author(value)
    return name == "__main__" or (is_library(home) and is_users(sys.modules.get(name)))


def users_modules() -> dict[str, ModuleType]:
    """The imported files that belong to no installed library."""
    return {name: module for name, module in list(sys.modules.items()) if is_users(module)}


def import_path() -> list[str]:
    """`sys.path`, and the folders that were on it only for a moment, as `torch.hub` has them."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    for name, module in users_modules().items():
        if "." not in name:
            folder = os.path.dirname(file_of(module) or "")
            entries.append(os.path.dirname(folder) if hasattr(module, "__path__") else folder)
    return list(dict.fromkeys(map(os.path.abspath, entries)))
