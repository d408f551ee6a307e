"""The errors that torchrelay raises on purpose, and its warnings."""

import inspect
import warnings

# Frames of these packages stand between the user's line and the place where we find something to warn of.
_INTERMEDIARIES = frozenset({"torchrelay", "torch", "contextlib", "functools"})


class TorchrelayError(Exception):
    """Base of every error that torchrelay raises on purpose. The message names the object, the cause and the remedy.

    Example:
        try:
            tr.release("missing.pt")
        except tr.TorchrelayError as error:
            print(error)
    """


class UsageError(TorchrelayError, ValueError):
    """An argument is wrong in itself, whatever the files or the model hold. The commands exit with status 2."""


class FormatError(TorchrelayError):
    """A file is in no format that torchrelay reads, or uses a part of its format that is not supported."""


class DamagedFileError(FormatError):
    """A file is in a known format, but is truncated or corrupt."""


class MismatchError(TorchrelayError):
    """Two things that must agree do not: a checkpoint and a model, the sources of an average, or two replicas."""


class WorkerError(TorchrelayError):
    """A worker process, or another rank of the job, died, froze or could not start."""


class MissingExtraError(TorchrelayError, ImportError):
    """A feature needs a package that the base install leaves out."""


class WaitTimeoutError(TorchrelayError, TimeoutError):
    """A wait ran past the timeout that its caller set."""


class Preempted(SystemExit):
    """`Checkpoints.save` has written the checkpoint that a signal asked for. The exit status is 128 + the signal."""


class TorchrelayWarning(UserWarning):
    """The category of every warning that torchrelay gives.

    Example:
        import warnings
        warnings.simplefilter("error", tr.TorchrelayWarning)
    """


def warn(message: str) -> None:
    """Give a `TorchrelayWarning` that points at the innermost line of the user's own code."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERMEDIARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TorchrelayWarning, stacklevel=level)
