"""Data parallelism that gives one device's numbers. docs/architecture.md follows a call through these files."""

from torchrelay.parallel.api import local, parallelize, shutdown, unparallelize
from torchrelay.parallel.batch.combine import Join, Mean
from torchrelay.parallel.fsdp.clipping import clip_grad_norm_
from torchrelay.parallel.replica.collectives import all_sum
from torchrelay.parallel.verification import VerifyReport, verify

__all__ = [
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
]
