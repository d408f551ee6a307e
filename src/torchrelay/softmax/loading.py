"""Loads the kernels on first use, since numba and Triton are slow to import. Without them PyTorch's kernels run."""

import functools
from types import ModuleType

from torchrelay._errors import warn
from torchrelay.softmax.compile_lock import lock


@functools.cache
def cpu_kernels() -> ModuleType | None:
    try:
        with lock:
            from torchrelay.softmax import kernels
        kernels.check_compiler()
    except Exception as error:  # A NumPy that is too new, a missing library, memory that may not be executed ...
        _warn_of_fallback("numba", error)
        return None
    return kernels


@functools.cache
def gpu_kernels() -> ModuleType | None:
    try:
        with lock:
            from torchrelay.softmax import triton_kernels
    except ImportError as error:
        _warn_of_fallback("Triton", error)
        return None
    return triton_kernels


def _warn_of_fallback(library: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    is_absent = isinstance(error, ModuleNotFoundError) and error.name == library.lower()
    remedy = f"For ours, pip install {library.lower()}." if is_absent else "Repair that installation."
    warn(f"The spatial softmax uses PyTorch's slower kernel, because {library} cannot be loaded ({cause}). {remedy}")
