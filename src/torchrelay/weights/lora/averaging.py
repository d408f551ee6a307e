"""The mean of adapters, as an adapter. Factors go side by side, as a mean of products is no product of means."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import FormatError, MismatchError
from torchrelay._fs import Location
from torchrelay._text import counted, quoted
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.formats.core.tree import dotted
from torchrelay.formats.folders.companions import ADAPTER_CONFIG
from torchrelay.weights.edits.computed import Computed, Values
from torchrelay.weights.edits.mean import mean
from torchrelay.weights.lora.adapter import (
    LORA_NAME,
    METADATA_KEY,
    PEFT_ROOT,
    Adapter,
    adapter_config,
    is_factor,
    read_adapters,
)
from torchrelay.weights.lora.updates import wide
from torchrelay.weights.select.weights import Weights
from torchrelay.weights.sources import is_adapter

_LINEAR_TYPES = ("IA3", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "LN_TUNING")  # these save what they apply
_TARGETS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")


def holds_factors(weights: Weights, config_from: Location | None) -> bool:
    """Whether a source is an adapter whose effect is not linear in its tensors, so that their plain mean is wrong."""
    if any(map(is_factor, weights.tensors)):
        return True
    config = adapter_config(weights, config_from) if is_adapter(weights.sources[0]) else None
    return config is not None and config.get("peft_type") not in _LINEAR_TYPES


def mean_adapter(sets: Sequence[Weights], shares: Sequence[float], config_from: Location | None) -> Weights:
    """An adapter whose update of each layer is the mean of the sources' updates. Its rank is the sum of theirs."""
    shares = shares or [1.0] * len(sets)
    for each in sets:
        if whole := next((name for name in each.tensors if (m := LORA_NAME.fullmatch(name)) and m["adapter"]), None):
            raise _needs_base(each.sources[0].path, f"is a whole PEFT model ({quoted(whole)}), whose rank cannot grow")
    sources = [read_adapters(each, config_from, for_diffusers=True) for each in sets]
    rest = [replace(each, tensors={n: t for n, t in each.tensors.items() if not is_factor(n)}) for each in sets]
    result = mean(rest, shares)
    tensors = dict(result.tensors)
    config: dict[str, Any] = {}
    for component in dict.fromkeys(name for adapters in sources for name in adapters):
        pairs = zip(sources, shares, strict=True)
        own = [(each[component], share / sum(shares)) for each, share in pairs if component in each and share]
        if own:
            factors, settings = _joined(own)
            tensors |= {dotted(component, name): tensor for name, tensor in factors.items()}
            config |= {dotted(component, key): value for key, value in settings.items()}
    if "peft_type" in config and any("." in key for key in config):
        raise MismatchError(
            "Some of the adapters are a pipeline's, and some a single model's. Average those of one kind."
        )
    notes = [note for note in result.notes if not note.startswith("Averaged 0 ")]
    notes.append(f"Joined the factors of {counted(len(sets), 'adapter')}, so the rank is the sum of theirs.")
    return replace(
        result,
        tensors=tensors,
        stored_names={name: stored for name, stored in result.stored_names.items() if name in tensors},
        metadata=result.metadata | {METADATA_KEY: json.dumps(config)},
        configs={ADAPTER_CONFIG: config} if any(map(PEFT_ROOT.match, tensors)) else {},
        notes=notes,
    )


def _needs_base(path: Location, cause: str) -> FormatError:
    return FormatError(
        f"{path} {cause}, so no adapter gives the mean. Average the merged models, with {option('merge_into')}."
    )


def _joined(sources: Sequence[tuple[Adapter, float]]) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The tensors and the config. Each B takes in its scale and its share, so that the result's scale is 1."""
    last = sources[-1][0]
    for adapter, _ in sources:
        for key in ("use_dora", "target_parameters"):
            if adapter.config.get(key):
                raise _needs_base(adapter.path, f"sets {key}")
        for key in ("lora_bias", "task_type"):
            if (adapter.config.get(key) or None) != (last.config.get(key) or None):
                raise _needs_base(adapter.path, f"differs from {last.path} in {key}")
    tensors, ranks = {}, {}
    modules = dict.fromkeys(module for adapter, _ in sources for module in adapter.layers)
    for module in modules:
        having = [(adapter, share) for adapter, share in sources if module in adapter.layers]
        downs: list[LazyTensor] = []
        ups: list[LazyTensor] = []
        biases = []
        for adapter, share in having:
            down, up = adapter.factors(module)
            if downs and (down.shape[1:], up.shape[0]) != (downs[0].shape[1:], ups[0].shape[0]):
                raise MismatchError(
                    f"{quoted(module)} has other sizes in {adapter.path} than in {having[0][0].path}. Average adapters "
                    "of one model."
                )
            factor = share * adapter.scale(module, down.shape[0])
            downs.append(_scaled(module, [down], [1.0]))
            ups.append(_scaled(module, [up], [factor]))
            biases += [(adapter.layers[module]["bias"], factor)] if "bias" in adapter.layers[module] else []
        ranks[module] = sum(down.shape[0] for down in downs)
        for role, name in having[-1][0].names[module].items():
            if role == "bias":
                tensors[name] = _scaled(name, [bias for bias, _ in biases], [factor for _, factor in biases])
            else:
                tensors[name] = _side_by_side(name, *((downs, 0) if role.endswith("A") else (ups, 1)))
    return tensors, _config(last, ranks, is_alike=all(each.layers.keys() == modules.keys() for each, _ in sources))


def _config(last: Adapter, ranks: Mapping[str, int], *, is_alike: bool) -> dict[str, Any]:
    [(rank, _)] = Counter(ranks.values()).most_common(1)
    pattern = {f"^{re.escape(module)}": each for module, each in ranks.items() if each != rank}
    config = last.config | {"r": rank, "lora_alpha": rank, "rank_pattern": pattern, "alpha_pattern": pattern}
    config |= {"use_rslora": False, "init_lora_weights": True, "eva_config": None}
    if not is_alike or not config.get("target_modules"):
        config |= dict.fromkeys(_TARGETS) | {"target_modules": list(ranks)}
    return config


def _scaled(name: str, tensors: Sequence[LazyTensor], factors: Sequence[float]) -> LazyTensor:
    """The sum of each tensor times its factor, in float32."""

    def total(_: Shape, inputs: Sequence[Values]) -> Values:
        first, *rest = (wide(values) * factor for values, factor in zip(inputs, factors, strict=True))
        return sum(rest, first)

    return Computed(name, total, tensors, DTYPES["float32"])


def _side_by_side(name: str, tensors: Sequence[LazyTensor], axis: int) -> LazyTensor:
    shape, tiles = list(tensors[0].shape), []
    shape[axis] = 0
    for tensor in tensors:
        tiles.append((tuple(shape[axis] if each == axis else 0 for each in range(len(shape))), tensor))
        shape[axis] += tensor.shape[axis]
    return TiledTensor(name, DTYPES["float32"], shape, tiles)
