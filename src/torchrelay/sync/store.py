"""`ModelSync`, a worker's handle on a store."""

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchrelay._arguments import check_timeout, whole_number
from torchrelay._errors import MismatchError, UsageError, WaitTimeoutError
from torchrelay.sync.barrier import Barrier
from torchrelay.sync.folder import Folder, Word, store_path
from torchrelay.sync.layout import Layout, bare_tensors
from torchrelay.sync.locks import Region, attempts, held_by_this_thread
from torchrelay.sync.master import Master
from torchrelay.sync.state import State

_handles: "weakref.WeakSet[ModelSync]" = weakref.WeakSet()


class ModelSync:
    """A master copy of a model's weights, shared by any threads and processes of one user on one machine.

    Every handle with the same name attaches to the same store, as one more worker. The store lives until its last
    handle is gone. A handle that reaches another process, by fork or by pickle, is a new worker there.

    Args:
        name: Up to 200 ASCII letters, digits, "_", "." and "-".
        folder: Where the store's memory lies. It must be on a local file system.
        observer: Whether this handle, as of a live evaluator, is left out of `workers` and never waited for.

    Example:
        model = torch.nn.Linear(4, 2)
        with tr.ModelSync("my-run") as store:
            store.initialize(model)
            with store.lock():
                store.pull(model)
                torch.nn.init.zeros_(model.bias)
                store.push(model)
    """

    def __init__(self, name: str, *, folder: str | os.PathLike[str] = "/dev/shm", observer: bool = False) -> None:
        self._name, self._path, self._observer = name, store_path(name, folder), observer
        self._closed = False
        self._master: Master | None = None
        self._attaching = threading.RLock()
        _handles.add(self)
        self._attach()

    @property
    def version(self) -> int:
        """0 until the store is initialized, then 1, and one more for each push or shared step."""
        return self._attach().version

    @property
    def workers(self) -> int:
        """How many workers are attached and alive."""
        return len(self._attach().folder.members(Region.WORKERS))

    @property
    def worker_id(self) -> int:
        """This worker's number, counted from 0 in order of attachment and never reused. An observer has -1."""
        return self._attach().folder.worker_id

    def initialize(self, model: nn.Module) -> int:
        """Fill an empty store from `model`, or `model` from a store that has weights. Returns the version."""
        master = self._attach()
        if not master.version:
            with master.lock():
                if not master.version:
                    version = master.create(bare_tensors(model))
                    return master.binding(model).synced(model, version)
        return self.pull(model)

    def push(self, model: nn.Module) -> int:
        """Make `model`'s parameters and buffers the master copy, and return the new version."""
        master = self._attach()
        binding = master.binding(model)
        tensors = binding.tensors(model)
        with master.lock():
            return binding.synced(model, master.publish(tensors))

    def pull(self, model: nn.Module, *, newer_than: int | None = None) -> int:
        """Copy the last complete version into `model`, and return that version.

        With `newer_than`, `model` is left as it is unless the store has a later version than that.
        """
        master = self._attach()
        if newer_than is not None and (version := master.version) <= _version("newer_than", newer_than):
            return version
        binding = master.binding(model)
        version = master.read(binding.tensors(model))
        if binding.is_trained and master.was_loaded_between(binding.version, version):
            binding.gradients_cleared = True
            model.zero_grad()  # They were taken at weights that have nothing to do with these.
        return binding.synced(model, version)

    def wait(self, version: int, *, timeout: float | None = None) -> int:
        """Wait for a later version than `version`, and return it. Raises a TimeoutError after `timeout` seconds."""
        _version("version", version)
        check_timeout(timeout)
        for _ in attempts(timeout):
            master = self._attach()
            if master.version > version:
                return master.version
            if timeout is None and held_by_this_thread(master.folder.locks, Region.WRITE):
                raise UsageError(f"Nobody can push to {self._name!r} while this thread has its lock. Wait outside it.")
        raise WaitTimeoutError(
            f"The store {self._name!r} had nothing newer than version {version} after {timeout} s. "
            "Raise the timeout, or check that a worker is pushing."
        )

    def lock(self, *, timeout: float | None = None) -> AbstractContextManager[object]:
        """Keep other threads and processes from pushing during a `with` block. They can still pull.

        Blocks may nest. Raises a TimeoutError if the lock is not free within `timeout` seconds.
        """
        check_timeout(timeout)
        return self._attach().lock(timeout)

    def state(self, *, timeout: float | None = None) -> AbstractContextManager[dict[str, Any]]:
        """A small shared dict of JSON values, under a lock of its own for the length of a `with` block.

        The changes are kept, all together, if the block ends without an exception.
        """
        check_timeout(timeout)
        return State(self._attach().folder, timeout)

    def barrier(self, *, workers: int = 0, timeout: float | None = None) -> None:
        """Wait until every live worker is here. Raises a TimeoutError after `timeout` seconds.

        `workers` also waits for those yet to start, until that many have attached in the life of the store.
        """
        check_timeout(timeout)
        if self._observer:
            raise UsageError(f"An observer of the store {self._name!r} takes no part in the barrier. Use a worker.")
        Barrier(self._attach().folder, whole_number("workers", workers)).wait(timeout)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the last complete version, by bare name, which a plain model can load. Empty at version 0."""
        master = self._attach()
        if not master.version:
            return {}
        stored = master.layout.stored
        copies = {name: torch.empty(spec.shape, dtype=spec.dtype, device="cpu") for name, spec in stored.items()}
        master.read(list(copies.values()))
        return {name: copies[master.layout.owners[name]] for name in master.layout.specs}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Push the tensors of `state_dict`, which have bare names. An empty store is initialized with them."""
        if not state_dict:
            raise UsageError(f"The state_dict for the store {self._name!r} has no tensors. Give a model's weights.")
        master = self._attach()
        with master.lock():
            if not master.version:
                master.create(state_dict)
                return
            layout, given = master.layout, Layout.of(state_dict)
            # A file need not keep ties, so here equal values stand for them.
            layout.require(Layout(given.specs, given.owners | layout.owners), "The state_dict", self._name)
            for name, owner in layout.owners.items():
                if given.owners[name] != given.owners[owner] and not torch.equal(state_dict[name], state_dict[owner]):
                    raise MismatchError(
                        f"{name!r} and {owner!r} are tied in the store {self._name!r}, but differ in the state_dict. "
                        "Initialize the store with a model that does not tie them."
                    )
            master.header[Word.LAST_LOAD] = master.version + 1
            master.publish(layout.select(state_dict))

    def close(self) -> None:
        """Leave the store. The last handle to leave frees its memory."""
        with self._attaching:
            master, self._master, self._closed = self._master, None, True
        if master is not None:
            master.folder.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), folder=os.path.dirname(self._path), observer=self._observer), (self._name,)

    def __repr__(self) -> str:
        master = self._master
        status = "not attached" if master is None else f"worker {master.folder.worker_id}, version {master.version}"
        return f"<ModelSync {self._name!r}: {status}>"

    def _attach(self) -> Master:
        """This process's view of the store. A forked child attaches at its first use, so idle ones are no workers."""
        master = self._master
        if master is None:
            with self._attaching:
                if self._closed:
                    raise UsageError(f"This handle on the store {self._name!r} is closed. Make a new ModelSync.")
                master = self._master = self._master or Master(self._name, Folder(self._path, observer=self._observer))
        return master


def _detach_in_child() -> None:
    for handle in _handles:
        handle._master, handle._attaching = None, threading.RLock()


os.register_at_fork(after_in_child=_detach_in_child)


def _version(name: str, value: int) -> int:
    return whole_number(name, value, least=-1)
