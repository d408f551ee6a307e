"""Reads every tensor of a source, looking for damage and for values that are not finite."""

from collections.abc import Mapping
from dataclasses import dataclass

from torchrelay._errors import DamagedFileError
from torchrelay._text import counted, listed, shortened
from torchrelay.formats.core.tensor import LazyTensor, expect
from torchrelay.weights.progress import Advance


@dataclass(frozen=True)
class Check:
    """The outcome of reading every tensor. Names are dotted keys from the top of the source."""

    tensors: int
    verified: int  # those whose checksums matched; some formats have none
    damaged: dict[str, str]  # the error, by name
    nan: dict[str, int]  # the number of such elements, by name
    infinite: dict[str, int]

    def lines(self) -> list[str]:
        unchecked = self.tensors - self.verified - len(self.damaged)
        verdict = f"{self.verified:,} match their checksums, {unchecked:,} have none, {len(self.damaged):,} are damaged"
        lines = [f"read {counted(self.tensors, 'tensor')}: {verdict}"]
        lines += [f"{shortened(name)}: {error}" for name, error in list(self.damaged.items())[:10]]
        for what, found in (("NaN", self.nan), ("infinity", self.infinite)):
            shown = listed((f"{shortened(name)} ({count:,})" for name, count in found.items()), show=str)
            lines.append(f"{what} in {counted(len(found), 'tensor')}: {shown}" if found else f"no {what}")
        return lines


def check_tensors(tensors: Mapping[str, LazyTensor], advance: Advance) -> Check:
    verified = 0
    damaged, nan, infinite = {}, {}, {}
    expect(tensors.values())
    for name, tensor in tensors.items():
        try:
            nans, infinities = _count(tensor, advance)
            verified += tensor.verify()
        except DamagedFileError as error:
            damaged[name] = str(error)
            continue
        if nans:
            nan[name] = nans
        if infinities:
            infinite[name] = infinities
    return Check(len(tensors), verified, damaged, nan, infinite)


def _count(tensor: LazyTensor, advance: Advance) -> tuple[int, int]:
    import numpy as np

    nans = infinities = 0
    for chunk in tensor.chunks():
        advance(len(chunk))
        if tensor.dtype.kind in ("float", "complex"):
            values = tensor.dtype.decode(np.frombuffer(chunk, tensor.dtype.bits))
            with np.errstate(invalid="ignore"):
                if not np.isfinite(values).all():
                    nans += int(np.count_nonzero(np.isnan(values)))
                    infinities += int(np.count_nonzero(np.isinf(values)))
    return nans, infinities
