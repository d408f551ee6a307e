"""cudnn's recurrent layers. They follow cuDNN's documented weight layout, and no file from a GPU has confirmed it."""

from functools import partial

from torchrelay.weights.lua_nn.blueprint import Blueprint, Constructor, ours
from torchrelay.weights.lua_nn.layer import Layer, Spec, Table, Tensors
from torchrelay.weights.lua_nn.structure import LayerError

_MODES: dict[str, tuple[int, Constructor]] = {
    "CUDNN_LSTM": (4, ours.LSTM),
    "CUDNN_GRU": (3, ours.GRU),
    "CUDNN_RNN_RELU": (1, partial(ours.RNN, nonlinearity="relu")),
    "CUDNN_RNN_TANH": (1, partial(ours.RNN, nonlinearity="tanh")),
}


def _tensors(lua: Layer) -> Tensors:
    """cuDNN keeps all the matrices in one vector, by layer and direction, and then all the biases."""
    if lua["mode"] not in _MODES:
        raise LayerError(f"its mode is not one of {', '.join(_MODES)}")
    flat = lua.tensor("weight").reshape(-1)
    hidden, directions, depth = lua.integer("hiddenSize"), lua.integer("numDirections", 1), lua.integer("numLayers")
    rows = _MODES[lua["mode"]][0] * hidden
    if not 0 < depth <= flat.size or directions not in (1, 2) or rows < 1:
        raise ValueError
    tensors = {}
    matrix, bias = 0, flat.size - 2 * rows * depth * directions
    first_bias = bias
    for level in range(depth):
        for suffix in ("", "_reverse")[:directions]:
            for kind, columns in (("ih", hidden * directions if level else lua.integer("inputSize")), ("hh", hidden)):
                tensors[f"weight_{kind}_l{level}{suffix}"] = flat[matrix:][: rows * columns].reshape(rows, columns)
                matrix += rows * columns
            for kind in ("ih", "hh"):
                tensors[f"bias_{kind}_l{level}{suffix}"] = flat[bias:][:rows]
                bias += rows
    if matrix != first_bias:
        raise ValueError
    return tensors


def _convert(lua: Layer) -> Blueprint:
    if lua.flag("rememberStates") or lua.fields.get("inputMode", "CUDNN_LINEAR_INPUT") != "CUDNN_LINEAR_INPUT":
        raise LayerError("it keeps its state between calls, or skips its input matrix")
    depth = lua.integer("numLayers")
    return _MODES[lua["mode"]][1](
        lua.integer("inputSize"),
        lua.integer("hiddenSize"),
        depth,
        batch_first=lua.flag("batchFirst"),
        dropout=lua.number("dropout", 0) if depth > 1 else 0,  # it acts only between layers
        bidirectional=lua.integer("numDirections", 1) == 2,
    )


LAYERS: Table = {
    "cudnn.RNN cudnn.RNNReLU cudnn.RNNTanh cudnn.LSTM cudnn.BLSTM cudnn.GRU cudnn.BGRU": Spec(_convert, _tensors),
}
