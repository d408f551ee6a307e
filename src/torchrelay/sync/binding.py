"""What a handle remembers of one model."""

import weakref

from torch import Tensor, nn

from torchrelay._torch.module_state import persistent_tensors
from torchrelay.sync.baseline import Baseline
from torchrelay.sync.layout import Layout, bare_tensors


class Binding:
    """Matches a model with the master copy, and knows which version the model holds.

    Only the verdict of the match is cached, never a tensor or an address to copy to: each call finds the model's
    tensors afresh, and matches them again if a name, shape, dtype or address (and so perhaps a tie) has changed.
    """

    def __init__(self, layout: Layout, store: str) -> None:
        self.layout, self.store = layout, store
        self.version = 0  # what the model last pulled or pushed; 0 if that is not known
        self.is_trained = False  # whether one of our optimizers steps the model
        self.gradients_cleared = False  # whether a load has ever made its gradients void
        self.baselines: weakref.WeakSet[Baseline] = weakref.WeakSet()
        self._matched: tuple[object, list[str]] = ((), [])

    def named(self, model: nn.Module) -> dict[str, Tensor]:
        """The model's tensors by bare name."""
        found = dict(persistent_tensors(model))
        names, tensors = list(found), found.values()
        try:
            seen = names, [t.data_ptr() for t in tensors], [t.shape for t in tensors], [t.dtype for t in tensors]
        except (RuntimeError, ValueError):
            seen = None  # a lazy or sparse tensor, which the match refuses by name
        matched, bare = self._matched
        if seen != matched:
            named = bare_tensors(model)
            self.layout.require(Layout.of(named), "The model", self.store)
            self._matched = seen, list(named)
            return named
        return dict(zip(bare, tensors, strict=True))

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """The model's tensors, in the order of the stored ones."""
        return self.layout.select(self.named(model))

    def synced(self, model: nn.Module, version: int) -> int:
        """Record that `model` has just been copied to or from `version`."""
        self.version = version
        if self.baselines:
            named = self.named(model)
            for baseline in self.baselines:
                baseline.reset(named)
        return version
