"""The rnn package's layers that take a whole sequence, and keep all their gates in one matrix."""

from functools import partial

import numpy as np

from torchrelay.formats.t7.values import Array
from torchrelay.weights.lua_nn.blueprint import Blueprint, ours
from torchrelay.weights.lua_nn.layer import Layer, Spec, Table, Tensors
from torchrelay.weights.lua_nn.packages.nn_containers import DECORATOR
from torchrelay.weights.lua_nn.structure import LayerError

SCRATCH = (
    "h0 c0 cell gates buffer1 buffer2 buffer3 grad_a_buffer grad_c0 grad_h0 grad_x _grad_x _output _hidden next_h "
    "grad_next_h gradWeightO userGradPrevCell userGradPrevOutput gradPrevOutput"
)
MASKS = "zeroMask _zeroMask _maskbyte _maskindices"  # their types depend on the device
LSTM_GATES = 0, 1, 3, 2  # PyTorch's order is input, forget, candidate, output; these layers have the last two swapped


def gate_tensors(order: tuple[int, ...], lua: Layer) -> Tensors:
    """`weight` has a row for each input and then for each output, and a block of columns for each gate."""
    weight, bias = lua.tensor("weight"), lua.tensor("bias")
    projection = {"weight_hr_l0": lua.tensor("weightO").T} if "weightO" in lua.fields else {}
    outputs = len(projection["weight_hr_l0"]) if projection else bias.size // len(order)

    def reordered(array: Array) -> Array:
        blocks = np.split(array, len(order))
        return lua.copies.stacked([blocks[gate] for gate in order])

    return {
        "weight_ih_l0": reordered(weight[:-outputs].T),
        "weight_hh_l0": reordered(weight[-outputs:].T),
        "bias_ih_l0": reordered(bias),
        **projection,
    }


def with_second_bias(tensors: Tensors) -> Tensors:
    """torch.nn's layers have two biases. The second is a buffer of zeros, so that training moves only one."""
    return tensors | {"bias_hh_l0": np.zeros(tensors["bias_ih_l0"].shape, np.float32)}


def _lstm_tensors(lua: Layer) -> Tensors:
    tensors = gate_tensors(LSTM_GATES, lua)
    outputs, hidden = tensors["weight_hr_l0"].shape if "weight_hr_l0" in tensors else (0, 1)
    return with_second_bias(tensors) if outputs < hidden else tensors


def _options(lua: Layer) -> dict[str, bool]:
    if lua.flag("maskzero") and lua.flag("v2"):
        raise LayerError("it takes its mask from setZeroMask, and not from its input")
    return {"batch_first": lua.flag("batchfirst"), "mask_zero": lua.flag("maskzero")}


def _lstm(lua: Layer) -> Blueprint:
    rows, inputs = lua.shape("weight_ih_l0")
    sizes = inputs, rows // 4, lua.shape("weight_hr_l0")[0] if "weight_hr_l0" in lua.tensors else 0
    if "bias_hh_l0" not in lua.tensors:
        return ours.WideningLSTM(*sizes, **_options(lua))
    return ours.frozen(ours.SequenceLSTM(*sizes, **_options(lua)), "bias_hh_l0")


def _gru(lua: Layer) -> Blueprint:
    rows, inputs = lua.shape("weight_ih_l0")
    return ours.SequenceGRU(inputs, rows // 3, **_options(lua))


LAYERS: Table = {
    "nn.SeqLSTM nn.SeqLSTMP": Spec(_lstm, _lstm_tensors, scratch=SCRATCH, removed=MASKS),
    "nn.SeqGRU": Spec(_gru, partial(gate_tensors, (0, 1, 2)), scratch=SCRATCH, removed=MASKS),
    "nn.SeqBRNN": DECORATOR,
    "nn.SeqReverseSequence": Spec(lambda lua: ours.Flip(lua.position("dim")), removed="outputIndices gradIndices"),
}
