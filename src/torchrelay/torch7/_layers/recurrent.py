"""Recurrent layers. Their state lives in a context and not in the module, so copies and replicas never share it."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchrelay.torch7._layers.base import as_table, first_tensor
from torchrelay.torch7._layers.containers import Container


class States:
    """By layer, the state that its last call left. Without a table, every call starts from zeros."""

    of_steps: ClassVar[ContextVar[Any]] = ContextVar("of_steps", default=None)  # layers that take one step a call
    of_sequences: ClassVar[ContextVar[Any]] = ContextVar("of_sequences", default=None)

    @staticmethod
    def table(variable: ContextVar[Any]) -> dict[nn.Module, Any]:
        return {} if variable.get() is None else variable.get()

    @classmethod
    @contextlib.contextmanager
    def using(cls, of_steps: dict[nn.Module, Any], of_sequences: dict[nn.Module, Any] | None) -> Iterator[None]:
        tokens = cls.of_steps.set(of_steps), cls.of_sequences.set(of_sequences)
        try:
            yield
        finally:
            cls.of_steps.reset(tokens[0])
            cls.of_sequences.reset(tokens[1])


def keep_state() -> contextlib.AbstractContextManager[None]:
    """In this block, each call of a recurrent layer goes on from the state that the call before it left.

    Outside it, each call starts from zeros, as after `forget()` in Torch7. Use it to sample from a language model, or
    to run a long sequence in pieces. The state belongs to this thread, and does not reach replicas.

    Example:
        weights = {"weight": np.full((2, 4), 0.5, np.float32), "bias": np.zeros(4, np.float32)}
        torch7.save("lstm.t7", torch7.Object("nn.SeqLSTM", weights))
        lstm, x = torch7.load_module("lstm.t7"), torch.ones(6, 1, 1)
        with torch7.keep_state():
            pieces = [lstm(x[:4]), lstm(x[4:])]
        assert torch.allclose(torch.cat(pieces), lstm(x))
    """
    return States.using({}, {})


def frozen(layer: nn.Module, *names: str) -> nn.Module:
    """Turn parameters that Torch7's layer does not have, such as a second bias, into buffers."""
    for name in names:
        values = getattr(layer, name).detach()
        delattr(layer, name)
        layer.register_buffer(name, values)
    return layer


class SequenceLayer(nn.Module):
    """Takes a batch of whole sequences, or the list `[h0, x]` or `[c0, h0, x]`, and returns every step's output.

    With `mask_zero`, a step whose input is all zeros gives zeros, and the next one starts afresh.
    """

    batch_first: bool
    mask_zero: bool

    def state_sizes(self) -> tuple[int, ...]:
        raise NotImplementedError

    def scan(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The outputs and the last state, which is `[h]` or `[h, c]`."""
        raise NotImplementedError

    def forward(self, inputs: Any) -> Tensor:
        x, *given = [inputs] if isinstance(inputs, Tensor) else reversed(inputs)
        return self.run(x, States.table(States.of_sequences), given)

    def run(self, x: Tensor, states: dict[nn.Module, Any], given: Sequence[Tensor] = ()) -> Tensor:
        if x.dim() != 3:
            raise ValueError(f"This layer takes a batch of sequences, which has 3 dimensions, and got {list(x.shape)}.")
        time = int(self.batch_first)
        state = states.get(self) or [x.new_zeros(x.shape[1 - time], size) for size in self.state_sizes()]
        state = [*given, *state[len(given) :]]
        if not self.mask_zero:
            y, states[self] = self.scan(x, state)
            return y
        # Stretches without a masked step still run in one piece.
        keep = x.ne(0).any(-1, keepdim=True).to(x.dtype)
        ends = list(range(x.shape[time]))
        if not torch.compiler.is_exporting():
            ends = sorted({*keep.amin((1 - time, 2)).eq(0).nonzero()[:, 0].tolist(), ends[-1]})
        pieces, start = [], 0
        for end in ends:
            y, state = self.scan(x.narrow(time, start, end + 1 - start), state)
            state, start = [each * keep.select(time, end) for each in state], end + 1
            pieces.append(y)
        states[self] = state
        return torch.cat(pieces, time) * keep


class SequenceLSTM(SequenceLayer, nn.LSTM):  # type: ignore[misc]
    def __init__(
        self, input_size: int, hidden_size: int, proj_size: int = 0, batch_first: bool = False, mask_zero: bool = False
    ) -> None:
        super().__init__(input_size, hidden_size, proj_size=proj_size, batch_first=batch_first)
        self.mask_zero = mask_zero

    def state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def scan(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if self.proj_size and torch.compiler.is_exporting():  # ONNX's LSTM has no projection
            return projected_scan(self, x, state)
        y, last = nn.LSTM.forward(self, x, (state[0][None].contiguous(), state[1][None].contiguous()))
        return y, [each[0] for each in last]


class StepLSTM(SequenceLSTM):
    """Takes one step a call. A Sequencer gives it all the steps at once."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.steps([x])[0]

    def steps(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        x = torch.stack(list(inputs))
        y = self.run(x[:, None] if x.dim() == 2 else x, States.table(States.of_steps))
        return list((y[:, 0] if x.dim() == 2 else y).unbind())


class SequenceRNN(SequenceLayer, nn.RNN):  # type: ignore[misc]
    def __init__(self, input_size: int, hidden_size: int, batch_first: bool = False) -> None:
        super().__init__(input_size, hidden_size, batch_first=batch_first)
        self.mask_zero = False

    def state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def scan(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        y, last = nn.RNN.forward(self, x, state[0][None].contiguous())
        return y, [last[0]]


class LoopedLayer(SequenceLayer):
    """For what torch.nn has no layer for. The weights are named and ordered as they would be there."""

    gates: ClassVar[int]

    def __init__(
        self, input_size: int, hidden_size: int, proj_size: int = 0, batch_first: bool = False, mask_zero: bool = False
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.batch_first, self.mask_zero = batch_first, mask_zero
        self.weight_ih_l0 = nn.Parameter(torch.zeros(self.gates * hidden_size, input_size))
        self.weight_hh_l0 = nn.Parameter(torch.zeros(self.gates * hidden_size, proj_size or hidden_size))
        self.bias_ih_l0 = nn.Parameter(torch.zeros(self.gates * hidden_size))
        if proj_size:
            self.weight_hr_l0 = nn.Parameter(torch.zeros(proj_size, hidden_size))

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, batch_first={self.batch_first}, mask_zero={self.mask_zero}"


class WideningLSTM(LoopedLayer):
    """An LSTM whose projection is not smaller than its cell, which torch.nn.LSTM refuses."""

    gates = 4

    def state_sizes(self) -> tuple[int, ...]:
        return self.proj_size, self.hidden_size

    def scan(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return projected_scan(self, x, state)


def projected_scan(layer: Any, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    (h, c), outputs, time = state, [], int(layer.batch_first)
    for step in (x @ layer.weight_ih_l0.T + layer.bias_ih_l0).unbind(time):
        write, keep, candidate, show = (step + h @ layer.weight_hh_l0.T).chunk(4, -1)
        c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
        h = (show.sigmoid() * c.tanh()) @ layer.weight_hr_l0.T
        outputs.append(h)
    return torch.stack(outputs, time), [h, c]


class SequenceGRU(LoopedLayer):
    """Resets the state before the recurrent matrix multiplies it, where torch.nn.GRU does so afterwards."""

    gates = 3

    def state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def scan(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (h,), outputs, time, split = state, [], int(self.batch_first), 2 * self.hidden_size
        to_gates, to_candidate = self.weight_hh_l0.T.split(split, 1)
        for step in (x @ self.weight_ih_l0.T + self.bias_ih_l0).unbind(time):
            reset, update = (step[:, :split] + h @ to_gates).sigmoid().chunk(2, -1)
            h = torch.lerp((step[:, split:] + (reset * h) @ to_candidate).tanh(), h, update)
            outputs.append(h)
        return torch.stack(outputs, time), [h]


class Sequencer(Container):
    """Runs its child on each step: the elements of a list, or a tensor's first dimension."""

    def forward(self, inputs: Any) -> Any:
        with States.using(States.table(States.of_sequences).setdefault(self, {}), None):
            outputs = run_steps(self[0], list(inputs.unbind() if isinstance(inputs, Tensor) else inputs))
        return torch.stack(outputs) if isinstance(inputs, Tensor) else outputs


def run_steps(layer: nn.Module, steps: list[Any]) -> list[Any]:
    """A chain runs layer by layer and not step by step. The result is the same, and its LSTMs run in one piece."""
    if type(layer) is nn.Sequential:
        for inner in layer:
            steps = run_steps(inner, steps)
        return steps
    return layer.steps(steps) if isinstance(layer, StepLSTM) and steps else [layer(step) for step in steps]


class Repeater(Container):
    """Runs its child for `count` steps on one input, and returns the list of the results."""

    def __init__(self, *layers: nn.Module, count: int) -> None:
        super().__init__(*layers)
        self.count = count

    def forward(self, x: Any) -> list[Any]:
        with States.using({}, None):
            return run_steps(self[0], [x] * self.count)


class BiSequencerLM(Container):
    """Merges, for each step, what its first child made of the earlier ones and its second of the later ones."""

    def forward(self, inputs: Sequence[Any]) -> Any:
        steps = list(as_table(inputs))
        before, after = self[0](steps[:-1]), self[1](steps[1:])
        return self[2]([[torch.zeros_like(before[0]), *before], [*after, torch.zeros_like(after[0])]])


class Recurrence(Container):
    """Gives its child `[input, previous output]`. At first that is zeros of `shape`, a tuple or a list of them."""

    def __init__(self, *layers: nn.Module, shape: Any, sample_rank: int = 1) -> None:
        super().__init__(*layers)
        self.shape, self.sample_rank = shape, sample_rank

    def forward(self, x: Any) -> Any:
        states = States.table(States.of_steps)
        states[self] = self.advance(x, states[self] if self in states else self.zeros(first_tensor(x), self.shape))
        return states[self]

    def advance(self, x: Any, state: Any) -> Any:
        return self[0]([x, state])

    def zeros(self, x: Tensor, shape: Any) -> Any:
        if isinstance(shape, list):
            return [self.zeros(x, each) for each in shape]
        like = next(self.parameters(), x)  # the input may be indices
        return like.new_zeros(*x.shape[: int(x.dim() > self.sample_rank)], *shape)


class LSTMRecurrence(Recurrence):
    """Its child takes `[input, h, c]` to `[h, c]`, of which only h is the output."""

    def forward(self, x: Any) -> Any:
        return super().forward(x)[0]

    def advance(self, x: Any, state: Any) -> Any:
        return self[0]([x, *state])


class Recurrent(Container):
    """A simple RNN of five children. The first step has no feedback, and goes through `start` instead."""

    def forward(self, x: Any) -> Any:
        start, read, feedback, transfer, merge = self
        states = States.table(States.of_steps)
        states[self] = transfer(merge([read(x), feedback(states[self])]) if self in states else start(read(x)))
        return states[self]


class MaskZero(Container):
    """Zeroes its child's results for the samples whose input, or the first tensor of it, is all zeros."""

    def __init__(self, *layers: nn.Module, sample_rank: int) -> None:
        super().__init__(*layers)
        self.sample_rank = sample_rank

    def forward(self, x: Any) -> Any:
        first = first_tensor(x)
        batch = first.shape[: int(first.dim() > self.sample_rank)]
        masked = first.reshape(*batch, -1).ne(0).any(-1).logical_not()
        return self.fill(self[0](x), masked)

    def fill(self, y: Any, masked: Tensor) -> Any:
        if not isinstance(y, Tensor):
            return [self.fill(item, masked) for item in y]
        return y.masked_fill(masked.reshape(*masked.shape, *[1] * (y.dim() - masked.dim())), 0)
