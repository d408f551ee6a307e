"""The `split` and `combine` rules of transformers' models, from the conventions that they share.

It knows the names of arguments and outputs, and no model family. It never imports transformers.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._torch import trees
from torchrelay._torch.attachment import Adapter
from torchrelay.integrations import _packed
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.combine import Join, Mean
from torchrelay.parallel.context import CannotCut, current

_WHOLE = ("cache_position", "logits_to_keep", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k")
_SPANS = ("start_positions", "end_positions")
# With `None` in a cache's place, a decoding loop would go on without its past.
_NO_CACHE = "This cache was left on the replicas. Pass use_cache=True to get one, from a call on one device."
# With these settings of `generate`, a row's results depend on the other rows, or on when they end.
_OF_ONE_DEVICE = "return_dict_in_generate", "stop_strings", "max_time", "prompt_lookup_num_tokens"
_CHECKED_TOKENS = 4  # The check stops `generate` after so many.


class TransformersAdapter(Adapter):
    local_methods = ("generate",)

    def __init__(self, module: nn.Module, *, sharded: bool) -> None:
        self._parameters = inspect.signature(module.forward).parameters
        self._names = tuple(name for name, p in self._parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD)
        self._sharded, self._cuts_rows = sharded, False

    def split_rules(self, given: Any) -> Any:
        if given != 0 and not isinstance(given, Mapping):
            return given
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        whole = {name: None for name in _WHOLE if takes_any or name in self._parameters}
        lists = [name for name, p in self._parameters.items() if "label" in name and "list[" in str(p.annotation)]
        self._cuts_rows = takes_any and not self._sharded
        lists += [_packed.DOCUMENTS] * takes_any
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
        return _packed.as_documents(kwargs) if self._cuts_rows and not args else kwargs

    def on_replica(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_packed.run, forward)

    def method_rules(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], split: Any, combine: Any
    ) -> tuple[Any, Any]:
        if "_original_forward" in vars(module) and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise CannotCut("Accelerate's mixed precision reaches no worker. Call it inside accelerator.autocast().")
        configs = [kwargs.get("generation_config"), getattr(module, "generation_config", None)]
        if name != "generate" or configs[1] is None:
            return split, combine

        def setting(key: str) -> Any:
            values = (getattr(config, key, None) for config in configs)
            return kwargs[key] if key in kwargs else next((value for value in values if value is not None), None)

        others = {key: value for key, value in kwargs.items() if not isinstance(value, Tensor) or "token_id" in key}
        objects = [key for key, value in others.items() if key != "generation_config" and not _is_data(value)]
        objects += ["a second positional argument"] * len(args[1:])
        if reasons := objects + list(filter(setting, _OF_ONE_DEVICE)):
            raise CannotCut(f"With {reasons[0]}, a row's results may depend on the others, or on its place among them.")
        width = max((x.shape[1] for x in trees.tensors_in((args, kwargs)) if x.dim() == 2), default=0)
        if _rescales_positions(module, max(width + (setting("max_new_tokens") or 0), setting("max_length") or 0)):
            raise CannotCut("At this length, the model scales its rotary embeddings by the batch's longest row.")
        pad, ends = setting("pad_token_id"), setting("eos_token_id")
        if ends is not None and (pad is None or (not pad and (setting("num_beams") or 1) > 1)):  # as transformers does
            pad = torch.as_tensor(ends).flatten()[0]
        return dict.fromkeys(others), combine or Join(0, pad=None if pad is None else int(pad))

    @staticmethod
    def run_method(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name == "generate" and "generation_config" in inspect.signature(method).parameters | kwargs:
            assert current.shard is not None
            kwargs |= {"stopping_criteria": [_Soon()]} if current.shard.is_probe else {}
            kwargs |= {"synced_gpus": False}  # Under FSDP2 it would keep the ranks in step by collectives of its own.
        return method(*args, **kwargs)


class _Soon:
    """A stopping criterion that ends all rows after a few tokens."""

    tokens = 0

    def __call__(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        self.tokens += 1
        return torch.full((len(ids),), self.tokens >= _CHECKED_TOKENS, device=ids.device)


def _rescales_positions(model: Any, length: int) -> bool:
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return length > rope.get("original_max_position_embeddings", 0)
    return rope.get("rope_type") == "dynamic" and length > config.max_position_embeddings


def _is_data(value: Any) -> bool:
    """As opposed to a streamer, a tokenizer, a cache, a model or a function of the user's."""
    return all(type(leaf) in trees.SCALARS for leaf in trees.extract(value)[0].objects())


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
            elif _packed.DOCUMENTS in kwargs and any(tensor.dim() > 1 for tensor in trees.tensors_in(value)):
                rules[key] = Join(1)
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
