"""Finds out what `forward` wrote, in the module and in its arguments."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch import Tensor, nn

from torchrelay._errors import TorchrelayError, warn
from torchrelay._torch import private, trees
from torchrelay._torch.tensors import digests
from torchrelay.parallel.state.watch import ELSEWHERE, PARAMETERS, Changes, Slot, Watch

_MOST_COPIED_BYTES = 1 << 20


def presumed_constant(watch: Watch, written: Collection[Slot] = ()) -> dict[Slot, Tensor]:
    """Parameters and large buffers are too dear to copy for each shard, until `forward` has `written` to them."""
    return {
        slot: tensor
        for slot, tensor in watch.tensors.items()
        if (slot.table == PARAMETERS or tensor.nbytes > _MOST_COPIED_BYTES) and slot not in written
    }


class Writes:
    """Made just before a forward pass. An `audit` also reads the tensors, twice, to see how buffers changed."""

    def __init__(self, watch: Watch, *, audit: bool) -> None:
        self._watch = watch
        self._constants = presumed_constant(watch)
        self._frozen = [slot for slot, t in self._constants.items() if slot.table == PARAMETERS and not t.requires_grad]
        self._versions = private.versions(list(self._constants.values()))
        self._digests = dict(zip(watch.tensors, digests(watch.tensors.values()), strict=True)) if audit else {}
        self._aliases: list[tuple[Tensor, Tensor]] = []
        self._rebound: set[int] = set()

    @contextmanager
    def watching_data(self) -> Iterator[None]:
        """A write through `parameter.data` shows only in the version counter of that alias, so keep the aliases."""
        stock: Any = Tensor.data

        def get(parameter: Tensor) -> Tensor:
            self._aliases.append((parameter, alias := stock.__get__(parameter)))
            return alias

        def put(parameter: Tensor, value: Tensor) -> None:
            self._rebound.add(id(parameter))
            stock.__set__(parameter, value)

        nn.Parameter.data = property(get, put)  # type: ignore[assignment]
        try:
            yield
        finally:
            del nn.Parameter.data

    def in_place(self) -> dict[Slot, Tensor]:
        """The tensors that were presumed constant, and have been written to."""
        aliased = self._rebound | {
            id(parameter) for parameter, alias in self._aliases if any(private.versions([alias]))
        }
        after = private.versions(list(self._constants.values()))
        changes = zip(self._constants.items(), self._versions, after, strict=True)
        return {slot: tensor for (slot, tensor), old, new in changes if old != new or id(tensor) in aliased}

    def fingerprints(self, changes: Changes, *, grad: bool) -> dict[Slot, Any]:
        """After a shard: for each slot that it wrote, what shards can compare; or `None` where that would be dear."""
        for slot in self._frozen:
            if self._constants[slot].requires_grad and grad:
                raise TorchrelayError(
                    f"forward unfroze {slot.describe()}, too late for the replicas to sum its gradient. "
                    "Call requires_grad_ before calling the module."
                )
        marks: dict[Slot, Any] = dict.fromkeys(self.in_place())
        after = zip(self._digests, digests(self._watch.tensors[slot] for slot in self._digests), strict=True)
        marks |= {slot: new for slot, new in after if new != self._digests[slot] or slot in marks}
        # Reading all the weights once is enough.
        self._digests = {
            slot: old for slot, old in self._digests.items() if slot in marks or slot not in self._constants
        }
        for slot, value in changes.slots.items():
            marks[slot] = repr(value) if isinstance(value, trees.SCALARS) else tuple(digests(trees.tensors_in(value)))
        if stored := trees.tensors_in(changes.arrivals):
            marks[ELSEWHERE] = tuple(digests(stored))
        return marks


@contextmanager
def warning_if_changed(arguments: Any) -> Iterator[None]:
    tensors = trees.extract(arguments)[1]
    before = private.versions(tensors)
    yield
    after = trees.tensors_in(arguments)
    if len(after) != len(tensors) or not all(map(is_, after, tensors)) or private.versions(tensors) != before:
        warn(
            "forward changed one of its arguments in place. Each shard has a copy, so yours stays as it was. "
            "If you need the change, return it from forward."
        )
