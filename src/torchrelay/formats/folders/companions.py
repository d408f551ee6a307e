"""The files that a loader reads beside the weights: configs, tokenizers, chat templates and a model's own code."""

import os
import re
from pathlib import Path
from typing import Any

from torchrelay._fs import unreadable
from torchrelay.formats.core.jsonfile import load_json
from torchrelay.formats.naming import PRETRAINED_WEIGHTS

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_INDEXES = ("model_index.json", "modules.json")  # of diffusers and sentence-transformers, and may name code too
CONFIGS = (CONFIG, ADAPTER_CONFIG, *_INDEXES)
# A list of what to take, and not of what to leave, so that a run's data and logs are never published by accident.
TOKENIZER_FILES = re.compile(
    r".*tokenizer.*\.(json|model.*|txt)|.*\.tokenizer|.*vocab.*\.(json|txt)|dict\.txt|merges\.txt|bpe\.codes"
    r"|(special_tokens_map|added_tokens|normalizer|tekken|emoji|byte_maps|word_shape|word_pronunciation|alphabet)\.json"
    r"|chat_template.*\.(json|jinja)|.*\.(model|spm|tiktoken)",
    re.IGNORECASE,
)
COMPANION_FILES = re.compile(
    r"((generation|adapter|\w*quant\w*|\w*processor|sentence_\w+|router)_)?config\.json|config_sentence_transformers\.json"
    rf"|model_index\.json|modules\.json|{TOKENIZER_FILES.pattern}",
    re.IGNORECASE,
)
_COMPANION_FOLDERS = re.compile(r"additional_chat_templates|\w*tokenizer|language_model")
_OTHER_WEIGHTS = re.compile(r".*\.(safetensors|bin|onnx|onnx_data|msgpack|h5|ot)(\.index.*\.json)?", re.IGNORECASE)


def has_config(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in CONFIGS)


def config_folder(source: Path) -> Path | None:
    """The folder that describes a source, if `save_pretrained` wrote it."""
    folder = source.parent if PRETRAINED_WEIGHTS.fullmatch(source.name) else source
    return folder if has_config(folder) else None


def read_config(folder: Path | None, name: str = CONFIG) -> dict[str, Any]:
    return load_json(folder / name) if folder and os.path.isfile(folder / name) else {}


def companions(folder: Path) -> dict[str, Path]:
    """By their paths within `folder`. Code is copied where a config refers to it, and is never run."""
    try:
        entries = sorted(folder.iterdir())
        found = [path for path in entries if COMPANION_FILES.fullmatch(path.name) and not path.is_dir()]
        configs = [path for path in found if path.name.endswith("config.json")]
        if any(path.name in _INDEXES for path in found) or any(b'"auto_map"' in _plain_bytes(path) for path in configs):
            found += [path for path in entries if path.suffix == ".py" and not path.is_dir()]
        for path in entries:
            if path.is_dir() and _COMPANION_FOLDERS.fullmatch(path.name):
                found += all_files(path).values()
    except OSError as error:
        raise unreadable(error.filename or folder, error) from None
    return {path.relative_to(folder).as_posix(): path for path in found}


def _plain_bytes(path: Path) -> bytes:
    """Without the zeros that UTF-16 puts between letters."""
    return path.read_bytes().replace(b"\0", b"")


def all_files(folder: Path, *, weights: bool = True) -> dict[str, Path]:
    """Everything in a component's folder that is not hidden, or else all of that but its weights."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if not path.is_dir()}
    return {
        name: path
        for name, path in paths.items()
        if "/." not in f"/{name}" and (weights or not _OTHER_WEIGHTS.fullmatch(name))
    }
