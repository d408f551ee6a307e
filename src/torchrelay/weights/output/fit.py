"""Whether `from_pretrained` will find the tensors. It fills those that it misses at random, and only logs that.

The evidence is the config, and the weights that were saved with it. Where names are missing, transformers is asked.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import FormatError, MismatchError, TorchrelayError
from torchrelay._fs import Location
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.formats.folders.components import has_weights
from torchrelay.formats.source import open_source
from torchrelay.weights.loader.asking import ask
from torchrelay.weights.loader.pairing import pair
from torchrelay.weights.lora.adapter import LORA_NAME

_PEFT_ROOT = "base_model.model."
_PEFT_WRAPPER = re.compile(r"\.(base_layer|modules_to_save|original_module)\.|^base_model\.model\.")
_HEAD = re.compile(r"(^|\.)(lm_head|classifier|score|cls|qa_outputs)\.")
_MOST = 0.8  # transformers renames whole towers of a multimodal model as it loads, and those are smaller shares
_TRIED = 8
_HEADS = ("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING", "IMAGE_CLASSIFICATION", "CAUSAL_LM")
_ATTRIBUTES = ("model.", "net.", "network.", "module.", "student.")  # under which training code holds a model


def check_adapter(tensors: Mapping[str, LazyTensor], config: Mapping[str, Any]) -> None:
    """PEFT puts the adapter's name into each key as it loads, so a key that has one already matches nothing."""
    if config.get("peft_type") == "LORA" and not any(map(LORA_NAME.fullmatch, tensors)):
        raise MismatchError("The config is a LoRA adapter's, but the weights hold no LoRA. Use their model's config.")
    if named := [name for name in tensors if (found := LORA_NAME.fullmatch(name)) and found["adapter"]]:
        raise MismatchError(
            f"{quoted(named[0])} is from a whole PEFT model, and PEFT would not find it in an adapter's folder. Fold "
            f"the LoRA weights into their base with {option('merge_into')}, or use PEFT's save_pretrained."
        )
    if prefix := next((name.partition(_PEFT_ROOT)[0] for name in tensors if f".{_PEFT_ROOT}" in name), ""):
        raise _prefixed(prefix, "PEFT")


def _prefixed(prefix: str, reader: str) -> MismatchError:
    return MismatchError(
        f"The names start with {quoted(prefix)}, which {reader} does not expect, so from_pretrained would fill the "
        f"model at random. Pass {option('strip_prefix', prefix)}."
    )


def check_model(
    tensors: Mapping[str, LazyTensor], folder: Location, config: Mapping[str, Any], *, resized: bool, is_edited: bool
) -> list[str]:
    """Refuses what is sure to load wrongly, and returns notes on what may. With `is_edited`, some were excluded."""
    saved = _saved_shapes(folder)
    wrapped = [name for name in tensors if LORA_NAME.fullmatch(name) or _PEFT_WRAPPER.search(name)]
    # A model's own code may have LoRA layers, and then they were saved with it.
    if wrapped and not ("auto_map" in config and wrapped[0] in saved):
        raise MismatchError(
            f"The names hold PEFT's LoRA wrappers, as in {quoted(wrapped[0])}, so from_pretrained would not find the "
            f"weights under the config in {folder}. Fold the adapter in with {option('merge_into', str(folder))}."
        )
    prefix = _extra_prefix(tensors, saved) if saved else _evident_prefix(tensors, config)
    if prefix and not _is_base_prefix(prefix, tensors, config):
        outer, _, inner = prefix[:-1].rpartition(".")
        if outer and _is_base_prefix(f"{inner}.", [name.removeprefix(f"{outer}.") for name in tensors], config):
            prefix = f"{outer}."
        raise _prefixed(prefix, f"the model in {folder}")
    if saved and not _tails(tensors) & _tails(saved):
        raise MismatchError(
            f"No name fits the model in {folder}: it has {listed(saved, 2)}, and the weights have "
            f"{listed(tensors, 2)}. Use the config that they were trained with, or {option('rename')}."
        )
    names = {name: _counterpart(name, prefix, tensors) for name in saved}
    if None in names.values():
        names |= {name: ours for name, ours in pair(saved, tensors).items() if not names[name]}
    for name, ours in names.items():
        if ours and tensors[ours].shape != saved[name] and not resized:
            raise MismatchError(
                f"{quoted(ours)} is {tensors[ours]}, but the model in {folder} has the shape {list(saved[name])}. Use "
                f"a config with the trained sizes, or leave the tensor out with {option('exclude')}."
            )
    missing = [name for name, ours in names.items() if not ours]
    others = tensors.keys() - names.values()
    if not missing:
        return []
    if "model_type" in config and (others or not is_edited):
        try:
            missing = _lacking(tensors, others, saved, config)
        except TorchrelayError:
            return [
                f"The release has no name for {listed(missing, 5)} of the model in {folder}. They may be renamed at "
                "loading or not needed, which the installed packages cannot tell."
            ]
    return (
        [
            f"The release lacks {counted(len(missing), 'tensor')} of the model in {folder}: {listed(missing, 5)}. "
            "from_pretrained fills at random any that the loading class needs."
        ]
        if missing
        else []
    )


def _lacking(
    tensors: Mapping[str, LazyTensor], others: Collection[str], saved: Mapping[str, Shape], config: Mapping[str, Any]
) -> list[str]:
    """The `saved` names whose place stays empty, in the class that has a place for the `others` of the tensors."""
    classes = [*(config.get("architectures") or ()), *(f"MODEL_FOR_{head}_MAPPING" for head in _HEADS), "MODEL_MAPPING"]
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    reading = ask(
        "The names differ", config, classes, {**saved, **shapes}, {name: shapes[name] for name in sorted(others)}
    )
    filled = {target for name in tensors for target in ([name] if name in reading.shapes else reading.targets[name])}
    filled |= {name for names in reading.ties if filled.intersection(names) for name in names}
    return [name for name in saved if not filled.issuperset(reading.targets[name])]


def _saved_shapes(folder: Location) -> dict[str, Shape]:
    try:
        if has_weights(folder):
            with open_source(folder, shapes_only=True) as contents:
                if isinstance(contents.tree, Mapping):
                    return {str(name): t.shape for name, t in contents.tree.items() if isinstance(t, LazyTensor)}
    except FormatError:  # such as a clone whose weights are still Git LFS pointers
        pass
    return {}


def _extra_prefix(names: Collection[str], saved: Collection[str]) -> str:
    """What must come off the names for them to be the saved ones."""
    body = [name for name in saved if not _HEAD.search(name)] or list(saved)

    def coverage(prefix: str) -> float:
        return sum(_counterpart(name, prefix, names) is not None for name in body) / len(body)

    probe = max(body, key=len)
    ends = (probe, probe.partition(".")[2] or probe)
    prefixes = [name.removesuffix(end) for end in ends for name in names if name.endswith(f".{end}")]
    return next((prefix for prefix in ["", *prefixes[:_TRIED]] if coverage(prefix) >= _MOST), "")


def _evident_prefix(names: Collection[str], config: Mapping[str, Any]) -> str:
    """With no saved names to go by: a first segment that all names share, and that cannot be the model's own."""
    first, *_ = firsts = {f"{name.partition('.')[0]}." for name in names}
    if len(firsts) > 1 or not config.keys() & {"model_type", "_diffusers_version"}:
        return ""
    rest = [name.removeprefix(first) for name in names]
    is_wrapped = any(
        _HEAD.match(name) or _could_be_base_prefix(f"{name.partition('.')[0]}.", names, config) for name in rest
    )
    is_foreign = first in _ATTRIBUTES and not _could_be_base_prefix(first, names, config)
    return first if is_wrapped or is_foreign or "_diffusers_version" in config else ""


def _counterpart(saved: str, prefix: str, names: Collection[str]) -> str | None:
    """from_pretrained adds the base model's prefix to weights that were saved without a head."""
    return next((name for name in (prefix + saved, prefix + saved.partition(".")[2], saved) if name in names), None)


def _is_base_prefix(prefix: str, names: Collection[str], config: Mapping[str, Any]) -> bool:
    """Whether a config of a bare model, such as BertModel, has come with weights that add a head to it."""
    is_bare = not re.search("For[A-Z]|Head", str(config.get("architectures")))
    has_head = not all(name.startswith(prefix) for name in names)
    return is_bare and has_head and _could_be_base_prefix(prefix, names, config)


def _could_be_base_prefix(prefix: str, names: Collection[str], config: Mapping[str, Any]) -> bool:
    # The families of BERT and GPT-2 have prefixes of their own. Nearly all later ones use "model".
    is_early = any(name.endswith(("embeddings.word_embeddings.weight", "wte.weight")) for name in names)
    family = str(config.get("model_type")).replace("-", "_")
    return (
        f"_{family}.".endswith(f"_{prefix}")
        or family.startswith(f"{prefix[:-1]}_v")
        or prefix == "transformer."
        or (prefix == "model." and not is_early)
    )


def _tails(names: Collection[str]) -> set[tuple[str, ...]]:
    return {tuple(name.split(".")[-2:]) for name in names}
