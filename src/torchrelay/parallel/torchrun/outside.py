"""Keeps the ranks' trainable layers outside the module alike, where kernels that do not repeat their bits part them.

Every rank computes such layers on the whole batch, and nothing sums their gradients. Last bits that differ would grow
from step to step, so weights that have been seen to differ by rounding are taken from rank 0 at every call.
"""

import functools
import weakref
from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torchrelay._torch import private
from torchrelay._torch.tensors import digests, is_dense
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.torchrun.agreement import ACTIVATION_TOLERANCE, is_close
from torchrelay.parallel.torchrun.group import fetch

_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # in the order of first steps


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: _optimizers.setdefault(optimizer))


class OutsideWeights:
    def __init__(self) -> None:
        _watch_optimizers()
        self.followed: list[Tensor] = []
        self._has_differed = False
        self._gap = self._passed_over = 0  # Searches that find nothing become ever rarer.

    def note(self, fingerprints: list[Any]) -> None:
        """These are the ranks' fingerprints of something that layers outside the module may have computed."""
        self._has_differed |= len(set(fingerprints)) > 1

    def search(self, link: Link, inside: Container[int]) -> None:
        """From the user's backward pass: find those of its parameters that differ between the ranks by rounding."""
        has_differed, self._has_differed = self._has_differed, False
        self._passed_over += has_differed
        if not has_differed or self._passed_over <= self._gap:
            return
        known = set(map(id, self.followed))
        stepped = {id(p): p for each in list(_optimizers) for group in each.param_groups for p in group["params"]}
        weights = [p for key, p in stepped.items() if key not in inside and key not in known and _gets_gradient(p)]
        own = [(p.shape, p.dtype) for p in weights], digests(weights)
        forms, hashes = zip(*link.share("a search for weights that differ", own), strict=True)
        found = []
        if all(form == forms[0] for form in forms):
            differing = [p for p, *each in zip(weights, *hashes, strict=True) if len(set(each)) > 1]
            pairs = zip(differing, fetch(link, "the weights that differ", list(differing))[1], strict=True)
            are_close = [b is not None and is_close(a, b, ACTIVATION_TOLERANCE, is_noisy=True) for a, b in pairs]
            everyones = link.share("the verdict on the weights that differ", are_close)
            found = [p for p, *each in zip(differing, *everyones, strict=True) if all(each)]
        self.followed += found
        self._gap, self._passed_over = 0 if found else 2 * self._gap + 1, 0

    def follow(self, link: Link) -> None:
        if self.followed:
            _, values = fetch(link, "the weights outside the module", list(self.followed))
            if link.rank:
                private.copy_each([weight.data for weight in self.followed], [v for v in values if v is not None])


def _gets_gradient(weight: Tensor) -> bool:
    return weight.requires_grad and is_dense(weight) and private.backward_needs(get_gradient_edge(weight).node)
