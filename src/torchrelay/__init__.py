"""Train on any number of devices, resume on any other number, release to any machine.

This module, `torchrelay.torch7` and `torchrelay.integrations` are the whole public API. Names load on first use, so
that the file tools start quickly and work without PyTorch.
"""

import importlib as _importlib
import typing as _typing

from torchrelay._errors import (
    DamagedFileError,
    FormatError,
    MismatchError,
    Preempted,
    TorchrelayError,
    TorchrelayWarning,
    UsageError,
    WorkerError,
)
from torchrelay._job import is_main_process
from torchrelay._optional import needs_extra as _needs_extra

if _typing.TYPE_CHECKING:
    from torchrelay import torch7
    from torchrelay.checkpoint import Checkpoints, RandomState, load, save
    from torchrelay.data import DataLoader, gather, shard
    from torchrelay.parallel import (
        Join,
        Mean,
        VerifyReport,
        all_sum,
        clip_grad_norm_,
        local,
        parallelize,
        shutdown,
        unparallelize,
        verify,
    )
    from torchrelay.softmax import SpatialSoftmax, spatial_softmax
    from torchrelay.sync import AsyncOptimizer, LocalSGD, ModelSync
    from torchrelay.torch7 import ConvertReport
    from torchrelay.tuning import TuneReport, tune
    from torchrelay.weights import DiffReport, InspectReport, ReleaseReport, average, diff, inspect, release

__version__ = "0.3.0"

__all__ = [
    "AsyncOptimizer",
    "Checkpoints",
    "ConvertReport",
    "DamagedFileError",
    "DataLoader",
    "DiffReport",
    "FormatError",
    "InspectReport",
    "Join",
    "LocalSGD",
    "Mean",
    "MismatchError",
    "ModelSync",
    "Preempted",
    "RandomState",
    "ReleaseReport",
    "SpatialSoftmax",
    "TorchrelayError",
    "TorchrelayWarning",
    "TuneReport",
    "UsageError",
    "VerifyReport",
    "WorkerError",
    "all_sum",
    "average",
    "clip_grad_norm_",
    "diff",
    "gather",
    "inspect",
    "is_main_process",
    "load",
    "local",
    "parallelize",
    "release",
    "save",
    "shard",
    "shutdown",
    "spatial_softmax",
    "torch7",
    "tune",
    "unparallelize",
    "verify",
]

_PACKAGES = {
    "checkpoint": ("Checkpoints", "RandomState", "load", "save"),
    "data": ("DataLoader", "gather", "shard"),
    "parallel": (
        "Join",
        "Mean",
        "VerifyReport",
        "all_sum",
        "clip_grad_norm_",
        "local",
        "parallelize",
        "shutdown",
        "unparallelize",
        "verify",
    ),
    "softmax": ("SpatialSoftmax", "spatial_softmax"),
    "sync": ("AsyncOptimizer", "LocalSGD", "ModelSync"),
    "torch7": ("ConvertReport",),
    "tuning": ("TuneReport", "tune"),
    "weights": ("DiffReport", "InspectReport", "ReleaseReport", "average", "diff", "inspect", "release"),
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
