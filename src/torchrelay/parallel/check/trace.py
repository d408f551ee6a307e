"""Summarises each layer's inputs and outputs, to see where two runs part, and disturbs them as rounding does."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._torch import private, trees
from torchrelay._torch.devices import widest_float
from torchrelay._torch.tensors import irregular
from torchrelay.parallel.context import current

_LEAST_DISTURBANCE = 4e-6
_BLOCK = 1 << 20  # values that are summed at a time


class Event(NamedTuple):
    layer: str
    leaving: bool
    summary: list[float]  # Sums over all values, so those of the shards add up to the whole batch's.


@contextmanager
def traced(select: Callable[[Tensor], Tensor | None]) -> Iterator[dict[int, list[Event]]]:
    """Record, by shard, the part that `select` takes of the tensors at each call of a layer other than the root."""
    events: dict[int, list[Event]] = {}

    def note(layer: nn.Module, *values: Any) -> None:
        shard = current.shard
        if shard is not None and not shard.in_backward and (name := shard.layer_names.get(id(layer))):
            tensors = (t.detach() for t in trees.tensors_in(values[-1]) if t.is_floating_point() and not t.is_sparse)
            with private.dispatch_modes_paused():
                summary = [number for tensor in tensors for number in _sums(select(tensor))]
            events.setdefault(shard.index, []).append(Event(name, len(values) > 1, summary))

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(note), hooks.register_module_forward_hook(note):
        yield events


@contextmanager
def disturbing(size: float) -> Iterator[None]:
    def hook(layer: nn.Module, args: Any, output: Any) -> Any:
        is_leaf = current.shard is not None and not private.child_table(layer)
        return disturbed(output, size) if is_leaf and isinstance(output, Tensor) else None

    with nn.modules.module.register_module_forward_hook(hook):
        yield


def disturbed(tensor: Tensor, size: float) -> Tensor:
    """With its last bits changed. The opposite `size` changes them the other way, and so flips any near tie."""
    if not tensor.is_floating_point() or tensor.is_sparse or tensor.is_nested:
        return tensor
    scale = max(abs(size), torch.finfo(tensor.dtype).eps, _LEAST_DISTURBANCE) * (1 if size > 0 else -1)
    return tensor * (pattern(tensor) * scale + 1)


def pattern(like: Tensor) -> Tensor:
    return irregular(like.numel(), like.device).to(like.dtype).view(like.shape)


def distances(reference: Sequence[Event], shards: Sequence[Sequence[Event]]) -> list[tuple[str, float]]:
    """For each event of the `reference`: the layer that was running, and how far the shards' sum is from it."""
    seen: dict[tuple[str, bool, int], list[list[float]]] = {}
    for events in shards:
        for key, event in _numbered(events):
            seen.setdefault(key, []).append(event.summary)
    running, found = [""], []
    for key, (layer, leaving, expected) in _numbered(reference):
        summaries, errors = seen.get(key, []), [0.0]
        if summaries and all(len(summary) == len(expected) for summary in summaries):
            for value, *parts in zip(expected, *summaries, strict=True):
                # A value that does not depend on the batch, such as a position embedding, is whole in every shard.
                errors.append(min(abs(value - v) / max(abs(value), abs(v), 1e-30) for v in (sum(parts), parts[0])))
        found.append((running[-1], max(errors)))
        running.pop() if leaving else running.append(layer)
    return found


def _numbered(events: Sequence[Event]) -> Iterator[tuple[tuple[str, bool, int], Event]]:
    counts = Counter[tuple[str, bool]]()
    for event in events:
        counts[event[:2]] += 1
        yield (*event[:2], counts[event[:2]]), event


def _sums(tensor: Tensor | None) -> list[float]:
    if tensor is None:
        return []
    total = torch.zeros(2, dtype=widest_float(tensor.device), device=tensor.device)
    for block in tensor.reshape(-1).split(_BLOCK):
        values = block.where(block.abs() < min(1e30, torch.finfo(block.dtype).max), 0).to(total.dtype)
        total += torch.stack([values.abs().sum(), values.square().sum()])
    return total.tolist()
