"""Converters of layers that keep the shape of their input. None works in place: see `_overwrites`."""

from collections.abc import Callable
from functools import partial

from torch import nn

from torchrelay.formats.t7.values import is_tensor
from torchrelay.torch7._layers import pointwise as layers
from torchrelay.torch7._lua_layer import Fields


def _threshold(lua: Fields) -> nn.Module:
    threshold, value = lua.number("threshold", 0), lua.number("val", 0)
    return nn.ReLU() if threshold == value == 0 else nn.Threshold(threshold, value)


def _hard_tanh(lua: Fields) -> nn.Module:
    return nn.Hardtanh(lua.number("min_val", -1), lua.number("max_val", 1))


def _softmax(lua: Fields, *, log: bool = False, whole_sample: bool = False) -> nn.Module:
    if id(lua.layer) in lua.builder.matrix_takers:
        return nn.LogSoftmax(dim=-1) if log else nn.Softmax(dim=-1)
    return layers.Softmax(log=log, whole_sample=whole_sample)


def _dropout(lua: Fields) -> nn.Module:
    rescale, always = lua.flag("v2"), lua.flag("stochastic_inference")
    if rescale and not always:
        return nn.Dropout(lua.number("p"))
    return layers.Dropout(lua.number("p"), rescale=rescale, always=always)


def _channel_dropout(dims: int, lua: Fields) -> nn.Module:
    return layers.Dropout(lua.number("p"), shared_dims=dims, always=lua.flag("stochastic_inference"))


def _add_constant(lua: Fields) -> nn.Module:
    if is_tensor(lua.constant_scalar):
        return layers.AddConstant(tuple(map(float, lua.constant_scalar.reshape(-1))))
    return layers.AddConstant(lua.number("constant_scalar"))


def _gradient_reversal(lua: Fields) -> nn.Module:
    return layers.GradientReversal(lua.number("lambda", 1) if lua.class_version >= 2 else 1)


def _total_variation(lua: Fields) -> nn.Module:
    strength = lua.number("strength", 0)
    return layers.TotalVariation(strength) if strength else nn.Identity()


CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    "nn.Threshold": _threshold,
    "nn.ReLU": _threshold,
    "nn.ReLU6": lambda lua: nn.ReLU6(),
    "cudnn.ClippedReLU": lambda lua: nn.Hardtanh(0, lua.number("ceiling")),
    "nn.LeakyReLU": lambda lua: nn.LeakyReLU(lua.number("negval", 0.01)),
    "nn.ELU": lambda lua: nn.ELU(lua.number("alpha", 1)),
    "nn.RReLU": lambda lua: nn.RReLU(lua.number("lower"), lua.number("upper")),
    "nn.HardTanh": _hard_tanh,
    "nn.Clamp": _hard_tanh,
    "nn.SoftPlus": lambda lua: nn.Softplus(lua.number("beta", 1), lua.number("threshold", 20)),
    "nn.SoftShrink": lambda lua: nn.Softshrink(lua.number("lambda", 0.5)),
    "nn.HardShrink": lambda lua: nn.Hardshrink(lua.number("lambda", 0.5)),
    "nn.TanhShrink": lambda lua: nn.Tanhshrink(),
    "nn.Tanh": lambda lua: nn.Tanh(),
    "nn.Sigmoid": lambda lua: nn.Sigmoid(),
    "nn.LogSigmoid": lambda lua: nn.LogSigmoid(),
    "nn.SoftSign": lambda lua: nn.Softsign(),
    "nn.Abs": lambda lua: layers.Abs(),
    "nn.Square": lambda lua: layers.Power(2),
    "nn.Power": lambda lua: layers.Power(lua.number("pow")),
    "nn.Sqrt": lambda lua: layers.Sqrt(),
    "nn.Exp": lambda lua: layers.Exp(),
    "nn.Log": lambda lua: layers.Log(),
    "nn.AddConstant": _add_constant,
    "nn.MulConstant": lambda lua: layers.MulConstant(lua.number("constant_scalar")),
    "nn.SoftMax": _softmax,
    "nn.LogSoftMax": partial(_softmax, log=True),
    "nn.SoftMin": lambda lua: layers.Softmax(negate=True),
    "nn.SpatialSoftMax": _softmax,
    "nn.SpatialLogSoftMax": partial(_softmax, log=True),
    "cudnn.SoftMax": partial(_softmax, whole_sample=True),
    "cudnn.LogSoftMax": partial(_softmax, log=True, whole_sample=True),
    "cudnn.VolumetricSoftMax": lambda lua: nn.Softmax(dim=-4),
    "cudnn.VolumetricLogSoftMax": lambda lua: nn.LogSoftmax(dim=-4),
    "nn.Dropout": _dropout,
    "nn.SpatialDropout": partial(_channel_dropout, 2),
    "nn.VolumetricDropout": partial(_channel_dropout, 3),
    "onmt.VariationalDropout": lambda lua: nn.Dropout(lua.number("p")),
    "nn.Identity": lambda lua: nn.Identity(),
    "nn.Contiguous": lambda lua: nn.Identity(),
    "nn.Copy": lambda lua: nn.Identity(),
    "nn.GradientReversal": _gradient_reversal,
    "nn.TotalVariation": _total_variation,
}
