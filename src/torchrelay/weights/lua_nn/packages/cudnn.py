"""cudnn's feed-forward layers, and what computes the same from the layers of `nn` alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from torchrelay.formats.t7.values import Object, empty_tensor
from torchrelay.weights.lua_nn.assemble import bottle, combine, join, longs, lua_layer, sequential
from torchrelay.weights.lua_nn.blueprint import nn
from torchrelay.weights.lua_nn.layer import Spec, Table, by_class, in_fields
from torchrelay.weights.lua_nn.packages import nn_pointwise, nn_spatial, nn_weighted
from torchrelay.weights.lua_nn.stands_for import marked
from torchrelay.weights.lua_nn.structure import LayerError

_CUDNN_FIELDS = (
    *("mode", "algorithm", "iSize", "oSize", "pad", "stride", "fastest_mode", "fmode", "bdmode", "bwmode"),
    *("fwdAlgType", "bwdDataAlgType", "bwdFilterAlgType", "extraBuffer", "extraBufferSizeInBytes", "workspace_limit"),
    *("input_slice", "output_slice", "input_offset", "output_offset", "weight_offset", "autotunerHash", "ssm"),
)
_NN = dict(by_class(nn_pointwise.LAYERS | nn_spatial.LAYERS | nn_weighted.LAYERS))


def _entry(spec: Spec, adapt: Callable[[Object], Object | None] | None = None, *, on_matrices: bool = True) -> Spec:
    """For a CPU, the layer is renamed to `nn.X`. `adapt` then changes it, or returns what replaces it."""

    def for_cpu(layer: Object, follows_linear: bool) -> Object:
        fields = {key: value for key, value in layer.fields.items() if key not in _CUDNN_FIELDS}
        renamed = Object(layer.class_name.removeprefix("cud"), fields, class_version=layer.class_version)
        adapted = adapt(renamed) if adapt and (on_matrices or not follows_linear) else None
        return renamed if adapted is None else adapted

    return replace(spec, for_cpu=for_cpu, constants=" ".join([spec.constants, *_CUDNN_FIELDS]))


def _like_nn(names: str, adapt: Callable[[Object], Object | None] | None = None) -> Table:
    return {f"cudnn.{name}": _entry(_NN[f"nn.{name}"], adapt) for name in names.split()}


def _clipped(layer: Object) -> None:
    layer.class_name = "nn.HardTanh"
    layer.fields.update(min_val=0, max_val=layer.fields.pop("ceiling"))


def _response_norm(layer: Object) -> None:
    if "K" in layer.fields:
        layer.k = layer.fields.pop("K")


def _average_pool(layer: Object) -> None:
    fields = layer.fields
    fields.update(divide=True, count_include_pad=True, ceil_mode=fields.get("ceil_mode", False))
    fields.update(padW=fields.get("padW", 0), padH=fields.get("padH", 0))


def _volume_max_pool(layer: Object) -> None:
    layer.class_version = 2  # nn turns ceil_mode off in an older record
    layer.fields.update({key: layer.fields.get(key, 0) for key in ("padT", "padW", "padH")})
    layer.fields.setdefault("ceil_mode", False)


def _volume_average_pool(layer: Object) -> Object:
    if layer.fields.get("ceil_mode"):
        raise LayerError("nn's has no ceil mode")
    padding = [pad for dim, axis in enumerate("THW", 2) for pad in _padding(dim, 4, layer.fields.pop(f"pad{axis}", 0))]
    return sequential(*padding, layer) if padding else layer


def _padding(dim: int, rank: int, size: int) -> list[Object]:
    return [
        lua_layer("Padding", dim=dim, nInputDim=rank, pad=pad, value=0, index=1, outputSize=longs())
        for pad in ((-size, size) if size else ())
    ]


def _over_each_sample(softmax: Object) -> Object:
    """cudnn normalises over all of a sample, and takes input of 1 or 3 dimensions for a single sample."""
    rows = sequential(
        # Put a dimension in front, and take it away again unless the input had 3 dimensions ...
        lua_layer("Replicate", nfeatures=1, dim=1),
        lua_layer("Squeeze", dim=1, numInputDims=3),
        # ... or 1. Now the first dimension always counts samples.
        lua_layer("Replicate", nfeatures=1, dim=1, ndim=1),
        lua_layer("Reshape", size=longs(-1), batchsize=longs(0, -1), nelement=-1, batchMode=True),
        softmax,
    )
    # A sum has the shape of its first term. Unlike a product with 0, this gives zeros for infinite input too.
    return combine("CAddTable", lua_layer("Threshold", threshold=math.inf, val=0, inplace=False), rows)


def _over_channels(softmax: Object) -> Object:
    there, back = (lua_layer("Transpose", permutations=[[1, 4]], numInputDims=4) for _ in range(2))
    return sequential(there, bottle(lua_layer(softmax.class_name.removeprefix("nn.Volumetric"))), back)


def _temporal(layer: Object) -> Object:
    """cudnn's is a spatial convolution over time by features, and can pad. Without kH, it was made from nn's."""
    fields, original = layer.fields, dict(layer.fields)
    if "kH" not in fields:
        return layer
    padding = _padding(1, 2, fields.pop("padH", 0))
    fields.update(kW=fields.pop("kH"), dW=fields.pop("dH"), weight=layer.weight.reshape(len(layer.weight), -1))
    return marked(sequential(*padding, layer), "TemporalConvolution", original) if padding else layer


def _convolution(layer: Object) -> Object:
    """With groups, one convolution for each, on its share of the planes. The weights stay views of the original."""
    name = layer.class_name.removeprefix("nn.")
    axes = "HW" if name.startswith("Spatial") else "THW"
    for axis in axes:
        layer.fields.setdefault(f"pad{axis}", 0)
        if "Full" in name:
            layer.fields.setdefault(f"adj{axis}", 0)
    if layer.fields.get("groups", 1) == 1:
        return layer
    original = dict(layer.fields)
    groups, rank = layer.fields.pop("groups"), len(axes) + 1
    inputs, outputs = layer.nInputPlane // groups, layer.nOutputPlane // groups
    shares = {key: np.split(layer[key], groups) for key in ("weight", "bias") if key in layer.fields}
    parts = []
    for group in range(groups):
        # Each needs scratch tensors of its own.
        fields = {
            key: empty_tensor(value.dtype) if isinstance(value, np.ndarray) else value
            for key, value in layer.fields.items()
        }
        fields.update({key: share[group] for key, share in shares.items()}, nInputPlane=inputs, nOutputPlane=outputs)
        planes = lua_layer("Narrow", dimension=-rank, index=group * inputs + 1, length=inputs)
        parts.append(sequential(planes, Object(layer.class_name, fields)))
    return marked(join(*parts, dimension=1, rank=rank), name, original)


def _softmax(*, log: bool) -> Spec:
    return _entry(Spec(partial(nn_pointwise.softmax, log=log, whole_sample=True)), _over_each_sample, on_matrices=False)


LAYERS: Table = {
    **_like_nn("BatchNormalization SpatialBatchNormalization VolumetricBatchNormalization"),
    **_like_nn("Sigmoid Tanh SpatialSoftMax SpatialLogSoftMax SpatialMaxPooling"),
    **_like_nn("SpatialConvolution SpatialDilatedConvolution SpatialFullConvolution", _convolution),
    **_like_nn("VolumetricConvolution VolumetricDilatedConvolution VolumetricFullConvolution", _convolution),
    **_like_nn("TemporalConvolution", _temporal),
    **_like_nn("SpatialAveragePooling", _average_pool),
    **_like_nn("VolumetricAveragePooling", _volume_average_pool),
    **_like_nn("VolumetricMaxPooling", _volume_max_pool),
    **_like_nn("SpatialCrossMapLRN", _response_norm),
    **_like_nn("ReLU", lambda layer: layer.fields.update(threshold=0, val=0)),
    "cudnn.ClippedReLU": _entry(Spec(lambda lua: nn.Hardtanh(0, lua.number("ceiling"))), _clipped),
    "cudnn.SoftMax": _softmax(log=False),
    "cudnn.LogSoftMax": _softmax(log=True),
    "cudnn.VolumetricSoftMax": _entry(Spec(lambda lua: nn.Softmax(dim=-4), children=in_fields()), _over_channels),
    "cudnn.VolumetricLogSoftMax": _entry(Spec(lambda lua: nn.LogSoftmax(dim=-4), children=in_fields()), _over_channels),
}
