"""One call of Lightning's `fit`: where it stands, and how a resumed one gets back there.

Lightning's own restart begins the loader anew, and leaves out whatever was still due after the save: a validation, or
a step of a plateau scheduler. So its loops are told that they stand between two batches, and the rest is done here.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch.utilities.exceptions import SIGTERMException

import torchrelay as tr
from torchrelay._torch import attachment
from torchrelay.integrations._loaders import Position, Resumable, resumable
from torchrelay.integrations._shared import changed, generator_states, on_any_rank

_KEY, _GENERATORS = "torchrelay", "torchrelay_generators"  # in a checkpoint. 0.2.0 wrote only the second.
# Where a run was when it was saved: inside a step, after a batch, after its validation, and after all that follows it;
_INSIDE, _TRAINED, _VALIDATED, _BETWEEN = "inside", "trained", "validated", "between"
# in the hooks at the end of an epoch, and after them.
_ENDING, _ENDED = "ending", "ended"
_ON_SIGTERM, _ON_REQUEUE = "_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"


class Fit:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop, self._epochs = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._is_waiting = trainer.ckpt_path is not None  # to be resumed
        self._saved: dict[str, Any] = {}
        self._validation: str | None = None  # the stage, while what follows a batch is running
        self._at_stop: dict[str, Any] | None = None  # the generators, if the loop was told to stop in mid-epoch
        self._has_validated = False
        self._due: set[str] = set()  # the handlers whose signals have come

    @contextmanager
    def attached(self) -> Iterator[None]:
        epochs, connector = self._epochs, self._trainer._signal_connector
        self._requeue = getattr(connector, _ON_REQUEUE)
        with ExitStack() as self._stack:
            for owner, name, method in (
                (epochs, "on_run_start", self._begin_epoch),
                (epochs, "on_advance_end", self._end_batch),
                (epochs.val_loop, "on_run_end", self._end_validation),
            ):
                self._stack.enter_context(changed(owner, **{name: partial(method, getattr(owner, name))}))
            handlers = {name: partial(self._note, name) for name in (_ON_SIGTERM, _ON_REQUEUE)}
            self._stack.enter_context(changed(connector, **handlers))
            yield

    def wrap(self, loader: Any) -> Resumable:
        wrapped = resumable(loader)
        wrapped.hold(self._is_waiting)
        return wrapped

    def _loaders(self) -> list[Resumable]:
        return [] if self._loop._combined_loader is None else self._loop._combined_loader.flattened

    def _lasting_validation_loaders(self) -> list[Any]:
        combined = self._epochs.val_loop._combined_loader
        return [each for each in getattr(combined, "flattened", ()) if getattr(each, "persistent_workers", False)]

    # The loop

    def _note(self, handler: str, *_: Any) -> None:
        self._due.add(handler)

    def _end_batch(self, stock: Any, fetcher: Any) -> None:
        """Signals are acted on here, so that every rank saves between the same two batches."""
        trainer = self._trainer
        terminates, requeues = on_any_rank(_ON_SIGTERM in self._due, _ON_REQUEUE in self._due)
        trainer._signal_connector.received_sigterm |= terminates
        self._validation, self._at_stop = _INSIDE, None
        if trainer.should_stop:  # That adds a validation, which the unbroken run would not have drawn for.
            with changed(trainer, should_stop=False):
                self._at_stop = None if self._epochs._should_check_val_fx(fetcher) else generator_states()
        try:
            stock(fetcher)
        except SIGTERMException:
            self._validation = None
            raise
        self._validation = None
        if requeues:
            self._due.discard(_ON_REQUEUE)
            self._requeue(0, None)

    def _end_validation(self, stock: Any) -> Any:
        self._validation, self._has_validated = self._validation and _VALIDATED, True
        return stock()

    # Saving

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        stage, module = self._stage(), self._trainer.lightning_module
        reads_ahead = None in map(sized_len, self._loaders())
        loaders = self._loaders() if self._loop.epoch_progress.total.started else []
        positions = [each.position(reads_ahead=reads_ahead, is_finished=stage in (_ENDING, _ENDED)) for each in loaders]
        accumulates = self._epochs._should_accumulate() or not module.automatic_optimization
        checkpoint[_GENERATORS] = (stage not in (_ENDING, _ENDED) and self._at_stop) or generator_states()
        checkpoint[_KEY] = {
            "stage": stage,
            "loaders": positions,
            "loaded_in": max(self._loop._last_train_dl_reload_epoch, -1),
            "has_validation_workers": self._has_validated and bool(self._lasting_validation_loaders()),
            "metrics": dict(self._trainer.callback_metrics),
            "gradients": {name: p.grad for name, p in module.named_parameters() if accumulates and p.grad is not None},
            "repairs": attachment.all_repairs(module),
        }

    def _stage(self) -> str:
        batches, epochs = self._epochs.batch_progress.total, self._loop.epoch_progress.total
        if batches.ready > batches.processed:
            return _INSIDE
        if epochs.started > epochs.processed:
            return _TRAINED if batches.processed > batches.completed else self._validation or _BETWEEN
        has_stopped = self._trainer.should_stop or self._trainer.global_step == self._trainer.max_steps
        if has_stopped and epochs.started and not self._epochs._num_ready_batches_reached():
            return _BETWEEN
        return _ENDING if epochs.processed > epochs.completed else _ENDED

    # Resuming

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """After Lightning has loaded its loops."""
        if not self._is_waiting:  # The tuner puts back what it has tried out.
            return
        self._saved = saved = dict(checkpoint.get(_KEY) or self._of_other_checkpoint())
        saved["generators"] = checkpoint.get(_GENERATORS)
        if saved["stage"] == _INSIDE:
            raise tr.MismatchError(
                f"{self._trainer.ckpt_path} was saved inside a step or a validation, so the run cannot go on as it "
                "would have. Resume from an earlier checkpoint, or take its weights with load_from_checkpoint."
            )
        attachment.restore_repairs(self._trainer.lightning_module, saved.get("repairs", {}))
        self._loop._combined_loader_states_to_load = []
        is_over = saved["stage"] in (_ENDING, _ENDED)
        for count in self._epochs.batch_progress.total, self._epochs.batch_progress.current:
            count.ready = count.started = count.completed = count.processed
        for count in self._loop.epoch_progress.total, self._loop.epoch_progress.current:
            count.ready, count.processed, count.completed = count.started, *[count.started - (not is_over)] * 2
        if not is_over:
            self._loop.restarting = True
        if _KEY in checkpoint:
            self._stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")

    def _of_other_checkpoint(self) -> dict[str, Any]:
        """What a checkpoint of another strategy, or of torchrelay 0.2.0, tells of the same things."""
        stage = {_INSIDE: _BETWEEN, _ENDING: _ENDED}.get(stage := self._stage(), stage)
        return {"stage": stage, "states": self._loop._combined_loader_states_to_load}

    def _positions(self) -> list[Position]:
        saved, loaders = self._saved, self._loaders()
        if "loaders" in saved:
            return saved["loaders"]
        states, is_over = iter(saved["states"]), saved["stage"] == _ENDED
        at = {"passes": self._loop.epoch_progress.total.started, "is_finished": is_over, "is_ahead": False}
        at |= {"fetches": self._epochs.batch_progress.current.processed}
        found = [next(states, None) if hasattr(each, "state_dict") else None for each in loaders]
        return [at | {"state": state} | ({"kind": None} if is_over and state is None else {}) for state in found]

    def start(self) -> None:
        """After the hooks at the start of training."""
        saved, trainer = self._saved, self._trainer
        if not saved:
            self._is_waiting = False
            return
        if saved.get("has_validation_workers"):  # They are seeded once, so their later passes draw no seed.
            trainer.validating = self._has_validated = True
            self._epochs.val_loop.setup_data()
            trainer.training = True
            for loader in self._lasting_validation_loaders():
                iter(loader)
        self._loop._last_train_dl_reload_epoch = saved.get("loaded_in", self._loop._last_train_dl_reload_epoch)
        trainer.callback_metrics.update(saved.get("metrics", {}))
        for name, gradient in saved.get("gradients", {}).items():
            parameter = trainer.lightning_module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        if saved["stage"] in (_ENDING, _ENDED):
            self._go_back()
        if saved["stage"] == _ENDING and self._epochs._num_ready_batches_reached():
            with changed(self._loop.epoch_progress.current, completed=trainer.current_epoch - 1):
                self._epochs.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _begin_epoch(self, stock: Any, fetcher: Any) -> None:
        stage, self._at_stop = self._saved.get("stage"), None
        if stage is None or stage in (_ENDING, _ENDED):
            if stage and not self._trainer.current_epoch:
                iter(fetcher)
            stock(fetcher)
        else:
            self._go_back(lambda: stock(iter(fetcher)))
        self._saved = {}
        if stage in (_TRAINED, _VALIDATED):
            self._epochs._skip_next_val = stage == _VALIDATED
            self._epochs.on_advance_end(fetcher)

    def _go_back(self, begin: Any = lambda: None) -> None:
        """Bring the loaders and the generators to where they were, and end Lightning's restart."""
        loaders, positions, self._is_waiting = self._loaders(), self._positions(), False
        if len(positions) != len(loaders) and self._saved["stage"] not in (_ENDING, _ENDED):
            raise tr.MismatchError(f"The run was saved in mid-epoch with {len(positions)} loaders, not {len(loaders)}.")
        for loader in loaders:
            loader.hold(False)
        for loader, at in zip(loaders, positions, strict=False):
            _set_sampler_epoch(loader, self._loop.epoch_progress.current.started - 1)
            loader.resume(at | {"is_replaced": bool(self._trainer.reload_dataloaders_every_n_epochs)})
        begin()
        self._epochs.restarting = False
        for loop in self._loop, self._epochs, self._epochs.val_loop:
            loop.on_iteration_done()
        if self._saved["generators"] is not None:
            tr.RandomState().load_state_dict(self._saved["generators"])
