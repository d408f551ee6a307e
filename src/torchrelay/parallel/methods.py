"""Spreads a module's other methods, such as `generate`, over its replicas.

A call travels as one of `forward`, with a keyword that names the method. So it has the same copies of the module, the
same random streams and the same check.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._torch import rng, trees
from torchrelay._torch.attachment import Adapter
from torchrelay.parallel.batch import combine, guess
from torchrelay.parallel.batch.combine import Join
from torchrelay.parallel.batch.split import Batch, Splitter
from torchrelay.parallel.context import CannotCut, current
from torchrelay.parallel.driver import Notices

_KEYWORD = "torchrelay_method"


class _Method:
    """The value of the keyword. It is no container, so it goes whole to every shard."""

    def __init__(self, name: str, rules: Any) -> None:
        self.name, self.rules = name, rules

    def __repr__(self) -> str:
        return f"{self.name} {self.rules}"


class Methods(Adapter):
    """Comes after a module's other adapters, so it sees a call before they do."""

    def __init__(self, module: nn.Module, given: Mapping[str, Any], adapters: list[Adapter]) -> None:
        for name, rules in given.items():
            if name == "forward" or not callable(getattr(type(module), name, None)):
                raise UsageError(f"methods names {name!r}, but {type(module).__name__} has no such other method.")
            combine.check_rules(rules, top=False)
        self.local_methods, self._rules, self._adapters = tuple(given), dict(given), list(adapters)
        self._tried: set[str] = set()  # the methods whose padding has been guessed

    def combine_rules(self, given: Any) -> Any:
        return partial(_rules, given)

    def on_replica(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_dispatch, module, forward, [type(adapter).run_method for adapter in self._adapters])

    def call(
        self,
        module: nn.Module,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        spread: Callable[[Batch, str], Any],
        alone: Callable[[], Any],
        notices: Notices,
    ) -> Any:
        """Return `spread(the arguments, a name for the form of the call)` if that is right, or else `alone()`."""

        def attempt(split: Any, rules: Any) -> Any:
            method = _Method(name, rules)
            texts = None if guess.data_in((args, kwargs)) else _samples(args, kwargs)
            splitter = Splitter(getattr(module, name), split)
            batch = Batch(*splitter.flatten(args, kwargs | {_KEYWORD: method}, texts)).without_subclasses()
            return spread(batch, repr(method))

        split, rules, may_be_padded = 0, self._rules[name], False
        try:
            for adapter in self._adapters:
                split, rules = adapter.method_rules(module, name, args, kwargs, split, rules)
            may_be_padded = rules == 0 and name not in self._tried
            return attempt(split, rules)
        except CannotCut as error:
            reason = str(error).partition(". ")[0].removesuffix(".") + "."  # The rest advises rules for `forward`.
        with rng.preserved():
            output, after = alone(), rng.get_states()
        if may_be_padded and (padded := _padded_like(output)) is not None:
            self._tried.add(name)
            with suppress(CannotCut):
                if _is_same(found := attempt(split, padded), output):
                    self._rules[name] = padded
                    return found
            reason += f" If it pads its results, say with what: methods={{{name!r}: torchrelay.Join(0, pad=0)}}."
        rng.set_states(after)
        notices.once(
            f"{name} of the parallelized {type(module).__name__} gets the whole batch on one device. That gives the "
            f"right results, but costs time and memory. The reason: {reason}",
            key=("whole batch", name),
        )
        return output


def _dispatch(
    module: nn.Module, forward: Callable[..., Any], around: list[Callable[..., Any]], /, *args: Any, **kwargs: Any
) -> Any:
    if (method := kwargs.pop(_KEYWORD, None)) is None:
        return forward(*args, **kwargs)
    run = getattr(module, method.name)
    for wrapper in around:
        run = partial(wrapper, method.name, run)
    return run(*args, **kwargs)


def _rules(of_forward: Any, output: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (method := kwargs.get(_KEYWORD)) is None:
        return combine.rules_for(output, of_forward, args, kwargs)
    assert current.shard is not None
    has_an_item_a_row = type(output) is list and len(output) == current.shard.rows
    return "items" if method.rules == 0 and has_an_item_a_row else method.rules


def _samples(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """A call with no tensor has its samples, such as texts, in its first list."""
    return next((len(value) for value in (*args, *kwargs.values()) if type(value) is list), None)


def _padded_like(output: Any) -> Any:
    """The rules that would pad the shards' results as the whole batch's seem to be padded, or `None`.

    The padding is the value that the longest run of equal values at the end of a row has.
    """
    if isinstance(output, Tensor):
        if output.dim() < 2 or not output.numel():
            return 0 if output.dim() else None
        rows = output.detach().flatten(2)[:, :, 0] if output.dim() > 2 else output.detach()
        runs = (rows == rows[:, -1:]).flip(1).cumprod(1).sum(1)
        return Join(0, pad=rows[runs.argmax(), -1].item())
    if not isinstance(output, Mapping | tuple):
        return None
    parts = output.items() if isinstance(output, Mapping) else enumerate(output)
    return {key: _padded_like(value) or 0 for key, value in parts}


def _is_same(found: Any, expected: Any) -> bool:
    pairs = zip(trees.tensors_in(found), trees.tensors_in(expected), strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-3 * a.is_floating_point(), 1e-5) for a, b in pairs)
