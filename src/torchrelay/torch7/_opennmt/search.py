"""Beam search, as OpenNMT's `translate.lua` does it with its default options."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch

from torchrelay.torch7._opennmt.model import Decoder, DecoderState
from torchrelay.torch7._opennmt.text import END, START, Token


class Hypothesis(NamedTuple):
    tokens: list[Token]
    score: float  # the log-probability of its words


def beam_search(decoder: Decoder, state: DecoderState, features: int, width: int, longest: int) -> list[Hypothesis]:
    """The best translation for each row of `state`.

    A finished hypothesis leaves the beam. A sentence is done once its best finished one is ahead of the whole beam.
    """
    device, count = state.context.device, len(state.context)
    best = [Hypothesis([], -math.inf)] * count
    open_sentences = torch.arange(count, device=device)
    state = state.rows(open_sentences.repeat_interleave(width))
    history = torch.tensor([START, *[END] * features], device=device).expand(count * width, 1, -1)
    scores = state.context.new_full((count, width), -math.inf)
    scores[:, 0] = 0
    for step in range(longest + 1):
        (words, *others), state = decoder(history[:, -1], state)
        scores, chosen = (scores[..., None] + words.unflatten(0, scores.shape)).flatten(1).topk(width)
        if not step:  # an empty translation is ruled out only now, so it has cost a place in the beam
            scores, order = scores.masked_fill(chosen % words.shape[1] == END - 1, -math.inf).sort(descending=True)
            chosen = chosen.gather(1, order)
        parents = chosen // words.shape[1] + width * torch.arange(len(scores), device=device)[:, None]
        token = torch.stack([chosen % words.shape[1], *(each.argmax(1)[parents] for each in others)], -1) + 1
        history = torch.cat([history[parents], token[:, :, None]], 2)
        finished = (token[..., 0] == END) | (step == longest)
        for row, place in finished.nonzero().tolist():
            sentence, score = int(open_sentences[row]), float(scores[row, place])
            if score > best[sentence].score:
                best[sentence] = Hypothesis(_aligned(history[row, place, 1:].tolist()), score)
        leaders = scores.new_tensor([best[sentence].score for sentence in open_sentences.tolist()])
        goes_on = scores[:, 0] > leaders
        if not goes_on.any():
            break
        scores, open_sentences = scores.masked_fill(finished, -math.inf)[goes_on], open_sentences[goes_on]
        history, state = history[goes_on].flatten(0, 1), state.rows(parents[goes_on].flatten())
    return best


def _aligned(steps: list[Token]) -> list[Token]:
    """A word's features are predicted one step after it. The last step's word only ends the sentence."""
    return [[word, *features] for (word, *_), (_, *features) in pairwise(steps)]
