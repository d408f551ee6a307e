"""Converters of layers with weights. Stock layers start on the meta device, which skips their random weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrelay.formats.t7.values import Object, placement
from torchrelay.torch7._layers import weighted as layers
from torchrelay.torch7._lua_layer import Fields
from torchrelay.weights.lua_nn.layout import own_tensors
from torchrelay.weights.lua_nn.structure import LayerError


def _linear(lua: Fields) -> nn.Module:
    outputs, inputs = lua.shape("weight")
    return lua.filled(nn.Linear(inputs, outputs, lua.has("bias"), device="meta"))


def _bilinear(lua: Fields) -> nn.Module:
    outputs, first, second = lua.shape("weight")
    return lua.filled(layers.Bilinear(first, second, outputs, lua.has("bias"), device="meta"))


def _convolution(kind: Any, axes: str, lua: Fields) -> nn.Module:
    first, second, *kernel = lua.shape("weight")
    groups = lua.integer("groups", 1)
    if "padding" in lua.fields:  # the oldest files have one number, which wins
        padding = (lua.integer("padding"),) * len(axes)
    else:
        padding = tuple(lua.integer(f"pad{axis}", lua.integer(f"p{axis}", 0)) for axis in axes)
    options = {"groups": groups, "bias": lua.has("bias"), "dilation": lua.window("dilation", axes, 1)}
    if "Full" in lua.class_name:
        channels = first, second * groups
        options["output_padding"] = lua.window("adj", axes, 0)
    else:
        channels = second * groups, first
    return lua.filled(kind(*channels, tuple(kernel), lua.window("d", axes, 1), padding, device="meta", **options))


def _temporal_convolution(lua: Fields) -> nn.Module:
    outputs, inputs, kernel = lua.shape("weight")
    # cudnn's is a spatial convolution whose height is time, unless `cudnn.convert` made it from nn's.
    is_spatial = lua.class_name.startswith("cudnn.") and "kH" in lua.fields
    stride, padding = (lua.integer("dH", 1), lua.integer("padH", 0)) if is_spatial else (lua.integer("dW", 1), 0)
    layer = layers.TemporalConvolution(inputs, outputs, kernel, stride, padding, bias=lua.has("bias"), device="meta")
    return lua.filled(layer)


def _convolution_map(lua: Fields) -> nn.Module:
    kernels, *size = lua.shape("weight")
    planes = lua.integer("nInputPlane"), lua.shape("bias")[0]
    layer = lua.filled(layers.ConvolutionMap(*planes, kernels, tuple(size), lua.window("d", "HW", 1)))
    if (layer.connections < 0).any() or (layer.connections >= torch.tensor(planes)).any():
        raise LayerError("its connTable names a plane that does not exist")
    return layer


def _lookup_table(lua: Fields) -> nn.Module:
    rows, width = lua.shape("weight")
    padding = lua.integer("paddingValue", 0)
    layer = layers.LookupTable(
        rows,
        width,
        padding - 1 if 0 < padding <= rows else None,
        lua.number("maxNorm", None),
        float(lua.number("normType", 2)),
        lua.flag("shouldScaleGradByFreq"),
        _weight=torch.empty(rows, width, device="meta"),
    )
    return lua.filled(layer)


def _batch_norm(kind: Any, lua: Fields) -> nn.Module:
    (features,) = lua.shape("running_mean")
    layer = kind(features, lua.number("eps", 1e-5), lua.number("momentum", 0.1), lua.has("weight"), device="meta")
    return lua.filled(layer)


def _instance_norm(lua: Fields) -> nn.Module:
    eps, affine = lua.number("eps", 1e-5), lua.has("weight")
    return lua.filled(nn.InstanceNorm2d(lua.integer("nOutput"), eps, affine=affine, device="meta"))


def _prelu(lua: Fields) -> nn.Module:
    (slopes,) = lua.shape("weight")
    return lua.filled((layers.PReLU if slopes > 1 else nn.PReLU)(slopes, device="meta"))


def _subsampling(lua: Fields) -> nn.Module:
    return lua.filled(layers.SubSampling(lua.shape("weight")[0], lua.window("k", "HW"), lua.window("d", "HW", 1)))


def _weight_norm(lua: Fields) -> nn.Module:
    child = lua.lua_child()
    shape = lua.sizes("weightSize") if "weightSize" in lua.fields else np.shape(lua.weight)
    if math.prod(shape) != math.prod(lua.shape("v")):
        raise LayerError("its v does not have as many elements as its weightSize")
    # The file leaves the child's weight out. A stand-in shows how PyTorch arranges it.
    weight = np.zeros(shape, np.float32)
    whole = Object(child.class_name, {**child.fields, "weight": weight})
    arranged = own_tensors(whole)["weight"]
    offset, strides = placement(arranged, weight) or (0, ())
    module = lua.builder.convert(whole)
    lua.builder.network.problems.pop(id(child), None)
    arrangement = layers.Arrangement(arranged.shape, strides, offset)
    return lua.filled(layers.WeightNorm(module, shape=shape, dim=lua.position("outputDim", 1), arrangement=arrangement))


CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    "nn.Linear": _linear,
    "nn.LinearNoBias": _linear,
    "nn.Bilinear": _bilinear,
    "nn.SpatialConvolution": partial(_convolution, nn.Conv2d, "HW"),
    "nn.SpatialConvolutionMM": partial(_convolution, nn.Conv2d, "HW"),
    "nn.SpatialDilatedConvolution": partial(_convolution, nn.Conv2d, "HW"),
    "nn.SpatialFullConvolution": partial(_convolution, nn.ConvTranspose2d, "HW"),
    "nn.SpatialConvolutionMap": _convolution_map,
    "nn.VolumetricConvolution": partial(_convolution, nn.Conv3d, "THW"),
    "nn.VolumetricDilatedConvolution": partial(_convolution, nn.Conv3d, "THW"),
    "nn.VolumetricFullConvolution": partial(_convolution, nn.ConvTranspose3d, "THW"),
    "nn.TemporalConvolution": _temporal_convolution,
    "nn.LookupTable": _lookup_table,
    "nn.BatchNormalization": partial(_batch_norm, nn.BatchNorm1d),
    "nn.SpatialBatchNormalization": partial(_batch_norm, nn.BatchNorm2d),
    "nn.VolumetricBatchNormalization": partial(_batch_norm, nn.BatchNorm3d),
    "nn.InstanceNormalization": _instance_norm,
    "nn.PReLU": _prelu,
    "nn.Mul": lambda lua: lua.filled(layers.Scale(lua.shape("weight"))),
    "nn.CMul": lambda lua: lua.filled(layers.Scale(lua.shape("weight"))),
    "nn.Add": lambda lua: lua.filled(layers.Shift(lua.shape("bias"))),
    "nn.CAdd": lambda lua: lua.filled(layers.Shift(lua.shape("bias"))),
    "nn.SpatialSubSampling": _subsampling,
    "nn.WeightNorm": _weight_norm,
}
