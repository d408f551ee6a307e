"""`diff`: compares the weights of two sources, of any formats, under bare names."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import Location, StrPath, as_location
from torchrelay._text import counted, listed, printable, shortened
from torchrelay.formats.core.tensor import LazyTensor, expect
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.native import Checkpoint
from torchrelay.formats.native.folder import steps
from torchrelay.formats.native.parts import opening
from torchrelay.formats.source import open_source
from torchrelay.weights.comparing_state import StateComparison
from torchrelay.weights.differences import Difference, compare, described
from torchrelay.weights.progress import progress_bar
from torchrelay.weights.select.choose import NoMatchError, check_prefix, choose_weights, without_prefix
from torchrelay.weights.sources import open_model

_SHOWN = 20
_SHOWN_OF_AN_ITEM = 5
_Pair = tuple[dict[str, LazyTensor], dict[str, LazyTensor]]


@dataclass(frozen=True)
class DiffReport:
    """The differences between two sets of weights, or two saved states. It prints the worst of them.

    Attributes:
        a: The first source.
        b: The second source.
        ok: Whether they have the same names, and no differences.
        compared: The number of names that both have.
        only_in_a: The names that `b` lacks.
        only_in_b: The names that `a` lacks.
        differences: The tensors that differ, the worst first. Each has its `name`, the type and shape in `a` and `b`,
            how many are `differing` of its `elements`, and their `max_absolute` and `max_relative` difference.
            With `state` they are in the order of saving, and a plain value has itself in `a` and `b`.
        state: Whether every saved item was compared, and not only the weights.
        steps: Of two run folders with `state`, the steps that were compared.
        step: The first of those that differs, which the other attributes describe, or None.

    Example:
        import torch

        torch.save({"weight": torch.zeros(2, 2)}, "a.pt")
        torch.save({"weight": torch.eye(2)}, "b.pt")
        assert tr.diff("a.pt", "b.pt").differences[0].differing == 2
    """

    a: Location
    b: Location
    ok: bool
    compared: int
    only_in_a: list[str]
    only_in_b: list[str]
    differences: list[Difference]
    state: bool = False
    steps: list[int] = field(default_factory=list)
    step: int | None = None

    def __str__(self) -> str:
        noun, both = "value" if self.state else "tensor", f"{self.a} and {self.b}"
        if self.ok:
            at = f" at step{'s' * (len(self.steps) > 1)} {listed(self.steps)}" if self.steps else ""
            return printable(f"{both} match{at} ({counted(self.compared, noun)}).")
        counts = f"{len(self.differences):,} of {counted(self.compared, f'shared {noun}')}"
        verb = "differ" if self.step is None else f"first differ at step {self.step},"
        lines = [f"{both} {verb} in {counts if self.differences else 'their names'}."]
        if self.steps:
            lines[0] += f" They match at step {self.steps[-2]}." if self.steps[1:] else " They share no earlier step."
        sides = ((self.a, self.only_in_a), (self.b, self.only_in_b))
        lines += [f"  only in {path}: {listed(names)}" for path, names in sides if names]
        shown = (_few_of_each_item(self.differences) if self.state else self.differences)[:_SHOWN]
        width = min(max((len(each.name) for each in shown), default=0), 60)
        lines += [f"  {shortened(each.name):{width}}  {described(each)}" for each in shown]
        if len(self.differences) > len(shown):
            lines.append(f"  and {len(self.differences) - len(shown):,} more")
        return "\n".join(map(printable, lines))


def _few_of_each_item(differences: list[Difference]) -> list[Difference]:
    counts: Counter[str] = Counter()
    shown = []
    for each in differences:
        counts[item := each.name.partition(".")[0]] += 1
        shown += [each] * (counts[item] <= _SHOWN_OF_AN_ITEM)
    return shown


def diff(
    a: StrPath,
    b: StrPath,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    select: str | None = None,
    select_b: str | None = None,
    keep_names: bool = False,
    strip_prefix: str | None = None,
    state: bool = False,
    progress: bool = False,
) -> DiffReport:
    """Compare the weights of two checkpoints, of any formats, under bare names. `.ok` gives the verdict.

    Elements match if `|a - b| <= atol + rtol * |b|`, and NaN matches NaN. With no tolerance, types must be equal too.

    Args:
        a: A checkpoint file or folder.
        b: Another.
        rtol: The tolerance, relative to the element of `b`.
        atol: The absolute tolerance.
        select: The dotted key of the weights, in both sources or in one, whichever pairs the most names.
        select_b: The key in `b`, where it is another than in `a`.
        keep_names: Leave wrappers such as `module.` in the names.
        strip_prefix: One more prefix to remove, likewise.
        state: Compare every saved item: optimizers, schedulers, generators and plain data too. Of two `Checkpoints`
            folders, find the first step that differs. `select` then narrows the comparison to one item or dotted key.
        progress: Show a progress bar, if standard error is a terminal.

    Example:
        import torch

        torch.save(torch.nn.Linear(4, 2).state_dict(), "last.pt")
        tr.release("last.pt", "model.safetensors", dtype="bfloat16", force=True)
        report = tr.diff("last.pt", "model.safetensors", rtol=0.01)
        assert report.ok, report
    """
    if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in (rtol, atol)):
        raise UsageError(f"{option('rtol', rtol)} and {option('atol', atol)} must both be finite numbers, 0 or more.")
    if state and (select_b or keep_names or strip_prefix):
        raise UsageError(
            f"{option('state', True)} compares items under their saved names. Leave the renaming options out."
        )
    if state or (select and not select_b and _is_optimizer(a, select)):
        parting = StateComparison(rtol, atol, select, progress).of(as_location(a), as_location(b))
        step = parting.steps[-1] if parting.steps and not parting.ok else None
        return DiffReport(**vars(parting), ok=parting.ok, state=True, step=step)
    with open_model(a) as first, open_model(b) as second:
        pairs = _readings(first, second, select, select_b, keep_names)
        if strip_prefix:
            check_prefix(first.path, strip_prefix, (name for pair in pairs for side in pair for name in side))
            pairs = list(_stripped(pairs, strip_prefix))
        # A release has lost the key and the prefix that it was made with, but may have a child of the same name.
        left, right = max(pairs, key=lambda pair: len(pair[0].keys() & pair[1].keys()))
        shared = [name for name in left if name in right]
        with progress_bar("Comparing", sum(left[name].nbytes for name in shared), wanted=progress) as advance:
            expect(
                each for name in shared for each in (left[name], right[name]) if left[name].shape == right[name].shape
            )
            found = [compare(name, left[name], right[name], rtol, atol, advance) for name in shared]
        first.check_unchanged()
        second.check_unchanged()
        differences = sorted(filter(None, found), key=lambda each: -each.max_absolute)
        only_in_a = [name for name in left if name not in right]
        only_in_b = [name for name in right if name not in left]
        ok = not (differences or only_in_a or only_in_b)
        return DiffReport(
            first.path,
            second.path,
            ok=ok,
            compared=len(shared),
            only_in_a=only_in_a,
            only_in_b=only_in_b,
            differences=differences,
        )


def _is_optimizer(source: StrPath, key: str) -> bool:
    """Whether `key` names an item that has a state and no weights."""
    with contextlib.suppress(TorchrelayError):  # which comparing the weights will then report
        path = as_location(source)
        if steps(path) if path.is_dir() else opening(path):
            with open_source(path, describe_only=True) as contents:
                item = contents.items.get(key) if isinstance(contents, Checkpoint) else None
                return item is not None and item.kind == "optimizer"
    return False


def _readings(a: Contents, b: Contents, select: str | None, select_b: str | None, keep_names: bool) -> list[_Pair]:
    """The weights of both sources, with `select` applied to both, and to each alone."""
    keys = (
        [(select, select_b)]
        if select is None or select_b is not None
        else [(select, select), (select, None), (None, select)]
    )
    pairs: list[_Pair] = []
    errors: list[TorchrelayError] = []
    for key_a, key_b in keys:
        try:
            left = choose_weights(a, select=key_a, keep_names=keep_names)
            pairs.append((left.tensors, choose_weights(b, select=key_b, keep_names=keep_names).tensors))
        except TorchrelayError as error:
            if not (pairs or errors or isinstance(error, NoMatchError)):
                raise
            errors.append(error)
    if not pairs:
        raise errors[0]
    return pairs


def _stripped(pairs: list[_Pair], prefix: str) -> Iterator[_Pair]:
    """Each pair, with the prefix removed on both sides, and on each alone."""
    for left, right in pairs:
        bare_left, bare_right = without_prefix(prefix, left), without_prefix(prefix, right)
        yield from ((bare_left, bare_right), (bare_left, right), (left, bare_right))
