"""Builds, from the layers of Torch7's `nn` package alone, what each `cudnn` layer computes."""

import math
from typing import Any

import numpy as np

from torchrelay.formats.t7.values import Array, Object, Storage, empty_tensor, placement, sequence, storage_of
from torchrelay.weights.lua_nn.structure import LayerError

_RENAMED = frozenset(
    {
        *("BatchNormalization", "SpatialBatchNormalization", "VolumetricBatchNormalization"),
        *("SpatialConvolution", "SpatialDilatedConvolution", "SpatialFullConvolution", "TemporalConvolution"),
        *("VolumetricConvolution", "VolumetricDilatedConvolution", "VolumetricFullConvolution"),
        *("SpatialAveragePooling", "SpatialMaxPooling", "VolumetricAveragePooling", "VolumetricMaxPooling"),
        *("SoftMax", "LogSoftMax", "SpatialSoftMax", "SpatialLogSoftMax", "VolumetricSoftMax", "VolumetricLogSoftMax"),
        *("ReLU", "ClippedReLU", "Sigmoid", "Tanh", "SpatialCrossMapLRN"),
    }
)
_CUDNN_FIELDS = (
    *("mode", "algorithm", "iSize", "oSize", "pad", "stride", "fastest_mode", "fmode", "bdmode", "bwmode"),
    *("fwdAlgType", "bwdDataAlgType", "bwdFilterAlgType", "extraBuffer", "extraBufferSizeInBytes", "workspace_limit"),
    *("input_slice", "output_slice", "input_offset", "output_offset", "weight_offset", "autotunerHash", "ssm"),
)
# Marks several layers that together stand for one with weights, which keeps its weights' names when it is read back.
_STANDS_FOR = "standsFor"


def without_cudnn(layer: Object, *, matrix_input: bool) -> Object:
    """A new layer that computes the same. `matrix_input` promises an input of at most two dimensions."""
    name = layer.class_name.removeprefix("cudnn.")
    if name not in _RENAMED:
        raise LayerError("nn has no such layer")
    fields = {key: value for key, value in layer.fields.items() if key not in _CUDNN_FIELDS}
    try:
        return _equivalent(Object(f"nn.{name}", fields, class_version=layer.class_version), name, matrix_input)
    except (KeyError, AttributeError, TypeError, ValueError):
        raise LayerError("its fields are incomplete or do not agree") from None


def _equivalent(layer: Object, name: str, matrix_input: bool) -> Object:
    fields = layer.fields
    if name == "ReLU":
        fields.update(threshold=0, val=0)
    elif name == "ClippedReLU":
        layer.class_name = "nn.HardTanh"
        fields.update(min_val=0, max_val=fields.pop("ceiling"))
    elif name == "SpatialCrossMapLRN" and "K" in fields:
        fields["k"] = fields.pop("K")
    elif name == "SpatialAveragePooling":
        fields.update(divide=True, count_include_pad=True, ceil_mode=fields.get("ceil_mode", False))
        fields.update(padW=fields.get("padW", 0), padH=fields.get("padH", 0))
    elif name == "VolumetricMaxPooling":
        layer.class_version = 2  # nn turns ceil_mode off in an older record
        fields.update({key: fields.get(key, 0) for key in ("padT", "padW", "padH")})
        fields.setdefault("ceil_mode", False)
    elif name == "VolumetricAveragePooling":
        if fields.get("ceil_mode"):
            raise LayerError("nn's has no ceil mode")
        padding = [pad for dim, axis in enumerate("THW", 2) for pad in _padding(dim, 4, fields.pop(f"pad{axis}", 0))]
        return _sequential(*padding, layer) if padding else layer
    elif name in ("SoftMax", "LogSoftMax") and not matrix_input:
        return _over_each_sample(layer)
    elif name in ("VolumetricSoftMax", "VolumetricLogSoftMax"):
        rows = _layer(name.removeprefix("Volumetric"))
        shapes = {"inShape": np.zeros(2), "outShape": np.zeros(2)}
        bottle = _layer("Bottle", modules=[rows], nInputDim=2, nOutputDim=2, dimDelta=0, **shapes)
        there, back = (_layer("Transpose", permutations=[[1, 4]], numInputDims=4) for _ in range(2))
        return _sequential(there, bottle, back)
    elif name == "TemporalConvolution":
        return _temporal(layer) if "kH" in fields else layer  # without kH, it was made from nn's
    elif name.endswith("Convolution"):
        for axis in "HW" if name.startswith("Spatial") else "THW":
            fields.setdefault(f"pad{axis}", 0)
            if "Full" in name:
                fields.setdefault(f"adj{axis}", 0)
        if fields.get("groups", 1) != 1:
            return _grouped(layer, name)
    return layer


def _layer(name: str, **fields: Any) -> Object:
    state = {"output": empty_tensor(np.float32), "gradInput": empty_tensor(np.float32), "_type": "torch.FloatTensor"}
    return Object(f"nn.{name}", state | fields)


def _sequential(*layers: Object, **fields: Any) -> Object:
    return _layer("Sequential", modules=list(layers), **fields)


def _branches(*layers: Object) -> Object:
    return _layer("ConcatTable", modules=list(layers), output={})


def _longs(*values: int) -> Storage:
    return np.array(values, np.int64).view(Storage)


def _padding(dim: int, rank: int, size: int) -> list[Object]:
    return [
        _layer("Padding", dim=dim, nInputDim=rank, pad=pad, value=0, index=1, outputSize=_longs())
        for pad in ((-size, size) if size else ())
    ]


def _over_each_sample(softmax: Object) -> Object:
    """cudnn normalises over all of a sample, and takes input of 1 or 3 dimensions for a single sample."""
    rows = _sequential(
        # Put a dimension in front, and take it away again unless the input had 3 dimensions ...
        _layer("Replicate", nfeatures=1, dim=1),
        _layer("Squeeze", dim=1, numInputDims=3),
        # ... or 1. Now the first dimension always counts samples.
        _layer("Replicate", nfeatures=1, dim=1, ndim=1),
        _layer("Reshape", size=_longs(-1), batchsize=_longs(0, -1), nelement=-1, batchMode=True),
        softmax,
    )
    # A sum has the shape of its first term. Unlike a product with 0, this gives zeros for infinite input too.
    zeros = _layer("Threshold", threshold=math.inf, val=0, inplace=False)
    return _sequential(_branches(zeros, rows), _layer("CAddTable", gradInput={}))


def _temporal(layer: Object) -> Object:
    """cudnn's is a spatial convolution over time by features, and can pad."""
    fields = layer.fields
    original = _plain_fields(layer)
    padding = _padding(1, 2, fields.pop("padH", 0))
    fields.update(kW=fields.pop("kH"), dW=fields.pop("dH"), weight=layer.weight.reshape(len(layer.weight), -1))
    return _sequential(*padding, layer, **{_STANDS_FOR: original}) if padding else layer


def _grouped(layer: Object, name: str) -> Object:
    """One convolution for each group, on its share of the planes. The weights stay views of the original."""
    original = _plain_fields(layer)
    groups, rank = layer.fields.pop("groups"), 3 if name.startswith("Spatial") else 4
    inputs, outputs = layer.nInputPlane // groups, layer.nOutputPlane // groups
    shares = {key: np.split(layer[key], groups) for key in ("weight", "bias") if key in layer.fields}
    branches = []
    for group in range(groups):
        # Each needs scratch tensors of its own.
        fields = {
            key: empty_tensor(value.dtype) if isinstance(value, np.ndarray) else value
            for key, value in layer.fields.items()
        }
        fields.update({key: parts[group] for key, parts in shares.items()}, nInputPlane=inputs, nOutputPlane=outputs)
        planes = _layer("Narrow", dimension=-rank, index=group * inputs + 1, length=inputs)
        branches.append(_sequential(planes, Object(layer.class_name, fields)))
    join = _layer("JoinTable", dimension=1, nInputDims=rank, size=_longs(), gradInput={})
    return _sequential(_branches(*branches), join, **{_STANDS_FOR: original})


def _plain_fields(layer: Object) -> dict[str, Any]:
    numbers = {key: value for key, value in layer.fields.items() if type(value) in (int, float)}
    return {"name": layer.class_name.removeprefix("nn."), **numbers}


def restored(layer: Object) -> Object:
    """The cudnn layer that `layer` stands for, if its weights still lie side by side. Otherwise `layer`."""
    try:
        original = dict(layer.fields[_STANDS_FOR])
        *_, last = inside = sequence(layer.modules)
        parts = [branch.modules[1] for branch in inside[0].modules] if original.get("groups", 1) > 1 else [last]
        weights = {key: _joined([part[key] for part in parts]) for key in ("weight", "bias") if key in parts[0].fields}
        return Object(f"cudnn.{original.pop('name')}", original | weights)
    except (KeyError, AttributeError, IndexError, TypeError, ValueError):
        return layer


def _joined(parts: list[Array]) -> Array:
    first, storage = parts[0], storage_of(parts[0])
    if storage is None or not all(part.flags.c_contiguous and storage_of(part) is storage for part in parts):
        raise ValueError
    offsets = [(placement(part, storage) or (-1,))[0] for part in parts]
    if offsets != [offsets[0] + index * first.size for index in range(len(parts))]:
        raise ValueError
    return np.ndarray((len(first) * len(parts), *first.shape[1:]), first.dtype, storage, offsets[0] * first.itemsize)
