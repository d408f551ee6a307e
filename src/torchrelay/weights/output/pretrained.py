"""A release as a folder that `from_pretrained` loads: shards, their index, and the files that go beside them."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._fs.disk import atomic_folder, sync_folder, synced_file
from torchrelay._text import listed, quoted
from torchrelay.formats.core import storage
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.folders import companions
from torchrelay.formats.folders.companions import ADAPTER_CONFIG, CONFIG
from torchrelay.formats.folders.components import component_folders, has_weights, prefix_of
from torchrelay.formats.naming import PRETRAINED_WEIGHTS
from torchrelay.weights.edits.adapter import LORA_NAME
from torchrelay.weights.edits.lora import INPUT_EMBEDDING, OUTPUT_HEAD
from torchrelay.weights.edits.metadata import for_loaders
from torchrelay.weights.options import Options
from torchrelay.weights.output import fit
from torchrelay.weights.output.files import Shard, Written, aliases_of, ties_note
from torchrelay.weights.output.target import Target
from torchrelay.weights.progress import progress_bar
from torchrelay.weights.select.weights import Weights, tied_names


@dataclass
class _Plan:
    """An output folder's files, by their paths within it."""

    shards: dict[str, Shard] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, Path] = field(default_factory=dict)  # a text takes the place of the copy of its name
    notes: list[str] = field(default_factory=list)

    def include(self, folder: str, other: "_Plan") -> None:
        self.shards |= {folder + name: shard for name, shard in other.shards.items()}
        self.texts |= {folder + name: text for name, text in other.texts.items()}
        self.copies |= {folder + name: path for name, path in other.copies.items()}
        self.notes += other.notes


def write_folder(weights: Weights, target: Target, options: Options) -> Written:
    plan = _plan(weights, target, options)
    copies = {name: path for name, path in plan.copies.items() if name not in plan.texts}
    size = sum(shard.layout.size for shard in plan.shards.values()) + sum(map(len, plan.texts.values()))
    size += sum(os.path.getsize(path) for path in copies.values() if os.path.exists(path))
    tensors = {f"{name}/{key}": t for name, shard in plan.shards.items() for key, t in shard.tensors.items()}
    with (
        progress_bar("Releasing", sum(t.nbytes for t in tensors.values()), wanted=options.progress) as advance,
        atomic_folder(target.path, size=size, force=options.force) as folder,
    ):
        inner = {parent for name in (*plan.shards, *plan.copies) for parent in Path(name).parents[:-1]}
        _check_replaceable(target.path, inner)
        for path in sorted(inner):
            (folder / path).mkdir()
        for name, path in copies.items():
            with Files() as files, synced_file(folder / name) as out:
                shutil.copyfileobj(storage.stream(files.open(path)), out)
        for name, text in plan.texts.items():
            with synced_file(folder / name) as out:
                out.write(text)
        for name, shard in plan.shards.items():
            with synced_file(folder / name, size=shard.layout.size) as out:
                shard.write(out, advance)
        kept = _carry_over(target.path, folder)
        for path in inner:
            sync_folder(folder / path)
        weights.check_unchanged()
    notes = plan.notes
    if plan.copies:
        notes.append(f"Copied {listed(plan.copies)}.")
    if older := [name for name in kept if companions.COMPANION_FILES.fullmatch(Path(name).name)]:
        notes.append(f"Kept the folder's earlier {listed(older)}. Delete any that belong to another model.")
    if not companions.has_config(target.path):
        notes.append(f"No config.json came with the weights. from_pretrained needs one: pass {option('config_from')}.")
    return Written(size, list(tensors.values()), notes, set(plan.copies.values()))


def _plan(weights: Weights, target: Target, options: Options) -> _Plan:
    """Each component with weights of its own takes the tensors whose names start with its folder's."""
    root = target.config_folder
    if root is None:
        return _model(weights.tensors, None, {}, weights.metadata, {}, options)
    parts = [part for part in component_folders(root) if part != root]
    plan, rest = _Plan(), dict(weights.tensors)
    for part in reversed(parts):  # an inner folder is listed after the one that holds it
        prefix, folder = prefix_of(part, root), f"{part.relative_to(root).as_posix()}/"
        own = {name[len(prefix) + 1 :]: rest.pop(name) for name in list(rest) if name.startswith(f"{prefix}.")}
        if has_weights(part) and not own:
            raise MismatchError(
                f"{root} lists the component {quoted(prefix)}, but no tensor's name starts with that. Release one "
                f"component, with {option('config_from')} naming its own folder."
            )
        copies = companions.all_files(part, weights=not (own or any(part in each.parents for each in parts)))
        source = weights.sources[-1].components.get(prefix)
        metadata = weights.metadata | for_loaders(source.metadata if source else {})
        plan.include(folder, _model(own, part, copies, metadata, {}, options) if own else _Plan(copies=copies))
    copies = companions.companions(root)
    if rest and "model_index.json" in copies and not has_weights(root):
        raise MismatchError(
            f"{quoted(next(iter(rest)))} belongs to none of the components of {root}. Rename or exclude it."
        )
    if target.tokenizer_folder:  # training may have added tokens, or changed the chat template
        theirs = companions.companions(target.tokenizer_folder)
        copies |= {name: path for name, path in theirs.items() if name not in companions.CONFIGS}
    changes = weights.config_changes
    plan.include("", _model(rest, root, copies, weights.metadata, changes, options) if rest else _Plan(copies=copies))
    return plan


def _model(
    tensors: Mapping[str, LazyTensor],
    folder: Path | None,
    copies: dict[str, Path],
    metadata: Mapping[str, str],
    changes: Mapping[str, object],
    options: Options,
) -> _Plan:
    """One model, which the configs in `folder` describe."""
    plan, saved = _Plan(copies=copies), companions.read_config(folder)
    config = _with_dtype(saved, options.dtype) | dict(changes)
    if saved and config != saved:
        plan.texts[CONFIG] = _json(config)
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    if ADAPTER_CONFIG in copies and (not saved or any(map(LORA_NAME.fullmatch, tensors))):
        fit.check_adapter(tensors, companions.read_config(folder, ADAPTER_CONFIG))
        stem = "adapter_model"
    elif folder and saved:
        plan.notes += fit.check_model(tensors, folder, config, resized=options.merge_into is not None)
        if ADAPTER_CONFIG in copies:  # from_pretrained loads that adapter on top
            copies |= {path.name: path for path in sorted(folder.glob("adapter_model.*"))}

    ties = tied_names(tensors)
    aliases = {} if options.untie else aliases_of(ties, metadata)
    if folder:
        # from_pretrained ignores the ties in a file. It restores the head if the config says so, and nothing else.
        restored = config.get("tie_word_embeddings") is True and INPUT_EMBEDDING.fullmatch(aliases.get(OUTPUT_HEAD, ""))
        aliases = {OUTPUT_HEAD: aliases[OUTPUT_HEAD]} if restored else {}
    plan.notes += ties_note(ties, aliases, advice=not folder)
    # PEFT, and the small modules of sentence-transformers, read one file only.
    is_module = (
        folder
        and "model_type" not in config
        and any((f / "modules.json").exists() for f in (folder, *folder.parents[:2]))
    )
    limit = None if is_module or stem == "adapter_model" else options.max_shard_size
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


def _check_replaceable(output: Path, inner: set[Path]) -> None:
    """A folder is replaced whole, which suits an older release, with the same `inner` folders, and nothing larger."""
    if not output.is_dir():
        return
    if output.samefile("."):
        raise TorchrelayError(f"{output} is the current folder, which cannot be replaced. Name a new folder.")
    entries = [path for folder in (Path(), *sorted(inner)) for path in sorted((output / folder).glob("*"))]
    folders = [path.relative_to(output) for path in entries if path.is_dir() and not path.is_symlink()]
    if others := [str(path) for path in folders if path not in inner]:
        raise TorchrelayError(f"{output} holds other folders ({listed(others)}), so it is kept. Name a new folder.")


def _carry_over(old: Path, new: Path) -> list[str]:
    """Keep whatever else the replaced folder held, such as a README. Only its weights go."""
    kept = []
    for path in sorted(old.rglob("*")):
        name = path.relative_to(old)
        if not PRETRAINED_WEIGHTS.fullmatch(path.name) and not (new / name).exists():
            kept.append(name.as_posix())
            try:
                os.link(path, new / name, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(path, new / name, follow_symlinks=False)
    return kept
