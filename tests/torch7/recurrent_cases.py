"""Recurrent networks in Torch7's form, each with an input and what plain loops or torch.nn make of it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch7.helpers import batch_norm, layer, linear, on_gpu, random, sequential, tensor

X = tensor(5, 3, 4)  # time, batch, features
PADDED = X * torch.tensor([[0, 1, 1], [0, 1, 1], [1, 0, 1], [1, 1, 1], [1, 1, 0]])[..., None]
WEIGHT, BIAS = random(4 + 2, 4 * 2), random(4 * 2)  # of an LSTM of two units: gates input, forget, output, candidate


class Case(NamedTuple):
    value: Any
    x: Any
    expected: Any
    is_fused: bool = False  # it must become a torch.nn.LSTM


def scan(step, x, sizes, *, mask=False, state=None):
    state, outputs = state or [torch.zeros(x.shape[1], size) for size in sizes], []
    for row in x:
        state = [each * row.any(1, keepdim=True) if mask else each for each in step(row, *state)]
        outputs.append(state[0])
    return torch.stack(outputs)


def lstm(x, weight=WEIGHT, projection=None, candidate=torch.tanh, bias=BIAS, **options):
    def step(row, h, c):
        i, f, o, g = (torch.cat([row, h], 1) @ torch.as_tensor(weight) + torch.as_tensor(bias)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * candidate(g)
        h = o.sigmoid() * c.tanh()
        return h if projection is None else h @ torch.tensor(projection), c

    return scan(step, x, [len(weight) - 4, 2], **options)


def gru(x, **options):
    weight, bias = tensor(6, 6), tensor(6)

    def step(row, h):
        reset, update = (torch.cat([row, h], 1) @ weight[:, :4] + bias[:4]).sigmoid().chunk(2, 1)
        candidate = (torch.cat([row, reset * h], 1) @ weight[:, 4:] + bias[4:]).tanh()
        return [(1 - update) * candidate + update * h]

    return scan(step, x, [2], **options)


def elman(x, **options):
    return scan(lambda row, h: [(torch.cat([row, h], 1) @ tensor(2, 6).T + tensor(2)).tanh()], x, [2], **options)


def pick(index):
    return layer("SelectTable", index=index)


def combined(name, *parts):
    return sequential(layer("ConcatTable", *parts), layer(name))


def step_lstm(name, *, candidate="Tanh", masking=None):
    """As the rnn package builds it, from the weights above."""
    columns = {gate: slice(2 * at, 2 * at + 2) for at, gate in enumerate("ifog")}

    def linears(gates):
        part = np.concatenate([WEIGHT[:, columns[gate]] for gate in gates], 1).T.copy()
        bias = np.concatenate([BIAS[columns[gate]] for gate in gates])
        return layer("Linear", weight=part[:, :4], bias=bias), layer("LinearNoBias", weight=part[:, 4:])

    def total(pair):
        return sequential(layer("ParallelTable", *pair), layer("CAddTable"))

    activations = [layer(candidate if gate == "g" else "Sigmoid") for gate in "igfo"]
    if name == "FastLSTM":
        fields = dict(zip(("i2g", "o2g"), linears("igfo"), strict=True))
        parted = layer("Reshape", size=[4, 2]), layer("SplitTable", dimension=1, nInputDims=2)
        gates = sequential(total(fields.values()), *parted, layer("ParallelTable", *activations))
    else:
        each = [sequential(total(linears(gate)), last) for gate, last in zip("igfo", activations, strict=True)]
        fields = dict(zip(("inputGate", "hiddenLayer", "forgetGate", "outputGate"), each, strict=True))
        gates = layer("ConcatTable", *each)
    cell = combined("CAddTable", combined("CMulTable", pick(1), pick(2)), combined("CMulTable", pick(3), pick(5)))
    step = sequential(
        combined("FlattenTable", gates, pick(3)),
        layer("ConcatTable", pick(4), cell),
        layer("ConcatTable", combined("CMulTable", pick(1), sequential(pick(2), layer("Tanh"))), pick(2)),
    )
    return recurrent(name, layer(masking, step, nInputDim=1) if masking else step, outputSize=2, **fields)


def recurrent(name, step, **fields):
    return layer(name, step, recurrentModule=step, **fields)


def over_time(*step):
    return layer("Sequencer", recurrent("Recursor", sequential(*step)))


def elman_step():
    return sequential(layer("JoinTable", dimension=1, nInputDims=1), linear(6, 2), layer("Tanh"))


def seq_lstm(name="SeqLSTM", **fields):
    return layer(name, **{"weight": WEIGHT, "bias": BIAS, **fields})


def projected(size):
    weight, projection = random(4 + size, 8), random(2, size)
    value = seq_lstm("SeqLSTMP", weight=weight, weightO=projection, maskzero=True)
    return Case(value, PADDED, lstm(PADDED, weight, projection, mask=True), size < 2)


def both_ways_without_the_step():
    before, after = lstm(X[:-1]), lstm(X[1:].flip(0)).flip(0)
    back = sequential(layer("ReverseTable"), over_time(step_lstm("FastLSTM")), layer("ReverseTable"))
    merge = sequential(layer("ZipTable"), over_time(layer("CAddTable")))
    expected = F.pad(before, (0, 0, 0, 0, 1, 0)) + F.pad(after, (0, 0, 0, 0, 0, 1))
    return Case(layer("BiSequencerLM", over_time(step_lstm("FastLSTM")), back, merge), list(X), list(expected), True)


def cudnn(name, kind, depth=2, *, skip=None, **options):
    """`skip` says whether the flat weights have "room" for the skipped matrices, or "none"."""
    reference = kind(4, 4, depth, **options).requires_grad_(False)
    stored = []
    for at, (key, weight) in enumerate(sorted(reference.named_parameters(), key=lambda item: "bias" in item[0])):
        weight.copy_(tensor(*weight.shape, seed=at) / 2)
        is_skipped = skip and key.startswith("weight_ih_l0")
        if not is_skipped or skip == "room":
            stored.append(weight.numpy().flatten())
        if is_skipped:
            weight.copy_(torch.eye(4).repeat(len(weight) // 4, 1))
    fields = {
        "mode": f"CUDNN_{reference.mode}",
        "inputMode": "CUDNN_SKIP_INPUT" if skip else "CUDNN_LINEAR_INPUT",
        "weight": on_gpu(np.concatenate(stored)),
        "batchFirst": reference.batch_first,
        "dropout": 0.5,
    }
    sizes = {"inputSize": 4, "hiddenSize": 4, "numLayers": depth, "numDirections": 1 + reference.bidirectional}
    return Case(layer(f"cudnn.{name}", **fields, **sizes), X, reference(X)[0], kind is nn.LSTM)


def stale_views():
    return layer("View", size=[6, -1], numInputDims=3), layer("View", size=[2, 3, -1], numInputDims=2)


def batch_brnn(name, skip):
    (merge, part), norm = stale_views(), batch_norm("BatchNormalization", 4)
    rnn = cudnn("RNN", nn.RNN, 1, skip=skip, nonlinearity="relu", bidirectional=True)
    # Its scale is chosen so that the batch norm undoes the Linear.
    ones = np.ones(4, np.float32)
    norm.fields.update(weight=ones / 2, bias=ones * 0, running_mean=ones * 0, running_var=ones, eps=1e-12)
    value = layer(f"cudnn.{name}", merge, layer("Linear", weight=np.diag(2 * ones)), norm, part, rnn.value)
    value.fields.update(view_in=merge, view_out=part, rnn=rnn.value)
    return rnn._replace(value=value)


def adapter():
    merge, part = stale_views()
    value = layer("TemporalAdapter", net=sequential(merge, linear(4, 2), part), view_in=merge, view_out=part)
    return Case(value, X, X @ tensor(2, 4).T + tensor(2))


STATE = [tensor(3, 2), tensor(3, 2, seed=1)]
SEQ_GRU = {"weight": random(6, 6), "bias": random(6)}
RESIDUAL = layer("ConcatTable", layer("Identity"), step_lstm("FastLSTM")), layer("JoinTable", dimension=2)

CUDNN = {
    "cudnn.LSTM": cudnn("LSTM", nn.LSTM, batch_first=True),
    "cudnn.BLSTM": cudnn("BLSTM", nn.LSTM, bidirectional=True),
    "cudnn.GRU": cudnn("GRU", nn.GRU, batch_first=True),
    "cudnn.BGRU": cudnn("BGRU", nn.GRU, bidirectional=True),
    "cudnn.RNNReLU": cudnn("RNNReLU", nn.RNN, nonlinearity="relu"),
    "cudnn.RNNTanh": cudnn("RNNTanh", nn.RNN),
    "skip-input": cudnn("RNN", nn.LSTM, skip="none", bidirectional=True),
    "BatchBRNN": batch_brnn("BatchBRNN", "none"),
    "BatchBRNNReLU": batch_brnn("BatchBRNNReLU", "room"),
}
RECURRENT = {
    "SeqLSTM": Case(seq_lstm(), X, lstm(X), True),
    "SeqLSTM-state": Case(seq_lstm(), [STATE[1], STATE[0], X], lstm(X, state=STATE), True),
    "SeqLSTM-output": Case(seq_lstm(), [STATE[0], X], lstm(X, state=[STATE[0], torch.zeros(3, 2)]), True),
    "SeqLSTM-masked": Case(
        seq_lstm(maskzero=True, batchfirst=True), PADDED.transpose(0, 1), lstm(PADDED, mask=True).transpose(0, 1), True
    ),
    **{f"SeqLSTMP-{size}": projected(size) for size in (1, 2, 3)},
    "SeqGRU": Case(layer("SeqGRU", **SEQ_GRU), [STATE[0], X], gru(X, state=STATE[:1])),
    "SeqGRU-masked": Case(
        layer("SeqGRU", **SEQ_GRU, maskzero=True, batchfirst=True),
        PADDED.transpose(0, 1),
        gru(PADDED, mask=True).transpose(0, 1),
    ),
    "FastLSTM": Case(over_time(step_lstm("FastLSTM")), list(X), list(lstm(X)), True),
    "FastLSTM-one-sample": Case(over_time(step_lstm("FastLSTM")), X[:, 0], lstm(X)[:, 0], True),
    "FastLSTM-one-step": Case(step_lstm("FastLSTM"), X[0], lstm(X)[0], True),
    "FastLSTM-trimmed": Case(
        over_time(step_lstm("FastLSTM", masking="TrimZero")), PADDED, lstm(PADDED, mask=True), True
    ),
    "FastLSTM-in-a-branch": Case(over_time(*RESIDUAL), X, torch.cat([X, lstm(X)], 2), True),
    "FastLSTM-altered": Case(
        over_time(step_lstm("FastLSTM", candidate="Sigmoid")), X, lstm(X, candidate=torch.sigmoid)
    ),
    "FastLSTM-masked-outside": Case(
        over_time(layer("TrimZero", step_lstm("FastLSTM"), nInputDim=1)),
        PADDED,
        lstm(PADDED) * PADDED.any(2, keepdim=True),
        True,
    ),
    "LSTM-masked": Case(over_time(step_lstm("LSTM", masking="MaskZero")), PADDED, lstm(PADDED, mask=True), True),
    "nested": Case(over_time(over_time(step_lstm("LSTM"))), torch.stack([X, X]), torch.stack([lstm(X)] * 2), True),
    "Recurrence-masked": Case(
        over_time(recurrent("Recurrence", layer("MaskZero", elman_step(), nInputDim=1), outputSize=[2], nInputDim=1)),
        PADDED,
        elman(PADDED, mask=True),
    ),
    "MuFuRu": Case(over_time(recurrent("MuFuRu", elman_step(), outputSize=2), layer("NormStabilizer")), X, elman(X)),
    "Repeater": Case(layer("Repeater", step_lstm("LSTM"), rho=2), X[0], list(lstm(X[[0, 0]])), True),
    "BiSequencerLM": both_ways_without_the_step(),
    "VanillaRNN": Case(
        layer("VanillaRNN", weight=random(2, 6).T, bias=random(2), input_dim=4, hidden_dim=2),
        X.transpose(0, 1),
        elman(X).transpose(0, 1),
    ),
    "TemporalAdapter": adapter(),
    **CUDNN,
}
