"""Casts the floating tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.weights.edits.computed import Computed
from torchrelay.weights.edits.names import matching
from torchrelay.weights.select.weights import Weights

_CODES = re.compile(r"weight|blocks|proj", re.IGNORECASE)
_PACKED_CODES = re.compile(r"qweight|weight_packed|qdata|_data$")
_SCALES = re.compile(r"scale|absmax|SCB")
_LOST_SHARE = 0.25  # of an update's norm


def cast(weights: Weights, dtype: DType | None, keep: Sequence[str]) -> Weights:
    """A name that matches one of the globs `keep` keeps its type, and so do the names tied to it."""
    if dtype is None:
        return weights
    exempt = {weights.tensors[name].identity for name in matching("keep_dtype", keep, weights.tensors)}
    changing = {
        name: tensor
        for name, tensor in weights.tensors.items()
        if tensor.dtype.kind == "float" and tensor.dtype is not dtype and tensor.identity not in exempt
    }
    if not changing:
        return weights
    quantised = quantised_names(weights.tensors)
    at_risk = [name for name in quantised if name in changing]
    if at_risk or (weights.config.get("quantization_config") and not keep):
        sign = f"{listed(at_risk, 3)} among its codes and scales" if at_risk else "a quantization_config"
        raise TorchrelayError(
            f"The model is quantised, with {sign}, and a cast to {dtype} would change what they stand for. Leave "
            f"out {option('dtype')}, or exempt them with {option('keep_dtype')}."
        )
    distinct = {tensor.identity for tensor in changing.values()}
    notes = [f"Cast {counted(len(distinct), 'floating tensor')}.", *_precise_ones(weights.tensors, changing, dtype)]
    tensors = {name: Computed.cast(name, tensor, dtype) for name, tensor in changing.items()}
    return replace(weights, tensors=weights.tensors | tensors, notes=[*weights.notes, *notes])


def round_updates(weights: Weights, *, measure: bool) -> Weights:
    """Give the tensors that a merge changed their base's types. A later `cast` starts from the unrounded values."""
    tensors = dict(weights.tensors)
    for name, (origin, dtype) in weights.origins.items():
        if (tensor := tensors.get(name)) and tensor.dtype.kind == dtype.kind == "float":
            tensors[name] = (
                Computed.rounded_update(name, tensor, origin, dtype)
                if measure and origin
                else Computed.cast(name, tensor, dtype)
            )
    return replace(weights, tensors=tensors, origins={})


def check_updates(weights: Weights) -> None:
    """Once the tensors have been read, refuse a merge whose rounding has lost too much of the whole update."""
    merged = [tensor for tensor in weights.tensors.values() if isinstance(tensor, Computed) and tensor.is_update]
    lost, update = sum(tensor.lost for tensor in merged), sum(tensor.update for tensor in merged)
    if lost > _LOST_SHARE**2 * update > 0:
        dtype = merged[0].dtype.name
        raise TorchrelayError(
            f"Rounding to the base's {dtype} would lose {(lost / update) ** 0.5:.0%} of the adapter's update. Pass "
            f"{option('dtype', 'float32')} to keep the update, or {option('dtype', dtype)} to accept the loss."
        )


def quantised_names(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Codes and their scales, which lie side by side in one module (or, for bitsandbytes, under the weight's name)."""
    codes = {name: name.rpartition(".")[0] for name, tensor in tensors.items() if _holds_codes(name, tensor)}
    owners = {*codes, *codes.values()}
    scales = {
        name: path[0] for name in tensors if (path := name.rpartition("."))[0] in owners and _SCALES.search(path[2])
    }
    scaled = set(scales.values())
    coded = [name for name, module in codes.items() if name in scaled or module in scaled]
    return list(dict.fromkeys([*coded, *scales]))


def refuse_quantised(weights: Weights, action: str) -> None:
    names = quantised_names(weights.tensors)
    if names or weights.config.get("quantization_config"):
        sign = f"{quoted(names[0])} holds codes" if names else "its config has a quantization_config"
        raise TorchrelayError(
            f"{weights.sources[0].path} is quantised ({sign}), so it cannot be {action}. Use the model from before "
            "quantisation."
        )


def _holds_codes(name: str, tensor: LazyTensor) -> bool:
    leaf = name.rpartition(".")[2]
    if tensor.dtype.kind == "int":
        return len(tensor.shape) > 1 and bool((_CODES if tensor.dtype.size == 1 else _PACKED_CODES).search(leaf))
    return tensor.dtype.name.startswith(("float8", "float4"))


def _precise_ones(tensors: Mapping[str, LazyTensor], changing: Mapping[str, LazyTensor], dtype: DType) -> list[str]:
    """In a model of 16-bit weights, the few wider tensors were left so on purpose, as a router's bias is."""
    wide = [name for name, tensor in changing.items() if tensor.dtype.size > dtype.size]
    narrow = sum(t.numel for t in tensors.values() if t.dtype.kind == "float" and t.dtype.size <= 2)
    if not wide or narrow <= sum(changing[name].numel for name in wide):
        return []
    return [
        f"The source is mostly of 16 bits, but kept {listed(wide, 5)} in {changing[wide[0]].dtype}, perhaps on "
        f"purpose. {option('keep_dtype')} exempts tensors from the cast."
    ]
