"""The rnn package's layers that take one step a call, and the containers that run them along a sequence.

Each keeps the network for one step in `recurrentModule`, and a clone of it for every step of training.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from torchrelay.formats.t7.values import Object, sequence
from torchrelay.weights.lua_nn.blueprint import Blueprint, nn, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table, Tensors, in_fields, is_filled, sizes_of
from torchrelay.weights.lua_nn.packages.nn_containers import DECORATOR
from torchrelay.weights.lua_nn.packages.nn_pointwise import IDENTITY
from torchrelay.weights.lua_nn.packages.nn_weighted import LOOKUP_TABLE, lookup_table
from torchrelay.weights.lua_nn.packages.rnn_sequence import MASKS, with_second_bias
from torchrelay.weights.lua_nn.structure import descendants, family

_MASKING = ("nn.MaskZero", "nn.TrimZero")
_ROUTING = frozenset(
    f"nn.{name}"
    for names in (
        "Sequential gModule ConcatTable ParallelTable NarrowTable SelectTable FlattenTable SplitTable",
        "CAddTable CMulTable Reshape Identity",
    )
    for name in names.split()
)


def _forget(layer: Object) -> None:
    """Back to the first step, with no clones. nn.Recurrent has another network for that step."""
    if isinstance(step := layer.fields.get("recurrentModule"), Object):
        layer.fields.update(step=1, sharedClones={2: step} if "initialModule" in layer.fields else [step])


def _initial_state(layer: Object) -> str | None:
    if any(is_filled(layer.fields.get(name)) for name in ("userPrevOutput", "userPrevCell")):
        return "it was saved with a state in userPrevOutput or userPrevCell, and would start from zeros here"
    return None


_RECURRENT = Spec(
    refusal=_initial_state,
    scratch="outputs cells cell gradCells gradInputs gradOutputs _gradOutputs zeroTensor",
    removed="nSharedClone gradPrevOutput updateGradInputStep accGradParametersStep userGradPrevOutput userGradPrevCell",
    constants="sharedClones",
    finish=_forget,
)


def _overwritten_state(layer: Object) -> str | None:
    chain = sequence(getattr(layer.fields.get("recurrentModule"), "modules", None))
    for before, after in pairwise(each for each in chain if isinstance(each, Object)):
        if "recurrentModule" in before.fields and after.fields.get("inplace") and after.class_name != "nn.Dropout":
            return "an in-place layer in it overwrites the state of the recurrent layer before it"
    return None


def _as_fused(layer: Object) -> Object:
    """A plain LSTM gets its gates' weights in a field, in PyTorch's order, to become a torch.nn.LSTM.

    Peepholes, batch norm, dropout on the gates or anything else in its step leave it as it is.
    """
    step = layer.recurrentModule
    masks = step.class_name in _MASKING and step.nInputDim == 1
    parts = descendants(step.modules[0] if masks else step)
    others = Counter(
        family(part.class_name).replace("LinearNoBias", "Linear")
        for part in parts
        if part.class_name not in _ROUTING and not (part.class_name == "nn.Dropout" and part.p == 0)
    )
    is_fast = layer.class_name == "nn.FastLSTM"
    if others != {"nn.Linear": 2 if is_fast else 8, "nn.Sigmoid": 3, "nn.Tanh": 2}:
        return layer
    gates = ("inputGate", "forgetGate", "hiddenLayer", "outputGate")
    pairs = [(layer.i2g, layer.o2g)] if is_fast else [_linears(layer[gate]) for gate in gates]
    if not all(x in parts and h in parts and "bias" in x and "bias" not in h for x, h in pairs):
        return layer
    blocks = {
        "weight_ih_l0": [x.weight for x, _ in pairs],
        "weight_hh_l0": [h.weight for _, h in pairs],
        "bias_ih_l0": [x.bias for x, _ in pairs],
    }
    if is_fast:  # its order is input, candidate, forget, output
        blocks = {name: [np.split(whole, 4)[gate] for gate in (0, 2, 1, 3)] for name, (whole,) in blocks.items()}
    kept = {key: value for key, value in layer.fields.items() if not isinstance(value, Object) and key != "modules"}
    return Object(layer.class_name, kept | {"fusedGates": blocks, "maskzero": masks})


def _linears(gate: Object) -> tuple[Object, Object]:
    from_input, from_output = (part for part in descendants(gate) if part.class_name.startswith("nn.Linear"))
    return from_input, from_output


def _fused_tensors(lua: Layer) -> Tensors:
    return with_second_bias({name: lua.copies.stacked(blocks) for name, blocks in lua["fusedGates"].items()})


def _fused_lstm(lua: Layer) -> Blueprint:
    rows, inputs = lua.shape("weight_ih_l0")
    return ours.frozen(ours.StepLSTM(inputs, rows // 4, mask_zero=lua.flag("maskzero")), "bias_hh_l0")


def _stepped_lstm(lua: Layer) -> Blueprint:
    return ours.LSTMRecurrence(lua.child, shape=[(lua.integer("outputSize"),)] * 2)


def _state_shape(size: object) -> object:
    """Sizes, or a table of such."""
    if any(not isinstance(item, int) for item in sequence(size)):
        return [_state_shape(item) for item in sequence(size)]
    return sizes_of(size, "outputSize")


def _recurrence(lua: Layer) -> Blueprint:
    return ours.Recurrence(lua.child, shape=_state_shape(lua["outputSize"]), sample_rank=lua.integer("nInputDim"))


def _simple_rnn(lua: Layer) -> Blueprint:
    start, read, feedback, transfer, merge = lua.inside
    return ours.Recurrent(start, read, feedback, transfer, merge)


def _scalar_add(lua: Layer) -> Blueprint:
    add = ours.AddConstant(lua.number("addend"))
    return nn.Sequential(add, ours.MulConstant(-1)) if lua.flag("negate") else add


_STEPPED = replace(_RECURRENT, flow=Flow.JOIN)

LAYERS: Table = {
    "nn.LSTM nn.FastLSTM": (
        replace(
            _RECURRENT,
            convert=_fused_lstm,
            tensors=_fused_tensors,
            constants="fusedGates sharedClones",
            only_with="fusedGates",
        ),
        replace(_STEPPED, convert=_stepped_lstm, read_as=_as_fused, only_with="recurrentModule"),
    ),
    # These reset the state before they multiply it, which torch.nn.GRU cannot.
    "nn.GRU nn.MuFuRu": replace(
        _STEPPED,
        convert=lambda lua: ours.Recurrence(lua.child, shape=(lua.integer("outputSize"),)),
        only_with="recurrentModule",
    ),
    "nn.Recurrence": replace(_STEPPED, convert=_recurrence),
    "nn.Recurrent": replace(_STEPPED, convert=_simple_rnn),
    "nn.Recursor": replace(_RECURRENT, convert=DECORATOR.convert, flow=Flow.CHAIN, refusal=_overwritten_state),
    "nn.NormStabilizer": replace(
        _RECURRENT, convert=IDENTITY.convert, children=in_fields(), constants="sharedClones _normsum _gradInput"
    ),
    "nn.Sequencer": Spec(
        lambda lua: ours.Sequencer(lua.child),
        flow=Flow.MAP,
        scratch="_output tableoutput tablegradInput tablegradinput",
    ),
    "nn.Repeater": Spec(lambda lua: ours.Repeater(lua.child, count=lua.integer("rho")), flow=Flow.JOIN),
    "nn.BiSequencer": DECORATOR,
    "nn.BiSequencerLM": Spec(
        lambda lua: ours.BiSequencerLM(*lua.inside),
        flow=Flow.JOIN,
        removed="_fwdOutput _bwdOutput _firstStep _lastStep _mergeInput _mergeGradInput _fwdGradInput _bwdGradInput",
    ),
    " ".join(_MASKING): Spec(
        lambda lua: ours.MaskZero(lua.child, sample_rank=lua.integer("nInputDim")),
        flow=Flow.JOIN,
        scratch="temp gradTemp gradOutput",
        removed=MASKS,
    ),
    "nn.LookupTableMaskZero": replace(
        LOOKUP_TABLE, convert=partial(lookup_table, ours.LookupTableMaskZero), removed="__input"
    ),
    "nn.SAdd": Spec(_scalar_add),
    "nn.CopyGrad": IDENTITY,
    "nn.ZeroGrad": Spec(lambda lua: ours.Detach(), flow=Flow.VIEW),
    "nn.ExpandAs": Spec(lambda lua: ours.ExpandAs(), flow=Flow.VIEW, scratch="sum1 sum2"),
}
