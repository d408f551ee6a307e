"""A layer's own weights, under the names and in the layout of its PyTorch counterpart. Most are views of the file."""

import re
from typing import Any

import numpy as np

from torchrelay.formats.t7.values import Array, Object, is_tensor
from torchrelay.weights.lua_nn.structure import LayerError, family

BUFFERS = frozenset({"running_mean", "running_var", "num_batches_tracked", "connections"})
RECURRENT_GATES = {"CUDNN_LSTM": 4, "CUDNN_GRU": 3, "CUDNN_RNN_RELU": 1, "CUDNN_RNN_TANH": 1}

_KERNELS = {
    "nn.SpatialConvolution": "HW",
    "nn.SpatialConvolutionMM": "HW",
    "nn.SpatialDilatedConvolution": "HW",
    "nn.VolumetricConvolution": "THW",
    "nn.VolumetricDilatedConvolution": "THW",
}
_ACTIVATION = re.compile(r"(?i)input|output|vals|buffer")


def own_tensors(layer: Object) -> dict[str, Array]:
    """Parameters, then buffers, in the order of PyTorch's `state_dict`."""
    try:
        return _arranged(layer, _stored(layer))
    except KeyError as error:
        raise LayerError(f"it has no field {error}") from None
    except (ValueError, TypeError, IndexError):
        raise LayerError("its weights do not have the sizes that its fields give") from None


def _stored(layer: Object) -> dict[str, Array]:
    """`weight` and `bias`, any other tensor that has a gradient beside it, and running statistics."""
    fields = layer.fields
    trained = sorted(
        name
        for name in fields
        if isinstance(name, str)
        and name.isidentifier()
        and f"grad{name[0].upper()}{name[1:]}" in fields
        and not _ACTIVATION.search(name)
    )
    names = ["weight", "bias", *trained, "running_mean", "running_var"]
    return {name: fields[name] for name in names if _is_filled(fields.get(name))}


def _is_filled(value: Any) -> bool:
    return is_tensor(value) and value.size > 0


def _arranged(layer: Object, tensors: dict[str, Array]) -> dict[str, Array]:
    name, fields = family(layer), layer.fields
    if name == "nn.WeightNorm":
        return {"g": _tensor(layer, "g").reshape(-1), "v": _tensor(layer, "v")}
    if name == "nn.InstanceNormalization":
        return {key: tensors[key] for key in ("weight", "bias") if key in tensors}
    if name.endswith("BatchNormalization") and "running_mean" in tensors:
        if "running_var" not in tensors:
            # The oldest layers kept 1 / sqrt(var + eps).
            with np.errstate(all="ignore"):
                variance = _tensor(layer, "running_std").astype(np.float64) ** -2 - fields.get("eps", 1e-5)
            tensors["running_var"] = variance.astype(tensors["running_mean"].dtype)
        return {**tensors, "num_batches_tracked": np.zeros((), np.int64)}
    if "weight" not in tensors:
        return tensors
    weight = tensors["weight"]
    if name == "nn.Linear" and "fullWeight" in fields:
        # OpenNMT's vocabulary sampling leaves only some rows in `weight`.
        return {"weight": _tensor(layer, "fullWeight"), "bias": _tensor(layer, "fullBias")}
    if name in _KERNELS and weight.ndim == 2:
        tensors["weight"] = weight.reshape(len(weight), -1, *(fields[f"k{axis}"] for axis in _KERNELS[name]))
    elif name == "nn.VolumetricFullConvolution" and "adjW" not in fields:
        tensors["weight"] = weight.swapaxes(0, 1)  # before `adj` was added, the output planes came first
    elif name == "nn.TemporalConvolution":
        tensors["weight"] = weight.reshape(len(weight), -1, fields["inputFrameSize"]).swapaxes(1, 2)
    elif name == "nn.SpatialConvolutionMap":
        with np.errstate(invalid="ignore"):
            tensors["connections"] = _tensor(layer, "connTable").astype(np.int64) - 1
    elif layer.class_name.startswith("cudnn.") and "hiddenSize" in fields:
        return _recurrent(fields, weight.reshape(-1))
    return tensors


def _tensor(layer: Object, name: str) -> Array:
    if not _is_filled(layer.fields[name]):
        raise LayerError(f"its {name} is not a tensor with elements")
    return layer.fields[name]


def _recurrent(fields: dict[str, Any], flat: Array) -> dict[str, Array]:
    """cuDNN keeps all the matrices in one vector, by layer and direction, and then all the biases."""
    if fields["mode"] not in RECURRENT_GATES:
        raise LayerError(f"its mode is not one of {', '.join(RECURRENT_GATES)}")
    hidden, directions, depth = fields["hiddenSize"], fields.get("numDirections", 1), fields["numLayers"]
    rows = RECURRENT_GATES[fields["mode"]] * hidden
    if not 0 < depth <= flat.size or directions not in (1, 2) or rows < 1:
        raise ValueError
    tensors = {}
    matrix, bias = 0, flat.size - 2 * rows * depth * directions
    first_bias = bias
    for level in range(depth):
        for suffix in ("", "_reverse")[:directions]:
            for kind, columns in (("ih", hidden * directions if level else fields["inputSize"]), ("hh", hidden)):
                tensors[f"weight_{kind}_l{level}{suffix}"] = flat[matrix:][: rows * columns].reshape(rows, columns)
                matrix += rows * columns
            for kind in ("ih", "hh"):
                tensors[f"bias_{kind}_l{level}{suffix}"] = flat[bias:][:rows]
                bias += rows
    if matrix != first_bias:
        raise ValueError
    return tensors
