"""Digests of samples, which show whether a data set gives the same ones when it is read again."""

import array as arrays
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_FLOATS_A_VALUE = 256  # how many of an array's floats are compared with a tolerance
_TOLERANCE = 1e-5
_DEPTH = 8


class Digest(NamedTuple):
    """Another processor rounds differently, so fractions are also summed up in a way that allows for that."""

    bits: str  # of everything
    exact: str  # of everything but the fractions
    projection: float  # of the fractions, on a fixed direction
    norm: float
    size: int  # the bytes that the samples take, roughly

    def is_close(self, other: "Digest") -> bool:
        return self.exact == other.exact and abs(self.projection - other.projection) <= _TOLERANCE * self.norm


def digest(samples: object) -> Digest:
    """Digest `samples` by their values."""
    exact, bits, fractions, size = xxhash.xxh3_64(), xxhash.xxh3_64(), [np.zeros(0)], 0
    pending = [(samples, _DEPTH)]
    while pending:
        value, depth = pending.pop()
        if (array := _as_array(value)) is not None:
            size += array.nbytes
            exact.update(str(array.shape).encode())
            data = np.ascontiguousarray(array).reshape(-1)
            some = data[:: len(data) // _FLOATS_A_VALUE | 1]
            bits.update(data.view(np.uint8).data)
            if array.dtype.kind != "f":
                exact.update(data.view(np.uint8).data)
            elif (some == some.round()).all():
                exact.update((some + 0).tobytes())  # Adding turns -0 into 0.
            else:
                fractions.append(some)
        elif isinstance(value, str | bytes | int | None):
            text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
            size += len(text)
            exact.update(text + b"\0")
        elif depth:
            if isinstance(value, Mapping):
                members = [value[key] for key in sorted(value, key=str)]
            elif isinstance(value, list | tuple):
                members = list(value)
            else:  # An object may lead to the whole data set, so only its own values count.
                members, depth = (
                    [x for key, x in getattr(value, "__dict__", {}).items() if key[0] != "_"],
                    min(depth, 2),
                )
            exact.update(str(len(members)).encode())
            pending += [(member, depth - 1) for member in members]
    values = np.concatenate(fractions)
    values = np.arcsinh(np.where(np.isfinite(values), values, 0))  # so that large numbers do not hide small ones
    projection = float((values * np.resize(_direction(), len(values))).sum())
    bits.update(exact.digest())
    return Digest(bits.hexdigest(), exact.hexdigest(), projection, float(np.square(values).sum() ** 0.5), size)


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return None
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(force=True)
    if type(value) is list and value and type(value[0]) in (int, float):
        with suppress(TypeError, OverflowError):  # Token ids take this way, which is far faster than NumPy's.
            return np.asarray(arrays.array("q" if type(value[0]) is int else "d", value))
    elif isinstance(value, float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return None if array.dtype.hasobject else array
    return None


@cache
def _direction() -> np.ndarray:
    return np.cos(np.arange(4099.0) ** 2)
