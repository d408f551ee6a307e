"""`diff --state`: compares every saved item, and finds the step at which two runs part."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchrelay._errors import FormatError, MismatchError, TorchrelayError
from torchrelay._fs import Location
from torchrelay._text import listed, quoted, shortened
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor, expect
from torchrelay.formats.core.tree import Contents, Skipped, Unread, key_text
from torchrelay.formats.native import Checkpoint
from torchrelay.formats.native.folder import step_path, steps
from torchrelay.formats.native.pairs import ABSENT, Pair, is_same, item_pairs, pairs
from torchrelay.formats.native.schema import Item
from torchrelay.formats.source import open_source
from torchrelay.weights.differences import Difference, compare
from torchrelay.weights.progress import progress_bar

# The other details only describe the state, or say how to load it.
_STATE_DETAILS = ("class", "frozen", "generators", "inner", "micro_batch_sizes", "non_persistent", "values")


@dataclass
class Findings:
    """Of the last two checkpoints that were compared. Names start with the item's, in the order of the first source."""

    a: Location
    b: Location
    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # of two run folders, those that were compared

    @property
    def ok(self) -> bool:
        return not (self.differences or self.only_in_a or self.only_in_b)


@dataclass(frozen=True)
class StateComparison:
    rtol: float
    atol: float
    select: str | None
    progress: bool

    def of(self, a: Location, b: Location) -> Findings:
        """Two run folders are compared at each step that both have kept, up to the first that differs."""
        left, right = (steps(path) if path.is_dir() else [] for path in (a, b))
        if not (left and right):
            return self._of_checkpoints(a, b)
        if not (shared := sorted({*left} & {*right})):
            raise MismatchError(
                f"{a} and {b} have no step in common: the first has {listed(sorted(left))}, and the second "
                f"{listed(sorted(right))}. Save both at the same steps, with keep=None, or name two files."
            )
        for step in shared:
            if not (found := self._of_checkpoints(step_path(a, step), step_path(b, step))).ok:
                break
        found.a, found.b, found.steps = a, b, shared[: shared.index(step) + 1]
        return found

    def _of_checkpoints(self, a: Location, b: Location) -> Findings:
        with open_source(a, describe_only=True) as first, open_source(b, describe_only=True) as second:
            found, unsettled = Findings(first.path, second.path), []
            for name, left, right in self._selected(first, second):
                if left is ABSENT or right is ABSENT:
                    (found.only_in_b if left is ABSENT else found.only_in_a).append(name)
                    continue
                found.compared += 1
                left, right = _readable(first, name, left), _readable(second, name, right)
                if not is_same(left, right):
                    unsettled.append((name, left, right))
            tensors = [pair for _, *pair in unsettled if all(isinstance(each, LazyTensor) for each in pair)]
            expect(each for pair in tensors if pair[0].shape == pair[1].shape for each in pair)
            with progress_bar("Comparing", sum(each.nbytes for each, _ in tensors), wanted=self.progress) as advance:
                for name, left, right in unsettled:
                    if isinstance(left, LazyTensor) and isinstance(right, LazyTensor):
                        difference = compare(name, left, right, self.rtol, self.atol, advance)
                    else:
                        difference = self._of_values(name, left, right)
                    found.differences += [difference] if difference else []
            first.check_unchanged()
            second.check_unchanged()
        return found

    def _selected(self, a: Contents, b: Contents) -> list[tuple[str, Any, Any]]:
        named = [(".".join(map(key_text, keys)), rank, left, right) for rank, (keys, left, right) in _places(a, b)]
        chosen = [place for place in named if self.select is None or f"{place[0]}.".startswith(f"{self.select}.")]
        if self.select is not None and not chosen:
            items = dict.fromkeys(name.partition(".")[0] for name, *_ in named)
            raise TorchrelayError(
                f"Neither {a.path} nor {b.path} holds {quoted(self.select)}. They hold {listed(items)}."
            )
        return [(f"{name} (rank {rank})" if rank else name, left, right) for name, rank, left, right in chosen]

    def _of_values(self, name: str, a: Any, b: Any) -> Difference | None:
        gap = relative = math.inf
        if isinstance(a, float) and isinstance(b, float) and math.isfinite(a - b):
            if (gap := abs(a - b)) <= self.atol + self.rtol * abs(b):
                return None
            relative = gap / abs(b) if b else math.inf
        left, right = (shortened(quoted(each), 60) for each in (a, b))
        return Difference(name, left, right, 1, 0, gap, relative)


def _places(a: Contents, b: Contents) -> Iterator[tuple[int, Pair]]:
    """Every place in either source, with the rank whose own state it is in, or 0."""
    if not (isinstance(a, Checkpoint) and isinstance(b, Checkpoint)):
        yield from ((0, pair) for pair in pairs((), a.tree, b.tree))
        return
    shared = [each.job.shared_items(plain=True) for each in (a, b)]
    owned = [each.job.own_items(range(1, each.job.size), plain=True) for each in (a, b)]
    for rank in sorted({0, *owned[0], *owned[1]}):
        left, right = (own.get(rank, {}) if rank else first for first, own in zip(shared, owned, strict=True))
        for name in left | right:
            # A rank with nothing of its own has rank 0's, and so has one that the other job lacks.
            items = _state_of(left.get(name, shared[0].get(name))), _state_of(right.get(name, shared[1].get(name)))
            yield from ((rank, pair) for pair in item_pairs(name, *items))


def _state_of(item: Item | None) -> Item | None:
    return item and item._replace(details={key: item.details[key] for key in _STATE_DETAILS if item.details.get(key)})


def _readable(contents: Contents, name: str, value: Any) -> Any:
    if isinstance(value, Skipped):
        return StridedTensor(value.data, DTYPES["uint8"], (value.size,))
    if isinstance(value, Unread) and not isinstance(contents, Checkpoint):
        raise FormatError(f"{contents.path}: {quoted(name)} cannot be compared: it is a {value.kind}. {value.remedy}.")
    return value
