"""Several nn layers that replace one cudnn layer in a release keep its weights' names when they are read back.

Their Sequential has a field `standsFor`, with the original's class and settings. The weights stay views of the
original's, so it can be put together again without a copy, unless Torch7 has moved them since.
"""

import contextlib

import numpy as np

from torchrelay.formats.t7.values import Array, Object, placement, storage_of
from torchrelay.weights.lua_nn.layer import is_filled
from torchrelay.weights.lua_nn.structure import MALFORMED, descendants

_FIELD = "standsFor"


def marked(replacement: Object, name: str, original: dict[str, object], **more: object) -> Object:
    """Record that `replacement` stands for a `cudnn.{name}` with the numbers in `original`, and `more`."""
    numbers = {key: value for key, value in original.items() if type(value) in (int, float)}
    replacement[_FIELD] = {"name": name, **numbers, **more}
    return replacement


def restored(layer: Object) -> Object:
    """The cudnn layer that `layer` stands for, or else `layer`."""
    if _FIELD in layer.fields:
        with contextlib.suppress(*MALFORMED):
            fields = dict(layer[_FIELD])
            parts = [each for each in descendants(layer) if is_filled(each.fields.get("weight"))]
            if "weight" not in fields:
                fields |= {key: _joined([part[key] for part in parts]) for key in ("weight", "bias") if key in parts[0]}
            if all(storage_of(part.weight) is storage_of(fields["weight"]) for part in parts):
                return Object(f"cudnn.{fields.pop('name')}", fields)
    return layer


def _joined(parts: list[Array]) -> Array:
    first, storage = parts[0], storage_of(parts[0])
    if storage is None or not all(part.flags.c_contiguous and storage_of(part) is storage for part in parts):
        raise ValueError
    offsets = [(placement(part, storage) or (-1,))[0] for part in parts]
    if offsets != [offsets[0] + index * first.size for index in range(len(parts))]:
        raise ValueError
    return np.ndarray((len(first) * len(parts), *first.shape[1:]), first.dtype, storage, offsets[0] * first.itemsize)
