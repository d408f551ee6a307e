"""A release as a folder that `from_pretrained` loads: shards, their index, and the config and tokenizer files."""

import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrelay._atomic import synced_file
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._text import listed
from torchrelay.formats import safetensors
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import Files, damaged, unreadable
from torchrelay.formats.safetensors import Layout, Streamed
from torchrelay.weights.report.progress import Advance

CONFIGS = ("config.json", "adapter_config.json")
WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_|adapter_)?model(\.(fp|bf)\d+)?(-\d+-of-\d+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?",
    re.IGNORECASE,
)
_COMPANIONS = re.compile(
    r"((generation|adapter|quantize|(video_)?(pre)?processor)_)?config\.json|.*tokenizer.*\.(json|model.*|txt)"
    r"|.*vocab.*\.(json|txt)|(special_tokens_map|added_tokens|normalizer|tekken)\.json|merges\.txt|bpe\.codes"
    r"|chat_template.*\.(json|jinja)|.*\.(model|spm|tiktoken)",
    re.IGNORECASE,
)
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 5GB or 500MiB."""
    if found := _SIZE.fullmatch(str(size)):
        power = " kmgt".index((found[2] or " ").lower())
        if count := int(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return count
    raise UsageError(f"{size!r} is not a shard size. Give a number of bytes, or a size such as 5GB or 500MiB.")


def has_config(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in CONFIGS)


@dataclass
class Companions:
    """The files that go beside the weights."""

    paths: list[Path]
    config: dict[str, Any]

    @classmethod
    def find(cls, folder: Path | None) -> "Companions":
        if folder is None:
            return cls([], {})
        if not has_config(folder):
            raise TorchrelayError(f"{folder} has no config.json. Name a local folder that save_pretrained wrote.")
        config: dict[str, Any] = {}
        if os.path.isfile(folder / "config.json"):
            with Files() as files:
                file = files.open(folder / "config.json")
                if file.size > limits.HEADER_BYTES:
                    raise damaged(file.name, f"its {file.size:,} bytes are past the limit of {limits.HEADER_BYTES:,}")
                config = safetensors.parse_json(file.name, storage.read(file, 0, file.size))
        has_code = "auto_map" in config  # which names Python files in the folder; they are copied and never run
        try:
            paths = [
                p for p in sorted(folder.iterdir()) if _COMPANIONS.fullmatch(p.name) or (has_code and p.suffix == ".py")
            ]
        except OSError as error:
            raise unreadable(folder, error) from None
        return cls([path for path in paths if not os.path.isdir(path)], config)

    def others_in(self, folder: Path) -> list[str]:
        """The files in `folder` that a loader would read together with these."""
        own = {path.name for path in self.paths}
        return sorted(name for name in os.listdir(folder) if _COMPANIONS.fullmatch(name) and name not in own)

    @property
    def stem(self) -> str:
        """What the library that reads this config calls its weights."""
        if "_diffusers_version" in self.config:
            return "diffusion_pytorch_model"
        return (
            "adapter_model" if [path.name for path in self.paths if path.name in CONFIGS] == [CONFIGS[1]] else "model"
        )


class Folder:
    """The plan of one output folder."""

    def __init__(
        self,
        tensors: Mapping[str, Streamed],
        aliases: Mapping[str, str],
        metadata: Mapping[str, str],
        companions: Companions,
        dtype: DType | None,
        max_shard_size: int | None,
    ) -> None:
        self._tensors = tensors
        groups = _shards(tensors, max_shard_size)
        numbers = [f"-{number + 1:05d}-of-{len(groups):05d}" for number in range(len(groups))] if groups[1:] else [""]
        self._shards: dict[str, Layout] = {}
        for number, group in zip(numbers, groups, strict=True):
            ties = {alias: kept for alias, kept in aliases.items() if kept in group}
            self._shards[f"{companions.stem}{number}.safetensors"] = safetensors.layout(group, {**metadata, **ties})
        self._written: dict[str, bytes] = {}
        if groups[1:]:
            places = {name: shard for shard, plan in self._shards.items() for name in plan.starts}
            index = {"metadata": {"total_size": sum(map(byte_count, tensors.values()))}, "weight_map": places}
            self._written[f"{companions.stem}.safetensors.index.json"] = _json(index)
        if companions.config and (config := _with_dtype(companions.config, dtype)) != companions.config:
            self._written["config.json"] = _json(config)
        self._copied = [path for path in companions.paths if path.name not in self._written]

    @property
    def size(self) -> int:
        copied = sum(os.path.getsize(path) for path in self._copied if os.path.exists(path))
        return sum(plan.size for plan in self._shards.values()) + sum(map(len, self._written.values())) + copied

    def write(self, folder: Path, advance: Advance) -> None:
        for path in self._copied:
            with Files() as files, synced_file(folder / path.name) as out:
                shutil.copyfileobj(storage.stream(files.open(path)), out)
        for name, data in self._written.items():
            with synced_file(folder / name) as out:
                out.write(data)
        for name, plan in self._shards.items():
            with synced_file(folder / name, size=plan.size) as out:
                safetensors.write(out, plan, self._tensors, advance)


def check_replaceable(output: Path) -> None:
    """A folder is replaced whole, which suits an older release and nothing much larger."""
    if output.is_dir():
        if output.samefile("."):
            raise TorchrelayError(f"{output} is the current folder, which cannot be replaced. Name a new folder.")
        if inner := [path.name for path in output.iterdir() if path.is_dir() and not path.is_symlink()]:
            raise TorchrelayError(f"{output} holds other folders ({listed(inner)}), so it is kept. Name a new folder.")


def carry_over(old: Path, new: Path) -> None:
    """Keep whatever else the replaced folder held, such as a README. Only its weights go."""
    for path in old.iterdir() if old.is_dir() else ():
        if not WEIGHTS.fullmatch(path.name) and not (new / path.name).exists():
            try:
                os.link(path, new / path.name, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(path, new / path.name, follow_symlinks=False)


def byte_count(tensor: Streamed) -> int:
    return math.prod(tensor.shape) * tensor.dtype.size


def _shards(tensors: Mapping[str, Streamed], limit: int | None) -> list[dict[str, Streamed]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor has a shard to itself."""
    groups: list[dict[str, Streamed]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if limit and groups[-1] and size + byte_count(tensor) > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += byte_count(tensor)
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


def _json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
