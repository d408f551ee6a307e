"""One reader's pass over an iterable data set, which cannot tell what process it is in or who shares that process."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset

from torchrelay._errors import UsageError
from torchrelay._torch import private, rng
from torchrelay.data import huggingface
from torchrelay.data.generators import Generators
from torchrelay.data.search import Search, is_data, is_of_a_library

_LARGEST_COPIED = 2**24  # bytes of an array


class ReaderInfo:
    """What `get_worker_info` gives a stream. It notes whether the stream has asked which part is its own."""

    def __init__(self, index: int, count: int, seed: int, dataset: Any) -> None:
        self.values = {"id": index, "num_workers": count, "dataset": dataset}
        self.asked: set[str] = set()
        self.seed = seed

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("values", ()):
            raise AttributeError(name)
        self.asked.add(name)
        return self.values[name]


class Source:
    """Gives the rows of reader `index` of `count`, as a worker of torch's loader would get them.

    Like a worker, it has its own copy of the data set and its own state of every generator. `rows`, `state` and
    `load` must be used inside `turn`. The global generators are left anywhere, for the caller to put back.
    """

    def __init__(
        self,
        dataset: Any,
        index: int,
        count: int,
        seed: int,
        epoch: int,
        worker_init_fn: Callable[[int], None] | None,
        is_worker: bool,
    ) -> None:
        self._dataset = dataset = _copy_of(dataset)
        stream, search = f"{seed} {epoch} reader", Search(dataset)
        self.info = ReaderInfo(index, count, xxhash.xxh3_64_intdigest(stream.encode()) // 4 + index, dataset)
        self._shown = self.info if is_worker else None
        self.why_no_state = _why_no_state(dataset, search)
        # The library seeds its own generators. A stream of the user's may shuffle with one and then take its part of
        # the result, so there every reader must draw the same.
        held = {p: x for p, x in Generators.held(search).items() if not huggingface.is_theirs(search.holder_of(p))}
        self._held = Generators(held)
        self._generators = Generators.of_process() | self._held
        with self._held.preserved():
            Generators.of_process().starter(stream)(index)
            self._held.starter(stream)(index if huggingface.is_theirs(dataset) else 0)
            self._states = self._generators.states()
        self._first_states = {name: _as_bytes(state) for name, state in self._states.items()}
        with self.turn():
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
            if worker_init_fn is not None:
                worker_init_fn(index)
        self.rows = _rows(dataset, self.info)

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._held.preserved(), private.as_loader_worker(self._shown), huggingface.without_threads():
            self._generators.set_states(self._states)
            yield
            self._states = self._generators.states()

    def state(self) -> dict[str, Any] | None:
        """Return the data set's state and those of the generators that it has drawn from, if it has a state."""
        if self.why_no_state:
            return None
        state = self._dataset.state_dict()  # That of `datasets` is a copy already.
        state = state if huggingface.is_theirs(self._dataset) else copy.deepcopy(state)
        return {"dataset": state, "generators": self._drawn(self._generators.states())}

    def draws(self) -> str:
        """Return a digest of where the generators stood at the end of the last turn."""
        return xxhash.xxh3_64_hexdigest(b"".join(map(_as_bytes, self._drawn(self._states).values())))

    def _drawn(self, states: dict[str, Any]) -> dict[str, Any]:
        return {name: state for name, state in states.items() if _as_bytes(state) != self._first_states[name]}

    def load(self, state: dict[str, Any]) -> None:
        self._dataset.load_state_dict(copy.deepcopy(state["dataset"]))
        self._generators.set_states(state["generators"])

    def close(self) -> None:
        with self.turn():
            self.rows.close()


def _rows(dataset: Any, info: ReaderInfo) -> Any:
    """A stream that gives its first row without asking for its part is not divided, so reader 0 has all of it."""
    rows = iter(dataset)
    row = next(rows, end := object())
    if not info.asked:
        if info.values["id"]:
            return
        info.values["num_workers"] = 1
    while row is not end:  # `for` would call `iter` again, which may rewind a data set.
        yield row
        row = next(rows, end)


def _why_no_state(dataset: Any, search: Search) -> str:
    """Return what would make a resume fast, or nothing if the data set's state may do."""
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return "Give it state_dict and load_state_dict"
    if huggingface.has_shuffle_buffer(search):
        return "The state of its `shuffle` leaves the buffer out. Pass shuffle_buffer= to the loader instead"
    return ""


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state, 5)


def _copy_of(dataset: Any) -> Any:
    """Copy what a stream may change as it runs, and share what is large or cannot be copied."""
    search, memo = Search(dataset, narrow=True), {}
    for path, value in search.objects.items():
        if type(value) in (list, dict) and len(value) > 64 and is_data(value):
            memo[id(value)] = value.copy()
        elif path and _is_shared(value, search.holder_of(path)):
            memo[id(value)] = value
    try:
        return copy.deepcopy(dataset, memo)
    except TypeError as error:
        raise UsageError(
            f"Each reader needs its own copy of {type(dataset).__name__}, which cannot be copied ({error}). Make that "
            "object in __iter__."
        ) from error


def _is_shared(value: Any, holder: Any) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(value, np.memmap) or not value.flags.writeable or value.nbytes > _LARGEST_COPIED
    if isinstance(value, torch.Tensor):  # The library keeps a stream's epoch in shared memory.
        return (value.is_shared() and not huggingface.is_theirs(holder)) or value.nbytes > _LARGEST_COPIED
    if isinstance(value, IterableDataset | rng.Generator | list | tuple | dict):
        return False
    if is_of_a_library(value):  # A tokenizer or a table is shared. A part of a pipeline is not.
        return hasattr(value, "__getitem__") or not (hasattr(value, "__iter__") or hasattr(value, "state_dict"))
    try:
        value.__reduce_ex__(4)
    except Exception:  # an open file or a lock
        return True
    return False
