"""Turns a missing optional dependency into an error that says what to install."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from torchrelay._errors import MissingExtraError

_EXTRAS = {
    "torch": "torch",
    "cloudpickle": "torch",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "onnxruntime": "onnx",
    "transformers": "transformers",
    "accelerate": "transformers",
    "lightning": "lightning",
}


@contextmanager
def needs_extra(feature: str) -> Iterator[None]:
    """Wrap the imports that `feature` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        extra = _EXTRAS[package]
        raise MissingExtraError(
            f"{feature} needs the package {package!r}, which is not installed. Install torchrelay with its "
            f"{extra!r} extra: in a checkout, pip install '.[{extra}]'"
        ) from None


def refuse_older(feature: str, **floors: str) -> None:
    """For a feature that leans on a library's inner workings, and would go wrong in silence with older ones."""
    for package, floor in floors.items():
        found = import_module(package).__version__
        if [*map(int, re.findall(r"\d+", found)[:2])] < [*map(int, floor.split("."))]:
            raise MissingExtraError(
                f"{feature} needs {package} {floor} or later, and this is {found}: pip install '{package}>={floor}'"
            )
