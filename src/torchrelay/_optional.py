"""Turns a missing optional dependency into an error that says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchrelay._errors import MissingExtraError

_EXTRAS = {
    "torch": "torch",
    "cloudpickle": "torch",
    "numba": "torch",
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
