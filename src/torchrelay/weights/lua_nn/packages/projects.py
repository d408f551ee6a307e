"""The few layers of their own that published models bring."""

from torchrelay.weights.lua_nn.blueprint import Blueprint, nn, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table, in_fields
from torchrelay.weights.lua_nn.packages import nn_spatial


def _adaptive_instance_norm(lua: Layer) -> Blueprint:
    return ours.SelectTable(0) if lua.flag("disabled") else ours.AdaptiveInstanceNorm(lua.number("eps", 1e-5))


LAYERS: Table = {
    # imagine-nn, which DeepMask and early OpenFace models use
    "inn.ConstAffine nn.SpatialConstDiagonal": Spec(
        lambda lua: ours.ConstAffine(*lua.shape("a")), lambda lua: {name: lua.tensor(name) for name in "ab"}
    ),
    "inn.SpatialCrossResponseNormalization": nn_spatial.LAYERS["nn.SpatialCrossMapLRN"],
    # DeepMask
    "nn.SpatialSymmetricPadding": Spec(lambda lua: ours.SymmetricPadding(lua.window("pad_", "lrtb"))),
    # AdaIN
    "nn.AdaptiveInstanceNormalization": Spec(_adaptive_instance_norm, children=in_fields(), constants="bn"),
    # waifu2x
    "w2nn.InplaceClip01": Spec(lambda lua: nn.Hardtanh(0, 1), flow=Flow.IN_PLACE),
    "w2nn.LeakyReLU": Spec(lambda lua: nn.LeakyReLU(lua.number("negative_scale")), scratch="negative"),
    "w2nn.ScaleTable": Spec(lambda lua: nn.Sequential(ours.ExpandAs(), ours.Combine("mul")), scratch="grad_tmp scale"),
    "w2nn.GradWeight": Spec(lambda lua: ours.GradientReversal(-lua.number("constant_scalar"))),
    "w2nn.AuxiliaryLossTable": Spec(
        lambda lua: ours.AuxiliaryOutputs(lua.position("i")), scratch="output_table output_tensor"
    ),
}
