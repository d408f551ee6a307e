"""Train on any number of devices, resume on any other number, release to any machine.

This module and `torchrelay.torch7` are the whole public API. Names load on first use, so that the file tools start
quickly and work without PyTorch.
"""

import importlib as _importlib
import typing as _typing

from torchrelay._errors import TorchrelayError
from torchrelay._optional import needs_extra as _needs_extra

if _typing.TYPE_CHECKING:
    from torchrelay import torch7
    from torchrelay.checkpoint import Checkpoints, RandomState, load, save
    from torchrelay.ops import SpatialSoftmax, spatial_softmax, tune
    from torchrelay.parallel import Join, Mean, gather, local, parallelize, shard, unparallelize, verify
    from torchrelay.sync import AsyncOptimizer, LocalSGD, ModelSync
    from torchrelay.weights import diff, inspect, release

__version__ = "0.1.0"

__all__ = [
    "AsyncOptimizer",
    "Checkpoints",
    "Join",
    "LocalSGD",
    "Mean",
    "ModelSync",
    "RandomState",
    "SpatialSoftmax",
    "TorchrelayError",
    "diff",
    "gather",
    "inspect",
    "load",
    "local",
    "parallelize",
    "release",
    "save",
    "shard",
    "spatial_softmax",
    "torch7",
    "tune",
    "unparallelize",
    "verify",
]

_PACKAGES = {
    "checkpoint": ("Checkpoints", "RandomState", "load", "save"),
    "ops": ("SpatialSoftmax", "spatial_softmax", "tune"),
    "parallel": ("Join", "Mean", "gather", "local", "parallelize", "shard", "unparallelize", "verify"),
    "sync": ("AsyncOptimizer", "LocalSGD", "ModelSync"),
    "weights": ("diff", "inspect", "release"),
}


def __getattr__(name: str) -> _typing.Any:
    if name == "torch7":
        return _importlib.import_module("torchrelay.torch7")
    for package, names in _PACKAGES.items():
        if name in names:
            with _needs_extra(f"torchrelay.{name}"):
                value = globals()[name] = getattr(_importlib.import_module(f"torchrelay.{package}"), name)
            return value
    raise AttributeError(f"module 'torchrelay' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
