"""The errors that torchrelay raises on purpose."""


class TorchrelayError(Exception):
    """Base of every error that torchrelay raises on purpose. The message names the object, the cause and the remedy.

    Example:
        try:
            tr.release("model.pt")
        except tr.TorchrelayError as error:
            print(error)
    """


class MissingExtraError(TorchrelayError, ImportError):
    """A feature needs a package that the base install leaves out."""


class UsageError(TorchrelayError, ValueError):
    """An argument is wrong in itself, whatever the files or the model hold. The commands exit with status 2."""


class WaitTimeoutError(TorchrelayError, TimeoutError):
    """A wait ran past the timeout that its caller set."""
