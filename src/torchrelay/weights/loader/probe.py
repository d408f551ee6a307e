"""A script that builds a model of transformers with no data, and says how it reads given names. `asking` runs it.

It takes the question as JSON on standard input, and prints the fields of `asking.Reading`. Only classes that come with
transformers are built.
"""

import copy
import inspect
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

Config = dict[str, Any]
Shapes = dict[str, list[int]]
_TIE = "tie_word_embeddings"


class _Model:
    """A model on the meta device, and its loader's rules for names."""

    def __init__(self, cls: Any, config: Config) -> None:
        parsed = _parsed(config)
        self.is_part = cls.config_class is not type(parsed)  # the language model of a multimodal one
        with torch.device("meta"):
            self.module = cls(parsed.get_text_config() if self.is_part else parsed)
        self.state = self.module.state_dict(keep_vars=True)
        self.modules = dict(self.module.named_modules(remove_duplicate=False))
        self.renamings, self.converters = _by_kind(get_model_conversion_mapping(self.module))

    def renamed(self, name: str) -> tuple[str, str | None]:
        """A stored name in memory, and the pattern of the conversion that applies to it, as the loader decides."""
        known = self.module.base_model_prefix, self.state
        new, pattern = loading.rename_source_key(name, self.renamings, self.converters, *known)
        return (name, None) if new not in self.state and name in self.state else (new, pattern)

    def find(self, name: str) -> str | None:
        """An adapter's name in memory. It has the stored name, if an older transformers trained it."""
        new = name if name in self.state else self.renamed(name)[0]
        return new if new in self.state else None

    def read(self, stored: Shapes) -> tuple[dict[str, list[str]], list[dict[str, tuple[str, str]]]]:
        """The tensors that each stored name fills, and the groups of stored names that are converted together."""
        targets: dict[str, list[str]] = {}
        groups: dict[str, dict[str, tuple[str, str]]] = {}
        for name in sorted(stored, key=loading.dot_natural_key):
            new, pattern = self.renamed(name)
            targets[name] = [new] if new in self.state else []
            if pattern and new in self.state:
                groups.setdefault(new, {})[name] = new, pattern
        for group in groups.values():
            made = self.convert(group, {name: torch.empty(stored[name], device="meta") for name in group})
            targets |= {name: list(made) for name in group}
        return targets, list(groups.values())

    def convert(self, group: dict[str, tuple[str, str]], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        first, pattern = next(iter(group.values()))
        converter = copy.deepcopy(next(each for each in self.converters[::-1] if pattern in each.source_patterns))
        for name, (new, pattern) in group.items():
            converter.add_tensor(new, name, pattern, tensors[name])
        made = converter.convert(first, model=self.module, config=self.module.config)
        made = made[0] if isinstance(made, tuple) else made  # transformers 5.0 returns its errors too
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def runs(self, group: dict[str, tuple[str, str]], stored: Shapes) -> dict[str, list[tuple[str, int, int, int]]]:
        """Where a conversion puts each row, found by converting rows of two columns that hold their own numbers."""
        counts = torch.tensor([math.prod(stored[name][:-1]) for name in group])
        starts, names = counts.cumsum(0) - counts, list(group)
        numbers = torch.arange(2 * int(counts.sum()), dtype=torch.float64).split((2 * counts).tolist())
        try:
            made = self.convert(group, {n: x.view(*stored[n][:-1], 2) for n, x in zip(names, numbers, strict=True)})
        except (RuntimeError, ValueError):  # it needs the real columns
            return {}
        found = {}
        for target, value in made.items():
            shape, rows = self.state[target].shape, (value[..., 0].flatten() // 2).long()
            is_whole = all(stored[name][-1] == shape[-1] for name in names) and value.shape == (*shape[:-1], 2)
            if is_whole and torch.equal(value.reshape(-1, 2), (2 * rows[:, None] + torch.arange(2)).double()):
                owners = torch.bucketize(rows, starts, right=True) - 1
                cuts = [0, *(((rows.diff() != 1) | (owners.diff() != 0)).nonzero()[:, 0] + 1).tolist(), len(rows)]
                found[target] = [
                    (names[owners[first]], int(rows[first] - starts[owners[first]]), end - first, first)
                    for first, end in itertools.pairwise(cuts)
                ]
        return found

    def lacking(self, targets: dict[str, list[str]]) -> list[str]:
        filled = {name for names in targets.values() for name in names}
        return [name for name in self.state if name not in filled]

    def stored_names(self, names: Iterable[str]) -> dict[str, str]:
        """The names that `save_pretrained` would write, where they load again, and otherwise the names themselves."""
        rules = get_model_conversion_mapping(self.module, add_legacy=False)
        renamings = [rule.reverse_transform() for rule in _by_kind(rules)[0][::-1]]
        found = {}
        for name in names:
            for stored in (name, loading.rename_source_key(name, renamings, [])[0]):
                if self.renamed(stored) == (name, None):
                    found[name] = stored
        return found

    def ties(self) -> list[list[str]]:
        tied = self.module.get_expanded_tied_weights_keys(all_submodels=True)
        groups: dict[int, list[str]] = {}
        for name in sorted(self.state, key=lambda name: name in tied):
            groups.setdefault(id(self.state[tied.get(name, name)]), []).append(name)
        return [names for names in groups.values() if len(names) > 1]


def describe(config: Config, classes: list[str], stored: Shapes, trained: Shapes, adapted: list[str]) -> dict[str, Any]:
    saved = next(_classes(config.get("architectures") or [], config), None)
    if saved is None and "auto_map" in config:
        raise LookupError("the model's class is in code of its own, which is never run")
    model = _trained_class(config, classes, [*trained, *(f"{module}.weight" for module in adapted)])
    cls, sized = type(model.module), _sized(config, model, trained)
    if sized != config:
        model = _Model(cls, sized)
    has_head = model.module.base_model is not model.module
    is_other_class = cls is not saved and not model.is_part and (has_head or sized != config)
    if is_other_class:
        sized = sized | {"architectures": [cls.__name__]}

    targets, groups = model.read(stored)
    converted: dict[str, Any] = {name: [] for group in groups for name in targets[next(iter(group))]}
    modules = set(adapted)
    for group in groups:
        if any(name.rpartition(".")[0] in modules for name in targets[next(iter(group))]):
            converted |= model.runs(group, stored)
    lacking = model.lacking(targets)
    missing = [name for name in lacking if model.state[name].requires_grad] if has_head and cls is not saved else []
    if missing and saved:  # what the saved class does without, such as wav2vec 2.0's mask, no class needs
        own, prefix = _Model(saved, config), f"{model.module.base_model_prefix}."
        spared = {name.removeprefix(prefix) for name in own.lacking(own.read(stored)[0])}
        missing = [name for name in missing if name.removeprefix(prefix) not in spared]
    for name in [*trained, *(f"{module}.weight" for module in adapted)]:
        targets.setdefault(name, list(filter(None, [model.find(name)])))
    return {
        "name": cls.__name__,
        "config": sized,
        "untied": _untied(sized, cls),
        "is_other_class": is_other_class,
        "shapes": {name: list(tensor.shape) for name, tensor in model.state.items()},
        "targets": targets,
        "converted": converted,
        "new_names": model.stored_names([*lacking, *(name for name in converted if name in trained)]),
        "missing": missing,
        "ties": model.ties(),
        "buffers": [name for name, _ in model.module.named_buffers()],
        "transposed": [f"{name}.weight" for name, module in model.modules.items() if isinstance(module, Conv1D)],
        "attentions": [name for name, each in model.modules.items() if isinstance(each, torch.nn.MultiheadAttention)],
    }


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, loading.WeightConverter)]


def _parsed(config: Config) -> Any:
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_without_kernels(config))


def _without_kernels(value: Any) -> Any:
    """A copy of a config that asks for no attention kernel, which might be absent or come from the Hub."""
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    return {key: _without_kernels(each) for key, each in value.items() if "_implementation" not in key}


def _classes(names: Iterable[str], config: Config) -> Iterator[Any]:
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    for name in names:
        found = getattr(transformers, str(name), None)
        if found is not None and name.endswith("_MAPPING"):
            yield from (found[kind] if isinstance(found[kind], tuple) else [found[kind]]) if kind in found else ()
        elif isinstance(found, type) and getattr(found, "config_class", None) is kind:
            yield found


def _trained_class(config: Config, classes: list[str], names: list[str]) -> _Model:
    """The first of the classes with the most of the names. A name that needs no renaming counts for more."""
    ranked: list[tuple[tuple[int, int], _Model]] = []
    for cls in dict.fromkeys(_classes(classes, config)):
        model = _Model(cls, config)
        exact = {name for name in names if name.rpartition(".")[0] in model.modules}
        if len(exact) == len(set(names)):
            return model
        ranked.append(((sum(name in exact or model.find(name) is not None for name in names), len(exact)), model))
    if not ranked:
        raise LookupError(f"it has no class for this {config['model_type']!r} model")
    return max(ranked, key=lambda entry: entry[0])[1]


def _sized(config: Config, model: _Model, trained: Shapes) -> Config:
    """The config with the vocabulary and the count of labels that the trained tensors have."""
    parsed = model.module.config
    vocabulary = getattr(parsed.get_text_config(), "vocab_size", None)
    for name, shape in trained.items():
        expected = model.state[found].shape if (found := model.find(name)) else ()
        if not (shape and expected) or shape[0] == expected[0]:
            continue
        if expected[0] == vocabulary:
            twins = [key for key, value in config.items() if key.endswith("_vocab_size") and value == vocabulary]
            config = _with_text_setting(config, "vocab_size", shape[0]) | dict.fromkeys(twins, shape[0])
        elif expected[0] - parsed.num_labels in (0, 1):  # a detector has one more class, for no object
            labels = [f"LABEL_{index}" for index in range(parsed.num_labels + shape[0] - expected[0])]
            config = {key: value for key, value in config.items() if key not in ("num_labels", "problem_type")}
            config["id2label"] = {str(index): label for index, label in enumerate(labels)}
            config["label2id"] = {label: index for index, label in enumerate(labels)}
    return config


def _with_text_setting(config: Config, key: str, value: object) -> Config:
    """The config with a setting of its language model, which in a composite model has a config of its own."""
    parsed = _parsed(config)
    text = parsed.get_text_config()
    inner = [name for name, each in config.items() if isinstance(each, dict) and getattr(parsed, name, None) is text]
    changed = config | {name: config[name] | {key: value} for name in inner}
    return changed | {key: value} if not inner or key in config or key == _TIE else changed


def _untied(config: Config, cls: Any) -> Config | None:
    """T5 and its kin also scale their outputs by the setting that ties them, so there it must stay."""
    untied = _with_text_setting(config, _TIE, False)
    before, after = ({k: v for k, v in _parsed(each).to_dict().items() if k != _TIE} for each in (config, untied))
    differs = any(value != after.get(key) and not isinstance(value, dict) for key, value in before.items())
    is_read = _TIE in inspect.getsource(cls.forward) and config.get(_TIE) is not False
    return None if differs or is_read else untied


if __name__ == "__main__":
    try:
        print(json.dumps(describe(**json.load(sys.stdin))))
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
