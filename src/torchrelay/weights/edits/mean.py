"""The mean of several sets of weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchrelay._advice import option
from torchrelay._errors import MismatchError
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.weights.edits.cast import refuse_quantised
from torchrelay.weights.edits.computed import Computed, Values
from torchrelay.weights.select.weights import Weights


def mean(sets: Sequence[Weights], shares: Sequence[float] = ()) -> Weights:
    """Each set counts by its share. Tensors that are not floating come from the last set, as all else does."""
    last = sets[-1]
    if len(sets) == 1:
        return last
    for each in sets:
        refuse_quantised(each, "averaged")
        _check_match(each, last)
    columns = {name: [each.tensors[name] for each in sets] for name in last.tensors}
    shares = shares or [1.0] * len(sets)
    means = {name: _mean(name, column, shares) for name, column in columns.items() if _is_floating(column[0].dtype)}
    origins = {name: origin for each in sets for name, origin in each.origins.items()}
    notes = [f"Averaged {counted(len(means), 'floating tensor')} over {len(sets)} sources."]
    if others := [name for name in columns if name not in means]:
        notes.append(f"The others come from the last source: {listed(others, 3)}.")
    if mixed := [name for name in means if name not in origins and len({t.dtype for t in columns[name]}) > 1]:
        notes.append(f"The sources hold {listed(mixed, 3)} in different types, and the mean has the widest.")
    return replace(
        last,
        tensors=last.tensors | means,
        origins=origins,
        sources=[source for each in sets for source in each.sources],
        dropped={name: size for each in sets for name, size in each.dropped.items()},
        notes=[*(note for each in sets for note in each.notes), *notes],
    )


def _is_floating(dtype: DType) -> bool:
    return dtype.kind in ("float", "complex")


def _check_match(weights: Weights, last: Weights) -> None:
    path, last_path = weights.sources[0].path, last.sources[0].path
    remedy = f"Average checkpoints of one model, or leave tensors out with {option('exclude')}"
    for has, lacks in ((weights, last), (last, weights)):
        if extra := [name for name in has.tensors if name not in lacks.tensors]:
            raise MismatchError(
                f"{has.sources[0].path} has {listed(extra, 5)}, which {lacks.sources[0].path} lacks. {remedy}."
            )
    for name, tensor in weights.tensors.items():
        other = last.tensors[name]
        if (tensor.shape, tensor.dtype.kind) != (other.shape, other.dtype.kind):
            raise MismatchError(f"{quoted(name)} is {tensor} in {path}, but {other} in {last_path}. {remedy}.")


def _mean(name: str, tensors: Sequence[LazyTensor], shares: Sequence[float]) -> LazyTensor:
    if len({tensor.identity for tensor in tensors}) == 1:  # a tensor of the base that adapters are merged into
        return tensors[0]
    size = max(tensor.dtype.size for tensor in tensors)
    widest = {tensor.dtype for tensor in tensors if tensor.dtype.size == size}
    # A source with no share is not read, since zero times a mask's infinity would be NaN.
    inputs = [tensor for tensor, share in zip(tensors, shares, strict=True) if share]
    function = _Mean(tuple(filter(None, shares)))
    return Computed(name, function, inputs, widest.pop() if len(widest) == 1 else DTYPES["float32"])


@dataclass(frozen=True)
class _Mean:
    """A weighted mean in float64. Equal shares make equal functions, so that tied tensors stay tied."""

    shares: tuple[float, ...]

    def __call__(self, _: Shape, inputs: Sequence[Values]) -> Values:
        import numpy as np

        wide, whole = np.complex128 if inputs[0].dtype.kind == "c" else np.float64, sum(self.shares)
        pairs = list(zip(inputs, self.shares, strict=True))
        with np.errstate(all="ignore"):
            terms = (values if share == 1 else np.multiply(values, share, dtype=wide) for values, share in pairs)
            total = next(terms).astype(wide)
            for term in terms:
                np.add(total, term, out=total, dtype=wide)
            total /= whole
            if any(values.itemsize >= 8 for values in inputs) and (lost := np.isinf(total)).any():
                total[lost] = sum(values[lost] / whole * share for values, share in pairs)  # only the sum overflowed
        return total
