"""A release as a folder that `from_pretrained` loads: shards, their index, and the files that go beside them."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._fs import Location, NewFolder, atomic_folder, entries, relative
from torchrelay._text import listed, quoted
from torchrelay.formats.core import storage
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.jsonfile import load_json
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.folders import companions
from torchrelay.formats.folders.companions import (
    ADAPTER_CONFIG,
    CONFIG,
    MODEL_CARD,
    MODULES,
    PIPELINE,
    TOKENIZER_CONFIG,
)
from torchrelay.formats.folders.components import component_folders, has_weights, prefix_of
from torchrelay.formats.naming import PRETRAINED_WEIGHTS
from torchrelay.weights.edits.metadata import for_loaders
from torchrelay.weights.loader.pairing import INPUT_EMBEDDING, OUTPUT_HEAD
from torchrelay.weights.lora.adapter import LORA_NAME, METADATA_KEY
from torchrelay.weights.options import Options
from torchrelay.weights.output import end_token, fit
from torchrelay.weights.output.files import Shard, Written, aliases_of, check_written, ties_note
from torchrelay.weights.output.target import Target
from torchrelay.weights.progress import progress_bar
from torchrelay.weights.select.weights import Weights, tied_names

_DIFFUSERS_LORA = "pytorch_lora_weights"  # such a file holds its own config
_PROCESSOR = "processor_config.json"


@dataclass
class _Plan:
    """An output folder's files, by their paths within it."""

    shards: dict[str, Shard] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, Location] = field(default_factory=dict)  # a text takes the place of the copy of its name
    notes: list[str] = field(default_factory=list)

    def include(self, folder: str, other: "_Plan") -> None:
        self.shards |= {folder + name: shard for name, shard in other.shards.items()}
        self.texts |= {folder + name: text for name, text in other.texts.items()}
        self.copies |= {folder + name: path for name, path in other.copies.items()}
        self.notes += other.notes


def write_folder(weights: Weights, target: Target, options: Options) -> Written:
    plan = _plan(weights, target, options)
    notices = companions.notices(target.notice_folders)
    if (target.path / MODEL_CARD).is_file():  # which may have been written for this release
        notices.pop(MODEL_CARD, None)
    plan.copies |= notices
    copies = {name: path for name, path in plan.copies.items() if name not in plan.texts}
    size = sum(shard.layout.size for shard in plan.shards.values()) + sum(map(len, plan.texts.values()))
    size += sum(path.stat().st_size for path in copies.values() if path.exists())
    tensors = {f"{name}/{key}": t for name, shard in plan.shards.items() for key, t in shard.tensors.items()}

    def keeps(name: str) -> bool:
        """A replaced folder keeps its other files, but not its weights, nor what would override the new files."""
        is_stale = companions.superseded([name], plan.copies) or (name == ADAPTER_CONFIG and CONFIG in plan.copies)
        return not (is_stale or PRETRAINED_WEIGHTS.fullmatch(name.rpartition("/")[2]))

    with (
        progress_bar("Releasing", sum(t.nbytes for t in tensors.values()), wanted=options.progress) as advance,
        atomic_folder(target.path, size=size, force=options.force, keeps=keeps) as folder,
    ):
        _check_replaceable(target.path, [*plan.shards, *plan.copies])
        # In a store the files appear in this order, so that a loader which finds weights or an index finds the rest.
        for name, path in copies.items():
            with Files() as files, folder.create(name, size=(file := files.open(path)).size) as out:
                shutil.copyfileobj(storage.stream(file), out)
        indexes = {name: text for name, text in plan.texts.items() if PRETRAINED_WEIGHTS.search(name)}
        _write_texts(folder, {name: text for name, text in plan.texts.items() if name not in indexes})
        for name, shard in plan.shards.items():
            with folder.create(name, size=shard.layout.size) as out:
                shard.write(out, advance)
        _write_texts(folder, indexes)
        check_written(weights)
    notes = plan.notes
    if plan.copies:
        notes.append(f"Copied {listed(plan.copies)}.")
    if older := [
        n for n in folder.kept if n == MODEL_CARD or companions.COMPANION_FILES.fullmatch(n.rpartition("/")[2])
    ]:
        notes.append(f"Kept the folder's earlier {listed(older)}. Delete any that belong to another model.")
    names = {*plan.copies, *plan.texts, *folder.kept}
    if names.isdisjoint(companions.CONFIGS) and METADATA_KEY not in weights.metadata:
        notes.append(f"No config.json came with the weights. from_pretrained needs one: pass {option('config_from')}.")
    return Written(size, list(tensors.values()), notes, set(plan.copies.values()), names)


def _write_texts(folder: NewFolder, texts: Mapping[str, bytes]) -> None:
    for name, text in texts.items():
        with folder.create(name) as out:
            out.write(text)


def _plan(weights: Weights, target: Target, options: Options) -> _Plan:
    """Each component with weights of its own takes the tensors whose names start with its folder's."""
    root, adapter = target.config_folder, target.adapter_folder
    plan, rest = _Plan(), dict(weights.tensors)
    lister = adapter if adapter and (adapter / MODULES).is_file() else root
    parts = [part for part in component_folders(lister) if part != lister] if lister else []
    for part in reversed(parts):  # an inner folder is listed after the one that holds it
        assert lister
        prefix, folder = prefix_of(part, lister), f"{relative(part, lister)}/"
        own = {name[len(prefix) + 1 :]: rest.pop(name) for name in list(rest) if name.startswith(f"{prefix}.")}
        if has_weights(part) and not own:
            raise MismatchError(
                f"{lister} lists the component {quoted(prefix)}, but no tensor's name starts with that. Release one "
                f"component, with {option('config_from')} naming its own folder."
            )
        copies = companions.all_files(part, weights=not (own or any(part in each.parents for each in parts)))
        source = weights.sources[-1].components.get(prefix)
        metadata = weights.metadata | for_loaders(source.metadata if source else {})
        configs = {name.removeprefix(folder): each for name, each in weights.configs.items() if name.startswith(folder)}
        plan.include(folder, _model(own, part, copies, metadata, configs, options) if own else _Plan(copies=copies))
    copies = companions.companions(root) if root else {}
    if root and rest and PIPELINE in copies and not has_weights(root):
        raise MismatchError(
            f"{quoted(next(iter(rest)))} belongs to none of the components of {root}. Rename or exclude it."
        )
    if options.merge_into and ADAPTER_CONFIG in copies:
        if not adapter or not root or adapter.resolve() != root.resolve():
            raise MismatchError(
                f"{root} holds an adapter of its own, which from_pretrained would add to the merged model. Move that "
                "adapter's files out of the base's folder."
            )
        del copies[ADAPTER_CONFIG]
    configs = {name: each for name, each in weights.configs.items() if "/" not in name}
    if adapter:
        copies = _with_adapters_files(copies, adapter, plan)
        for name, changed in end_token.changed_configs(root, adapter, configs.get(CONFIG, {})).items() if root else ():
            configs[name], plan.texts[name] = changed, _json(changed)
            plan.notes.append(f"Put the end token of the adapter's tokenizer in {name}.")
    plan.include("", _model(rest, root, copies, weights.metadata, configs, options) if rest else _Plan(copies=copies))
    return plan


def _with_adapters_files(copies: dict[str, Location], adapter: Location, plan: _Plan) -> dict[str, Location]:
    """The base's files, with the tokenizer, the chat template and the pooling that the adapter was trained with."""
    new = {name: path for name, path in companions.companions(adapter).items() if name not in (CONFIG, ADAPTER_CONFIG)}
    settings = companions.read_config(adapter, TOKENIZER_CONFIG) if "chat_template.json" in copies else {}
    stale = companions.superseded(copies, new, settings)
    if "preprocessor_config.json" in new and _PROCESSOR in copies.keys() - new.keys():  # a nested one would override it
        nested = load_json(copies[_PROCESSOR])
        plan.texts[_PROCESSOR] = _json(
            {k: v for k, v in nested.items() if k not in ("image_processor", "feature_extractor")}
        )
    return {name: path for name, path in copies.items() if name not in stale} | new


def _model(
    tensors: Mapping[str, LazyTensor],
    folder: Location | None,
    copies: dict[str, Location],
    metadata: Mapping[str, str],
    configs: Mapping[str, dict[str, Any]],
    options: Options,
) -> _Plan:
    """One model, which the configs in `folder` describe, unless `configs` has newer ones."""
    plan, saved = _Plan(copies=copies), companions.read_config(folder)
    config = _with_dtype(configs.get(CONFIG, saved), options.dtype)
    if ADAPTER_CONFIG in configs:
        plan.texts[ADAPTER_CONFIG] = _json(configs[ADAPTER_CONFIG])
    if saved and config != saved:
        plan.texts[CONFIG] = _json(config)
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    if ADAPTER_CONFIG in {*copies, *configs} and (not saved or any(map(LORA_NAME.fullmatch, tensors))):
        fit.check_adapter(tensors, companions.read_config(folder, ADAPTER_CONFIG))
        stem = "adapter_model"
    elif METADATA_KEY in metadata and not folder:
        stem = _DIFFUSERS_LORA
    elif folder and saved:
        # A merge has already placed each tensor, and only later edits can have displaced one.
        if not options.merge_into or options.rename or options.exclude:
            plan.notes += fit.check_model(
                tensors, folder, config, resized=options.merge_into is not None, is_edited=bool(options.exclude)
            )
        if ADAPTER_CONFIG in copies:  # from_pretrained loads that adapter on top
            copies |= {path.name: path for path in entries(folder) if path.name.startswith("adapter_model.")}

    ties = tied_names(tensors)
    aliases = {} if options.untie else aliases_of(ties, metadata)
    if folder:
        # from_pretrained ignores the ties in a file. It restores the head if the config says so, and nothing else.
        restored = config.get("tie_word_embeddings") is True and INPUT_EMBEDDING.fullmatch(aliases.get(OUTPUT_HEAD, ""))
        aliases = {OUTPUT_HEAD: aliases[OUTPUT_HEAD]} if restored else {}
    plan.notes += ties_note(ties, aliases, advice=not folder)
    # PEFT, and the small modules of sentence-transformers, read one file only.
    is_module = (
        folder and "model_type" not in config and any((f / MODULES).exists() for f in (folder, *folder.parents[:2]))
    )
    limit = None if is_module or stem in ("adapter_model", _DIFFUSERS_LORA) else options.max_shard_size
    groups = _groups({name: tensor for name, tensor in tensors.items() if name not in aliases}, limit)
    for number, group in enumerate(groups, 1):
        name = f"{stem}-{number:05d}-of-{len(groups):05d}.safetensors" if groups[1:] else f"{stem}.safetensors"
        plan.shards[name] = Shard(
            group, {**metadata, **{alias: kept for alias, kept in aliases.items() if kept in group}}
        )
    if groups[1:]:
        places = {name: file for file, shard in plan.shards.items() for name in shard.layout.starts}
        total = sum(tensor.nbytes for group in groups for tensor in group.values())
        plan.texts[f"{stem}.safetensors.index.json"] = _json({"metadata": {"total_size": total}, "weight_map": places})
    return plan


def _groups(tensors: Mapping[str, LazyTensor], limit: int | None) -> list[dict[str, LazyTensor]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor has a shard to itself."""
    groups: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if limit and groups[-1] and size + tensor.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _with_dtype(config: dict[str, Any], dtype: DType | None, depth: int = 0) -> dict[str, Any]:
    """The loader follows the config's type, and would undo a cast. A composite model has one in each sub-config."""
    if dtype is None or depth > 3:
        return config
    updated = {
        key: _with_dtype(value, dtype, depth + 1) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in config.items()
    }
    keys = [key for key in ("dtype", "torch_dtype") if key in config and (not depth or "model_type" in config)]
    if not keys and not depth and "model_type" in config:
        keys = ["dtype"]
    return {**updated, **dict.fromkeys(keys, dtype.name)}


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _check_replaceable(output: Location, names: Iterable[str]) -> None:
    """A folder is replaced whole, which suits an older release with the inner folders of `names`, and no more."""
    if not output.is_dir():
        return
    if isinstance(output, Path) and output.samefile("."):
        raise TorchrelayError(f"{output} is the current folder, which cannot be replaced. Name a new folder.")
    inner = {name[:end] for name in names for end, character in enumerate(name) if character == "/"}
    folders = [output, *(output / name for name in sorted(inner))]
    inside = [path for folder in folders if folder.is_dir() for path in entries(folder)]
    found = [relative(path, output) for path in inside if path.is_dir() and not path.is_symlink()]
    if others := [name for name in found if name not in inner]:
        raise TorchrelayError(f"{output} holds other folders ({listed(others)}), so it is kept. Name a new folder.")
