"""Gives a LightningModule's `forward` the trainer's progress on every replica. Lightning never pickles its trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from torchrelay._torch.attachment import Adapter
from torchrelay.parallel.context import CannotCut, current

# These travel as plain attributes of the module, so a change does not have it pickled again.
_PREFIX = "_trainer_"
_COUNTS = ("global_step", "current_epoch", "max_epochs", "max_steps", "world_size")
_STAGES = ("training", "validating", "testing", "predicting", "sanity_checking")


class LightningAdapter(Adapter):
    def prepare(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if current.shard is None:
            trainer = next(filter(None, (vars(layer).get("_trainer") for layer in module.modules())), None)
            vars(module).update({_PREFIX + name: trainer and getattr(trainer, name) for name in _COUNTS + _STAGES})
        return kwargs

    def on_replica(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_run, module, forward)


class _Progress:
    """A worker's stand-in for the trainer."""

    global_rank = local_rank = 0

    def __init__(self, module: nn.Module) -> None:
        self._attributes = vars(module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if _PREFIX + name not in self._attributes:
            raise CannotCut(
                f"forward reads trainer.{name}, but the other replicas know only the trainer's step, epoch, limits and "
                "stage. Read it in the step, and pass it to forward as an argument."
            )
        return self._attributes[_PREFIX + name]


def _run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current.shard is None or vars(module).get(_PREFIX + "global_step") is None:
        return forward(*args, **kwargs)
    layers = [vars(layer) for layer in module.modules() if "_current_fx_name" in vars(layer)]
    orphans = [attributes for attributes in layers if attributes["_trainer"] is None]
    loggers = [attributes for attributes in layers if "log" not in attributes]
    for attributes in orphans:
        attributes["_trainer"] = _Progress(module)
    for attributes in loggers:
        attributes["log"] = _refuse_log
    try:
        return forward(*args, **kwargs)
    finally:
        for attributes in orphans:
            attributes["_trainer"] = None
        for attributes in loggers:
            attributes.pop("log", None)


def _refuse_log(name: str, *_: Any, **__: Any) -> None:
    raise CannotCut(
        f"self.log({name!r}) inside forward would see only one shard's rows. Return the value from forward, and log it "
        "in the step."
    )
