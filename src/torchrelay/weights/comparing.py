"""`diff`: compares the weights of two sources, of any formats, under bare names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._text import counted, listed, printable
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.source import StrPath, open_source
from torchrelay.weights.report.progress import Advance, progress_bar
from torchrelay.weights.select.choose import NoMatchError, check_prefix, choose_weights, without_prefix

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STEP = 1 << 16  # elements compared at once; each takes several float64 temporaries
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
    """The differences between two sets of weights."""

    a: Path
    b: Path
    ok: bool  # the same names, and no differences
    compared: int  # names that both have
    only_in_a: list[str]
    only_in_b: list[str]
    differences: list[Difference]  # the worst first

    def __str__(self) -> str:
        if self.ok:
            return printable(f"{self.a} and {self.b} match ({counted(self.compared, 'tensor')}).")
        counts = f"{len(self.differences):,} of {counted(self.compared, 'shared tensor')}"
        lines = [f"{self.a} and {self.b} differ in {counts if self.differences else 'their names'}."]
        for path, names in ((self.a, self.only_in_a), (self.b, self.only_in_b)):
            lines += [f"  only in {path}: {listed(names)}"] * bool(names)
        shown = self.differences[:_SHOWN]
        width = min(max((len(each.name) for each in shown), default=0), 60)
        lines += [f"  {each.name:{width}}  {_described(each)}" for each in shown]
        lines += [f"  and {len(self.differences) - _SHOWN:,} more"] * (len(self.differences) > _SHOWN)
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
        a, b: Checkpoint files or folders.
        rtol, atol: The relative and the absolute tolerance.
        select: The dotted key of the weights, in both sources or in one, whichever pairs the most names.
        select_b: The key in `b`, where it is another than in `a`.
        keep_names: Leave wrappers such as `module.` in the names.
        strip_prefix: One more prefix to remove, likewise.
        progress: Show a progress bar, if standard error is a terminal.

    Example:
        report = tr.diff("last.ckpt", "model.safetensors", rtol=0.01)
        assert report.ok, report
    """
    if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in (rtol, atol)):
        raise UsageError(f"rtol={rtol!r} and atol={atol!r} are not both tolerances. Give finite numbers, 0 or more.")
    with open_source(a) as first, open_source(b) as second:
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
        only_in_a, only_in_b = (
            [name for name in left if name not in right],
            [name for name in right if name not in left],
        )
        ok = not (differences or only_in_a or only_in_b)
        return DiffReport(first.path, second.path, ok, len(shared), only_in_a, only_in_b, differences)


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
    for x, y in _in_step(a, b):
        advance(x.nbytes)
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


def _gaps(x: "NDArray[Any]", y: "NDArray[Any]") -> tuple["NDArray[Any]", "NDArray[Any]"]:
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


def _in_step(a: LazyTensor, b: LazyTensor) -> Iterator[tuple["NDArray[Any]", "NDArray[Any]"]]:
    """Equally long runs of both tensors' elements, however each cuts its chunks."""
    import numpy as np

    others = (np.frombuffer(chunk, b.dtype.numpy) for chunk in b.chunks())
    y = np.empty(0)
    for chunk in a.chunks():
        x = np.frombuffer(chunk, a.dtype.numpy)
        while len(x):
            y = y if len(y) else next(others)
            count = min(len(x), len(y), _STEP)
            yield x[:count], y[:count]
            x, y = x[count:], y[count:]
    next(others, None)  # a checksum is judged after the last chunk


def _described(each: Difference) -> str:
    kinds = "" if each.a == each.b else f"{each.a} against {each.b}"
    if not each.differing or each.a.partition("[")[2] != each.b.partition("[")[2]:
        return kinds
    figures = f"{each.differing:,} of {each.elements:,} differ, by up to {each.max_absolute:.3g}"
    return f"{figures} ({each.max_relative:.3g} relative){kinds and '; '}{kinds}"
