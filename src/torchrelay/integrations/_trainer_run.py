"""One call of `Trainer.train`: its batches, its place in them, and what a checkpoint needs for an exact resume."""

import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback
from transformers.trainer_pt_utils import find_batch_size, safe_globals

import torchrelay as tr
from torchrelay._torch import attachment, rng, trees
from torchrelay.checkpoint.signals import Listener
from torchrelay.data.reader import Stream
from torchrelay.integrations import _subclasses
from torchrelay.integrations._loaders import Resumable, Sampled, SampledBySeed, resumable
from torchrelay.integrations._shared import changed, generator_states, on_any_rank

_FILE = "rng_state_torchrelay.pth"  # By that beginning, `release` and other tools know that it holds no model.
_FILE_OF_0_2 = "rng_state_loader.pth"
_WORKER_SETTINGS = "num_workers", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context"


class Run(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Follows the loop as its first callback, and takes over the stock trainer's skipping of batches."""

    def __init__(self, trainer: Any, rows: int, models: list[nn.Module], checkpoint: str | None) -> None:
        self._trainer, self._rows, self._models, self._checkpoint = trainer, rows, models, checkpoint
        self._saved: dict[str, Any] | None = None  # until the loop has been brought there
        self._epoch = self._batches = 0  # The batches are those trained on in this epoch.
        self._is_finished = self._is_preempted = self._was_short = self._counts_rows = False
        self._at_stop: dict[str, Any] | None = None
        if checkpoint is not None and (path := Path(checkpoint, _FILE)).exists():
            with safe_globals():
                self._saved = torch.load(path, map_location="cpu", weights_only=True)

    @contextmanager
    def attached(self, *, is_preemptible: bool) -> Iterator[None]:
        """Around the loop. The methods are replaced on the trainer itself, and so come after any subclass's."""
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        methods: dict[str, Any] = {"get_train_dataloader": self._make_loader, "get_batch_samples": self._take_batch}
        if self._checkpoint is not None and not trainer.args.ignore_data_skip:
            methods |= {"_init_training_state": self._find_place, "get_resumed_dataloader": self._go_on}
            methods |= {"_load_rng_state": lambda _: None}
        self._stock = {name: getattr(trainer, name) for name in methods}
        with ExitStack() as stack:
            stack.enter_context(changed(trainer, **methods))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*was read again up to its saved position", tr.TorchrelayWarning)
            callbacks.insert(0, self)
            stack.callback(callbacks.remove, self)
            if is_preemptible:
                callbacks.append(preemption := _Preemption(trainer, self))
                stack.callback(callbacks.remove, preemption)
            yield

    # The batches

    def _make_loader(self) -> Any:
        outer, args = self._stock["get_train_dataloader"](), self._trainer.args
        self._reads_ahead = isinstance(outer, DataLoaderShard)
        inner = outer.base_dataloader if self._reads_ahead else outer
        self._loader_rows = self._rows * _subclasses.steps_in_a_batch(args)
        size = getattr(inner, "batch_size", None) or getattr(getattr(inner, "batch_sampler", None), "batch_size", None)
        if size is not None and size != self._loader_rows:
            raise self._other_rows(size)
        self._counts_rows = size is None
        if type(inner) is DataLoader and isinstance(inner.dataset, IterableDataset):
            readers = ((self._saved or {}).get("loader", {}).get("state") or {}).get("readers")
            inner = _StockStream.like(inner, args.seed if args.data_seed is None else args.data_seed, readers)
        self._loader: Resumable = resumable(inner)
        if type(self._loader) is Sampled and inner.num_workers:
            self._loader = SampledBySeed(inner, args.seed)
        if self._reads_ahead:
            outer.base_dataloader = self._loader
        self._outer = outer if self._reads_ahead else self._loader
        return self._outer

    def _take_batch(self, *args: Any, **kwargs: Any) -> Any:
        """A loader that names no batch size is held to it by its batches. Only an epoch's last may be short."""
        batches, items = self._stock["get_batch_samples"](*args, **kwargs)
        if len(batches) > 1:
            raise self._other_rows(len(batches) * self._loader_rows)
        if self._counts_rows and batches and (rows := find_batch_size(batches[0])) is not None:
            if self._was_short or rows > self._loader_rows:
                raise self._other_rows(self._was_short or rows)
            self._was_short = rows if rows < self._loader_rows else False
        return batches, items

    def _other_rows(self, rows: int) -> Exception:
        return tr.UsageError(
            f"{type(self._trainer).__name__} would train on {rows} rows a step, and not on global_batch_size="
            f"{self._rows}. Have its get_train_dataloader take the batch size from self.args.train_batch_size."
        )

    # The loop

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._was_short = False
        if self._is_finished:
            self._epoch, self._batches, self._is_finished = self._epoch + 1, 0, False
        if self._saved is not None:
            self._restore(self._saved, args)
            self._saved = self._saved if self._batches else None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batches += 1

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The loop also comes here when it stops in mid-epoch, and may evaluate before it saves."""
        self._loader.end_pass()
        if self._is_preempted or (control.should_training_stop and not self._loader.is_exhausted):
            self._at_stop = self._place()
        else:
            self._is_finished = True

    def preempt(self) -> None:
        self._is_preempted = True

    # Saving

    def save(self, folder: str) -> None:
        trainer = self._trainer
        state = {
            "rows": self._rows,
            "repairs": list(map(attachment.all_repairs, self._models)),
            "weights": [weight.detach() for weight in self._other_weights()],
            "rollouts": {name: vars(trainer)[name] for name in _subclasses.ROLLOUTS if name in vars(trainer)},
        }
        torch.save(state | (self._at_stop or self._place()), Path(folder, _FILE))

    def _place(self) -> dict[str, Any]:
        loader = self._loader.position(reads_ahead=self._reads_ahead, is_finished=self._is_finished)
        return {"epoch": self._epoch, "batches": self._batches, "loader": loader, "generators": generator_states()}

    def _other_weights(self) -> list[Tensor]:
        """Those that change in training and are not the model's, such as a loss's own classifier."""
        own = set(self._trainer.model.parameters())
        trained = [weight for group in self._trainer.optimizer.param_groups for weight in group["params"]]
        moving = [weight for model in _subclasses.moving_models(self._trainer) for weight in model.parameters()]
        return [weight for weight in trained + moving if weight not in own]

    # Resuming

    def _find_place(self, max_steps: int, steps_per_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        """Return the epoch to go on in, and the batches of it that are done."""
        epoch, batches = self._stock["_init_training_state"](max_steps, steps_per_epoch, epochs, *args)
        state, folder = self._trainer.state, Path(str(self._checkpoint))
        if not any(folder.glob("optimizer*")):
            raise tr.MismatchError(
                f"{folder} has no optimizer state, as after save_only_model=True, so the run cannot go on as it would "
                "have. Load the model from it with from_pretrained, and start a new run."
            )
        saved = self._saved = self._saved or self._of_other_checkpoint(folder, epoch, batches, steps_per_epoch)
        if saved["rows"] != self._rows:
            raise tr.MismatchError(
                f"{folder} was saved with {saved['rows'] or 'another number of'} rows a step, so global_batch_size="
                f"{self._rows} would skip or repeat rows. Use the saved size, or load the model from it with "
                "from_pretrained and start a new run."
            )
        self._epoch, self._batches, self._is_finished = saved["epoch"], saved["batches"], saved["loader"]["is_finished"]
        if state.global_step >= max_steps:
            return epochs, 0
        return (self._epoch + 1, 0) if self._is_finished else (self._epoch, self._batches)

    def _of_other_checkpoint(self, folder: Path, epoch: int, batches: int, steps_per_epoch: int) -> dict[str, Any]:
        """What a checkpoint of the stock trainer, or of torchrelay 0.2.0, tells of the same things."""
        stock = json.loads((folder / "trainer_state.json").read_text())
        rows = stock["train_batch_size"]
        at: dict[str, Any] = {"passes": epoch + 1, "is_ahead": False, "is_finished": False}
        if isinstance(loader := self._loader.loader, _StockStream):
            for _ in loader.steps(stock["global_step"]):
                at["state"] = loader.state_dict()
            epoch, batches = at["state"]["epoch"], at["state"]["batch"]
        else:  # Its batch size is that of one device and one micro-batch.
            is_alike = abs(stock["epoch"] * steps_per_epoch - stock["global_step"]) < 0.5
            rows = self._rows if is_alike else None if rows == self._rows else rows
        if not batches:
            epoch, at = epoch - 1, at | {"passes": epoch, "is_finished": True, "kind": None}
        elif (folder / _FILE_OF_0_2).exists():
            noted = torch.load(folder / _FILE_OF_0_2, weights_only=True)
            for ours, theirs in ("first", "before_epoch"), ("before", "before_batch"):
                at[ours] = {name: noted[theirs][name] for name in ("torch", "python", "numpy") if theirs in noted}
            at["is_ahead"] = "before_batch" in noted
        with rng.preserved():
            self._stock["_load_rng_state"](str(folder))
            generators = generator_states()
        at["fetches"] = batches
        return {"rows": rows, "epoch": epoch, "batches": batches, "loader": at, "generators": generators}

    def _restore(self, saved: dict[str, Any], args: Any) -> None:
        for model, repairs in zip(self._models, saved.get("repairs", ()), strict=False):
            attachment.restore_repairs(model, repairs)
        for weight, value in zip(self._other_weights(), saved.get("weights", ()), strict=False):
            weight.detach().copy_(value)
        if args.ignore_data_skip:
            self._epoch = saved["epoch"] + saved["loader"]["is_finished"]
            return
        for name, value in saved.get("rollouts", {}).items():
            vars(self._trainer)[name] = trees.map_tensors(lambda tensor: tensor.to(args.device), value)
        if self._reads_ahead:
            self._outer.set_epoch(saved["epoch"])
        try:
            self._loader.resume(saved["loader"])
        except tr.MismatchError as error:
            reason = str(error).partition(". ")[0]
            raise tr.MismatchError(
                f"{reason}. Give the trainer the same data, or set ignore_data_skip=True to begin the epoch anew."
            ) from None
        tr.RandomState().load_state_dict(saved["generators"])

    def _go_on(self, loader: Any, _: int) -> Any:
        """The callbacks have begun an epoch that the unbroken run was in the middle of, and may have drawn."""
        assert self._saved is not None
        tr.RandomState().load_state_dict(self._saved["generators"])
        self._saved = None
        return loader


class _Preemption(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Stands in for `enable_jit_checkpoint`, which may save inside a step, and on each rank at another one."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run, self._listener, self._is_due = trainer, run, Listener(), False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if on_any_rank(bool(self._listener.received))[0] and not control.should_training_stop:
            self._is_due = control.should_training_stop = True
            self._run.preempt()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_due:
            control.should_evaluate = control.should_save = control.should_log = False
            self._trainer._save_checkpoint(self._trainer.model, None)


class _StockStream(tr.DataLoader[Any]):  # type: ignore[misc, name-defined, unused-ignore]
    """Reads a stream in the order of torch's loader, whose workers take turns with one batch each."""

    @classmethod
    def like(cls, loader: DataLoader[Any], seed: int, readers: int | None) -> "_StockStream":
        names = "batch_size", "drop_last", "collate_fn", "worker_init_fn", *_WORKER_SETTINGS
        settings = {name: getattr(loader, name) for name in names}
        return cls(loader.dataset, seed=seed, readers=readers or max(loader.num_workers, 1), **settings)

    def _stream(self) -> Stream:
        stream = super()._stream()
        stream = replace(stream, finish=partial(_collate_once, stream.finish))
        if stream.readers > 1:
            return replace(stream, most_rows=0)
        return stream if self.num_workers else replace(stream, is_worker=False, worker_init_fn=None)


def _collate_once(collate: Any, rows: list[Any], stream: str, place: int, _: bool) -> Any:
    """The stock trainer takes a collator that does not repeat itself, so that is not tested."""
    return collate(rows, stream, place, False)
