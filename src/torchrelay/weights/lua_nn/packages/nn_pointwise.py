"""nn's layers that keep the shape of their input. None works in place here: see `torch7/_overwrites.py`."""

from functools import partial

from torchrelay.formats.t7.values import Object, is_tensor
from torchrelay.weights.lua_nn.blueprint import Blueprint, nn, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table

IDENTITY = Spec(lambda lua: nn.Identity(), flow=Flow.SAME)


def softmax(lua: Layer, *, log: bool = False, whole_sample: bool = False) -> Blueprint:
    if lua.follows_linear:
        return nn.LogSoftmax(dim=-1) if log else nn.Softmax(dim=-1)
    return ours.Softmax(log=log, whole_sample=whole_sample)


def _threshold(lua: Layer) -> Blueprint:
    threshold, value = lua.number("threshold", 0), lua.number("val", 0)
    return nn.ReLU() if threshold == value == 0 else nn.Threshold(threshold, value)


def _dropout(lua: Layer) -> Blueprint:
    rescale, always = lua.flag("v2"), lua.flag("stochastic_inference")
    if rescale and not always:
        return nn.Dropout(lua.number("p"))
    return ours.Dropout(lua.number("p"), rescale=rescale, always=always)


def _channel_dropout(dims: int, lua: Layer) -> Blueprint:
    return ours.Dropout(lua.number("p"), shared_dims=dims, always=lua.flag("stochastic_inference"))


def _add_constant(lua: Layer) -> Blueprint:
    if is_tensor(lua["constant_scalar"]):
        return ours.AddConstant(tuple(map(float, lua["constant_scalar"].reshape(-1))))
    return ours.AddConstant(lua.number("constant_scalar"))


def _gradient_reversal(lua: Layer) -> Blueprint:
    return ours.GradientReversal(lua.number("lambda", 1) if lua.source.class_version >= 2 else 1)


def _total_variation(lua: Layer) -> Blueprint:
    strength = lua.number("strength", 0)
    return ours.TotalVariation(strength) if strength else nn.Identity()


def _become_identity(layer: Object) -> None:
    """The function that passed its input on will go, and in-place layers would then see a copy."""
    layer.class_name = "nn.Identity"
    del layer.updateOutput


LAYERS: Table = {
    "nn.Threshold nn.ReLU": Spec(_threshold),
    "nn.ReLU6": Spec(lambda lua: nn.ReLU6()),
    "nn.LeakyReLU": Spec(lambda lua: nn.LeakyReLU(lua.number("negval", 0.01))),
    "nn.ELU": Spec(lambda lua: nn.ELU(lua.number("alpha", 1))),
    "nn.RReLU": Spec(lambda lua: nn.RReLU(lua.number("lower"), lua.number("upper")), scratch="noise"),
    "nn.HardTanh nn.Clamp": Spec(lambda lua: nn.Hardtanh(lua.number("min_val", -1), lua.number("max_val", 1))),
    "nn.SoftPlus": Spec(lambda lua: nn.Softplus(lua.number("beta", 1), lua.number("threshold", 20))),
    "nn.SoftShrink": Spec(lambda lua: nn.Softshrink(lua.number("lambda", 0.5))),
    "nn.HardShrink": Spec(lambda lua: nn.Hardshrink(lua.number("lambda", 0.5))),
    "nn.TanhShrink": Spec(lambda lua: nn.Tanhshrink()),
    "nn.GatedLinearUnit": Spec(lambda lua: nn.GLU(lua.position("dim", -1))),
    "nn.Tanh": Spec(lambda lua: nn.Tanh()),
    "nn.Sigmoid": Spec(lambda lua: nn.Sigmoid()),
    "nn.LogSigmoid": Spec(lambda lua: nn.LogSigmoid(), scratch="buffer"),
    "nn.SoftSign": Spec(lambda lua: nn.Softsign(), scratch="temp tempgrad"),
    "nn.Abs": Spec(lambda lua: ours.Abs()),
    "nn.Square": Spec(lambda lua: ours.Power(2)),
    "nn.Power": Spec(lambda lua: ours.Power(lua.number("pow"))),
    "nn.Sqrt": Spec(lambda lua: ours.Sqrt()),
    "nn.Exp": Spec(lambda lua: ours.Exp()),
    "nn.Log": Spec(lambda lua: ours.Log()),
    "nn.AddConstant": Spec(_add_constant),
    "nn.MulConstant": Spec(lambda lua: ours.MulConstant(lua.number("constant_scalar"))),
    "nn.SoftMax nn.SpatialSoftMax": Spec(softmax),
    "nn.LogSoftMax nn.SpatialLogSoftMax": Spec(partial(softmax, log=True)),
    "nn.SoftMin": Spec(lambda lua: ours.Softmax(negate=True), scratch="mininput"),
    "nn.Dropout": Spec(_dropout, scratch="noise"),
    "nn.SpatialDropout": Spec(partial(_channel_dropout, 2), scratch="noise"),
    "nn.VolumetricDropout": Spec(partial(_channel_dropout, 3), scratch="noise"),
    "nn.WhiteNoise": Spec(lambda lua: ours.WhiteNoise(lua.number("mean"), lua.number("std")), scratch="noise"),
    "nn.Identity nn.PrintSize": IDENTITY,
    "nn.Contiguous": Spec(IDENTITY.convert, flow=Flow.VIEW),
    # Between equal types, a Copy replaces its method by one that copies nothing.
    "nn.Copy": (
        Spec(IDENTITY.convert, flow=Flow.VIEW, finish=_become_identity, only_with="updateOutput"),
        Spec(IDENTITY.convert),
    ),
    "nn.GradientReversal": Spec(_gradient_reversal),
    "nn.TotalVariation": Spec(_total_variation, scratch="x_diff y_diff"),
}
