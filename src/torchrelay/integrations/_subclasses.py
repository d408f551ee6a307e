"""What `RelayMixin` knows of the trainers of TRL and sentence-transformers. It imports neither."""

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import transformers
from torch import nn

import torchrelay as tr
from torchrelay._job import rank_and_size
from torchrelay.integrations._shared import changed

_ROUND = "generation_batch_size", "steps_per_generation"
_GIVEN = "_torchrelay_given_round"
# GRPO and RLOO keep a round of completions for several steps, and no checkpoint of theirs has it.
ROLLOUTS = "_step", "_buffered_inputs"


def _note_given_round() -> None:
    """Have each config remember which of `_ROUND` the user gave.

    TRL fills the other in from the micro-batch size and the number of ranks. After that, nothing tells the two apart.
    """
    stock = transformers.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(args: Any) -> None:
        if all(hasattr(args, name) for name in _ROUND):
            vars(args).setdefault(_GIVEN, tuple(getattr(args, name) for name in _ROUND))
        stock(args)

    transformers.TrainingArguments.__post_init__ = post_init  # type: ignore[method-assign, assignment, unused-ignore]


_note_given_round()


def default_arguments(trainer: Any, constructor: Any) -> Any:
    if constructor.__func__ is not transformers.Trainer.__init__:
        raise tr.UsageError(f"{type(trainer).__name__} needs args=, to read per_device_train_batch_size from.")
    return transformers.TrainingArguments("tmp_trainer")


def refuse_unfit(trainer: Any) -> None:
    if any(base.__name__ == "AsyncGRPOTrainer" for base in type(trainer).__mro__):
        raise tr.UsageError("AsyncGRPOTrainer's batches depend on its ranks and on timing. Use GRPOTrainer.")


def batch_arguments(args: Any, size: int) -> dict[str, Any]:
    """A config's own values that depend on the batch size, as they would be on one device with `size` rows a step."""
    values = {}
    if getattr(args, "use_vllm", False) and rank_and_size()[1] > 1:
        raise tr.UsageError("With use_vllm=True only one rank would get the completions. Start it without torchrun.")
    if getattr(args, "precompute_ref_batch_size", 0) is None:  # This runs before the models are parallelized.
        values["precompute_ref_batch_size"] = args.per_device_train_batch_size
    if not all(hasattr(args, name) for name in _ROUND):
        return values
    if _GIVEN not in vars(args):
        raise tr.UsageError(
            f"This {type(args).__name__} was made before torchrelay.integrations.transformers was imported, so it is "
            "not known whether generation_batch_size or steps_per_generation was given. Import that module first."
        )
    (completions, steps), accumulation = vars(args)[_GIVEN], args.gradient_accumulation_steps
    completions = completions or (steps or accumulation) * size // accumulation
    if completions % size or completions % args.num_generations:
        raise tr.UsageError(
            f"A round of {completions} completions is not a multiple of both global_batch_size={size} and "
            f"num_generations={args.num_generations}. Give a generation_batch_size that is."
        )
    return values | dict(zip(_ROUND, (completions, completions // size), strict=True))


def steps_in_a_batch(args: Any) -> int:
    """For how many steps one batch of the loader has rows."""
    return args.steps_per_generation if _GIVEN in vars(args) else 1


def trained(trainer: Any) -> list[nn.Module]:
    """The parts of the trainer's model to parallelize."""
    model = trainer.model
    if any(base.__module__.startswith("sentence_transformers.") for base in type(model).__mro__):
        return list(_stock_models(model)) or [model]  # Its own modules write to their argument.
    return [model, _backbone(model)] if _distils(trainer) else [model]


def other_models(trainer: Any) -> list[nn.Module]:
    """The reference, reward, teacher and guide models that the trainer holds, also in lists, dicts and losses."""
    own, found = set(trainer.model.modules()), dict[nn.Module, None]()
    for value in vars(trainer).values():
        for member in value.values() if type(value) is dict else value if type(value) is list else [value]:
            if isinstance(member, nn.Module):
                found |= {model: None for model in _stock_models(member) if own.isdisjoint(model.modules())}
    return list(map(_backbone, found) if _distils(trainer) else found)


def moving_models(trainer: Any) -> list[nn.Module]:
    """Other models whose weights change in training, though no optimizer has them."""
    return [trainer.ref_model] if getattr(trainer.args, "sync_ref_model", False) else []


def evaluating_on_every_rank() -> AbstractContextManager[None]:
    """An evaluator of sentence-transformers would deal its texts to the ranks, and give only the first its results."""
    if (module := sys.modules.get("sentence_transformers.base.trainer")) is None:
        return nullcontext()
    return changed(module, distributed_evaluation=lambda *_, **__: nullcontext(True))


def _distils(trainer: Any) -> bool:
    """TRL's `DistillationTrainer` calls the backbones, and applies the heads in chunks."""
    return hasattr(trainer, "teacher_models")


def _backbone(model: Any) -> nn.Module:
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


def _stock_models(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, transformers.PreTrainedModel) or hasattr(type(module), "get_base_model"):
        yield module
    else:
        for child in module.children():
            yield from _stock_models(child)
