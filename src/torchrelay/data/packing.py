"""Pickles a window of batches, for another process."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

# torch's workers send a tensor as a file descriptor of shared memory. That pays only for a large one, and a window may
# have more tensors than a process may have descriptors.
_SMALLEST_SHARED, _MOST_SHARED = 2**19, 16


def packed(value: Any, *, may_share: bool) -> bytes:
    """Return bytes for `pickle.loads`. With `may_share` they can be loaded only once, and on this machine."""
    file = io.BytesIO()
    pickler = (_SharingPickler if may_share else _Pickler)(file, pickle.HIGHEST_PROTOCOL)
    pickler.dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy pickles only the part of a storage that is used, and does so many times as fast as torch."""
        if type(value) is not Tensor or not value.is_cpu:
            return NotImplemented
        try:
            return _tensor, ((value.view(torch.int16) if value.dtype is torch.bfloat16 else value).numpy(), value.dtype)
        except (TypeError, RuntimeError):  # It is sparse, needs a gradient, or has a type that NumPy lacks.
            return NotImplemented


class _SharingPickler(_Pickler, ForkingPickler):
    _shared = 0

    def reducer_override(self, value: Any) -> Any:
        is_large = type(value) is Tensor and value.numel() * value.itemsize >= _SMALLEST_SHARED
        if is_large and self._shared < _MOST_SHARED:
            self._shared += 1
            return NotImplemented
        return super().reducer_override(value)


def _tensor(array: Any, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).view(dtype)
