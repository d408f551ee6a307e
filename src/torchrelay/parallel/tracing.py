"""What `verify` needs from a pass: random layers held still, and a summary of each layer's inputs and outputs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchrelay._torch import trees

# What each random operation gives instead. Any constant would do that keeps the layer's output alive.
_CONSTANTS = {
    **dict.fromkeys(("bernoulli", "exponential", "poisson"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like", "uniform", "normal"), 0.5),
    **dict.fromkeys(("randint", "randint_like", "random", "multinomial"), 0.0),
}
_ARGUMENTS = {"dropout_p": 0.0, "dropout": 0.0, "lower": 0.25, "upper": 0.25}  # attention, cuDNN's RNNs, RReLU


class Event(NamedTuple):
    layer: str
    leaving: bool
    summary: list[float]  # Sums over all values, so those of the shards add up to the whole batch's.


class HeldStill(TorchDispatchMode):
    """Makes random operations give the same values for a row wherever it is, also those inside fused kernels."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes a worker seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        still = _ARGUMENTS | {"p": 0.0} if name == "native_dropout" else _ARGUMENTS
        names = [argument.name for argument in func._schema.arguments]
        args = [still.get(key, value) for key, value in zip(names, args, strict=False)]
        result = func(*args, **{key: still.get(key, value) for key, value in kwargs.items()})
        return result.fill_(_CONSTANTS[name]) if name in _CONSTANTS else result


@contextmanager
def still_and_traced(layers: Mapping[str, nn.Module]) -> Iterator[list[Event]]:
    """Record each call of a layer other than the root, whose name is empty."""
    events: list[Event] = []

    def note(name: str, leaving: bool, layer: nn.Module, *values: Any) -> None:
        events.append(Event(name, leaving, _summary(values[-1] if leaving else values)))

    with ExitStack() as stack:
        for name, layer in layers.items():
            if name:
                stack.enter_context(layer.register_forward_pre_hook(partial(note, name, False), with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(partial(note, name, True)))
        stack.enter_context(HeldStill())
        yield events


def _summary(value: Any) -> list[float]:
    return [number for tensor in trees.extract(value)[1] for number in _sums(tensor)]


def _sums(tensor: Tensor) -> list[float]:
    if tensor.is_sparse or not tensor.is_floating_point():
        return []
    values = tensor.detach().double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
    return [values.clamp(min=0).sum().item(), values.clamp(max=0).sum().item(), values.square().sum().item()]
