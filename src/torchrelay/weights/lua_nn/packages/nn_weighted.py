"""nn's layers with weights. Most of their tensors stay views of the file."""

import math
from functools import partial

import numpy as np

from torchrelay.formats.t7.values import Object, empty_tensor, is_tensor, placement
from torchrelay.weights.lua_nn.blueprint import Blueprint, Constructor, Reference, nn, ours
from torchrelay.weights.lua_nn.layer import (
    Child,
    Computed,
    Layer,
    Spec,
    Table,
    Tensors,
    held_layers,
    in_fields,
    stored_tensors,
)
from torchrelay.weights.lua_nn.structure import LayerError, unwrapped

_CONVOLUTION_SCRATCH = "finput fgradInput _input"


def _linear(lua: Layer) -> Blueprint:
    outputs, inputs = lua.shape("weight")
    return nn.Linear(inputs, outputs, "bias" in lua.tensors)


def _linear_tensors(lua: Layer) -> Tensors:
    tensors = stored_tensors(lua)
    if "weight" in tensors and "fullWeight" in lua.fields:  # OpenNMT's vocabulary sampling leaves only some rows
        return {"weight": lua.tensor("fullWeight"), "bias": lua.tensor("fullBias")}
    return tensors


def _undo_sampling(layer: Object) -> None:
    fields = layer.fields
    if "fullWeight" in fields:
        fields.update(weight=fields.pop("fullWeight"), bias=fields.pop("fullBias", None), rowIndices=None)


def _bilinear(lua: Layer) -> Blueprint:
    outputs, first, second = lua.shape("weight")
    return ours.Bilinear(first, second, outputs, "bias" in lua.tensors)


def _convolution(kind: Constructor, axes: str, lua: Layer) -> Blueprint:
    first, second, *kernel = lua.shape("weight")
    groups = lua.integer("groups", 1)
    if "padding" in lua.fields:  # the oldest files have one number, which wins
        padding = (lua.integer("padding"),) * len(axes)
    else:
        padding = tuple(lua.integer(f"pad{axis}", lua.integer(f"p{axis}", 0)) for axis in axes)
    options = {"groups": groups, "bias": "bias" in lua.tensors, "dilation": lua.window("dilation", axes, 1)}
    if "Full" in lua.class_name:
        channels = first, second * groups
        options["output_padding"] = lua.window("adj", axes, 0)
    else:
        channels = second * groups, first
    return kind(*channels, tuple(kernel), lua.window("d", axes, 1), padding, **options)


def _convolution_tensors(axes: str, lua: Layer) -> Tensors:
    tensors = stored_tensors(lua)
    weight = tensors.get("weight")
    if weight is not None and weight.ndim == 2:
        tensors["weight"] = weight.reshape(len(weight), -1, *lua.window("k", axes))
    elif weight is not None and lua.class_name.endswith("VolumetricFullConvolution") and "adjW" not in lua.fields:
        tensors["weight"] = weight.swapaxes(0, 1)  # before `adj` was added, the output planes came first
    return tensors


def _add_strides(layer: Object) -> None:
    """A layer from before strides, which today's nn cannot run without them."""
    if layer.class_name == "nn.SpatialConvolutionMM" and "dW" not in layer.fields:
        layer.fields.update(dW=1, dH=1, padW=layer.fields.get("padW", 0), padH=layer.fields.get("padH", 0))


def _convolution_spec(kind: Constructor, axes: str) -> Spec:
    convert, tensors = partial(_convolution, kind, axes), partial(_convolution_tensors, axes)
    return Spec(convert, tensors, scratch=_CONVOLUTION_SCRATCH, finish=_add_strides)


def _temporal_convolution(lua: Layer) -> Blueprint:
    outputs, inputs, kernel = lua.shape("weight")
    # cudnn's is a spatial convolution whose height is time, unless `cudnn.convert` made it from nn's.
    is_spatial = lua.class_name.startswith("cudnn.") and "kH" in lua.fields
    stride, padding = (lua.integer("dH", 1), lua.integer("padH", 0)) if is_spatial else (lua.integer("dW", 1), 0)
    return ours.TemporalConvolution(inputs, outputs, kernel, stride, padding, bias="bias" in lua.tensors)


def _temporal_tensors(lua: Layer) -> Tensors:
    tensors = stored_tensors(lua)
    if (weight := tensors.get("weight")) is not None:
        tensors["weight"] = weight.reshape(len(weight), -1, lua.integer("inputFrameSize")).swapaxes(1, 2)
    return tensors


def _convolution_map(lua: Layer) -> Blueprint:
    kernels, *size = lua.shape("weight")
    planes = lua.integer("nInputPlane"), lua.shape("bias")[0]
    if (lua.tensors["connections"] < 0).any() or (lua.tensors["connections"] >= planes).any():
        raise LayerError("its connTable names a plane that does not exist")
    return ours.ConvolutionMap(*planes, kernels, tuple(size), lua.window("d", "HW", 1))


def _map_tensors(lua: Layer) -> Tensors:
    with np.errstate(invalid="ignore"):
        return stored_tensors(lua) | {"connections": lua.tensor("connTable").astype(np.int64) - 1}


def lookup_table(kind: Constructor, lua: Layer) -> Blueprint:
    rows, width = lua.shape("weight")
    padding = lua.integer("paddingValue", 0)
    norm = lua.number("maxNorm", None), float(lua.number("normType", 2))
    # Given a weight, an embedding draws none; drawing on the meta device would import torch's compiler.
    return kind(
        rows,
        width,
        padding - 1 if 0 < padding <= rows else None,
        *norm,
        lua.flag("shouldScaleGradByFreq"),
        _weight=lua.tensors["weight"],
    )


def _long_indices(layer: Object) -> None:
    """On an old GPU they were floats, which the CPU refuses."""
    if is_tensor(layer.fields.get("_input")):
        layer._input = empty_tensor(np.int64)


def _batch_norm(kind: Constructor, lua: Layer) -> Blueprint:
    (features,) = lua.shape("running_mean")
    norm = kind(features, lua.number("eps", 1e-5), lua.number("momentum", 0.1), "weight" in lua.tensors)
    return ours.hooked(norm, before=[Reference("add_batch")])  # which, unlike a subclass, leaves it a stock layer


def _batch_norm_tensors(lua: Layer) -> Tensors:
    tensors = stored_tensors(lua)
    if "running_mean" not in tensors:
        return tensors
    if "running_var" not in tensors:
        with np.errstate(all="ignore"):  # the oldest layers kept 1 / sqrt(var + eps)
            variance = lua.tensor("running_std").astype(np.float64) ** -2 - lua.number("eps", 1e-5)
        tensors["running_var"] = variance.astype(tensors["running_mean"].dtype)
    return tensors | {"num_batches_tracked": np.zeros((), np.int64)}


def _batch_norm_spec(kind: Constructor) -> Spec:
    scratch = "save_mean save_std _input buffer buffer2 centered std normalized"
    return Spec(partial(_batch_norm, kind), _batch_norm_tensors, scratch=scratch)


def _instance_norm(lua: Layer) -> Blueprint:
    return nn.InstanceNorm2d(lua.integer("nOutput"), lua.number("eps", 1e-5), affine="weight" in lua.tensors)


def _prelu(lua: Layer) -> Blueprint:
    (slopes,) = lua.shape("weight")
    return ours.PReLU(slopes) if slopes > 1 else nn.PReLU(slopes)


def _subsampling(lua: Layer) -> Blueprint:
    return ours.SubSampling(lua.shape("weight")[0], lua.window("k", "HW"), lua.window("d", "HW", 1))


def _subsampling_tensors(lua: Layer) -> Tensors:
    """Early layers had a weight for each place in the window. Torch7 reads only the first, one for each plane."""
    return stored_tensors(lua) | {"weight": lua.tensor("weight").reshape(-1)[: lua.tensor("bias").size]}


def _row_convolution(lua: Layer) -> Blueprint:
    features, _, kernel = lua.shape("weight")
    kind = nn.Conv1d if lua.flag("featFirst") else ours.TemporalConvolution
    return kind(features, features, kernel, lua.integer("dW", 1), groups=features, bias="bias" in lua.tensors)


def _normed_shape(lua: Layer) -> tuple[int, ...]:
    shape = lua.sizes("weightSize") if "weightSize" in lua.fields else lua.tensor("weight").shape
    if math.prod(shape) != lua.tensor("v").size:
        raise LayerError("its v does not have as many elements as its weightSize")
    return shape


def _normed_layer(lua: Layer) -> list[Child]:
    """The file leaves the child's weight out. A stand-in shows how PyTorch arranges it."""
    name, key, child = held_layers(lua)[0]
    if not isinstance(child, Object):
        raise LayerError(f"its {key} is not a layer")
    child = unwrapped(child)[0]
    lua.copies.reserve(lua.tensor("v").size)
    fields = child.fields | {"weight": Computed(_normed_shape(lua), np.uint8)}
    return [Child(name, key, Object(child.class_name, fields, class_version=child.class_version))]


def _weight_norm(lua: Layer) -> Blueprint:
    arranged = lua.child.tensors.get("weight", lua.child["weight"])
    offset, strides = placement(arranged, lua.child["weight"]) or (0, ())
    arrangement = ours.Arrangement(arranged.shape, strides, offset)
    return ours.WeightNorm(
        lua.child, shape=_normed_shape(lua), dim=lua.position("outputDim", 1), arrangement=arrangement
    )


def _own_weight_buffer(layer: Object) -> None:
    """It computes its weight in `gradV`, which may be a view of all the gradients."""
    if is_tensor(layer.fields.get("v")):
        layer.gradV = np.zeros(layer.v.shape, np.float32)


LOOKUP_TABLE = Spec(
    partial(lookup_table, ours.LookupTable), scratch="_count _input _sorted _indices", finish=_long_indices
)

LAYERS: Table = {
    "nn.Linear nn.LinearNoBias": Spec(
        _linear, _linear_tensors, scratch="addBuffer", constants="rowIndices", finish=_undo_sampling
    ),
    "nn.Bilinear": Spec(_bilinear, scratch="buff1 buff2"),
    "nn.SpatialConvolution nn.SpatialConvolutionMM nn.SpatialDilatedConvolution": _convolution_spec(nn.Conv2d, "HW"),
    "nn.SpatialFullConvolution": _convolution_spec(nn.ConvTranspose2d, "HW"),
    "nn.VolumetricConvolution nn.VolumetricDilatedConvolution": _convolution_spec(nn.Conv3d, "THW"),
    "nn.VolumetricFullConvolution": _convolution_spec(nn.ConvTranspose3d, "THW"),
    "nn.SpatialConvolutionMap": Spec(_convolution_map, _map_tensors),
    "nn.SpatialConvolutionLocal nn.SpatialDepthWiseConvolution": Spec(scratch=_CONVOLUTION_SCRATCH),
    "nn.TemporalConvolution": Spec(
        _temporal_convolution, _temporal_tensors, scratch=f"{_CONVOLUTION_SCRATCH} buffer _output"
    ),
    # Torch7 reuses its transposed `output`. With as many frames as features, emptying that changes the results.
    "nn.TemporalRowConvolution": Spec(_row_convolution, constants="output gradInput finput fgradInput"),
    "nn.LookupTable": LOOKUP_TABLE,
    "nn.BatchNormalization": _batch_norm_spec(nn.BatchNorm1d),
    "nn.SpatialBatchNormalization": _batch_norm_spec(nn.BatchNorm2d),
    "nn.VolumetricBatchNormalization": _batch_norm_spec(nn.BatchNorm3d),
    "nn.InstanceNormalization": Spec(
        _instance_norm,
        lambda lua: {name: array for name, array in stored_tensors(lua).items() if name in ("weight", "bias")},
        children=in_fields(),
        constants="bn",
    ),
    "nn.PReLU": Spec(_prelu, scratch="gradWeightBuf gradWeightBuf2"),
    "nn.Mul nn.CMul": Spec(
        lambda lua: ours.Scale(lua.shape("weight")),
        scratch="_input _output _weight _gradWeight _expand _repeat _sum _gradInput",
    ),
    "nn.Add": Spec(lambda lua: ours.Shift(lua.shape("bias")), constants="_ones"),
    "nn.CAdd": Spec(lambda lua: ours.Shift(lua.shape("bias")), scratch="_gradBias _expand _output _bias _repeat"),
    "nn.SpatialSubSampling": Spec(_subsampling, _subsampling_tensors),
    "nn.WeightNorm": Spec(
        _weight_norm,
        lambda lua: {"g": lua.tensor("g").reshape(-1), "v": lua.tensor("v")},
        children=_normed_layer,
        scratch="gradG",
        constants="modules weight bias _norm _scale",
        finish=_own_weight_buffer,
    ),
    "nn.Cosine": Spec(scratch="_input _weight _sum _inputNorm _weightNorm"),
    "nn.Euclidean": Spec(scratch="_input _output _weight _div _sum _expand _expand2 _expand3 _repeat _repeat2"),
}
