"""The `split` and `combine` rules of transformers' models, from the conventions that they share.

It knows the names of arguments and outputs, and no model family. It never imports transformers.
"""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._torch import trees
from torchrelay._torch.attachment import Adapter
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.combine import Join, Mean
from torchrelay.parallel.context import CannotCut, current

_WHOLE = ("cache_position", "logits_to_keep", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k")
_SPANS = ("start_positions", "end_positions")
# With `None` in a cache's place, a decoding loop would go on without its past.
_NO_CACHE = "This cache was left on the replicas. Pass use_cache=True to get one, from a call on one device."


class TransformersAdapter(Adapter):
    local_methods = ("generate",)

    def __init__(self, module: nn.Module, *, sharded: bool) -> None:
        self._parameters = inspect.signature(module.forward).parameters
        self._names = tuple(name for name, p in self._parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD)
        self._sharded = sharded

    def split_rules(self, given: Any) -> Any:
        if given != 0 and not isinstance(given, Mapping):
            return given
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        whole = {name: None for name in _WHOLE if takes_any or name in self._parameters}
        lists = [name for name, p in self._parameters.items() if "label" in name and "list[" in str(p.annotation)]
        return whole | dict.fromkeys(lists, "items") | dict(given or {})

    def combine_rules(self, given: Any) -> "_Rules":
        return _Rules(given)

    def prepare(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        if current.shard is not None:
            return kwargs
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        if any(isinstance(value, str) and value == _NO_CACHE for value in arguments.values()):
            raise UsageError(_NO_CACHE)
        has_labels = any(isinstance(v, Tensor) for name, v in arguments.items() if "label" in name or name in _SPANS)
        decodes = any(map(_is_cache, arguments.values())) or (arguments.get("use_cache") is True and not has_labels)
        if decodes and not (self._sharded and torch.is_grad_enabled()):
            return None
        inputs = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
        positions, rows = kwargs.get("position_ids"), next((len(x) for x in inputs if isinstance(x, Tensor)), None)
        if isinstance(positions, Tensor) and positions.dim() == 2 and len(positions) == 1 and rows is not None:
            kwargs = kwargs | {"position_ids": positions.expand(rows, -1)}
        return kwargs


def _is_cache(value: Any) -> bool:
    base = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return isinstance(value, base) or type(value).__name__.endswith("Cache")


class _Rules:
    """A `combine` function, which fills in what the user's rules leave open."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def __call__(self, output: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = combine.rules_for(output, self._given, args, kwargs)
        if current.shard is None:
            return given
        if not isinstance(output, Mapping | tuple):
            return _loss_rule(given, {}, kwargs) if isinstance(output, Tensor) and not output.dim() else given
        parts = dict(output.items() if isinstance(output, Mapping) else enumerate(output))
        if isinstance(given, tuple | list) and len(given) == len(parts):
            given = dict(zip(parts, given, strict=True))
        elif given != 0 and not isinstance(given, Mapping):
            given = dict.fromkeys(parts, given) if not isinstance(given, tuple | list) else given
        if isinstance(given, tuple | list):
            return given
        rules = dict(given or {})
        for key, value in parts.items():
            if key in ("loss", 0) and isinstance(value, Tensor) and not value.dim():
                rules[key] = _loss_rule(rules.get(key, 0), parts, kwargs)
            elif key in rules:
                continue
            elif str(key).startswith("logits_per_") and trees.tensors_in(value):
                raise CannotCut(f"{key} is a similarity matrix, which compares each sample with every other.")
            elif _is_cache(value) and isinstance(output, dict) and "loss" not in parts:
                output[key] = _NO_CACHE
            elif _is_cache(value) or key == "mems":
                rules[key] = None
            elif str(key).endswith("router_logits"):  # A row for each token.
                rules[key] = Join(0)
        return rules


def _loss_rule(given: Any, parts: Mapping[Any, Any], kwargs: Mapping[str, Any]) -> Any:
    """0 leaves it to the engine, which goes by the loss functions that the model has called."""
    assert current.shard is not None
    terms, is_counted = (
        [t for t in current.shard.losses if t.value is not None],
        kwargs.get("num_items_in_batch") is not None,
    )
    is_mean = given == "mean" or isinstance(given, Mean)
    if not terms and isinstance(mask := parts.get("label_mask"), Tensor):  # TRL's fused head
        if is_counted and (given == 0 or is_mean):
            return "sum"
        return given or Mean(lambda *args, **kwargs: mask.sum())
    # A model that has divided by the whole batch's count has taken the mean that the user meant.
    return 0 if is_mean and is_counted and terms and not any(term.is_mean for term in terms) else given
