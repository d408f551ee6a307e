"""Keeps the ranks' own copies of a module alike. Gradients do most of that; this covers the start, and buffers."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import MismatchError, warn
from torchrelay._torch import private, trees
from torchrelay._torch.tensors import is_dense
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.state.tracker import ModuleTracker
from torchrelay.parallel.state.watch import ATTRIBUTES, BUFFERS, PARAMETERS, Slot, is_simple
from torchrelay.parallel.torchrun.agreement import (
    ACTIVATION_TOLERANCE,
    WEIGHT_TOLERANCE,
    Comparison,
    Fingerprint,
    fingerprint,
    first_mismatch,
)
from torchrelay.parallel.torchrun.group import Job, fetch
from torchrelay.parallel.torchrun.outside import OutsideWeights

_SAMPLED_VALUES = 1024
_ADOPTED_BYTES = 64 << 20  # at a time, so that the weights need not fit twice


def join_job(job: Job, module: nn.Module, device_of_module: Callable[[], torch.device]) -> None:
    """Put the module on this rank's GPU, if it is on another, and give it rank 0's weights."""
    device = device_of_module()
    if device.type == "cuda" and job.own_gpu not in (None, device):
        module.to(job.own_gpu)  # Every rank's `.to("cuda")` meant the first GPU until now.
        for layer in module.modules():
            strays = {name: v for name, v in vars(layer).items() if isinstance(v, Tensor) and v.device == device}
            vars(layer).update({name: tensor.to(job.own_gpu) for name, tensor in strays.items()})
        torch.accelerator.empty_cache()
        warn(
            f"The module was on {device}, and has been moved to this rank's {job.own_gpu}, but the process keeps a "
            f"CUDA context on {device}. To avoid that, call parallelize while the module is on the CPU, and then "
            "`.to('cuda')`."
        )
    _adopt_weights(job, module, device_of_module())


def _adopt_weights(job: Job, module: nn.Module, device: torch.device) -> None:
    constants = [
        (f"{path}.{name}".lstrip("."), value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor) and value.is_leaf
    ]
    named = {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers(), *constants)
        if is_dense(tensor)
    }
    forms = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in named.items()]
    with job.linked(device) as link:
        everyones = link.share("parallelize", forms)
        for rank, theirs in enumerate(everyones):
            if odd := sorted(map(str, set(theirs) ^ set(everyones[0]))):
                raise MismatchError(
                    f"Rank {rank} built another model than rank 0: only one of them has {odd[0]}. Build it alike. "
                    "The stages of pipeline parallelism cannot be parallelized."
                )
        pending = list(named.values())
        while pending:
            sizes = accumulate(tensor.nbytes for tensor in pending)
            bucket = pending[: max(1, sum(size <= _ADOPTED_BYTES for size in sizes))]
            _overwrite(bucket, fetch(link, "the adoption of rank 0's weights", list(bucket))[1])
            del pending[: len(bucket)]


def check_drift(link: Link, named: dict[str, Any]) -> None:
    """Refuse weights that differ by more than rounding, and put an end to that much."""
    named = {name: tensor for name, tensor in named.items() if is_dense(tensor)}
    tensors = list(named.values())
    fingerprints = link.share("a check of the weights", fingerprint(tensors))
    found, reference = first_mismatch(link, fingerprints, list(tensors), WEIGHT_TOLERANCE)
    if found is not None:
        name = "their shapes" if found[1] is None else repr(list(named)[found[1]])
        raise MismatchError(
            f"The weights of rank {found[0]} have drifted apart from those of rank 0, in {name}. Every rank must take "
            "the same optimizer steps and load the same checkpoints: look for code that depends on the rank."
        )
    _overwrite(tensors, reference)


class JobState:
    def __init__(self, tracker: ModuleTracker, job: Job, device: torch.device) -> None:
        self.job = job
        self.device = device
        self.outside = OutsideWeights()
        # A GPU's comparisons may be put off to the next pass, so that the host waits for it only once in a step.
        self.pending: list[Comparison] = []
        self.expects_backward = False  # A backward pass of the replicas followed the last call.
        self._tracker = tracker
        self._rounds_apart = False  # The ranks' optimizers round differently, so only a comparison of values can tell.

    def take_pending(self) -> list[Comparison]:
        due, self.pending = self.pending, []
        return due

    def odd_rank(self, link: Link, fingerprints: list[Fingerprint], tensors: Sequence[Tensor | None]) -> int | None:
        """The first rank to differ from rank 0 by more than rounding, in what the script has computed on each."""
        self.outside.note(fingerprints)
        if private.is_in_backward():
            self.outside.search(link, self._tracker.watch.tensor_ids)
        is_noisy = self.device.type != "cpu" or bool(self.outside.followed)
        found = first_mismatch(link, fingerprints, list(tensors), ACTIVATION_TOLERANCE, is_noisy=is_noisy)[0]
        return found and found[0]

    def comparison_of_weights(self) -> Comparison:
        """Of a few values, from another weight at each call. Most drift moves them all, and so shows at once."""
        tracker = self._tracker
        weights = [t for slot, t in tracker.watch.tensors.items() if slot.table == PARAMETERS and t.requires_grad]
        chosen = [weights[tracker.calls % len(weights)]] if weights else []

        def judge(link: Link, fingerprints: list[Fingerprint]) -> None:
            if len(set(fingerprints)) > 1 and not self._rounds_apart:
                check_drift(link, self.shared_tensors())
                self._rounds_apart = True

        return Comparison([t.detach().flatten()[:_SAMPLED_VALUES] for t in chosen], judge)

    def shared_tensors(self) -> dict[str, Tensor]:
        """Those that must be the same on every rank."""
        tensors, written = self._tracker.watch.tensors, self._tracker.written
        return {str(s): t for s, t in tensors.items() if s.table != ATTRIBUTES or (t.is_leaf and s not in written)}

    def follow(self, leader: int, *, everything: bool) -> None:
        """Adopt the leader's value of buffers that ranks write differently.

        After a pass that some rank sat out, adopt `everything` that forward may write.
        """
        tracker, watch = self._tracker, self._tracker.watch
        slots = set(tracker.disputed)
        if everything:
            slots |= {slot for slot in tracker.written if watch.has(slot)}
            slots |= {slot for slot in watch.tensors if slot.table == BUFFERS}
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
        watch = self._tracker.watch
        old = watch.get(slot)
        fits = isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape
        if fits and slot.table != ATTRIBUTES:
            _overwrite([old], [value])
        else:
            watch.put(slot, value.clone() if isinstance(value, Tensor) else value)


def _is_state(slot: Slot, value: Any) -> bool:
    """As opposed to a result that forward computes anew each time, with its graph."""
    return is_simple(value) and (slot.table != ATTRIBUTES or not getattr(value, "requires_grad", False))


def _overwrite(targets: list[Tensor], values: Tensors) -> None:
    for target, value in zip(targets, values, strict=True):
        if value is not None and value is not target and not torch.equal(target, value):
            target.data.copy_(value)
