"""An epoch's batches of keys, from any batch on, as a function of the seed and the epoch."""

import copy
import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import BatchSampler, Dataset, RandomSampler, SequentialSampler, WeightedRandomSampler

from torchrelay._errors import MismatchError
from torchrelay.data.fetching import Task
from torchrelay.data.generators import Generators
from torchrelay.data.search import nearby

_CHUNK = 64  # batches drawn for each exchange of the generators' states, and covered by a fingerprint
_STATELESS = (SequentialSampler, RandomSampler, WeightedRandomSampler)


class Fingerprint(NamedTuple):
    """Identifies the order of an epoch, by its first batches."""

    epoch: int
    digest: str


@dataclass(frozen=True)
class Order:
    sampler: Any  # of batches if `batched`, and otherwise of keys
    batched: bool
    seed: int

    def tasks(self, epoch: int, start: int) -> tuple[Fingerprint, Iterator[Task]]:
        """The epoch's batches, less the first `start`. The sampler runs on a stream of its own."""
        stream, generators = f"{self.seed} {epoch}", Generators.of(self.sampler)
        with generators.preserved():
            generators.start_sampler(f"{stream} sampler")
            for sampler in self._nested_samplers():
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            head, place, batches = self._open(start)
            states = generators.states()

        def generate(place: int, states: dict[str, Any]) -> Iterator[Task]:
            chunk = head[start:]
            while True:
                for keys in chunk:
                    yield Task(stream, place, keys)
                    place += len(keys)
                with generators.preserved():
                    generators.set_states(states)
                    if not (chunk := list(islice(batches, _CHUNK))):
                        return
                    states = generators.states()

        return Fingerprint(epoch, f"{digest_of(head):016x}"), generate(place, states)

    def resume(self, epoch: int, start: int, saved: Fingerprint, steps: int) -> tuple[Fingerprint, Iterator[Task]]:
        """As `tasks`, in a run that has taken `steps` batches, and whose last epoch had the order `saved`.

        A sampler that shuffles a list in place, or counts its own epochs, has to go through the earlier epochs again.
        """
        first = saved.epoch
        if first and not self._is_stateless() and self._copy().tasks(first, 0)[0] != saved:
            first = 0
        for earlier in range(first, epoch + 1):
            found, tasks = self.tasks(earlier, start if earlier == epoch else 0)
            if earlier == saved.epoch and found != saved:
                raise MismatchError(
                    f"The loader cannot resume: its {type(self._nested_samplers()[-1]).__name__} does not give the "
                    f"order that it gave in epoch {earlier} of the saved run. Build it as it was, and let it draw only "
                    "from the global generators or from one that it holds. To go on in another order, call "
                    f"loader.set_epoch({epoch + 1}) after loading."
                )
            if earlier < epoch and not self._is_stateless():
                _skip(tasks, steps + 1)  # A sampler may have no end.
        return found, tasks

    def _open(self, start: int) -> tuple[list[list[Any]], int, Iterator[list[Any]]]:
        """The first batches, the count of samples before batch `start`, and the batches that follow both."""
        if type(self.sampler) is not BatchSampler:
            batches = map(list, self.sampler) if self.batched else ([key] for key in self.sampler)
            head = list(islice(batches, _CHUNK))
            return head, sum(map(len, head[:start])) + sum(map(len, islice(batches, max(start - _CHUNK, 0)))), batches
        size, drop_last = self.sampler.batch_size, self.sampler.drop_last
        first, rest = _split_keys(self.sampler.sampler, _CHUNK * size, max(start, _CHUNK) * size)
        return list(BatchSampler(first, size, drop_last)), start * size, iter(BatchSampler(rest, size, drop_last))

    def _nested_samplers(self) -> list[Any]:
        inner = getattr(self.sampler, "sampler", None)
        return [self.sampler] if inner is None else [self.sampler, inner]

    def _is_stateless(self) -> bool:
        return type(self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler) in _STATELESS

    def _copy(self) -> "Order":
        """With a sampler that can be tried out, if it can be copied. The data sets that it holds are shared."""
        datasets = {id(dataset): dataset for dataset in nearby(self.sampler, Dataset).values()}
        with suppress(Exception):
            return replace(self, sampler=copy.deepcopy(self.sampler, datasets))
        return replace(self, sampler=())


def _split_keys(sampler: Any, count: int, start: int) -> tuple[list[Any], Iterable[Any]]:
    """A sampler's first `count` keys, and those from `start` on. The usual samplers' are sliced, not counted off."""
    if type(sampler) is SequentialSampler:
        return list(range(len(sampler))[:count]), range(start, len(sampler))
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        order = torch.randperm(len(sampler), device="cpu")
        blocks = (order[at : at + count].tolist() for at in range(start, len(order), count))
        return order[:count].tolist(), (key for block in blocks for key in block)
    keys = iter(sampler)
    first = list(islice(keys, count))
    _skip(keys, start - count)
    return first, keys


def _skip(values: Iterator[Any], count: int) -> None:
    deque(islice(values, count), maxlen=0)


def digest_of(keys: object) -> int:
    """The same in every process, for keys of plain data."""
    return xxhash.xxh3_64_intdigest(json.dumps(keys, skipkeys=True, default=_plain_key).encode())


def _plain_key(key: Any) -> Any:
    return key.tolist() if hasattr(key, "tolist") else type(key).__name__
