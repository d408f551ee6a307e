"""Checks that the ranks of a job hold the same values where they must: a difference would be a wrong result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from torchrelay._torch import trees
from torchrelay._torch.tensors import start_digests
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.torchrun.group import fetch

# One number for the shapes and whatever is not a tensor, and one for the tensors' bytes.
Fingerprint = tuple[int, int]

# How far ranks may differ, as powers of the dtype's epsilon. Weights come from the very same gradients. Arguments and
# gradients may have passed through layers outside the module, where rounding has had room to grow.
WEIGHT_TOLERANCE = 0.85
ACTIVATION_TOLERANCE = 0.5
_COARSEST_EPS = torch.finfo(torch.bfloat16).eps


class Comparison:
    """Values that the ranks must share. `judge` is given all ranks' fingerprints, and raises if they are too unlike."""

    def __init__(
        self,
        tensors: Sequence[Tensor | None],
        judge: Callable[[Link, list[Fingerprint]], None],
        others: Sequence[Any] = (),
    ) -> None:
        self.form, self.judge = _form(tensors, others), judge
        self._digests = start_digests(tensor for tensor in tensors if tensor is not None)

    def fingerprint(self) -> Fingerprint:
        """On a GPU, the host waits for this."""
        return self.form, xxhash.xxh3_64_intdigest(repr(self._digests()).encode())


def fingerprint(tensors: Sequence[Tensor | None], others: Sequence[Any] = ()) -> Fingerprint:
    return Comparison(tensors, lambda *_: None, others).fingerprint()


def _form(tensors: Sequence[Tensor | None], others: Sequence[Any]) -> int:
    forms = [None if tensor is None else (tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    data = [
        xxhash.xxh3_64_intdigest(item.tobytes()) if isinstance(item, np.ndarray) and not item.dtype.hasobject else item
        for item in others
        if isinstance(item, (*trees.SCALARS, np.generic)) or (isinstance(item, np.ndarray) and not item.dtype.hasobject)
    ]
    return xxhash.xxh3_64_intdigest(repr((forms, data)).encode())


def first_mismatch(
    link: Link, fingerprints: list[Fingerprint], tensors: Tensors, exponent: float, *, is_noisy: bool = False
) -> tuple[tuple[int, int | None] | None, Tensors]:
    """The first rank, and the first of its `tensors` if that can be told, to differ from rank 0's; and rank 0's values.

    Different GPUs and CPUs round differently. So unequal bytes are followed by a comparison of the values, which may
    differ by the dtype's epsilon to the power of `exponent`, relative to the largest of them.

    `is_noisy` says that they come from kernels that do not repeat their bits. A float32 may have been computed in
    bfloat16, where a last bit is then a whole step of that type.
    """
    if all(found == fingerprints[0] for found in fingerprints):
        return None, tensors
    for rank, (form, _) in enumerate(fingerprints):
        if form != fingerprints[0][0]:
            return (rank, None), tensors
    _, reference = fetch(link, "a comparison with rank 0", tensors)
    pairs = enumerate(zip(tensors, reference, strict=True))
    present = ((index, a, b) for index, (a, b) in pairs if a is not None and b is not None)
    own = next((index for index, a, b in present if not is_close(a, b, exponent, is_noisy=is_noisy)), None)
    verdicts = link.share("the verdict of a comparison with rank 0", own)
    return next(((rank, index) for rank, index in enumerate(verdicts) if index is not None), None), reference


def is_close(own: Tensor, reference: Tensor, exponent: float, *, is_noisy: bool) -> bool:
    own, reference = own.detach().to_dense(), reference.detach().to_dense()
    if not (own.is_floating_point() or own.is_complex()) or own.numel() == 0:
        return torch.equal(own, reference)
    scale = reference.abs().nan_to_num(0, 0, 0).max().item()
    eps = max(torch.finfo(own.dtype).eps, _COARSEST_EPS if is_noisy and own.dtype != torch.float64 else 0)
    return torch.allclose(own, reference, rtol=0, atol=scale * eps**exponent, equal_nan=True)
