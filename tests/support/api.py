"""The public names, and their docstrings' examples."""

import importlib
import inspect
import pkgutil
import textwrap

import torchrelay as tr


def core_names():
    """By their names within `torchrelay`."""
    names = {name: getattr(tr, name) for name in tr.__all__ if name != "torch7"}
    return names | {f"torch7.{name}": getattr(tr.torch7, name) for name in tr.torch7.__all__}


def integration_names():
    """These import their frameworks, which is slow."""
    package = importlib.import_module("torchrelay.integrations")
    names = [f"integrations.{module.name}" for module in pkgutil.iter_modules(package.__path__)]
    modules = {name: importlib.import_module(f"torchrelay.{name}") for name in names if "._" not in name}
    return {f"{name}.{each}": getattr(module, each) for name, module in modules.items() for each in module.__all__}


def example_of(value):
    return textwrap.dedent(inspect.cleandoc(value.__doc__ or "").partition("\nExample:\n")[2])
