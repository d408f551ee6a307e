"""JSON from a user's file: of bounded size, in any Unicode encoding, and with no key given twice."""

import json
from typing import Any

from torchrelay._fs import Location
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.storage import Bytes, Files, damaged


def parse_json(subject: str, data: str | bytes | bytearray, kind: type = dict) -> Any:
    """An object, or whatever other `kind` of value the document must be."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) is not value and table[key] != value:
                raise damaged(subject, f"it gives {key!r:.200} two different values")
        return table

    try:
        value = json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise damaged(subject, "its JSON is nested past the limit") from None
    except ValueError as error:
        raise damaged(subject, f"its JSON is not valid ({error})") from None
    if not isinstance(value, kind):
        raise damaged(subject, f"its JSON is not {'an object' if kind is dict else 'a list'}")
    return value


def read_json(file: Bytes, kind: type = dict) -> Any:
    if file.size > limits.HEADER_BYTES:
        raise damaged(file.name, f"its {file.size:,} bytes of JSON are past the limit of {limits.HEADER_BYTES:,}")
    return parse_json(file.name, storage.read(file, 0, file.size), kind)


def load_json(path: Location, kind: type = dict) -> Any:
    with Files() as files:
        return read_json(files.open(path), kind)
