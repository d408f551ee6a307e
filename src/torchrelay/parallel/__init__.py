"""Data parallelism that gives one device's numbers. docs/architecture.md follows a call through these files."""

from torchrelay.parallel.api import local, parallelize, unparallelize
from torchrelay.parallel.combine import Join, Mean
from torchrelay.parallel.verification import VerifyReport, verify

__all__ = ["Join", "Mean", "VerifyReport", "local", "parallelize", "unparallelize", "verify"]
