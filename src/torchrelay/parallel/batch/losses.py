"""Finds out how a shard's loss was reduced, by watching the loss functions of `torch.nn.functional` that it calls.

Nothing outside a model says whether it shifts its labels, which ones it ignores, or whether it divides by
`num_items_in_batch`. The call of `cross_entropy` says all of that.
"""

import inspect
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchrelay._torch import private
from torchrelay.parallel.batch.combine import Mean
from torchrelay.parallel.context import current

_BY_CLASS = ("cross_entropy", "nll_loss")
_BY_ELEMENT = ("mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


class Term(NamedTuple):
    """One call of a loss function."""

    reduction: str
    count: float  # type: ignore[assignment]  # what a mean divides by
    size: int  # the same, had no target been ignored


class Share(NamedTuple):
    """The targets of one label argument, in this shard and in the whole batch."""

    size: int
    count: int  # type: ignore[assignment]
    total: int


@dataclass
class Record:
    """The terms of one shard's loss.

    Means over different counts have no one weight. Given `shares`, each is turned into this shard's part of the whole
    batch's mean, times `scale`, the batch's rows over the shard's. The loss is then a mean over rows.
    """

    shares: list[Share] | None = None
    scale: float = 1.0
    terms: list[Term] = field(default_factory=list)
    is_rescaled: bool = False

    def rule(self) -> str | Mean | None:
        """The `combine` rule for a sum of multiples of the terms, if there is one."""
        reductions = {term.reduction for term in self.terms}
        if reductions == {"sum"}:
            return "sum"
        if reductions != {"mean"}:
            return None
        if self.is_rescaled:
            return "mean" if all(term.count == term.size for term in self.terms) else None
        first = self.terms[0]
        if all(math.isclose(term.count * first.size, first.count * term.size) for term in self.terms):
            return Mean(lambda *args, **kwargs: first.count)
        return None

    def add(self, name: str, stock: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        term = _term(name, arguments)
        shares = self.shares or [] if name in _BY_CLASS and term.reduction == "mean" else []
        share = next((s for s in shares if (s.size, s.count) == (term.size, term.count)), None)
        if share is None:
            self.terms.append(term)
            return stock(**arguments)
        shares.remove(share)
        self.terms.append(term._replace(count=term.size))
        self.is_rescaled = True
        return stock(**arguments | {"reduction": "sum"}) * self.scale / share.total


def _term(name: str, arguments: Mapping[str, Any]) -> Term:
    reduction = arguments["reduction"]
    if reduction != "mean":
        return Term(reduction, 0, 0)
    if name not in _BY_CLASS or arguments["target"].is_floating_point():
        size = arguments["input_lengths" if name == "ctc_loss" else "target"]
        size = torch.as_tensor(size).numel()
        return Term(reduction, size, size)
    target, weight = arguments["target"], arguments["weight"]
    kept = target != arguments["ignore_index"]
    return Term(reduction, float((kept if weight is None else weight[target[kept]]).sum()), target.numel())


class _Watching(threading.local):
    record: Record | None = None


_watching = _Watching()
_stock: dict[str, Callable[..., Tensor]] = {}
_open: list[Record] = []  # Shards that wait for each other overlap, on threads that run in turn.


def _stand_in(name: str, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    signature = inspect.signature(stock)

    @wraps(stock)
    def watched(*args: Any, **kwargs: Any) -> Tensor:
        if (record := _watching.record) is None or current.shard is None:
            return stock(*args, **kwargs)
        if any(isinstance(value, Tensor) and private.is_fake(value) for value in args):
            raise NotImplementedError("A loss cannot be watched inside a compiled graph.")  # The graph breaks here.
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return record.add(name, stock, bound.arguments)

    return torch.compiler.disable(watched)


_stand_ins: dict[Callable[..., Tensor], Callable[..., Tensor]] = {}


def start(record: Record) -> bool:
    """Note this thread's loss functions in `record` until `stop`. False if an enclosing module does so already."""
    if _watching.record is not None:
        return False
    _watching.record = record
    if not _open:
        for name in (*_BY_CLASS, *_BY_ELEMENT, "ctc_loss"):
            stock = _stock[name] = getattr(functional, name)
            if stock not in _stand_ins:
                _stand_ins[stock] = _stand_in(name, stock)
            setattr(functional, name, _stand_ins[stock])
    _open.append(record)
    return True


def stop() -> None:
    _watching.record = None
    _open.pop()
    if not _open:
        vars(functional).update(_stock)
