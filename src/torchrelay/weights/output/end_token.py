"""Has a merged model stop generating at the end token that its adapter was trained with."""

import json
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

from torchrelay._errors import MismatchError
from torchrelay._fs import Location
from torchrelay._text import quoted
from torchrelay.formats.core import storage
from torchrelay.formats.core.storage import Files
from torchrelay.formats.folders.companions import CONFIG, TOKENIZER_CONFIG, read_config

_GENERATION = "generation_config.json"
_KEY = "eos_token_id"
_HEAD_BYTES = 4 << 20  # of a tokenizer.json, whose added tokens come before its far larger vocabulary


def changed_configs(base: Location, adapter: Location, config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The configs that must name the adapter's end token, as transformers' Trainer would set them, by file name."""
    token = _end_token(adapter)
    if token is None or token == _end_token(base) or (adapter / _GENERATION).is_file():
        return {}
    has_own_file = (base / _GENERATION).is_file()
    settings = read_config(base, _GENERATION) if has_own_file else config or read_config(base)
    if not has_own_file and settings.get(_KEY) is None:
        return {}
    old = settings.get(_KEY)
    ends, number = old if isinstance(old, list) else [] if old is None else [old], _number_of(token, adapter)
    if number in ends:
        return {}
    return {_GENERATION: {**settings, _KEY: [number, *ends]}} if has_own_file else {CONFIG: {**settings, _KEY: number}}


def _end_token(folder: Location) -> str | None:
    return _text(read_config(folder, TOKENIZER_CONFIG).get("eos_token"))


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _number_of(token: str, folder: Location) -> int:
    table = read_config(folder, TOKENIZER_CONFIG).get("added_tokens_decoder")
    pairs = [*table.items()] if isinstance(table, dict) else []
    pairs += [(each.get("id"), each) for each in _added_tokens(folder / "tokenizer.json") if isinstance(each, dict)]
    listed = (number for number, entry in pairs if _text(entry) == token)
    for number in chain(listed, (read_config(folder, name).get(token) for name in ("added_tokens.json", "vocab.json"))):
        if re.fullmatch("[0-9]{1,18}", str(number)):
            return int(str(number))
    raise MismatchError(
        f"The tokenizer in {folder} ends a text with {quoted(token)}, which the base's does not name, and lists no "
        f"number for it, so the merged model may not stop at it. Save the trained model's {_GENERATION} in that folder."
    )


def _added_tokens(path: Location) -> list[Any]:
    if not path.is_file():
        return []
    with Files() as files:
        file = files.open(path)
        head = bytes(storage.read(file, 0, min(file.size, _HEAD_BYTES))).decode(errors="replace")
    start = re.search(r'"added_tokens"\s*:\s*(?=\[)', head)
    try:
        return json.JSONDecoder().raw_decode(head, start.end())[0] if start else []
    except (ValueError, RecursionError):
        return []
