"""cudnn's recurrent layers, and DeepSpeech's around them.

They follow cuDNN's documented weight layout, which no file from a GPU has confirmed. On a CPU, the containers of the
rnn package run the same arithmetic on views of the same weights.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from torchrelay.formats.t7.values import Object, empty_tensor
from torchrelay.weights.lua_nn.assemble import (
    branches,
    combine,
    join,
    linear,
    lua_layer,
    select,
    sequencer,
    sequential,
    without_views,
)
from torchrelay.weights.lua_nn.blueprint import Blueprint, Constructor, ours
from torchrelay.weights.lua_nn.layer import Layer, Spec, Table, Tensors
from torchrelay.weights.lua_nn.stands_for import marked
from torchrelay.weights.lua_nn.structure import LayerError

_SETTINGS = ("mode", "inputMode")


def _rnn_step(activation: Callable[[], Object], from_input: Object, from_state: Object, size: int) -> Object:
    return sequential(combine("CAddTable", from_input, sequential(select(2), from_state)), activation())


def _lstm_step(from_input: Object, from_state: Object, size: int) -> Object:
    gates = combine("CAddTable", from_input, sequential(select(2, 1), from_state))
    write, keep, candidate, show = (
        sequential(_gate(1, gate, size), lua_layer("Tanh" if gate == 2 else "Sigmoid")) for gate in range(4)
    )
    cell = combine("CAddTable", combine("CMulTable", keep, select(2)), combine("CMulTable", write, candidate))
    output = combine("CMulTable", select(1), sequential(select(2), lua_layer("Tanh")))
    return sequential(branches(gates, select(2, 2)), branches(show, cell), branches(output, select(2)))


def _gru_step(from_input: Object, from_state: Object, size: int) -> Object:
    reset, update = (
        sequential(combine("CAddTable", _gate(1, gate, size), _gate(2, gate, size)), lua_layer("Sigmoid"))
        for gate in range(2)
    )
    total = combine("CAddTable", _gate(1, 2, size), combine("CMulTable", reset, _gate(2, 2, size)))
    # candidate + update * (state - candidate)
    mixed = combine("CAddTable", select(1), combine("CMulTable", select(2), combine("CSubTable", select(3), select(1))))
    return sequential(
        branches(from_input, sequential(select(2), from_state), select(2)),
        branches(sequential(total, lua_layer("Tanh")), update, select(3)),
        mixed,
    )


def _gate(element: int, gate: int, size: int) -> Object:
    return sequential(select(element), lua_layer("Narrow", dimension=2, index=gate * size + 1, length=size))


class _Mode(NamedTuple):
    gates: int
    module: Constructor
    step: Callable[[Object, Object, int], Object]
    states: int = 1


_MODES = {
    "LSTM": _Mode(4, ours.LSTM, _lstm_step, states=2),
    "GRU": _Mode(3, ours.GRU, _gru_step),
    "RNN_TANH": _Mode(1, partial(ours.RNN, nonlinearity="tanh"), partial(_rnn_step, lambda: lua_layer("Tanh"))),
    "RNN_RELU": _Mode(
        1,
        partial(ours.RNN, nonlinearity="relu"),
        partial(_rnn_step, lambda: lua_layer("ReLU", threshold=0, val=0, inplace=False)),
    ),
}


def _setting(layer: Object, name: str) -> str:
    return str(layer.fields.get(name, "")).removeprefix("CUDNN_")


def _mode(layer: Object) -> _Mode:
    if _setting(layer, "mode") not in _MODES:
        raise LayerError(f"its mode is not one of {', '.join(f'CUDNN_{mode}' for mode in _MODES)}")
    return _MODES[_setting(layer, "mode")]


def _skips_input(layer: Object) -> bool:
    return _setting(layer, "inputMode") == "SKIP_INPUT"


def _suffixes(layer: Object) -> tuple[str, ...]:
    return {1: ("",), 2: ("", "_reverse")}[layer.fields.get("numDirections", 1)]


def _views(layer: Object) -> Tensors:
    """cuDNN keeps all the matrices in one vector, by layer and direction, and then all the biases.

    With CUDNN_SKIP_INPUT the first layer has no input matrix. The vector may still have room for one, which is unused.
    """
    rows, suffixes = _mode(layer).gates * layer.hiddenSize, _suffixes(layer)
    flat, hidden, depth = layer.weight.reshape(-1), layer.hiddenSize, layer.numLayers
    if not 0 < depth <= flat.size or rows < 1:
        raise ValueError
    first_bias = flat.size - 2 * rows * depth * len(suffixes)
    whole = rows * len(suffixes) * (layer.inputSize + hidden + (depth - 1) * hidden * (len(suffixes) + 1))
    first_columns = 0 if _skips_input(layer) and first_bias != whole else layer.inputSize
    tensors, matrix, bias = {}, 0, first_bias
    for level in range(depth):
        for suffix in suffixes:
            for kind, columns in (("ih", hidden * len(suffixes) if level else first_columns), ("hh", hidden)):
                tensors[f"weight_{kind}_l{level}{suffix}"] = flat[matrix:][: rows * columns].reshape(rows, columns)
                matrix += rows * columns
            for kind in ("ih", "hh"):
                tensors[f"bias_{kind}_l{level}{suffix}"] = flat[bias:][:rows]
                bias += rows
    if matrix != first_bias:
        raise ValueError
    return tensors


def _skipped(layer: Object) -> list[str]:
    return [f"weight_ih_l0{suffix}" for suffix in _suffixes(layer) if _skips_input(layer)]


def _tensors(lua: Layer) -> Tensors:
    """A skipped matrix is the identity, for each gate."""
    lua.tensor("weight")
    tensors = _views(lua.source)
    for name in _skipped(lua.source):
        tensors[name] = np.tile(np.eye(lua.integer("hiddenSize"), dtype=np.float32), (_mode(lua.source).gates, 1))
    return tensors


def _convert(lua: Layer) -> Blueprint:
    depth = lua.integer("numLayers")
    module = _mode(lua.source).module(
        lua.integer("inputSize"),
        lua.integer("hiddenSize"),
        depth,
        batch_first=lua.flag("batchFirst"),
        dropout=lua.number("dropout", 0) if depth > 1 else 0,  # it acts only between layers
        bidirectional=len(_suffixes(lua.source)) == 2,
    )
    return ours.frozen(module, *_skipped(lua.source))


def _for_cpu(layer: Object, follows_linear: bool) -> Object:
    mode, tensors, size = _mode(layer), _views(layer), layer.hiddenSize
    if layer.fields.get("rememberStates"):
        raise LayerError("it keeps its state between calls")

    def direction(level: int, suffix: str) -> Object:
        from_input, from_state = (
            linear(tensors[f"weight_{kind}_l{level}{suffix}"], tensors[f"bias_{kind}_l{level}{suffix}"])
            for kind in ("ih", "hh")
        )
        if f"weight_ih_l{level}{suffix}" in _skipped(layer):
            copies = join(*(lua_layer("Identity") for _ in range(mode.gates)), dimension=1, rank=1)
            add = lua_layer(
                "Add", bias=from_input.bias, gradBias=empty_tensor(np.float32), _ones=np.ones(1, np.float32)
            )
            from_input = sequential(copies, add)
        run = sequencer(mode.step(sequential(select(1), from_input), from_state, size), [[size]] * mode.states)
        there, back = (lua_layer("SeqReverseSequence", dim=1) for _ in range(2))
        return sequential(there, run, back) if suffix else run

    chain = []
    for level in range(layer.numLayers):
        if level and (p := layer.fields.get("dropout")):
            chain.append(
                lua_layer("Dropout", p=p, v2=True, train=layer.fields.get("train"), noise=empty_tensor(np.float32))
            )
        chain.append(join(*(direction(level, suffix) for suffix in _suffixes(layer)), dimension=3, rank=3))
    if batch_first := bool(layer.fields.get("batchFirst")):
        there, back = (lua_layer("Transpose", permutations=[[1, 2]]) for _ in range(2))
        chain = [there, *chain, back]
    settings = {name: _setting(layer, name) for name in _SETTINGS}
    name = layer.class_name.removeprefix("cudnn.")
    return marked(sequential(*chain), name, layer.fields, weight=layer.weight, batchFirst=batch_first, **settings)


def _unconfirmed(layer: Object) -> str | None:
    if _skips_input(layer):
        return "The weight layout of CUDNN_SKIP_INPUT is unconfirmed: it follows cuDNN's documents. Check the outputs."
    return None


def _batch_brnn(layer: Object, follows_linear: bool = False) -> Object:
    return sequential(*without_views(layer.modules, [layer.view_in], [layer.view_out]))


LAYERS: Table = {
    "cudnn.RNN cudnn.RNNReLU cudnn.RNNTanh cudnn.LSTM cudnn.BLSTM cudnn.GRU cudnn.BGRU": Spec(
        _convert,
        _tensors,
        caveat=_unconfirmed,
        scratch="_input reserve dropoutStates hiddenOutput cellOutput gradHiddenInput gradCellInput workspace",
        for_cpu=_for_cpu,
    ),
    "cudnn.BatchBRNN cudnn.BatchBRNNReLU": Spec(read_as=_batch_brnn, for_cpu=_batch_brnn),
}
