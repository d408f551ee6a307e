"""The files that go beside the weights: configs, tokenizers, chat templates, a model's own code, and its licence."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torchrelay._fs import Location, entries, relative, unreadable
from torchrelay.formats.core.jsonfile import load_json
from torchrelay.formats.naming import PRETRAINED_WEIGHTS

CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG = "config.json", "adapter_config.json", "tokenizer_config.json"
PIPELINE, MODULES = "model_index.json", "modules.json"  # of diffusers and sentence-transformers; they may name code too
CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE, MODULES)
MODEL_CARD = "README.md"
# As PEFT and diffusers call them, in the order in which they look.
ADAPTER_FILES = tuple(
    f"{stem}.{suffix}" for stem in ("adapter_model", "pytorch_lora_weights") for suffix in ("safetensors", "bin")
)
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
_LICENCES = re.compile(
    r"([A-Z]+[-_])*(LICEN[CS]E|COPYING|NOTICE|USE_POLICY)([-_.][A-Z0-9][A-Z0-9.]*)*(\.(md|txt|rst|pdf))?"
    r"|(?i:(licen[cs]e|notice)(\.(md|txt|rst|pdf))?)"
)
_TEMPLATES = re.compile(r"chat_template.*\.jinja|additional_chat_templates/.*")
_PROCESSOR_TEMPLATE = "chat_template.json"
_SETTINGS = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json")
_POOLING = re.compile(r"modules\.json|sentence_\w+_config\.json|config_sentence_transformers\.json")


def has_config(folder: Location) -> bool:
    return any((folder / name).is_file() for name in CONFIGS)


def config_folder(source: Location) -> Location | None:
    """The folder that describes a source, if `save_pretrained` wrote it."""
    folder = source.parent if PRETRAINED_WEIGHTS.fullmatch(source.name) else source
    return folder if has_config(folder) else None


def adapter_folder(source: Location, config_from: Location | None) -> Location | None:
    """The folder that was saved with an adapter. There is none if `config_from` names a whole model's."""
    folder = config_from or (source if source.is_dir() else source.parent)
    return folder if folder is source or (folder / ADAPTER_CONFIG).is_file() else None


def read_config(folder: Location | None, name: str = CONFIG) -> dict[str, Any]:
    return load_json(folder / name) if folder and (folder / name).is_file() else {}


def companions(folder: Location) -> dict[str, Location]:
    """The files that a loader reads, by their paths within `folder`. Code that a config refers to is among them."""
    try:
        inside = entries(folder)
        found = [path for path in inside if COMPANION_FILES.fullmatch(path.name) and not path.is_dir()]
        if code := [path for path in inside if path.suffix == ".py" and not path.is_dir()]:
            configs = (load_json(path) for path in found if path.name.endswith("config.json"))
            if any(path.name in (PIPELINE, MODULES) for path in found) or any("'auto_map'" in str(c) for c in configs):
                found += code
        for path in inside:
            if _COMPANION_FOLDERS.fullmatch(path.name) and path.is_dir():
                found += all_files(path).values()
    except OSError as error:
        raise unreadable(error.filename or folder, error) from None
    return {relative(path, folder): path for path in found}


def superseded(old: Iterable[str], new: Collection[str], tokenizer_config: Collection[str] = ()) -> set[str]:
    """The `old` files that belong to a vocabulary, settings, chat template or pooling of which `new` has its own.

    A loader takes whatever it finds, so an old file of another name would override or mix with the new ones.
    """

    def part(name: str) -> str:
        if _TEMPLATES.fullmatch(name) or name == _PROCESSOR_TEMPLATE:
            return "template"
        if "/" in name or name.endswith("_tokenizer_config.json"):
            return name.partition("/")[0]
        kinds = (("settings", _SETTINGS), ("pooling", _POOLING), ("vocabulary", TOKENIZER_FILES))
        return next((kind for kind, pattern in kinds if pattern.fullmatch(name)), name)

    parts = {part(name) for name in new if TOKENIZER_CONFIG in new or part(name) != "settings"}
    if "chat_template" in tokenizer_config:
        parts.add("template")
    # A tokenizer that was saved with no template has none. A processor's older file is no part of that tokenizer.
    return {name for name in old if part(name) in parts or (TOKENIZER_CONFIG in new and _TEMPLATES.fullmatch(name))}


def notices(folders: Iterable[Location]) -> dict[str, Location]:
    """The last model card in `folders`, and every distinct licence. A second one of a name is given a number."""
    found: dict[str, Location] = {}
    for path in (path for folder in dict.fromkeys(folders) for path in entries(folder)):
        if path.name.lower() == MODEL_CARD.lower() and path.is_file():
            found[MODEL_CARD] = path
        elif _LICENCES.fullmatch(path.name) and path.is_file():
            name, number = path.name, 1
            while name in found and not _is_same_text(found[name], path):
                name = f"{path.stem}-{(number := number + 1)}{path.suffix}"
            found[name] = path
    return found


def _is_same_text(first: Location, second: Location) -> bool:
    size = first.stat().st_size
    return size == second.stat().st_size and size < 1 << 20 and first.read_bytes() == second.read_bytes()


def all_files(folder: Location, *, weights: bool = True) -> dict[str, Location]:
    """Everything in a component's folder that is not hidden, or else all of that but its weights."""
    paths = {relative(path, folder): path for path in folder.rglob("*") if not path.is_dir()}
    return {
        name: paths[name]
        for name in sorted(paths)
        if "/." not in f"/{name}" and (weights or not _OTHER_WEIGHTS.fullmatch(name))
    }
