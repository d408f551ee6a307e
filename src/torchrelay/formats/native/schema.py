"""What the reader and the writer agree on. Files in the wild depend on every value here."""

from typing import Any, Literal, NamedTuple

from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.tensor import Shape
from torchrelay.formats.safetensors import Described

VERSION = 2
VERSION_KEY = "torchrelay.checkpoint"
TOKEN_KEY = "torchrelay.checkpoint.token"
MANIFEST_KEY = "torchrelay.checkpoint.manifest"
CHECKSUM_KEY = "torchrelay.checkpoint.checksum"

# Older safetensors readers refuse a whole file over one type that they do not know, so other types are stored as bytes.
_WIDELY_READ = frozenset(
    ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL")
)

Kind = Literal["module", "optimizer", "object", "data"]


class Item(NamedTuple):
    """One keyword of a `save` call."""

    kind: Kind
    state: Any
    details: dict[str, Any]  # what loading needs to know beside the state


class Stored(NamedTuple):
    """A tensor as the safetensors header describes it."""

    dtype: DType
    shape: Shape


def stored_form(tensor: Described) -> Stored:
    if tensor.dtype.code in _WIDELY_READ:
        return Stored(tensor.dtype, tensor.shape)
    return Stored(DTYPES["uint8"], (*tensor.shape, tensor.dtype.size))
