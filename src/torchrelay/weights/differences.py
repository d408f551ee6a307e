"""How two tensors differ."""

import math
from dataclasses import dataclass

from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.weights.edits.computed import Values, in_step
from torchrelay.weights.progress import Advance


@dataclass(frozen=True)
class Difference:
    """How one tensor, or one plain value, differs. The figures are over the elements that are outside the tolerance."""

    name: str
    a: str  # the type and shape on each side, or the plain value
    b: str
    differing: int  # all of them if the shapes differ, and none if only the types do
    elements: int  # 0 for a plain value
    max_absolute: float  # infinite if the shapes differ, or only one side is finite
    max_relative: float


def compare(name: str, a: LazyTensor, b: LazyTensor, rtol: float, atol: float, advance: Advance) -> Difference | None:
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


def described(each: Difference) -> str:
    if not each.elements and each.a == each.b:  # Long values are shown without their middles.
        return f"{each.a} against another value"
    kinds = "" if each.a == each.b else f"{each.a} against {each.b}"
    if not (each.differing and each.elements) or each.a.partition("[")[2] != each.b.partition("[")[2]:
        return kinds
    figures = f"{each.differing:,} of {each.elements:,} differ, by up to {each.max_absolute:.3g}"
    return f"{figures} ({each.max_relative:.3g} relative){kinds and '; '}{kinds}"
