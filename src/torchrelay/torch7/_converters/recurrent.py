"""Converters of cudnn's recurrent layers. They follow cuDNN's documented layout, and no real file has checked them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from torchrelay.torch7._layers import weighted as layers
from torchrelay.torch7._lua_layer import Fields
from torchrelay.weights.lua_nn.structure import LayerError

_KINDS: dict[str, tuple[Any, dict[str, str]]] = {
    "CUDNN_LSTM": (layers.LSTM, {}),
    "CUDNN_GRU": (layers.GRU, {}),
    "CUDNN_RNN_RELU": (layers.RNN, {"nonlinearity": "relu"}),
    "CUDNN_RNN_TANH": (layers.RNN, {"nonlinearity": "tanh"}),
}


def _recurrent(lua: Fields) -> nn.Module:
    inputs, hidden, depth = lua.shape("weight_ih_l0")[1], lua.integer("hiddenSize"), lua.integer("numLayers")
    if lua.flag("rememberStates") or lua.get("inputMode", "CUDNN_LINEAR_INPUT") != "CUDNN_LINEAR_INPUT":
        raise LayerError("it keeps its state between calls, or skips its input matrix")
    kind, options = _KINDS[lua.mode]
    layer = kind(
        inputs,
        hidden,
        depth,
        batch_first=lua.flag("batchFirst"),
        dropout=lua.number("dropout", 0) if depth > 1 else 0,  # it acts only between layers
        bidirectional=lua.integer("numDirections", 1) == 2,
        device="meta",
        **options,
    )
    return lua.filled(layer)


CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    f"cudnn.{name}": _recurrent for name in ("RNN", "RNNReLU", "RNNTanh", "LSTM", "BLSTM", "GRU", "BGRU")
}
