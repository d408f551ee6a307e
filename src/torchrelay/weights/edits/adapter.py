"""Reads a LoRA adapter as PEFT saves it: alone, or within the state_dict of the whole wrapped model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import FormatError, MismatchError, TorchrelayError
from torchrelay._text import listed, quoted
from torchrelay.formats.core.jsonfile import load_json, parse_json
from torchrelay.formats.core.storage import well_formed
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.folders.companions import ADAPTER_CONFIG
from torchrelay.weights.select.weights import Weights

LORA_NAME = re.compile(
    r"(?P<module>.+)\.lora_(?P<role>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<leaf>weight|bias))?"
)
_WRAPPER = re.compile(r"^(?:.*?\.)??base_model\.model\.")
_SAVED_COPY = re.compile(r"\.modules_to_save\.([^.]+)\.")
# The options that we apply, and those that only say where the adapter goes or how it was trained.
_KNOWN_OPTIONS = frozenset(
    """r lora_alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out lora_bias bias modules_to_save
    ensure_weight_tying init_lora_weights peft_type peft_version task_type auto_mapping base_model_name_or_path revision
    inference_mode target_modules exclude_modules layers_to_transform layers_pattern lora_dropout eva_config
    megatron_core qalora_group_size runtime_config""".split()  # noqa: SIM905
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base


@dataclass
class Adapter:
    """Names are those of the model that PEFT wrapped."""

    path: Path
    config: dict[str, Any]
    # By module, its tensors by role: A, B, embedding_A, embedding_B, magnitude_vector and bias.
    layers: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    replaced: dict[str, LazyTensor] = field(default_factory=dict)  # tensors of the base that it holds whole
    copied: set[str] = field(default_factory=set)  # those of them that were trained as copies, which unties them
    unused: dict[str, int] = field(default_factory=dict)  # the originals of those copies

    def scale(self, module: str, rank: int) -> float:
        with well_formed(self.path, "its adapter config", re.error):
            stated, alpha = (
                self._setting(module, "r", "rank_pattern"),
                self._setting(module, "lora_alpha", "alpha_pattern"),
            )
            if stated != rank:
                raise MismatchError(
                    f"{self.path}: {quoted(module)} has rank {rank}, but the adapter's config says {stated!r:.20}. "
                    "Use the config that it was trained with."
                )
            return float(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))

    def _setting(self, module: str, name: str, patterns: str) -> Any:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        return self.config.get(name, 8)  # PEFT's default for both


def read_adapter(weights: Weights, config_from: Path | None) -> Adapter:
    adapter = Adapter(weights.sources[0].path, _config(weights, config_from))
    _refuse_unknown(adapter.path, adapter.config)
    with well_formed(adapter.path, "its adapter config"):
        saved = tuple(f"{module}." for module in adapter.config.get("modules_to_save") or ())
    names: set[str | None] = {None}
    for stored, tensor in weights.tensors.items():
        name = _WRAPPER.sub("", stored)
        if found := LORA_NAME.fullmatch(name):
            names.add(found["adapter"])
            adapter.layers.setdefault(found["module"], {})["bias" if found["leaf"] == "bias" else found["role"]] = (
                tensor
            )
        elif ".lora_" in name:
            raise FormatError(
                f"{adapter.path} holds {quoted(stored)}, which is no part of plain LoRA. Merge it with PEFT."
            )
        elif ".original_module." in name:
            adapter.unused[stored] = tensor.nbytes
        else:
            names.update(_SAVED_COPY.findall(name))
            bare = _SAVED_COPY.sub(".", name).replace(".base_layer.", ".")
            adapter.replaced[bare] = tensor
            if _SAVED_COPY.search(name) or any(module in bare for module in saved):
                adapter.copied.add(bare)
    if len(names) > 2:
        raise TorchrelayError(
            f"{adapter.path} holds several adapters: {listed(sorted(filter(None, names)))}. Save the one to merge "
            "with PEFT's save_pretrained."
        )
    if not adapter.layers:
        raise TorchrelayError(f"{adapter.path} holds no LoRA weights, such as lora_A. Name the adapter as the source.")
    return adapter


def _config(weights: Weights, config_from: Path | None) -> dict[str, Any]:
    source = weights.sources[0].path
    for folder in filter(None, (config_from, source, source.parent if source.is_file() else None)):
        if (folder / ADAPTER_CONFIG).is_file():
            return load_json(folder / ADAPTER_CONFIG)
    if text := weights.metadata.get("lora_adapter_metadata"):
        return parse_json(str(source), text)
    raise TorchrelayError(
        f"{source} has no {ADAPTER_CONFIG}, which alone records the adapter's scale. Name the folder that "
        f"holds it with {option('config_from')}."
    )


def _refuse_unknown(path: Path, config: Mapping[str, Any]) -> None:
    """PEFT writes every option that its version has, so one that is empty or off does no harm."""
    if config.get("peft_type") != "LORA":
        what = f"is an adapter of type {quoted(config.get('peft_type'))}"
    elif config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        what = f"has init_lora_weights={quoted(config['init_lora_weights'])}, which may have changed its base"
    elif unknown := [key for key, value in config.items() if key not in _KNOWN_OPTIONS and value]:
        what = f"sets {listed(unknown)}"
    else:
        return
    raise FormatError(f"{path} {what}, and torchrelay merges only plain LoRA and DoRA. Merge it with PEFT.")
