"""Asynchronous steps on the master copy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchrelay._arguments import whole_number
from torchrelay._errors import MismatchError, UsageError
from torchrelay.sync.baseline import Baseline, batch_norms, merge_buffers
from torchrelay.sync.folder import Word
from torchrelay.sync.group_state import GroupState
from torchrelay.sync.layout import copy
from torchrelay.sync.locks import LockFile, Mutex, Region
from torchrelay.sync.master import Master
from torchrelay.sync.optimizer_state import (
    covers,
    drop_stateless,
    from_tree,
    not_in_place,
    note_stateless,
    state_key,
    step_in_place,
    to_tree,
)
from torchrelay.sync.state_file import Tree
from torchrelay.sync.store import ModelSync
from torchrelay.sync.wrapper import Wrapper


class AsyncOptimizer(Wrapper):
    """Applies this worker's gradients to the master copy, and leaves the result in `model`.

    The optimizer's state is shared with the other workers; its settings, such as the learning rate, are not. The
    constructor initializes an empty store, and brings `model` up to date from any other.

    Args:
        optimizer: Any torch optimizer over parameters of `model`.
        model: This worker's own model.
        store: This worker's handle.
        locked: Whether steps take turns, each changing the weights and the state as one push. Otherwise they run at
            once in shared memory (Hogwild).
        max_staleness: A gradient that is more versions old than this is dropped.

    Raises:
        MismatchError: From `step`, which then changes nothing: the master copy has moved on, and would replace a change
            that this worker made outside the optimizer.

    Attributes:
        staleness: By how many versions the last step's gradient was behind the master copy. `None` before any step.
        dropped: How many gradients were too stale, or from before the store was loaded, and so were not applied.

    Example:
        model = torch.nn.Linear(4, 2)
        with tr.ModelSync("my-run") as store:
            optimizer = tr.AsyncOptimizer(torch.optim.Adam(model.parameters()), model, store, max_staleness=8)
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        store: ModelSync,
        *,
        locked: bool = True,
        max_staleness: int | None = None,
    ) -> None:
        if max_staleness is not None:
            whole_number("max_staleness", max_staleness)
        if not locked and isinstance(optimizer, torch.optim.LBFGS):
            raise UsageError("LBFGS evaluates the model within its step, so it needs the lock. Use locked=True.")
        super().__init__(optimizer, model, store)
        _refuse_inner_optimizers(optimizer)
        self.dropped = 0
        self.staleness: int | None = None
        self._groups = GroupState(optimizer)
        self._locked, self._max_staleness = locked, max_staleness
        self._state_mark: object = None  # which shared state the optimizer's own is a copy of
        self._pull_if_behind()
        master = store._attach()
        self._baseline = Baseline(self._named(master))
        master.binding(model).baselines.add(self._baseline)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the master copy. When `locked`, a closure runs under the lock, on the newest weights."""
        master = self._store._attach()
        master.binding(self._model).baselines.add(self._baseline)  # a forked child has a new binding
        if self._locked:
            with master.lock():
                loss = self._step_in_turn(master, closure)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
            if not self._step_in_place(master):
                # Only a real step shows what state a parameter needs, so its first is taken under the lock.
                with master.lock():
                    if not self._step_in_place(master):
                        self._step_in_turn(master, None)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The shared state and this worker's settings, in the wrapped optimizer's own form."""
        master = self._store._attach()
        with master.lock():
            self._fetch_state(master, self._parameters(self._named(master)))
            drop_stateless(self._optimizer)
            return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the shared state, and this worker's settings."""
        master = self._store._attach()
        parameters = self._parameters(self._named(master))
        with master.lock():
            self._state_mark = None
            self._optimizer.load_state_dict(state_dict)
            drop_stateless(self._optimizer)
            self._groups.note_load(parameters)
            master.replace_tree(state_key(self._optimizer, parameters), self._tree(parameters))

    def _step_in_turn(self, master: Master, closure: Callable[[], Any] | None) -> Any:
        binding, named = master.binding(self._model), self._named(master)
        parameters = self._parameters(named)
        if binding.version != master.version:
            self._refuse_edits(master, named)
        if closure is not None:
            self.staleness = 0
        elif self._drop_if_stale(master):
            return None
        if binding.version != master.version:
            self._catch_up(master, named)
        key = self._fetch_state(master, parameters)
        # Should the step fail half way, the next one starts again from the master copy.
        binding.version = 0
        self._state_mark = None
        with self._watching_groups(parameters):
            loss = self._optimizer.step() if closure is None else self._optimizer.step(closure)
        note_stateless(self._optimizer, parameters)
        binding.synced(self._model, master.publish(binding.tensors(self._model), {key: self._tree(parameters)}))
        self._state_mark = _mark(master, key)
        return loss

    def _step_in_place(self, master: Master) -> bool:
        """Returns False, having done nothing, if the step needs the lock, as when some state does not exist yet."""
        named = self._named(master)
        parameters = self._parameters(named)
        with LockFile(master.folder.locks) as locks, torch.no_grad():
            slot, _ = master.hold_current(locks)
            tree = master.tree(slot, state_key(self._optimizer, parameters))
            if not (covers(tree, parameters) and self._groups.is_current(tree["groups"])):
                return False
            if master.binding(self._model).version and self._baseline.edited(named):
                return False
            if self._drop_if_stale(master):
                return True
            shared = master.named(slot)
            with self._watching_groups(parameters):
                counts = step_in_place(self._optimizer, parameters, shared, tree)
            with Mutex(master.folder.locks, Region.COUNTERS):
                buffers, _ = merge_buffers(batch_norms(self._model, named), self._baseline.tensors, named, shared)
                copy([shared[name] for name in buffers], list(buffers.values()))
                for counter, more in counts:
                    counter.add_(more)
                master.header[Word.STEPS_IN_PLACE] += 1
        self._store.pull(self._model)
        return True

    @contextmanager
    def _watching_groups(self, parameters: dict[str, Tensor]) -> Iterator[None]:
        before = self._groups.marks(parameters)
        yield
        self._groups.note_step(parameters, before)
        if not self._locked and (keys := self._groups.stepped_keys()):
            raise not_in_place(keys[0])

    def _tree(self, parameters: dict[str, Tensor]) -> Tree:
        return to_tree(self._optimizer, parameters) | {"groups": self._groups.to_tree(parameters)}

    def _drop_if_stale(self, master: Master) -> bool:
        self.staleness = master.version - master.binding(self._model).version
        is_too_old = self._max_staleness is not None and self.staleness > self._max_staleness
        if not (is_too_old or self._gradient_predates_load()):
            return False
        self.dropped += 1
        self._store.pull(self._model)
        return True

    def _fetch_state(self, master: Master, parameters: dict[str, Tensor]) -> int:
        """Bring the optimizer's own state up to date, and return the key of the shared one. Needs the write lock."""
        key = state_key(self._optimizer, parameters)
        mark = _mark(master, key)
        if mark != self._state_mark and (tree := master.tree(master.slot, key)):
            self._groups.from_tree(parameters, tree["groups"])
            from_tree(self._optimizer, parameters, tree)
            self._state_mark = mark
        return key

    def _named(self, master: Master) -> dict[str, Tensor]:
        return master.binding(self._model).named(self._model)

    def _refuse_edits(self, master: Master, named: dict[str, Tensor]) -> None:
        """Nothing says how to repeat an edit on newer weights. A load is meant to replace it."""
        version = master.binding(self._model).version
        if (
            version
            and not master.was_loaded_between(version, master.version)
            and (edited := self._baseline.edited(named))
        ):
            raise MismatchError(
                f"{edited[0]!r} was changed outside the optimizer, and the master copy has moved on since, so one of "
                "the two changes would be lost. Make the change part of the step, with register_step_post_hook."
            )

    def _catch_up(self, master: Master, named: dict[str, Tensor]) -> None:
        """Give the model the newest weights, with its own changes to the buffers on top. Needs the write lock."""
        shared, base = master.named(master.slot), self._baseline.tensors
        buffers, clashes = merge_buffers(batch_norms(self._model, named), base, named, shared)
        if master.was_loaded_between(master.binding(self._model).version or master.version, master.version):
            buffers = {}
        elif clashes and self._locked:
            raise MismatchError(
                f"This worker and another have both changed the buffer {min(clashes)!r}, so one of the two changes "
                "would be lost. Run the forward pass in a closure, as step(closure), which takes turns."
            )
        stored = master.layout.stored
        copy([named[name] for name in stored], [buffers.get(name, shared[name]) for name in stored])
        copy(list(base.values()), [shared[name] for name in base])  # or a step that fails would have them merged twice


def _refuse_inner_optimizers(optimizer: Optimizer) -> None:
    for name, value in vars(optimizer).items():
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(inner, Optimizer) and inner.state is not optimizer.state for inner in held):
            raise UsageError(
                f"{type(optimizer).__name__} holds another optimizer in {name!r}, whose state could be neither shared "
                "nor saved. Give AsyncOptimizer the inner one."
            )


def _mark(master: Master, key: int) -> object:
    return key, master.count(master.slot, key), master.header[Word.STEPS_IN_PLACE]
