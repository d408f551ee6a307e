"""What the two ways of running replicas have in common: a pool that the caller commands, and the ranks of a job."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchrelay.parallel import combine, randomness
from torchrelay.parallel.backward_pass import Key
from torchrelay.parallel.context import current
from torchrelay.parallel.forward_pass import Call, Outcome
from torchrelay.parallel.graph import Parts, Spread, connect
from torchrelay.parallel.leaves import has_hooks
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.transport import Tensors
from torchrelay.parallel.watch import Slot


class Pass(NamedTuple):
    """A finished forward pass, as a caller sees it."""

    outcome: Outcome
    rank: int
    parts: Parts
    inputs: list[Tensors]  # each replica's tensor arguments
    trainable: list[Tensor]


class Driver(ABC):
    def __init__(self, survey: Survey) -> None:
        self.survey = survey

    @abstractmethod
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the module's `forward` on the replicas."""

    def describe_call(self, modes: Modes, trainable: list[Tensor], threads: int | None, *, audit: bool) -> Call:
        hooked = modes.grad and any(map(has_hooks, trainable))
        return Call(modes, randomness.current_seeds(), threads, audit, current.traces is not None, hooked)

    def conclude(self, done: Pass, mode: Any) -> Any:
        """Take in what the replicas did, and return the whole batch's output, with its graph."""
        survey, outcome = self.survey, done.outcome
        active = {rank: report for rank, report in enumerate(outcome.reports) if report.pieces is not None}
        reports = list(active.values())
        randomness.advance(index for report in reports for index in report.drawn)
        if current.traces is not None:
            current.traces.append((survey.module, [report.trace for report in reports]))
        writes = [dict(report.writes) for report in reports]
        survey.record(mode, outcome.changes, writes, copies_changed=any(r.restructured for r in reports))
        tensors = outcome.tensors
        if any(any(report.differentiable) for report in reports):
            differentiable = [report.differentiable for report in outcome.reports]
            _, tensors = connect(self._spread(done), [], tensors, differentiable)
        values = [outcome.values_of(rank, done.rank).fill(tensors[rank]) for rank in active]
        return combine.put_together(outcome.spec, [report.pieces or [] for report in reports], values)

    def _spread(self, done: Pass) -> Spread:
        watch = self.survey.watch
        shared: dict[Key, Tensor] = dict(enumerate(done.trainable))
        reached = [report.reached for report in done.outcome.reports]
        keys = frozenset().union(*filter(None, reached))
        if None not in reached:
            shared = {key: tensor for key, tensor in shared.items() if key in keys}
        shared |= {slot: watch.tensors[slot] for slot in sorted(key for key in keys if isinstance(key, Slot))}
        embeddings = (layer for layer in watch.layers.values() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        tables = {id(layer._parameters.get("weight")) for layer in embeddings if layer.sparse}
        private = [[t if t is not None and t.requires_grad else None for t in inputs] for inputs in done.inputs]
        return Spread(done.parts, shared, private, {key for key, tensor in shared.items() if id(tensor) in tables})
