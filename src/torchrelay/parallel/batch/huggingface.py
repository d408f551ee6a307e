"""The `split` and `combine` rules of transformers' models, from the conventions that they share.

It knows the names of arguments and outputs, and no model family. It never imports transformers.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._torch import trees
from torchrelay._torch.attachment import Adapter
from torchrelay.parallel.batch import combine, losses
from torchrelay.parallel.batch.combine import Join, Mean
from torchrelay.parallel.context import current

_IGNORED = -100
_WHOLE = ("cache_position", "logits_to_keep", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k")
_SPANS = ("start_positions", "end_positions")
_TOTALS = "_torchrelay_totals"  # a keyword argument, which only the shards see
# With `None` in a cache's place, a decoding loop would go on without its past.
_NO_CACHE = "This cache was left on the replicas. Pass use_cache=True to get one, from a call on one device."


class _Latest(threading.local):
    record = losses.Record()  # of the shard that this thread has just run, for its rules


_latest = _Latest()


class TransformersAdapter(Adapter):
    local_methods = ("generate",)

    def __init__(self, module: nn.Module, *, sharded: bool) -> None:
        self._parameters = inspect.signature(module.forward).parameters
        self._names = tuple(name for name, p in self._parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD)
        self._model = type(module).__name__
        self._sharded = sharded

    def split_rules(self, given: Any) -> Any:
        if given != 0 and not isinstance(given, Mapping):
            return given
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        whole = {name: None for name in _WHOLE if takes_any or name in self._parameters}
        lists = [name for name, p in self._parameters.items() if "label" in name and "list[" in str(p.annotation)]
        return whole | dict.fromkeys(lists, "items") | dict(given or {})

    def combine_rules(self, given: Any) -> "_Rules":
        combine.check_rules(given)
        return _Rules(self._model, given)

    def on_replica(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return _WatchedForward(forward, self._names)

    def prepare(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        if current.shard is not None:
            return kwargs
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        if any(isinstance(value, str) and value == _NO_CACHE for value in arguments.values()):
            raise UsageError(_NO_CACHE)
        labels = _labels(arguments)
        decodes = any(map(_is_cache, arguments.values())) or (arguments.get("use_cache") is True and not labels)
        if decodes and not (self._sharded and torch.is_grad_enabled()):
            return None
        positions, rows = kwargs.get("position_ids"), _input_shape(arguments)[:1]
        if isinstance(positions, Tensor) and positions.dim() == 2 and len(positions) == 1 and rows:
            kwargs = kwargs | {"position_ids": positions.expand(*rows, -1)}
        if len(labels) > 1 and not self._sharded:
            kept = _kept(labels, arguments)
            fractions = [kept[name].reshape(len(kept[name]), -1).float().mean(1) for name in labels]
            if not all(torch.equal(fraction, fractions[0]) for fraction in fractions):
                totals = {name: int(mask.sum()) for name, mask in kept.items()}
                kwargs = kwargs | {_TOTALS: totals | {"rows": len(fractions[0])}}
        return kwargs


def _labels(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments that transformers' `Trainer` takes for labels."""
    names = [name for name in arguments if "label" in name and name != "shift_labels"] + list(_SPANS)
    return {name: value for name in names if isinstance(value := arguments.get(name), Tensor) and value.dim()}


def _input_shape(arguments: Mapping[str, Any]) -> tuple[int, ...]:
    inputs = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
    return next((tuple(value.shape[:2]) for value in inputs if isinstance(value, Tensor)), ())


def _kept(labels: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Which targets count, for each way in which a model may use its labels."""
    length = _input_shape(arguments)[1:]
    kept = {name: v < length[0] if name in _SPANS and length else v != _IGNORED for name, v in labels.items()}
    shifted = {name: mask[..., 1:] for name, mask in kept.items() if mask.dim() > 1 and name not in _SPANS}
    return kept | {f"shifted {name}": mask for name, mask in shifted.items()}


def _is_cache(value: Any) -> bool:
    base = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return isinstance(value, base) or type(value).__name__.endswith("Cache")


class _WatchedForward:
    """Runs `forward` on a shard, and notes how its loss is reduced."""

    def __init__(self, forward: Callable[..., Any], names: tuple[str, ...]) -> None:
        self._forward, self._names = forward, names

    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        record = self._start(args, kwargs)
        try:
            return self._forward(*args, **kwargs)
        finally:
            self._stop(record)

    @torch.compiler.disable
    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> losses.Record | None:
        totals, record = kwargs.pop(_TOTALS, None), losses.Record()
        if current.shard is None:
            return None
        if totals is not None:
            arguments = dict(zip(self._names, args, strict=False)) | kwargs
            kept = _kept(_labels(arguments), arguments).items()
            shares = [losses.Share(mask.numel(), int(mask.sum()), totals[name]) for name, mask in kept]
            record = losses.Record(shares, totals["rows"] / current.shard.rows)
        return record if losses.start(record) else None

    @torch.compiler.disable
    def _stop(self, record: losses.Record | None) -> None:
        if record is not None:
            losses.stop()
            _latest.record = record


class _Rules:
    """A `combine` function, which fills in what the user's rules leave open."""

    def __init__(self, model: str, given: Any) -> None:
        self._model, self._given = model, given

    def __call__(self, output: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop(_TOTALS, None)
        given = combine.rules_for(output, self._given, args, kwargs)
        if current.shard is None:
            return given
        if not isinstance(output, Mapping | tuple):
            is_loss = isinstance(output, Tensor) and not output.dim()
            return self._loss_rule(given, {}, kwargs) if is_loss else given
        parts = dict(output.items() if isinstance(output, Mapping) else enumerate(output))
        if isinstance(given, tuple | list) and len(given) == len(parts):
            given = dict(zip(parts, given, strict=True))
        elif given != 0 and not isinstance(given, Mapping):
            given = dict.fromkeys(parts, given) if not isinstance(given, tuple | list) else given
        if isinstance(given, tuple | list):
            return given
        rules = dict(given or {})
        self._refuse_inexact(parts, rules)
        for key, value in parts.items():
            if key in ("loss", 0) and isinstance(value, Tensor) and not value.dim():
                rules[key] = self._loss_rule(rules.get(key, 0), parts, kwargs)
            elif key in rules:
                continue
            elif _is_cache(value) and isinstance(output, dict) and "loss" not in parts:
                output[key] = _NO_CACHE
            elif _is_cache(value) or key == "mems":
                rules[key] = None
            elif str(key).endswith("router_logits"):  # A row for each token.
                rules[key] = Join(0)
        return rules

    def _loss_rule(self, given: Any, parts: Mapping[Any, Any], kwargs: Mapping[str, Any]) -> Any:
        record, is_counted = _latest.record, kwargs.get("num_items_in_batch") is not None
        found = record.rule()
        if not record.terms and isinstance(mask := parts.get("label_mask"), Tensor):  # TRL's fused head
            found = "sum" if is_counted else Mean(lambda *args, **kwargs: mask.sum())
        if given == 0:
            return found or self._refuse(
                "has a loss that is not one sum or one mean of torch's loss functions, so it is not known how the "
                "shards' losses make the whole batch's. Compute the loss outside the model, from its logits. Or, if "
                "you know it, give the rule: combine={'loss': 'mean'} for a mean over rows, 'sum', or Mean(weight=fn)."
            )
        # The model has divided by the whole batch's count already, so the mean that the user meant is this rule.
        is_divided = record.is_rescaled or (is_counted and found == "sum")
        return found if is_divided and found and (given == "mean" or isinstance(given, Mean)) else given

    def _refuse_inexact(self, parts: Mapping[Any, Any], rules: Mapping[Any, Any]) -> None:
        unruled = [str(key) for key in parts if key not in rules and trees.tensors_in(parts[key])]
        if similarities := [key for key in unruled if key.startswith("logits_per_")]:
            self._refuse(
                f"compares each sample with every other ({similarities[0]}, a similarity matrix), which no shard can "
                "do alone. Parallelize its towers, which is exact: torchrelay.parallelize(model.vision_model) and "
                "torchrelay.parallelize(model.text_model), and call the model itself as before."
            )
        if "loss_dict" in unruled:
            self._refuse(
                "divides its loss by a normaliser of the whole batch, such as the number of boxes, which no shard "
                "knows. Parallelize the body, which is exact, and leave the head and its loss outside: "
                "torchrelay.parallelize(model.model), and call the model itself as before."
            )
        if "aux_loss" in unruled:
            self._refuse(
                "has a load-balancing loss (aux_loss), a product of means over the whole batch, which no shard can "
                "compute. Parallelize the body, which is exact, and leave the head and its losses outside: "
                "torchrelay.parallelize(model.model), and call the model itself as before. Or turn the loss off, "
                "with output_router_logits=False."
            )

    def _refuse(self, reason: str) -> NoReturn:
        remark = " Under torchrelay's Trainer, name those children in modules=." if "parallelize(" in reason else ""
        raise UsageError(f"{self._model} {reason}{remark}")
