"""Finds what a worker has changed since it last met the master copy, and carries that over to a newer one."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._torch.tensors import digests

Named = Mapping[str, Tensor]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Baseline:
    """A model as it was at its last push or pull. `tensors` has copies of its buffers, or `with_parameters` of all."""

    def __init__(self, named: Named, *, with_parameters: bool = False) -> None:
        self._with_parameters = with_parameters
        self.reset(named)

    def reset(self, named: Named) -> None:
        device = "cpu" if self._with_parameters else None  # An accelerator has no room to spare.
        kept = {name: t for name, t in named.items() if self._with_parameters or not isinstance(t, nn.Parameter)}
        self.tensors = {name: t.detach().to(device or t.device, copy=True) for name, t in kept.items()}
        # Version counters would miss a write through `.data`.
        others = [name for name in named if name not in kept]
        self._digests = dict(zip(others, digests(named[name] for name in others), strict=True))

    def edited(self, named: Named) -> list[str]:
        """The parameters whose values have changed."""
        now = digests(named[name] for name in self._digests)
        return [name for (name, old), new in zip(self._digests.items(), now, strict=True) if old != new]


class BatchNorm(NamedTuple):
    """The names of one layer's buffers, and its momentum."""

    counter: str
    statistics: tuple[str, str]
    momentum: float | None


def batch_norms(model: nn.Module, named: Named) -> list[BatchNorm]:
    names = {id(tensor): name for name, tensor in sorted(named.items(), reverse=True)}
    found = []
    for layer in model.modules():
        if isinstance(layer, _BATCH_NORMS):
            count, mean, variance = (
                names.get(id(buffer)) for buffer in (layer.num_batches_tracked, layer.running_mean, layer.running_var)
            )
            if count and mean and variance:
                found.append(BatchNorm(count, (mean, variance), layer.momentum))
    return found


def merge_buffers(
    norms: list[BatchNorm], base: Named, ours: Named, theirs: Named
) -> tuple[dict[str, Tensor], set[str]]:
    """The values of the buffers that we have changed since `base`, as if we had started from `theirs`.

    Also returns the names of those that both sides changed by a rule that is not known. They have our values.
    """
    merged = {name: ours[name] for name, old in base.items() if not _are_equal(old, ours[name])}
    clashes = {name for name in merged if not _are_equal(base[name], theirs[name])}
    for count, statistics, momentum in norms:
        if count in merged and clashes & {count, *statistics}:
            before, batches, others = int(base[count]), int(ours[count] - base[count]), int(theirs[count])
            if batches <= 0:  # It was reset.
                continue
            merged[count] = theirs[count] + batches
            for name in statistics:
                old, own, newest = (side[name].to("cpu", torch.float64) for side in (base, ours, theirs))
                if momentum is None:  # the mean over all batches
                    value = (own * (before + batches) - old * before + newest * others) / (others + batches)
                else:
                    value = own + (1 - momentum) ** batches * (newest - old)
                merged[name] = value.to(ours[name].dtype)
            clashes -= {count, *statistics}
    # Two workers that set one flag agree.
    return merged, {
        name for name in clashes if ours[name].dtype != torch.bool or not _are_equal(ours[name], theirs[name])
    }


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """A NaN equals itself here."""
    return len(set(digests([first, second.to(first.device)]))) == 1
