"""Turning replication on and off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from torchrelay._errors import UsageError
from torchrelay._torch import attachment
from torchrelay.parallel.engine import Devices, Engine

_Module = TypeVar("_Module", bound=nn.Module)


def parallelize(
    module: _Module, devices: Devices = "auto", *, split: Any = 0, combine: Any = 0, sharded: bool = False
) -> _Module:
    """Run `module`'s `forward` on several replicas, with one device's outputs, gradients and buffers.

    The module is changed in place and returned: its class, attributes and `state_dict` keys stay as they are.

    Args:
        module: Its samples may meet only in batch norm. `verify` checks that.
        devices: A list of devices, or a count of the kind that the module is on at each call. "auto" is every visible
            GPU for a CUDA module, and one replica for a CPU module. Under `torchrun` the ranks are the replicas.
        split: The batch dimension of the arguments, `None` to send one whole, or "items" for a list with one entry a
            sample; or a dict of those by argument name, nested like the arguments.
        combine: Nested like the output: a dimension, `Join`, "items", "sum", "mean", `Mean`, or `None` to leave an
            output behind. Or a function from one replica's output to such rules.
        sharded: Under `torchrun`, each rank passes only its own rows, which it gets from `shard`.

    Example:
        model = tr.parallelize(Net(), devices=2)
        criterion(model(x), y).backward()
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"parallelize takes a torch.nn.Module, not a {type(module).__name__}.")
    attachment.retire(module)
    attachment.attach(module, Engine(module, devices, split, combine, sharded))
    return module


def unparallelize(module: _Module) -> _Module:
    """Make `module`, and any parallelized module inside it, plain again. Returns `module`.

    Example:
        model = tr.unparallelize(model)
    """
    for layer in module.modules():
        attachment.retire(layer)
    return module


@contextmanager
def local(module: _Module) -> Iterator[_Module]:
    """Within the block, `module` and any parallelized module inside it run as plain modules, on their own device.

    Example:
        with tr.local(model):
            tokens = model.generate(prompt)
    """
    engines = engines_in(module)
    for engine in engines:
        engine.pauses += 1
    try:
        yield module
    finally:
        for engine in engines:
            engine.pauses -= 1


def engines_in(module: nn.Module) -> list[Engine]:
    return [engine for layer in module.modules() if (engine := attachment.engine_of(layer))]
