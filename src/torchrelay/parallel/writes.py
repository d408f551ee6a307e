"""Finds out what one replica's `forward` wrote, in the module and in its arguments."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import trees
from torchrelay.parallel.digests import digests
from torchrelay.parallel.watch import ELSEWHERE, Changes, Slot, Watch, tensors_in


def versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Writes:
    """Made just before `forward` runs. An `audit` also reads every tensor, twice, to see how buffers changed."""

    def __init__(self, watch: Watch, *, audit: bool) -> None:
        self._watch = watch
        self._parameters = {slot: tensor for slot, tensor in watch.tensors.items() if slot.table == "_parameters"}
        self._frozen = [slot for slot, tensor in self._parameters.items() if not tensor.requires_grad]
        self._versions = versions(list(self._parameters.values()))
        self._digests = digests(watch.tensors.values()) if audit else None
        self._aliases: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def watching_data(self) -> Iterator[None]:
        """A write through `parameter.data` shows only in the version counter of that alias, so keep the aliases."""
        stock: Any = Tensor.data

        def get(parameter: Tensor) -> Tensor:
            self._aliases.append((parameter, alias := stock.__get__(parameter)))
            return alias

        nn.Parameter.data = property(get, stock.__set__)  # type: ignore[assignment]
        try:
            yield
        finally:
            del nn.Parameter.data

    def fingerprints(self, changes: Changes, *, grad: bool) -> dict[Slot, Any]:
        """For each slot that was written, what the replicas can compare; or `None` where that would cost too much."""
        for slot in self._frozen:
            if self._parameters[slot].requires_grad and grad:
                raise TorchrelayError(
                    f"forward unfroze {slot.describe()}, too late for the replicas to sum its gradient. "
                    "Call requires_grad_ before calling the module."
                )
        aliased = {id(parameter) for parameter, alias in self._aliases if versions([alias]) != [0]}
        after = versions(list(self._parameters.values()))
        marks: dict[Slot, Any] = {
            slot: None
            for (slot, tensor), old, new in zip(self._parameters.items(), self._versions, after, strict=True)
            if old != new or id(tensor) in aliased
        }
        if self._digests is not None:
            pairs = zip(self._watch.tensors, self._digests, digests(self._watch.tensors.values()), strict=True)
            marks |= {slot: new for slot, old, new in pairs if new != old or slot in marks}
        for slot, value in changes.slots.items():
            marks[slot] = repr(value) if isinstance(value, trees.SCALARS) else tuple(digests(tensors_in(value)))
        if stored := tensors_in(changes.arrivals):
            marks[ELSEWHERE] = tuple(digests(stored))
        return marks


@contextmanager
def warning_if_changed(arguments: Any) -> Iterator[None]:
    tensors = trees.extract(arguments)[1]
    before = versions(tensors)
    yield
    after = tensors_in(arguments)
    if len(after) != len(tensors) or not all(map(is_, after, tensors)) or versions(tensors) != before:
        warnings.warn(
            "forward changed one of its arguments in place. Each replica has a copy, so yours stays as it was. "
            "If you need the change, return it from forward.",
            stacklevel=1,
        )
