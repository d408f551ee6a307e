"""Keeps the ranks' own copies of a module alike. Gradients do most of that; this covers the start, and buffers."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import trees
from torchrelay.parallel.agreement import WEIGHT_TOLERANCE, dissent, fingerprint
from torchrelay.parallel.job import Job, fetch
from torchrelay.parallel.link import Link
from torchrelay.parallel.pickling import is_mirrorable
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.transport import Tensors
from torchrelay.parallel.watch import Slot, is_simple


def adopt_weights(job: Job, module: nn.Module, device: torch.device) -> None:
    constants = [
        (f"{path}.{name}".lstrip("."), value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor) and value.is_leaf
    ]
    named = {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers(), *constants)
        if not nn.parameter.is_lazy(tensor) and is_mirrorable(tensor)
    }
    forms = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in named.items()]
    with job.linked(device) as link:
        everyones = link.share("parallelize", forms)
        for rank, theirs in enumerate(everyones):
            if odd := sorted(map(str, set(theirs) ^ set(everyones[0]))):
                raise TorchrelayError(f"Rank {rank} built another model than rank 0: only one of them has {odd[0]}.")
        _overwrite(list(named.values()), fetch(link, "the adoption of rank 0's weights", list(named.values()))[1])


class JobState:
    def __init__(self, survey: Survey, job: Job, device: torch.device) -> None:
        self.job = job
        self.device = device
        self._survey = survey

    def check_drift(self) -> None:
        """Refuse weights that differ by more than rounding, and put an end to that much."""
        survey = self._survey
        named = {
            slot: tensor
            for slot, tensor in survey.watch.tensors.items()
            if slot.table != "__dict__" or (tensor.is_leaf and slot not in survey.written)
        }
        tensors = list(named.values())
        with self.job.linked(self.device) as link:
            fingerprints = link.share("a check of the weights", fingerprint(tensors))
            found, reference = dissent(link, fingerprints, list(tensors), WEIGHT_TOLERANCE)
            if found is not None:
                name = "their shapes" if found[1] is None else repr(str(list(named)[found[1]]))
                raise TorchrelayError(
                    f"The weights of rank {found[0]} have drifted apart from those of rank 0, in {name}. Every rank "
                    "must take the same optimizer steps and load the same checkpoints: look for code that depends on "
                    "the rank."
                )
            _overwrite(tensors, reference)
            self._compare_numbers(link)

    def _compare_numbers(self, link: Link) -> None:
        """Only a warning, since a number may differ on purpose and play no part in forward, as a rank's own does."""
        numbers = {
            str(slot): repr(value)
            for path, layer in self._survey.watch.layers.items()
            for name, value in vars(layer).items()
            if isinstance(value, int | float) and (slot := Slot(path, "__dict__", name)) not in self._survey.disputed
        }
        if len(set(link.share("a check of the attributes", fingerprint([], [repr(numbers)])))) == 1:
            return
        everyones = link.share("a comparison of the attributes", numbers)
        for name in numbers:
            if len({theirs.get(name) for theirs in everyones}) > 1:
                warnings.warn(
                    f"The attribute {name!r} differs between ranks. If forward uses it, set it alike on all of them.",
                    stacklevel=1,
                )

    def follow(self, leader: int, *, everything: bool) -> None:
        """Adopt the leader's value of buffers that ranks write differently.

        After a pass that some rank sat out or broke off, adopt `everything` that forward may write.
        """
        survey, watch = self._survey, self._survey.watch
        slots = {slot for slot in survey.disputed if slot.table != "__dict__"}
        if everything:
            slots |= (survey.written - survey.disputed) | {slot for slot in watch.tensors if slot.table == "_buffers"}
        if not slots:
            return
        with self.job.linked(self.device) as link:
            state = {slot: value for slot in sorted(slots) if _is_state(slot, value := watch.get(slot))}
            template, tensors = trees.extract(list(state.values()))
            (order, template), received = fetch(link, "a state update", list(tensors), leader, (list(state), template))
            if link.rank != leader:
                for slot, value in zip(order, template.fill(received), strict=True):
                    self._set(slot, value)

    def _set(self, slot: Slot, value: Any) -> None:
        watch = self._survey.watch
        old = watch.get(slot)
        fits = isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape
        if fits and slot.table != "__dict__":
            _overwrite([old], [value])
        else:
            watch.put(slot, value.clone() if isinstance(value, Tensor) else value)


def _is_state(slot: Slot, value: Any) -> bool:
    """As opposed to a result that forward computes anew each time, with its graph."""
    return is_simple(value) and (slot.table != "__dict__" or not getattr(value, "requires_grad", False))


def _overwrite(targets: list[Tensor], values: Tensors) -> None:
    for target, value in zip(targets, values, strict=True):
        if value is not None and value is not target and not torch.equal(target, value):
            target.data.copy_(value)
