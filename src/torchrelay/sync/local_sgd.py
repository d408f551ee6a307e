"""Local steps with periodic averaging."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchrelay._arguments import check_timeout, whole_number
from torchrelay._errors import UsageError
from torchrelay.sync.barrier import Barrier, Rendezvous
from torchrelay.sync.baseline import Baseline, BatchNorm, batch_norms, merge_buffers
from torchrelay.sync.locks import LockFile, Mutex, Region, held_by_this_thread
from torchrelay.sync.master import Master, ledger_key
from torchrelay.sync.state_file import Tree, private_copy
from torchrelay.sync.store import ModelSync
from torchrelay.sync.wrapper import Wrapper

# Both change in the same push as the weights, so a round whose last worker is killed is applied once or redone.
_ROUNDS = ledger_key("rounds of averaging")
_MOMENTUM = ledger_key("block momentum")


class LocalSGD(Wrapper):
    """Steps on this worker's own weights, and after `every` steps averages them with the other workers'.

    The average becomes the master copy and every worker's model. It waits for each live worker that has a LocalSGD on
    the store and is not at its barrier. The constructor initializes an empty store, and brings `model` up to date from
    any other.

    Args:
        optimizer: Any torch optimizer over parameters of `model`. Its state stays with this worker.
        model: This worker's own model.
        store: This worker's handle.
        every: The steps in a block.
        block_momentum: The share of the master copy's last change that is added to the averaged parameters.
        timeout: The seconds after which a wait for the others raises a `TimeoutError`.

    Example:
        model = torch.nn.Linear(4, 2)
        with tr.ModelSync("my-run") as store:
            optimizer = tr.LocalSGD(torch.optim.SGD(model.parameters(), lr=0.1), model, store, every=8)
            store.barrier(workers=1)  # the number of workers, so that all are in the first average
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            optimizer.average()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        store: ModelSync,
        every: int,
        *,
        block_momentum: float = 0.0,
        timeout: float | None = None,
    ) -> None:
        whole_number("every", every, least=1)
        if not isinstance(block_momentum, int | float) or not 0 <= block_momentum < 1:
            raise UsageError(f"block_momentum is {block_momentum!r}. Give a number from 0 up to, but less than, 1.")
        check_timeout(timeout)
        super().__init__(optimizer, model, store)
        self._every, self._block_momentum, self._timeout = every, block_momentum, timeout
        self._steps = 0  # since the last average
        self._member: tuple[int, Callable[[], object]] | None = None  # the worker's id, and the way to leave
        self._thread = threading.current_thread()  # the last to step
        self._baseline = Baseline(store._attach().binding(model).named(model), with_parameters=True)
        self._join(store._attach())
        self._pull_if_behind()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one local step, and average if it ends a block of `every`."""
        if not self._steps:
            self._join(self._store._attach())
            self._pull_if_behind()
        if self._gradient_predates_load() and closure is None:
            return None
        loss = self._optimizer.step() if closure is None else self._optimizer.step(closure)
        self._steps += 1
        if self._steps >= self._every:
            self.average()
        return loss

    def average(self) -> None:
        """End this worker's block now, as after the last batch. If it has taken no step, it just gets the result."""
        master = self._store._attach()
        if held_by_this_thread(master.folder.locks, Region.WRITE):
            raise UsageError("LocalSGD cannot average while this thread has the store's lock. Step outside it.")
        self._join(master)
        binding = master.binding(self._model)
        named = binding.named(self._model)
        start = binding.version if self._steps else -1
        tensors, base = master.layout.select(named), master.layout.select(self._baseline.tensors)
        master.part(master.folder.worker_id).write({"start": start, "tensors": tensors, "base": base})
        parameters = {name for name, tensor in named.items() if isinstance(tensor, nn.Parameter)}
        _Round(master, parameters, batch_norms(self._model, named), self._block_momentum).wait(self._timeout)
        self._steps = 0
        self._store.pull(self._model)

    def close(self) -> None:
        """Stop taking part, so that the others no longer wait for this worker. Closing the store does so too."""
        if self._member is not None:
            self._member[1]()
            self._member = None

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, with the place in the block and the shared momentum under "block"."""
        master = self._store._attach()
        with master.lock():
            momentum = private_copy(master.tree(master.slot, _MOMENTUM), torch.device("cpu"))
        return {**self._optimizer.state_dict(), "block": {"steps": self._steps, "momentum": momentum}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, or the state of a plain optimizer."""
        master = self._store._attach()
        block = state_dict.get("block", {"steps": 0, "momentum": {}})
        for name, tensor in block["momentum"].items():
            if name not in master.layout.stored or tensor.shape != master.layout.stored[name].shape:
                raise UsageError(f"The saved block momentum of {name!r} does not fit the model. Load it into its own.")
        self._optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != "block"})
        self._steps = block["steps"]
        with master.lock():
            master.replace_tree(_MOMENTUM, dict(block["momentum"]))

    def _join(self, master: Master) -> None:
        """Be waited for from now on. A forked child is a new worker, and joins again."""
        worker = master.folder.worker_id
        if worker < 0:
            raise UsageError(f"An observer of the store {master.name!r} cannot average. Give LocalSGD a worker.")
        master.binding(self._model).baselines.add(self._baseline)
        is_new = self._member is None or self._member[0] != worker
        if is_new or self._thread is not threading.current_thread():
            self._thread = threading.current_thread()
            with master.lock():
                if any(map(self._is_rival, master.averagers)):
                    raise UsageError(
                        f"Another thread averages another model through this handle on the store {master.name!r}, but "
                        "a handle is one worker. Give each thread a ModelSync of its own."
                    )
                master.averagers.add(self)
                if is_new:
                    membership = LockFile(master.folder.locks)
                    self._member = worker, weakref.finalize(self, membership.close)
                    membership.take(Region.AVERAGERS + worker, shared=True)

    def _is_rival(self, other: "LocalSGD") -> bool:
        in_another_thread = other._thread is not self._thread and other._thread.is_alive()
        return in_another_thread and other._member is not None and other._model is not self._model


class _Round(Rendezvous):
    """Each worker leaves its weights in a file of its own before it comes, so a kill spoils nobody else's."""

    purpose = "LocalSGD's average"
    regions = Region.AT_EVEN_ROUND, Region.AT_ODD_ROUND

    def __init__(self, master: Master, parameters: set[str], norms: list[BatchNorm], block_momentum: float) -> None:
        super().__init__(master.folder)
        self._master, self._parameters, self._norms, self._block_momentum = master, parameters, norms, block_momentum

    def lock(self) -> Mutex:
        # Ending a round takes the write lock anyway, and a second lock could be taken in the opposite order.
        return self._master.lock()

    def generation(self) -> int:
        return self._master.count(self._master.slot, _ROUNDS)

    def expected(self) -> set[int]:
        members = self.folder.members(Region.AVERAGERS) & self.folder.members(Region.WORKERS)
        return members - Barrier(self.folder).present()

    def end(self, present: set[int]) -> None:
        master = self._master
        master.discard_parts(keep=present)
        parts = []
        for worker in sorted(present):
            part = master.part(worker).read()
            start = part["start"].cell.item()
            if start == master.version:
                parts.append(part["tensors"])
            elif start >= 0 and not master.was_loaded_between(start, master.version):
                parts.append(self._carried_over(part["base"], part["tensors"]))
        weights = master.slots[master.slot]
        trees: dict[int, Tree] = {_ROUNDS: {}}
        if parts:
            weights = [_mean(copies) for copies in zip(*parts, strict=True)]
            if self._block_momentum:
                trees[_MOMENTUM] = self._add_momentum(weights)
        master.publish(weights, trees)

    def _carried_over(self, base: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        """The master copy, moved by a block that began at the older weights `base`."""
        master = self._master
        old, own, newest = (
            dict(zip(master.layout.stored, side, strict=True)) for side in (base, tensors, master.slots[master.slot])
        )
        trained = {name for name in old if name in self._parameters and _is_continuous(old[name])}
        others = {name: tensor for name, tensor in old.items() if name not in trained}
        changed, clashes = merge_buffers(self._norms, others, own, newest)
        changed |= {name: own[name] + (newest[name] - old[name]) for name in trained}
        return [newest[name] if name in clashes else changed.get(name, newest[name]) for name in old]

    def _add_momentum(self, means: list[Tensor]) -> Tree:
        """Move the parameters among `means` on by a share of the last change, and return the whole new change."""
        master = self._master
        last, change = master.tree(master.slot, _MOMENTUM), {}
        for index, (name, old) in enumerate(zip(master.layout.stored, master.slots[master.slot], strict=True)):
            # Not buffers: momentum could carry a running variance below zero.
            if name in self._parameters and _is_continuous(old):
                if name in last:
                    means[index] = means[index].add(last[name], alpha=self._block_momentum)
                change[name] = means[index] - old
        return change


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _mean(copies: tuple[Tensor, ...]) -> Tensor:
    """Counters and flags have no mean, and take the first worker's value. Rounding never moves a frozen tensor."""
    first, *others = copies
    if not _is_continuous(first) or all(torch.equal(first, other) for other in others):
        return first
    total = first.to(torch.float32 if first.dtype.itemsize < 4 else first.dtype, copy=True)
    for other in others:
        total += other.to(total.dtype)
    return total.div_(len(copies))
