"""Reads a LoRA adapter: PEFT's, alone or within the state_dict of the wrapped model, or a diffusers pipeline's."""

import functools
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import FormatError, MismatchError, TorchrelayError
from torchrelay._fs import Location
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
METADATA_KEY = "lora_adapter_metadata"  # under which diffusers keeps the config in the file
PEFT_ROOT = re.compile(r"^(?:.*?\.)??base_model\.model\.")
_OLD_DIFFUSERS = re.compile(r"(?:\.processor(?=\.to_))?(\.to_\w+?)?[._]lora(?:_linear_layer)?\.(down|up)\.weight$")
_KOHYA = re.compile(r"\.(lora_(down|up)\.weight|hada_w1_a|lokr_w1(_a)?)$")
_COMPONENT = re.compile(r"unet|transformer(_[0-9])?|text_encoder(_[0-9])?")
# The options that we apply, and those that only say where the adapter goes or how it was trained.
_KNOWN_OPTIONS = frozenset(
    """r lora_alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out lora_bias bias modules_to_save
    ensure_weight_tying init_lora_weights peft_type peft_version task_type auto_mapping base_model_name_or_path revision
    inference_mode target_modules target_parameters exclude_modules layers_to_transform layers_pattern lora_dropout
    eva_config megatron_core qalora_group_size runtime_config""".split()  # noqa: SIM905
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base


class _Patterns:
    """PEFT's `rank_pattern` or `alpha_pattern`: the first regular expression that matches a module's end applies.

    A config may name every layer, so a pattern is tried only on the modules that end in its plain tail.
    """

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._entries = list(table.items())
        self._compiled = functools.cache(lambda pattern: re.compile(rf"(.*\.)?({pattern})$"))
        # By a tail's length and the places of its dots, which match anything, and then by the rest of its text.
        self._tails: dict[tuple[int, tuple[int, ...]], dict[str, list[int]]] = {}
        for position, pattern in enumerate(table):
            tokens = re.findall(r"\\\.|\\\w*|.", "" if "|" in pattern else pattern.removesuffix("$"))
            plain = next((i for i, token in enumerate(tokens[::-1]) if not re.fullmatch(r"\w|\\?\.", token)), None)
            tail = "".join(token[-1] for token in tokens[::-1][:plain][::-1])
            dots = tuple(index for index, character in enumerate(tail) if character == ".")
            self._tails.setdefault((len(tail), dots), {}).setdefault(tail.replace(".", ""), []).append(position)

    def get(self, module: str, default: Any) -> Any:
        positions: list[int] = []
        for (length, dots), texts in self._tails.items():
            if length <= len(module):
                end, cuts = module[len(module) - length :], (-1, *dots, length)
                positions += texts.get("".join(end[a + 1 : b] for a, b in itertools.pairwise(cuts)), [])
        entries = (self._entries[position] for position in sorted(positions))
        return next((value for pattern, value in entries if self._compiled(pattern).match(module)), default)


@dataclass
class Adapter:
    """The adapter of one model. Names are those that the model had in memory."""

    path: Location
    config: dict[str, Any]
    is_scaled: bool = True  # diffusers adds the plain product, where a file records no config
    # By module, its tensors by role: A, B, embedding_A, embedding_B, magnitude_vector and bias.
    layers: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    replaced: dict[str, LazyTensor] = field(default_factory=dict)  # tensors of the base that it holds whole
    copied: set[str] = field(default_factory=set)  # those of them that were trained as copies, which unties them
    originals: dict[str, LazyTensor] = field(default_factory=dict)  # of those copies; their tied names still use them
    names: dict[str, dict[str, str]] = field(default_factory=dict)  # as `layers`, but the names that PEFT saves

    def factors(self, module: str) -> tuple[LazyTensor, LazyTensor]:
        """A layer's down and up projections, whose product is its update before scaling."""
        parts = self.layers[module]
        down, up = (parts.get(f"embedding_{role}" if "embedding_A" in parts else role) for role in "AB")
        if down is None or up is None or ("magnitude_vector" in parts) != bool(self.config.get("use_dora")):
            raise MismatchError(
                f"{self.path} holds {listed(f'lora_{role}' for role in parts)} for {quoted(module)}, which is not "
                "what its config calls for. Save the adapter again."
            )
        if min(len(down.shape), len(up.shape)) < 2 or not down.numel or up.numel != up.shape[0] * down.shape[0]:
            raise MismatchError(
                f"{self.path} holds {down} and {up} for {quoted(module)}, which have no product, as when a sharded "
                "model is saved without gathering it. Save the adapter again."
            )
        return down, up

    def scale(self, module: str, rank: int) -> float:
        if not self.is_scaled:
            return 1.0
        with well_formed(self.path, "its adapter config", re.error):
            ranks, alphas = self._patterns
            stated = ranks.get(module, self.config.get("r", 8))  # PEFT's default for both
            if stated != rank:
                raise MismatchError(
                    f"{self.path}: {quoted(module)} has rank {rank}, but the adapter's config says {stated!r:.20}. "
                    "Use the config that it was trained with."
                )
            alpha = alphas.get(module, self.config.get("lora_alpha", 8))
            return float(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))

    @functools.cached_property
    def _patterns(self) -> list[_Patterns]:
        return [_Patterns(self.config.get(name) or {}) for name in ("rank_pattern", "alpha_pattern")]


def is_factor(name: str) -> bool:
    """Whether a tensor is a factor of an update, under any library's names."""
    return bool(LORA_NAME.fullmatch(name) or _OLD_DIFFUSERS.search(name) or _KOHYA.search(name))


def read_adapters(weights: Weights, config_from: Location | None, *, for_diffusers: bool = False) -> dict[str, Adapter]:
    """The adapters in a source, by the component of a pipeline that each is for. Any other adapter is under ""."""
    path = weights.sources[0].path
    if kohya := next(filter(_KOHYA.search, weights.tensors), None):
        raise FormatError(
            f"{path} is in kohya's format ({quoted(kohya)}), whose names are not those of the model's layers. Load it "
            "with diffusers' load_lora_weights, and merge it with fuse_lora."
        )
    config = adapter_config(weights, config_from)
    names = {name: _OLD_DIFFUSERS.sub(_as_peft, name) for name in weights.tensors}
    is_single = config is not None and not any("." in key for key in config)
    if is_single:
        _refuse_unknown(path, config or {})
    if not any(map(is_factor, names)):
        raise TorchrelayError(f"{path} holds no LoRA weights, such as lora_A. Name the adapter as the source.")
    if is_single:
        return {"": _read(Adapter(path, config or {}), weights, names)}

    # A pipeline's file starts each name, and each key of its config, with the component.
    if _COMPONENT.fullmatch(weights.key):
        names = {name: f"{weights.key}.{new}" for name, new in names.items()}
    components = dict.fromkeys(name.partition(".")[0] for name in names.values())
    is_pipelines = all(map(_COMPONENT.fullmatch, components)) and not any(map(PEFT_ROOT.match, names))
    adapters = {}
    for component in components:
        prefix = f"{component}."
        own = {key.removeprefix(prefix): value for key, value in (config or {}).items() if key.startswith(prefix)}
        # `transformer` also starts the names of GPT-2, whose adapter must not pass for one that has no scale.
        if config is None and is_pipelines and (for_diffusers or components.keys() != {"transformer"}):
            own = {"use_dora": any("magnitude" in new for new in names.values() if new.startswith(prefix))}
        elif not own:
            raise TorchrelayError(
                f"{path} has no {ADAPTER_CONFIG}, which alone records the adapter's scale. Name the folder that "
                f"holds it with {option('config_from')}."
            )
        adapter = Adapter(path, {"peft_type": "LORA"} | own, is_scaled=config is not None)
        _refuse_unknown(path, adapter.config)
        inside = {name: new.removeprefix(prefix) for name, new in names.items() if new.startswith(prefix)}
        adapters[component] = _read(adapter, weights, inside)
    return adapters


def adapter_config(weights: Weights, config_from: Location | None) -> dict[str, Any] | None:
    """The config that was named, or else the one that the adapter's own loader would take."""
    source = weights.sources[0].path
    folder = source if source.is_dir() else source.parent
    text = weights.metadata.get(METADATA_KEY)
    is_pefts = any(file.path.name.startswith("adapter_model.") for file in weights.sources[0].files)
    for each in (config_from, folder if is_pefts or not text else None):
        if each and (each / ADAPTER_CONFIG).is_file():
            return load_json(each / ADAPTER_CONFIG)
    return parse_json(str(source), text) if text else None


def _as_peft(found: re.Match[str]) -> str:
    """The end of a name as PEFT has it, for one of the forms that diffusers wrote before it used PEFT."""
    layer = found[1] or ""
    if found[0].startswith(".processor.to_out_"):
        layer += ".0"
    return f"{layer}.lora_{'A' if found[2] == 'down' else 'B'}.weight"


def _read(adapter: Adapter, weights: Weights, names: Mapping[str, str]) -> Adapter:
    """`names` gives PEFT's name for each tensor of `weights` that belongs to this adapter."""
    bare = {stored: PEFT_ROOT.sub("", name) for stored, name in names.items()}
    found = {stored: match for stored, name in bare.items() if (match := LORA_NAME.fullmatch(name))}
    if len(labels := {match["adapter"] for match in found.values()} - {None}) > 1:
        raise TorchrelayError(
            f"{adapter.path} holds several adapters: {listed(sorted(labels))}. Save the one to merge with PEFT's "
            "save_pretrained."
        )
    # An adapter's own file has lost the adapter's name, but may keep the wrapper's segment.
    saved_copy = re.compile(rf"\.modules_to_save\.(?:{re.escape(next(iter(labels), 'default'))}\.)?")
    with well_formed(adapter.path, "its adapter config"):
        saved = tuple(f"{module}." for module in adapter.config.get("modules_to_save") or ())
    for stored, name in bare.items():
        tensor = weights.tensors[stored]
        if match := found.get(stored):
            role = "bias" if match["leaf"] == "bias" else match["role"]
            adapter.layers.setdefault(match["module"], {})[role] = tensor
            adapter.names.setdefault(match["module"], {})[role] = names[stored]
        elif ".lora_" in name:
            raise FormatError(
                f"{adapter.path} holds {quoted(stored)}, which is no part of plain LoRA. Merge it with PEFT."
            )
        elif ".original_module." in name:
            adapter.originals[unwrapped(name.replace(".original_module.", "."))] = tensor
        else:
            plain = unwrapped(saved_copy.sub(".", name))
            adapter.replaced[plain] = tensor
            if saved_copy.search(name) or any(module in plain for module in saved):
                adapter.copied.add(plain)
    return adapter


def unwrapped(name: str) -> str:
    """A name without the segments under which PEFT's layers hold the layers that they replace."""
    return ".".join(segment for segment in name.split(".") if segment != "base_layer")


def _refuse_unknown(path: Location, config: Mapping[str, Any]) -> None:
    """PEFT writes every option that its version has, so one that is empty or off does no harm."""
    if config.get("peft_type") != "LORA":
        what = f"is an adapter of type {quoted(config.get('peft_type'))}"
    elif config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        what = f"has init_lora_weights={quoted(config['init_lora_weights'])}, which may have changed its base"
    elif unknown := [key for key, value in config.items() if key not in _KNOWN_OPTIONS and value]:
        what = f"sets {listed(unknown)}"
    else:
        return
    raise FormatError(f"{path} {what}, and torchrelay merges and averages only plain LoRA and DoRA. Use PEFT for it.")
