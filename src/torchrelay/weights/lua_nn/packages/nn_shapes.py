"""nn's layers that reshape or reduce one tensor."""

from functools import partial

import numpy as np

from torchrelay.formats.t7.values import Object, empty_tensor, sequence
from torchrelay.weights.lua_nn.blueprint import Blueprint, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table, in_fields
from torchrelay.weights.lua_nn.structure import LayerError


def _reduce(operation: str, lua: Layer) -> Blueprint:
    if operation in ("sum", "mean"):
        operation = "mean" if lua.flag("sizeAverage", operation == "mean") else "sum"
    keepdim = not lua.flag("squeeze", True)
    return ours.Reduce(operation, lua.position("dimension", 1), lua.integer("nInputDims", None), keepdim)


def _reshape(lua: Layer) -> Blueprint:
    return ours.Reshape(lua.sizes("size"), lua.flag("batchMode") if "batchMode" in lua.fields else None)


def _narrow(lua: Layer) -> Blueprint:
    index, length = lua.integer("index"), lua.integer("length", 1)
    if index > 0:
        return ours.Narrow(lua.position("dimension"), index - 1, length)
    # Torch7 starts at the front for any negative index, and takes as many as `length` would have left out.
    return ours.Narrow(lua.position("dimension"), 0, -length - 1 if length >= 0 else index - length - 2)


def _transpose(lua: Layer) -> Blueprint:
    pairs = [sequence(pair)[:2] for pair in sequence(lua["permutations"])]
    if any([type(dim) for dim in pair] != [int, int] or min(pair) < 1 for pair in pairs):
        raise LayerError("its permutations are not pairs of dimensions")
    return ours.Transpose(tuple((a - 1, b - 1) for a, b in pairs), lua.integer("numInputDims", None))


def _replicate(lua: Layer) -> Blueprint:
    return ours.Replicate(lua.integer("nfeatures"), lua.position("dim", 1), lua.integer("ndim", None))


def _padding(lua: Layer) -> Blueprint:
    rank, value = lua.integer("nInputDim", None), lua.number("value", 0)
    return ours.Padding(lua.position("dim"), lua.integer("pad"), rank, value, lua.position("index", 1))


def _two_gradients(layer: Object) -> None:
    """It fills the two tensors that it finds here, and never makes them."""
    layer.gradInput = [empty_tensor(np.float32) for _ in range(2)]


LAYERS: Table = {
    "nn.View": Spec(lambda lua: ours.View(lua.sizes("size"), lua.integer("numInputDims", None)), flow=Flow.VIEW),
    "nn.Reshape": Spec(_reshape, flow=Flow.VIEW, scratch="_input"),
    "nn.Sum": Spec(partial(_reduce, "sum")),
    "nn.Mean": Spec(partial(_reduce, "mean")),
    "nn.Max": Spec(partial(_reduce, "max"), scratch="_indices _output"),
    "nn.Min": Spec(partial(_reduce, "min"), scratch="_indices _output"),
    "nn.Narrow": Spec(_narrow),
    "nn.Select": Spec(lambda lua: ours.Select(lua.position("dimension"), lua.position("index"))),
    "nn.Transpose": Spec(_transpose),
    "nn.Squeeze": Spec(
        lambda lua: ours.Squeeze(lua.position("dim", None), lua.integer("numInputDims", None)), flow=Flow.VIEW
    ),
    "nn.Unsqueeze": Spec(
        lambda lua: ours.Unsqueeze(lua.position("pos"), lua.integer("numInputDims", None)), flow=Flow.VIEW
    ),
    "nn.Replicate": Spec(_replicate, flow=Flow.VIEW),
    "nn.Padding": Spec(_padding),
    "nn.CReLU": Spec(lambda lua: ours.CReLU(lua.integer("nInputDims")), children=in_fields()),
    "nn.Index": Spec(finish=_two_gradients),
}
