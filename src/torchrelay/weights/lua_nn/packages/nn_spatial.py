"""nn's pooling, resizing and normalising layers."""

import math
from functools import partial

import numpy as np

from torchrelay.formats.t7.values import Object
from torchrelay.weights.lua_nn.blueprint import Blueprint, Constructor, nn, ours
from torchrelay.weights.lua_nn.layer import Layer, Spec, Table, in_fields
from torchrelay.weights.lua_nn.structure import LayerError


def _pool(kind: Constructor, axes: str, lua: Layer, ceil_mode: bool, **options: object) -> Blueprint:
    kernel, stride, padding = lua.window("k", axes), lua.window("d", axes), lua.window("pad", axes, 0)
    pool = kind(kernel, stride, padding, ceil_mode=ceil_mode, **options)
    # A window can start past the input only if the stride is longer than the kernel.
    skips = any(step > size for step, size in zip(stride, kernel, strict=True))
    return ours.KeepLastWindow(pool) if ceil_mode and skips and not any(padding) else pool


def _max_pool(kind: Constructor, axes: str, lua: Layer) -> Blueprint:
    is_old_volume = lua.class_name == "nn.VolumetricMaxPooling" and lua.source.class_version < 2
    ceil_mode = lua.flag("ceil_mode") and not is_old_volume
    if lua.is_linked and axes == "HW":
        return ours.RecordingMaxPool(
            lua.window("k", axes), lua.window("d", axes), lua.window("pad", axes, 0), ceil_mode
        )
    return _pool(kind, axes, lua, ceil_mode, dilation=lua.window("dilation", axes, 1))


def _average_pool(kind: Constructor, axes: str, lua: Layer) -> Blueprint:
    is_cudnn = lua.class_name.startswith("cudnn.")
    count_padding = is_cudnn or lua.flag("count_include_pad", True)
    pool = _pool(kind, axes, lua, lua.flag("ceil_mode"), count_include_pad=count_padding)
    # The oldest spatial layers have no such field, and sum.
    divides = is_cudnn or lua.flag("divide", axes != "HW")
    return pool if divides else ours.ScaledPool(pool, factor=math.prod(lua.window("k", axes)))


def _max_unpool(lua: Layer) -> Blueprint:
    if lua.linked is None:
        raise LayerError("the pooling layer that it undoes is not part of this network")
    return ours.MaxUnpool(lua.linked)


def _bilinear(lua: Layer) -> Blueprint:
    if "scale_factor" in lua.fields:
        return ours.Upsample(scale_factor=lua.integer("scale_factor"), mode="bilinear", align_corners=True)
    return ours.Upsample((lua.integer("oheight"), lua.integer("owidth")), mode="bilinear", align_corners=True)


def _response_norm(lua: Layer) -> Blueprint:
    k = lua.number("K", lua.number("k", 1))  # early cudnn wrote it as a capital
    return ours.LocalResponseNorm(lua.integer("size"), lua.number("alpha"), lua.number("beta"), k)


def _reset_coverage(layer: Object) -> None:
    layer.coef = np.zeros((1, 1, 1), np.float32)


LAYERS: Table = {
    "nn.SpatialMaxPooling nn.SpatialDilatedMaxPooling": Spec(partial(_max_pool, nn.MaxPool2d, "HW"), scratch="indices"),
    "nn.VolumetricMaxPooling": Spec(partial(_max_pool, nn.MaxPool3d, "THW"), scratch="indices"),
    "nn.VolumetricDilatedMaxPooling nn.VolumetricMaxUnpooling": Spec(scratch="indices"),
    "nn.SpatialAveragePooling": Spec(partial(_average_pool, nn.AvgPool2d, "HW")),
    "nn.VolumetricAveragePooling": Spec(partial(_average_pool, nn.AvgPool3d, "THW")),
    "nn.SpatialMaxUnpooling": Spec(_max_unpool, children=in_fields(), link="pooling", scratch="indices"),
    "nn.SpatialAdaptiveMaxPooling": Spec(lambda lua: nn.AdaptiveMaxPool2d(lua.window("", "HW")), scratch="indices"),
    "nn.SpatialAdaptiveAveragePooling": Spec(lambda lua: nn.AdaptiveAvgPool2d(lua.window("", "HW"))),
    "nn.TemporalMaxPooling": Spec(
        lambda lua: ours.TemporalMaxPool(lua.integer("kW"), lua.integer("dW")), scratch="indices"
    ),
    "nn.SpatialUpSamplingNearest": Spec(lambda lua: ours.Upsample(scale_factor=lua.integer("scale_factor"))),
    "nn.SpatialUpSamplingBilinear": Spec(_bilinear, scratch="_input"),
    "nn.PixelShuffle": Spec(
        lambda lua: nn.PixelShuffle(lua.integer("upscaleFactor")),
        scratch="_intermediateShape _outShape _shuffleIn _shuffleOut",
    ),
    "nn.SpatialZeroPadding": Spec(lambda lua: nn.ZeroPad2d(lua.window("pad_", "lrtb"))),
    "nn.SpatialReflectionPadding": Spec(lambda lua: nn.ReflectionPad2d(lua.window("pad_", "lrtb"))),
    "nn.SpatialReplicationPadding": Spec(lambda lua: nn.ReplicationPad2d(lua.window("pad_", "lrtb"))),
    "nn.ShaveImage": Spec(lambda lua: nn.ZeroPad2d(-lua.integer("size"))),
    "nn.SpatialCrossMapLRN": Spec(_response_norm, scratch="scale paddedRatio accumRatio"),
    "nn.Normalize": Spec(
        lambda lua: ours.Normalize(lua.number("p"), lua.number("eps", 1e-10)),
        scratch="_output _indices _gradInput buffer buffer2 norm normp cross",
    ),
    "nn.SpatialSubtractiveNormalization": Spec(
        lambda lua: ours.SubtractiveNormalization(*lua.inside),
        children=in_fields("meanestimator"),
        scratch="_inpsz ones _coef localsums adjustedsums",
        constants="kernel coef",
        finish=_reset_coverage,
    ),
    "nn.SpatialDivisiveNormalization": Spec(
        lambda lua: ours.DivisiveNormalization(*lua.inside),
        children=in_fields("meanestimator", "stdestimator", "thresholder"),
        scratch="coef ones _coef localstds adjustedstds thresholdedstds",
        constants="kernel",
    ),
    "nn.SpatialContrastiveNormalization": Spec(
        lambda lua: ours.ContrastiveNormalization(*lua.inside), children=in_fields("normalizer"), constants="kernel"
    ),
}
