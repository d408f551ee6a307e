"""`diff`: compares the weights of two sources, of any formats, under bare names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import StrPath
from torchrelay._text import counted, listed, printable, shortened
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.source import open_source
from torchrelay.weights.edits.computed import Values, in_step
from torchrelay.weights.progress import Advance, progress_bar
from torchrelay.weights.select.choose import NoMatchError, check_prefix, choose_weights, without_prefix

_SHOWN = 20
_Pair = tuple[dict[str, LazyTensor], dict[str, LazyTensor]]


@dataclass(frozen=True)
class Difference:
    """How one tensor differs. The figures are over the elements that are outside the tolerance."""

    name: str
    a: str  # the type and shape on each side
    b: str
    differing: int  # all of them if the shapes differ, and none if only the types do
    elements: int
    max_absolute: float  # infinite if the shapes differ, or only one side is finite
    max_relative: float


@dataclass(frozen=True)
class DiffReport:
    """The differences between two sets of weights. It prints the worst of them.

    Attributes:
        a: The first source.
        b: The second source.
        ok: Whether they have the same names, and no differences.
        compared: The number of names that both have.
        only_in_a: The names that `b` lacks.
        only_in_b: The names that `a` lacks.
        differences: The tensors that differ, the worst first. Each has its `name`, the type and shape in `a` and `b`,
            how many are `differing` of its `elements`, and their `max_absolute` and `max_relative` difference.

    Example:
        import torch

        torch.save({"weight": torch.zeros(2, 2)}, "a.pt")
        torch.save({"weight": torch.eye(2)}, "b.pt")
        assert tr.diff("a.pt", "b.pt").differences[0].differing == 2
    """

    a: Path
    b: Path
    ok: bool
    compared: int
    only_in_a: list[str]
    only_in_b: list[str]
    differences: list[Difference]

    def __str__(self) -> str:
        if self.ok:
            return printable(f"{self.a} and {self.b} match ({counted(self.compared, 'tensor')}).")
        counts = f"{len(self.differences):,} of {counted(self.compared, 'shared tensor')}"
        lines = [f"{self.a} and {self.b} differ in {counts if self.differences else 'their names'}."]
        sides = ((self.a, self.only_in_a), (self.b, self.only_in_b))
        lines += [f"  only in {path}: {listed(names)}" for path, names in sides if names]
        shown = self.differences[:_SHOWN]
        width = min(max((len(each.name) for each in shown), default=0), 60)
        lines += [f"  {shortened(each.name):{width}}  {_described(each)}" for each in shown]
        if len(self.differences) > _SHOWN:
            lines.append(f"  and {len(self.differences) - _SHOWN:,} more")
        return "\n".join(map(printable, lines))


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
    with open_source(a, whole=True) as first, open_source(b, whole=True) as second:
        pairs = _readings(first, second, select, select_b, keep_names)
        if strip_prefix:
            check_prefix(first.path, strip_prefix, (name for pair in pairs for side in pair for name in side))
            pairs = list(_stripped(pairs, strip_prefix))
        # A release has lost the key and the prefix that it was made with, but may have a child of the same name.
        left, right = max(pairs, key=lambda pair: len(pair[0].keys() & pair[1].keys()))
        shared = [name for name in left if name in right]
        with progress_bar("Comparing", sum(left[name].nbytes for name in shared), wanted=progress) as advance:
            found = [_compare(name, left[name], right[name], rtol, atol, advance) for name in shared]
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


def _compare(name: str, a: LazyTensor, b: LazyTensor, rtol: float, atol: float, advance: Advance) -> Difference | None:
    import numpy as np

    is_packed = "packed" in (a.dtype.kind, b.dtype.kind)
    if a.shape != b.shape or (is_packed and a.dtype is not b.dtype):
        return Difference(name, repr(a), repr(b), a.numel, a.numel, math.inf, math.inf)
    differing, absolute, relative = 0, 0.0, 0.0
    for _, (x, y) in in_step([a, b], (a.numel,)):
        advance(x.size * a.dtype.size)
        if a.dtype is b.dtype and x.tobytes() == y.tobytes():
            continue
        with np.errstate(all="ignore"):
            gaps, sizes = _gaps(x, y)
            outside = (gaps > atol + rtol * sizes) | np.isinf(gaps)
            if outside.any():
                differing += int(np.count_nonzero(outside))
                absolute = max(absolute, float(gaps[outside].max()))
                relative = max(relative, float((gaps[outside] / sizes[outside]).max()))
    if differing or (a.dtype is not b.dtype and not (rtol or atol)):
        return Difference(name, repr(a), repr(b), differing, a.numel, absolute, relative)
    return None


def _gaps(x: Values, y: Values) -> tuple[Values, Values]:
    """|x - y|, and |y| where it is finite. Two NaNs have no gap, and one NaN has an infinite one."""
    import numpy as np

    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    wide_x, wide_y = x.astype(wide), y.astype(wide)
    gaps = np.abs(wide_x - wide_y)
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return np.maximum(gaps, x != y), np.abs(wide_y)  # float64 cannot tell large integers apart
    if not np.isfinite(gaps).all():
        gaps[np.isnan(gaps)] = np.inf
        gaps[(wide_x == wide_y) | (np.isnan(wide_x) & np.isnan(wide_y))] = 0
    return gaps, np.nan_to_num(np.abs(wide_y), posinf=0)


def _described(each: Difference) -> str:
    kinds = "" if each.a == each.b else f"{each.a} against {each.b}"
    if not each.differing or each.a.partition("[")[2] != each.b.partition("[")[2]:
        return kinds
    figures = f"{each.differing:,} of {each.elements:,} differ, by up to {each.max_absolute:.3g}"
    return f"{figures} ({each.max_relative:.3g} relative){kinds and '; '}{kinds}"
