"""Where an adapter's tensors lie in its base's files. The files settle that if they can, or else transformers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrelay._errors import FormatError, MismatchError
from torchrelay._text import listed, quoted
from torchrelay.formats.core.storage import well_formed
from torchrelay.formats.core.tensor import Shape
from torchrelay.weights.loader.asking import Reading, Run, ask
from torchrelay.weights.loader.pairing import INPUT_EMBEDDING, OUTPUT_HEAD, pair
from torchrelay.weights.lora.adapter import Adapter, unwrapped
from torchrelay.weights.select.weights import Weights

Config = dict[str, Any]
_TIE = "tie_word_embeddings"
_GENERATES = "CausalLM|LMHead|Generation"
# By PEFT's task: transformers' table of classes for it, and what the names of those classes hold.
_TASKS = {
    "CAUSAL_LM": ("MODEL_FOR_CAUSAL_LM_MAPPING", _GENERATES),
    "SEQ_2_SEQ_LM": ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "Generation|MTModel|EncoderDecoder"),
    "SEQ_CLS": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "Classification"),
    "TOKEN_CLS": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", "TokenClassification"),
    "QUESTION_ANS": ("MODEL_FOR_QUESTION_ANSWERING_MAPPING", "QuestionAnswering"),
}


@dataclass
class Layout:
    """Stored names are those of the base's files, or the ones under which to add a tensor to them."""

    config: Config  # of the trained model
    untied: Config | None  # the same with its ties undone, unless that would change the model
    weights: dict[str, str] = field(default_factory=dict)  # by LoRA module, the tensor in memory that it adapts
    stored: dict[str, str] = field(default_factory=dict)  # by name in memory
    # The adapted tensors that are stacks of experts, or that loading cuts or joins: their shapes and stored rows.
    rows: dict[str, tuple[Shape, list[Run]]] = field(default_factory=dict)
    transposed: set[str] = field(default_factory=set)  # the stored square weights that are (in, out)
    ties: list[list[str]] = field(default_factory=list)  # of stored names, each with a name of the files first
    shapes: dict[str, Shape] = field(default_factory=dict)  # by stored name, those that the config is known to need
    buffers: set[str] = field(default_factory=set)  # the stored names that are not parameters
    unread: list[str] = field(default_factory=list)  # the stored tensors that the trained class has no place for


class _Doubt(Exception):
    """The files leave open something about the adapter. The text says what, as the start of a sentence."""


def layout_of(adapter: Adapter, base: Weights, config: Config) -> Layout:
    """`config` is the base's, or the one that was saved with the adapter."""
    with well_formed(base.sources[0].path, "its config, or the adapter's,"):
        try:
            return _evident(adapter, base, config)
        except _Doubt as doubt:
            need = str(doubt)
        if "model_type" not in config:
            raise MismatchError(
                f"{need}, and the base has no config of transformers that could tell. Name the folder of the base "
                "that it was trained on, or merge it with PEFT."
            )
        classes = _classes(adapter, config)
    stored, trained = ({name: t.shape for name, t in each.items()} for each in (base.tensors, adapter.replaced))
    adapted = dict.fromkeys(map(unwrapped, adapter.layers))
    return _from_reading(adapter, base, ask(need, config, classes, stored, trained, adapted))


def _evident(adapter: Adapter, base: Weights, config: Config) -> Layout:
    """The layout, if the names, the shapes and the config show it beyond doubt."""
    path, base_path = adapter.path, base.sources[0].path
    if adapter.config.get("target_parameters"):
        raise _Doubt(f"{path} sets target_parameters, and the model's class decides which update is for which")
    weights = {module: f"{unwrapped(module)}.weight" for module in adapter.layers}
    names = _trained_names(adapter, weights)
    layout = Layout(config, config, weights, pair(names, base.tensors))
    if "model_type" in config:
        _check_class(adapter, base, config)
        _add_head_tie(layout, adapter, base, names)
    else:
        layout.ties = base.ties
    shapes = {tensor.shape for tensor in base.tensors.values()}
    for name in names.keys() - layout.stored.keys():
        # With no config there is no loader, and a tensor of a shape of its own is no other tensor renamed.
        if not config and name in adapter.copied and adapter.replaced[name].shape not in shapes:
            layout.stored[name] = name
    if unpaired := [name for name in names if name not in layout.stored]:
        raise _Doubt(
            f"{path} trains {listed(unpaired, 2)}, which {base_path} lacks, or stores under another name that is "
            "renamed at loading"
        )
    for name in weights.values() if "model_type" in config else ():
        if layout.stored[name].removesuffix("out_proj.weight") + "in_proj_weight" in base.tensors:
            raise _Doubt(f"{path} adapts {quoted(name)}, whose layer torch's MultiheadAttention would not call")
    if config:
        _add_vocabulary(layout, adapter, base)
    _add_transposed(layout, adapter, base)
    return layout


def _classes(adapter: Adapter, config: Config) -> list[str]:
    """The classes that the adapter may have been trained as, the likeliest first."""
    saved = [str(name) for name in config.get("architectures") or []]
    named = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
    table, pattern = _TASKS.get(adapter.config.get("task_type") or "", ("", ""))
    fitting = [name for name in saved if re.search(pattern, name)]
    if pattern == "Classification":  # PEFT's only task for images and sound too
        fitting = [name for name in fitting if "Token" not in name]
    return list(filter(None, [named, *fitting, table, *saved, "MODEL_MAPPING"]))


def _check_class(adapter: Adapter, base: Weights, config: Config) -> None:
    """Doubt an adapter that was trained with another head than the base's, or with other sizes."""
    first, saved = _classes(adapter, config)[0], base.config.get("architectures")
    # In a composite model, a class without a head may be any one of the towers.
    is_composite = any(isinstance(each, dict) and "model_type" in each for each in config.values())
    if saved and first not in saved and (is_composite or re.search("For[A-Z]|Head|_FOR_", first)):
        task = adapter.config.get("task_type") or first
        raise _Doubt(f"{adapter.path} was trained as {quoted(task)}, which may need other tensors than {listed(saved)}")
    if changed := next(_changed_sizes(base.config, config), None):
        raise _Doubt(f"The config of {adapter.path} changes {quoted(changed)}, which may need other tensors")


def _changed_sizes(old: Config, new: Config) -> Iterator[str]:
    for key, value in new.items():
        if key == "id2label" and len(value or ()) != len(old.get(key) or "01"):
            yield key
        elif isinstance(value, dict) and isinstance(old.get(key), dict) and key != "label2id":
            yield from _changed_sizes(old[key], value)
        elif isinstance(value, int) and old.get(key, value) != value and not key.endswith("_id"):
            yield key


def _add_head_tie(layout: Layout, adapter: Adapter, base: Weights, names: Mapping[str, None]) -> None:
    """Of the ties that a class may make, only that of a plain language model's embedding and head is evident."""
    config, text = layout.config, layout.config.get("text_config") or {}
    embeddings = [name for name in base.tensors if INPUT_EMBEDDING.fullmatch(name)]
    sizes = {text.get("vocab_size", config.get("vocab_size")), *(base.tensors[name].shape[0] for name in embeddings)}
    by_token = {name for name, tensor in base.tensors.items() if tensor.shape[:1] and tensor.shape[0] in sizes}
    looked_up = {layout.weights[module] for module, parts in adapter.layers.items() if "embedding_A" in parts}
    touched = [name for name in names if name in (OUTPUT_HEAD, *looked_up) or layout.stored.get(name) in by_token]
    settings = {each[_TIE] for each in (config, text) if _TIE in each}
    if not touched or (settings == {False} and not config.get("is_encoder_decoder")):
        return
    is_plain = re.search("CausalLM|LMHead", str(config.get("architectures"))) and not text and len(embeddings) == 1
    knows_head = OUTPUT_HEAD in names or OUTPUT_HEAD in base.tensors
    if not (is_plain and knows_head and by_token <= {*embeddings, OUTPUT_HEAD}) or config.get("is_encoder_decoder"):
        raise _Doubt(f"{adapter.path} trains {listed(touched, 2)}, which the model's class may tie to other tensors")
    layout.stored.setdefault(OUTPUT_HEAD, OUTPUT_HEAD)
    layout.ties, layout.untied = [[embeddings[0], OUTPUT_HEAD]], config | {_TIE: False}


def _add_vocabulary(layout: Layout, adapter: Adapter, base: Weights) -> None:
    """Of changed sizes, only a new vocabulary is evident, and only if every tensor of the old size is replaced."""
    trained = {layout.stored[name]: tensor.shape for name, tensor in adapter.replaced.items()}
    changed = {
        name: shape for name, shape in trained.items() if name in base.tensors and base.tensors[name].shape != shape
    }
    if not changed:
        return
    old, sizes = layout.config.get("vocab_size"), {shape[:1] for shape in changed.values()}
    by_token = {name for name, tensor in base.tensors.items() if old in tensor.shape}
    by_token |= {name for names in layout.ties for name in names}
    is_whole = by_token <= trained.keys() and all(base.tensors[name].shape[:1] == (old,) for name in changed)
    if not is_whole or len({trained[name][:1] for name in by_token} | sizes) > 1 or "text_config" in layout.config:
        name, shape = next(iter(changed.items()))
        raise _Doubt(
            f"{quoted(name)} has the shape {list(shape)} in {adapter.path}, but is {base.tensors[name]} in "
            f"{base.sources[0].path}, so other tensors and the config may have to change too"
        )
    resized = {"vocab_size": sizes.pop()[0]}
    layout.config, layout.untied = layout.config | resized, layout.untied and layout.untied | resized


def _add_transposed(layout: Layout, adapter: Adapter, base: Weights) -> None:
    """GPT-2's kin store weights as (in, out), and PEFT's config does not reliably say so.

    A square weight does not show it either, but the others in its block do, by the length of their biases.
    """
    kinds: dict[str, set[bool]] = {}
    for name, weight in base.tensors.items():
        bias = base.tensors.get(f"{name.removesuffix('weight')}bias")
        if bias and len(set(weight.shape)) == len(weight.shape) == 2 and bias.numel in weight.shape:
            kinds.setdefault(name.rsplit(".", 2)[0], set()).add(bias.numel == weight.shape[1])
    stated = bool(adapter.config.get("fan_in_fan_out"))
    has_any = any(True in each for each in kinds.values())
    for module, parts in adapter.layers.items():
        name = layout.stored[layout.weights[module]]
        shape = base.tensors[name].shape if name in base.tensors else ()
        if "A" in parts and len(shape) == 2 and shape[0] == shape[1] and (has_any or stated):
            found = kinds.get(name.rsplit(".", 2)[0], set() if "model_type" in layout.config else {stated})
            if len(found) != 1:
                raise _Doubt(f"{adapter.path} adapts the square {quoted(name)}, which may be stored transposed")
            if True in found:
                layout.transposed.add(name)


def _from_reading(adapter: Adapter, base: Weights, reading: Reading) -> Layout:
    layout = Layout(reading.config, reading.untied, _adapted(adapter, reading))
    # Stored tensors that are converted into ones which the adapter holds whole give way to those.
    whole = adapter.replaced.keys() & reading.converted.keys() & reading.new_names.keys()
    sources: dict[str, list[str]] = {}
    for name in base.tensors:
        if whole.issuperset(targets := reading.targets[name]) and (targets or reading.is_other_class):
            layout.unread.append(name)
        else:
            for each in targets:
                sources.setdefault(each, []).append(name)
    converted = reading.converted.keys() & sources.keys()
    stored = reading.new_names | {target: names[0] for target, names in sources.items()}
    layout.shapes = {name: tuple(reading.shapes[target]) for target, name in stored.items() if target not in converted}
    layout.buffers = {stored[name] for name in reading.buffers if name in stored}
    layout.transposed = {stored[name] for name in reading.transposed if name in stored}
    layout.ties = [[stored[name] for name in names if name in stored] for names in reading.ties]
    layout.ties = [sorted(names, key=lambda name: name not in base.tensors) for names in layout.ties]

    adapted, filled = set(layout.weights.values()), set(sources)
    for name in _trained_names(adapter, layout.weights):
        is_own = name in reading.shapes
        target = name if is_own else next(iter(reading.targets.get(name, ())), None)
        if target is None:
            raise MismatchError(
                f"{adapter.path} trains {quoted(name)}, which the {reading.name} of {base.sources[0].path} lacks. Name "
                "the base that it was trained on, or merge it with PEFT."
            )
        shape = tuple(reading.shapes[target])
        if not is_own and name in base.tensors:  # as an older transformers had it in memory
            layout.stored[name] = name
        elif target in converted and is_own and name not in adapter.replaced and reading.converted[name]:
            layout.rows[name] = shape, reading.converted[name]
        elif target in converted or target not in stored:
            raise FormatError(
                f"{adapter.path} trains {quoted(name)}, which transformers converts as it loads, from "
                f"{listed(sources.get(target, ['other names']), 2)}. Merge it with PEFT."
            )
        else:
            layout.stored[name] = stored[target]
            if name in adapted and len(shape) == 3 and is_parameter(adapter, name):
                layout.rows[name] = shape, [(stored[target], 0, shape[0] * shape[1], 0)]
        if name in adapter.replaced:
            filled.add(target)
    filled |= {name for names in reading.ties if filled.intersection(names) for name in names}
    if missing := [name for name in reading.missing if name not in filled]:
        raise MismatchError(
            f"{adapter.path} was trained as a {reading.name}, whose {listed(missing, 3)} neither it nor "
            f"{base.sources[0].path} holds, so training began with random values there that were not saved. Save the "
            "adapter with those layers in modules_to_save."
        )
    return layout


def _trained_names(adapter: Adapter, weights: Mapping[str, str]) -> dict[str, None]:
    biases = [f"{unwrapped(module)}.bias" for module in weights if "bias" in adapter.layers[module]]
    return dict.fromkeys([*weights.values(), *biases, *adapter.replaced])


def is_parameter(adapter: Adapter, name: str) -> bool:
    """Whether PEFT adapts this tensor by its own name, as it does stacked experts, and not as the weight of a layer."""
    return any(f".{name}".endswith(f".{end}") for end in adapter.config.get("target_parameters") or ())


def _adapted(adapter: Adapter, reading: Reading) -> dict[str, str]:
    """The tensor that each LoRA module adapts. For several parameters of one module, PEFT nests the first innermost."""
    parameters: dict[str, list[str]] = {}
    for name in reading.shapes:
        if is_parameter(adapter, name):
            parameters.setdefault(name.rpartition(".")[0], []).insert(0, name)
    weights = {}
    for module in adapter.layers:
        owner = unwrapped(module)
        depth = module.rpartition(owner.rpartition(".")[2])[2].count(".base_layer")
        if depth < len(parameters.get(owner, ())):
            weights[module] = parameters[owner][depth]
        elif owner in reading.attentions:
            weights[module] = f"{owner}.in_proj_weight"
        elif module.rpartition(".")[0] not in reading.attentions:  # whose out_proj is never called, nor its LoRA
            weights[module] = f"{owner}.weight"
    return weights
