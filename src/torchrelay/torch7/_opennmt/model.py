"""Runs OpenNMT's networks, each of which computes one step, along a sentence.

Tokens are tensors of indices that count from 1, whose last dimension holds a word and then its features.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class DecoderState(NamedTuple):
    """Every tensor has a row for each hypothesis."""

    layers: list[Tensor]  # the state of each recurrent layer
    context: Tensor  # the encoder's output for every source word
    output: Tensor  # the last step's, which input feeding passes to the next

    def rows(self, indices: Tensor) -> "DecoderState":
        return DecoderState([each[indices] for each in self.layers], self.context[indices], self.output[indices])


class Encoder(nn.Module):
    """One direction, or two. It returns the last state of each layer, and the output for every word."""

    def __init__(self, directions: list[nn.Module], states: int, size: int, *, concatenate: bool) -> None:
        super().__init__()
        self.directions = nn.ModuleList(directions)
        self.states, self.size, self.concatenate = states, size, concatenate

    def forward(self, source: Tensor) -> tuple[list[Tensor], Tensor]:
        states, context = self._run(self.directions[0], source)
        if len(self.directions) == 1:
            return states, context
        others, backwards = self._run(self.directions[1], source.flip(1))
        return list(map(self._merge, states, others)), self._merge(context, backwards.flip(1))

    def _run(self, step: nn.Module, source: Tensor) -> tuple[list[Tensor], Tensor]:
        states, outputs = [next(self.parameters()).new_zeros(len(source), self.size)] * self.states, []
        for token in source.unbind(1):
            states = _as_list(step([*states, _as_input(token)]))
            outputs.append(states[-1])
        return states, torch.stack(outputs, 1)

    def _merge(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], -1) if self.concatenate else first + second


class Decoder(nn.Module):
    """Takes a token and a state to the log-probabilities of the next word and of each feature, and the next state."""

    def __init__(
        self, step: nn.Module, generator: nn.Module, bridge: nn.Module | None, states: int, size: int, *, feeds: bool
    ) -> None:
        super().__init__()
        self.step, self.generator, self.bridge = step, generator, bridge
        self.states, self.size, self.feeds = states, size, feeds

    def start(self, states: list[Tensor], context: Tensor) -> DecoderState:
        """From what the encoder returned. Without a bridge, its states are not used."""
        zeros = context.new_zeros(len(context), self.size)
        return DecoderState([zeros] * self.states if self.bridge is None else self.bridge(states), context, zeros)

    def forward(self, token: Tensor, state: DecoderState) -> tuple[list[Tensor], DecoderState]:
        feed = [state.output] if self.feeds else []
        *layers, output = self.step([*state.layers, _as_input(token), state.context, *feed])
        return _as_list(self.generator(output)), DecoderState(layers, state.context, output)


def _as_input(token: Tensor) -> Any:
    word, *features = token.unbind(-1)
    return [word, features if len(features) > 1 else features[0]] if features else word


def _as_list(value: Tensor | list[Tensor]) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else value
