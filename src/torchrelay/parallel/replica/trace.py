"""What comparing two runs needs: random layers held still, and a summary of each layer's inputs and outputs."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._torch import private, trees

# What each random operation gives instead. Any constant would do that keeps the layer's output alive.
_CONSTANTS = {
    **dict.fromkeys(("bernoulli", "exponential", "poisson"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like", "uniform", "normal"), 0.5),
    **dict.fromkeys(("randint", "randint_like", "random", "multinomial"), 0.0),
}
MOST_HELD_DRAWS = 3000  # With constant draws, a loop that waits for a lucky one would never end.
SAMPLE_SIZE = 256
_ARGUMENTS = {"dropout_p": 0.0, "dropout": 0.0, "lower": 0.25, "upper": 0.25}  # attention, cuDNN's RNNs, RReLU


class Event(NamedTuple):
    layer: str
    leaving: bool
    summary: list[float]  # Sums over all values, so those of the shards add up to the whole batch's.


class HeldStill(private.DispatchMode):
    """Makes random operations give the same values for a row wherever it is, also those inside fused kernels."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        still = _ARGUMENTS | {"p": 0.0} if name == "native_dropout" else _ARGUMENTS
        names = private.argument_names(func)
        args = [still.get(key, value) for key, value in zip(names, args, strict=False)]
        result = func(*args, **{key: still.get(key, value) for key, value in kwargs.items()})
        if name == "randperm":
            return result.copy_(torch.arange(len(result) - 1, -1, -1))
        return result.fill_(_CONSTANTS[name]) if name in _CONSTANTS else result


@contextmanager
def traced(layers: Mapping[str, nn.Module]) -> Iterator[list[Event]]:
    """Record each call of a layer other than the root, whose name is empty."""
    events: list[Event] = []

    def note(name: str, leaving: bool, layer: nn.Module, *values: Any) -> None:
        events.append(Event(name, leaving, _summary(values[-1] if leaving else values)))

    with ExitStack() as stack:
        for name, layer in layers.items():
            if name:
                stack.enter_context(layer.register_forward_pre_hook(partial(note, name, False), with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(partial(note, name, True)))
        yield events


def first_difference(reference: list[Event], shards: Iterable[list[Event]], tolerance: float) -> str | None:
    """The layer that was running when the shards' values first stopped adding up to the `reference`."""
    seen: dict[tuple[str, bool, int], list[list[float]]] = {}
    for events in shards:
        counts = Counter[tuple[str, bool]]()
        for layer, leaving, summary in events:
            counts[layer, leaving] += 1
            seen.setdefault((layer, leaving, counts[layer, leaving]), []).append(summary)
    running, counts = [""], Counter()
    for layer, leaving, expected in reference:
        counts[layer, leaving] += 1
        summaries = seen.get((layer, leaving, counts[layer, leaving]), [])
        if summaries and all(len(summary) == len(expected) for summary in summaries):
            for value, *parts in zip(expected, *summaries, strict=True):
                # A value that does not depend on the batch, such as a position embedding, is whole in every shard.
                if not any(math.isclose(value, v, rel_tol=tolerance, abs_tol=1e-30) for v in (sum(parts), parts[0])):
                    return running[-1]
        running.pop() if leaving else running.append(layer)
    return None


def describe_layer(layers: Mapping[str, nn.Module], name: str | None) -> str:
    return f"layer {name!r} ({type(layers[name]).__name__})" if name else "the module's own forward"


def sample(tensor: Tensor) -> Tensor:
    """A few values from all over a tensor. The samples of two tensors add up to that of their sum."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return private.sparse_parts(tensor)[1].sum().reshape(1)
    if tensor.numel() <= SAMPLE_SIZE:
        return tensor.flatten().clone()
    return tensor.take(_sampled_positions(tensor.numel(), tensor.device))


@functools.lru_cache(maxsize=1024)
def _sampled_positions(size: int, device: torch.device) -> Tensor:
    return torch.tensor([step * 2_654_435_761 % size for step in range(SAMPLE_SIZE)], device=device)


def _summary(value: Any) -> list[float]:
    return [number for tensor in trees.extract(value)[1] for number in _sums(tensor)]


def _sums(tensor: Tensor) -> list[float]:
    if tensor.is_sparse or not tensor.is_floating_point():
        return []
    values = tensor.detach().double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
    return [values.clamp(min=0).sum().item(), values.clamp(max=0).sum().item(), values.square().sum().item()]
