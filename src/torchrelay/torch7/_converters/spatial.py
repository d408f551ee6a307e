"""Converters of pooling, resizing and normalising layers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from torchrelay.formats.t7.values import Object
from torchrelay.torch7._layers import spatial as layers
from torchrelay.torch7._lua_layer import Fields
from torchrelay.weights.lua_nn.structure import LayerError


def _windows(lua: Fields, axes: str) -> tuple[Any, Any, Any]:
    return lua.window("k", axes), lua.window("d", axes), lua.window("pad", axes, 0)


def _with_last_window(pool: Any) -> nn.Module:
    """A window can start past the input only if the stride is longer than the kernel."""
    skips = any(stride > kernel for stride, kernel in zip(pool.stride, pool.kernel_size, strict=True))
    return layers.KeepLastWindow(pool) if pool.ceil_mode and skips and not any(pool.padding) else pool


def _max_pool(kind: Any, axes: str, lua: Fields) -> nn.Module:
    is_old_volume = lua.class_name == "nn.VolumetricMaxPooling" and lua.class_version < 2
    ceil_mode = lua.flag("ceil_mode") and not is_old_volume
    if id(lua.layer) in lua.builder.unpooled and axes == "HW":
        return layers.RecordingMaxPool(*_windows(lua, axes), ceil_mode)
    return _with_last_window(kind(*_windows(lua, axes), lua.window("dilation", axes, 1), ceil_mode=ceil_mode))


def _average_pool(kind: Any, axes: str, lua: Fields) -> nn.Module:
    kernel, stride, padding = _windows(lua, axes)
    is_cudnn = lua.class_name.startswith("cudnn.")
    count_padding = is_cudnn or lua.flag("count_include_pad", True)
    pool = _with_last_window(kind(kernel, stride, padding, lua.flag("ceil_mode"), count_padding))
    # The oldest spatial layers have no such field, and sum.
    divides = is_cudnn or lua.flag("divide", axes != "HW")
    return pool if divides else layers.ScaledPool(pool, factor=math.prod(kernel))


def _max_unpool(lua: Fields) -> nn.Module:
    is_known = isinstance(lua.pooling, Object) and id(lua.pooling) in lua.builder.network.keys
    pooling = lua.builder.module(lua.pooling) if is_known else None
    if not isinstance(pooling, layers.RecordingMaxPool):
        raise LayerError("the pooling layer that it undoes is not part of this network")
    return layers.MaxUnpool(pooling)


def _bilinear(lua: Fields) -> nn.Module:
    if "scale_factor" in lua.fields:
        return layers.Upsample(scale_factor=lua.integer("scale_factor"), mode="bilinear", align_corners=True)
    return layers.Upsample((lua.integer("oheight"), lua.integer("owidth")), mode="bilinear", align_corners=True)


def _padding(kind: Any, lua: Fields) -> nn.Module:
    return kind(lua.window("pad_", "lrtb"))


def _response_norm(lua: Fields) -> nn.Module:
    k = lua.number("K", lua.number("k", 1))  # early cudnn wrote it as a capital
    return layers.LocalResponseNorm(lua.integer("size"), lua.number("alpha"), lua.number("beta"), k)


CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    "nn.SpatialMaxPooling": partial(_max_pool, nn.MaxPool2d, "HW"),
    "nn.SpatialDilatedMaxPooling": partial(_max_pool, nn.MaxPool2d, "HW"),
    "nn.VolumetricMaxPooling": partial(_max_pool, nn.MaxPool3d, "THW"),
    "nn.SpatialAveragePooling": partial(_average_pool, nn.AvgPool2d, "HW"),
    "nn.VolumetricAveragePooling": partial(_average_pool, nn.AvgPool3d, "THW"),
    "nn.SpatialMaxUnpooling": _max_unpool,
    "nn.SpatialAdaptiveMaxPooling": lambda lua: nn.AdaptiveMaxPool2d(lua.window("", "HW")),
    "nn.SpatialAdaptiveAveragePooling": lambda lua: nn.AdaptiveAvgPool2d(lua.window("", "HW")),
    "nn.TemporalMaxPooling": lambda lua: layers.TemporalMaxPool(lua.integer("kW"), lua.integer("dW")),
    "nn.SpatialUpSamplingNearest": lambda lua: layers.Upsample(scale_factor=lua.integer("scale_factor")),
    "nn.SpatialUpSamplingBilinear": _bilinear,
    "nn.PixelShuffle": lambda lua: nn.PixelShuffle(lua.integer("upscaleFactor")),
    "nn.SpatialZeroPadding": partial(_padding, nn.ZeroPad2d),
    "nn.SpatialReflectionPadding": partial(_padding, nn.ReflectionPad2d),
    "nn.SpatialReplicationPadding": partial(_padding, nn.ReplicationPad2d),
    "nn.ShaveImage": lambda lua: nn.ZeroPad2d(-lua.integer("size")),
    "nn.SpatialCrossMapLRN": _response_norm,
    "nn.Normalize": lambda lua: layers.Normalize(lua.number("p"), lua.number("eps", 1e-10)),
    "nn.SpatialSubtractiveNormalization": lambda lua: layers.SubtractiveNormalization(*lua.children()),
    "nn.SpatialDivisiveNormalization": lambda lua: layers.DivisiveNormalization(*lua.children()),
    "nn.SpatialContrastiveNormalization": lambda lua: layers.ContrastiveNormalization(*lua.children()),
}
