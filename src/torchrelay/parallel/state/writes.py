"""Finds out what `forward` wrote, in the module and in its arguments."""

import contextvars
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, trees
from torchrelay._torch.module_state import contents_of, has_contents, put_back, state_in
from torchrelay._torch.tensors import digests, start_digests
from torchrelay.parallel import origins
from torchrelay.parallel.context import CannotCut
from torchrelay.parallel.patching import StandIn
from torchrelay.parallel.state.containers import SIZED, are_identical
from torchrelay.parallel.state.fingerprints import fingerprint
from torchrelay.parallel.state.watch import ELSEWHERE, PARAMETERS, Changes, Slot, Watch

_STOCK_DATA: Any = Tensor.data
_watching: list["Writes"] = []


class _UnwatchedData:
    """`Tensor.data` for the engine. Under a mode, such as a default device, the stock one would call our stand-in."""

    def __get__(self, tensor: Tensor, owner: type | None = None) -> Tensor:
        with private.overrides_ignored():
            return _STOCK_DATA.__get__(tensor)

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        with private.overrides_ignored():
            _STOCK_DATA.__set__(tensor, value)


DATA: Any = _UnwatchedData()


def presumed_constant(watch: Watch, written: Collection[Slot] = ()) -> dict[Slot, Tensor]:
    """Parameters and large tensors are too dear to copy for each shard, until `forward` has `written` to them."""
    known = {id(watch.all_tensors.get(slot)) for slot in written}
    return {slot: tensor for slot, tensor in watch.bulky.items() if id(tensor) not in known} if known else watch.bulky


class Writes:
    """Made just before a pass. `known` are the slots that earlier passes wrote.

    Version counters and `.data` show nearly every write. An `audit` also reads the tensors, twice, to see the rest.
    """

    def __init__(self, watch: Watch, known: Collection[Slot], *, audit: bool) -> None:
        self._watch = watch
        self._tensors = watch.all_tensors
        self._known = [slot for slot in known if slot in self._tensors]
        self._versions = private.versions(list(self._tensors.values()))
        self._frozen = [slot for slot, t in self._tensors.items() if slot.table == PARAMETERS and not t.requires_grad]
        self._digests = dict(zip(self._tensors, digests(self._tensors.values()), strict=True)) if audit else {}
        self._aliases: list[tuple[int, Tensor]] = []
        self._touched: set[int] = set()

    @contextmanager
    def watching_data(self) -> Iterator[None]:
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)

    def versions(self) -> list[int]:
        """Numbers that change with every write that leaves a mark."""
        return private.versions([*self._tensors.values(), *(alias for _, alias in self._aliases)])

    def in_place(self) -> dict[Slot, Tensor]:
        """The tensors that have been written to."""
        self._touched.update(key for key, alias in self._aliases if private.versions([alias]) != [0])
        after = private.versions(list(self._tensors.values()))
        if after == self._versions and not self._touched:
            return {}
        changes = zip(self._tensors.items(), self._versions, after, strict=True)
        return {slot: tensor for (slot, tensor), old, new in changes if old != new or id(tensor) in self._touched}

    def fingerprints(self, changes: Changes, *, grad: bool) -> dict[Slot, Any]:
        """After a shard: for each slot that it may have written, what shards can compare; `None` if they need not."""
        marks, rest = self.start_fingerprints(changes, grad=grad)
        return marks | rest()

    def start_fingerprints(
        self, changes: Changes, *, grad: bool
    ) -> tuple[dict[Slot, Any], Callable[[], dict[Slot, Any]]]:
        """`fingerprints`, with `None` for the tensors, and a function that waits for the device and gives theirs."""
        if changes.deep and (changed := self._watch.irreversible_change()) is not None:
            what = "writes to a sparse or subclassed tensor" if isinstance(changed, Tensor) else "advances an iterator"
            raise TorchrelayError(
                f"forward {what} ({type(changed).__name__}), which cannot be put back for the next shard. Name its "
                "layer in whole_batch=."
            )
        for slot in self._frozen:
            if self._tensors[slot].requires_grad and grad:
                raise CannotCut(
                    f"forward unfroze {slot.describe()}, too late for the replicas to sum its gradient. "
                    "Call requires_grad_ before calling the module."
                )
        audited = zip(self._digests.items(), digests(self._tensors[slot] for slot in self._digests), strict=True)
        self._touched.update(id(self._tensors[slot]) for (slot, old), new in audited if old != new)
        self._digests = {s: old for s, old in self._digests.items() if s.table != PARAMETERS}  # Once is enough.
        marks: dict[Slot, Any] = dict.fromkeys([*self.in_place(), *self._known])
        compared = {slot: self._tensors[slot] for slot in marks if slot not in self._watch.statistics}
        for slot, value in changes.slots.items():
            compared.pop(slot, None)
            compared |= {slot: value} if isinstance(value, Tensor) else {}
            marks[slot] = None if slot in compared else fingerprint(value)
        slots, found = list(compared), start_digests(compared.values())
        if elsewhere := sorted(filter(None, map(fingerprint, changes.elsewhere))):
            marks[ELSEWHERE] = elsewhere
        return marks, lambda: dict(zip(slots, found(), strict=True))


def _get_data(tensor: Tensor) -> Tensor:
    """A write through `tensor.data` shows only in the version counter of that alias, so keep the aliases."""
    alias = _STOCK_DATA.__get__(tensor)
    for writes in _watching:
        if id(tensor) in writes._watch.tensor_ids:
            writes._aliases.append((id(tensor), alias))
    return alias


def _set_data(tensor: Tensor, value: Tensor) -> None:
    for writes in _watching:
        writes._touched |= {id(tensor)} & writes._watch.tensor_ids
    _STOCK_DATA.__set__(tensor, value)


STAND_INS = [StandIn(Tensor, "data", property(_get_data, _set_data))]


@contextmanager
def refusing_changes(arguments: Any, *, audit: bool) -> Iterator[None]:
    """Around `forward`, whose `arguments` are one shard's. Objects among them are the caller's, and are put back.

    A container that a callback or a context variable holds counts too, since that is how an outer layer collects
    results. An `audit` also sees writes that move no version counter.
    """
    template, copies = trees.extract(arguments)
    objects = [leaf for leaf in template.objects() if type(leaf) not in trees.SCALARS]
    holders, tensors = state_in(objects, lambda value: not isinstance(value, type | ModuleType))
    reached = chain(contextvars.copy_context().values(), *map(_held_by_callback, objects))
    holders += state_in((value for value in reached if type(value) in (*SIZED, CellType)), lambda _: False)[0]
    contents, versions = list(map(contents_of, holders)), private.versions(copies + tensors)
    values = digests(copies if audit else ())
    try:
        yield
    finally:
        changed = [pair for pair in zip(holders, contents, strict=True) if not has_contents(*pair)]
        for pair in changed:
            put_back(*pair)
    if private.versions(tensors) != versions[len(copies) :]:
        raise TorchrelayError(
            "forward wrote to a tensor inside an object among its arguments, which every shard would do again. Make "
            "the object a child of the module, or make this call inside `with torchrelay.local(module):`."
        )
    after, now = trees.extract(arguments)
    is_same = are_identical(after.objects() + now, template.objects() + copies)
    is_same = is_same and values == digests(copies if audit else ())
    if changed or not is_same or private.versions(copies) != versions[: len(copies)]:
        raise CannotCut(
            "forward changed one of its arguments in place, and a shard has only a copy of its own rows. Have it "
            "change a clone, or return what it changes."
        )


def _held_by_callback(value: Any) -> list[Any]:
    if not isinstance(value, FunctionType) or origins.is_librarys(value):
        return [value.__self__] if isinstance(value, MethodType | BuiltinMethodType) else []
    cells = value.__closure__ or ()
    return [*cells, *chain(*map(contents_of, cells)), *map(value.__globals__.get, value.__code__.co_names)]
