"""The files that ranks write beside a checkpoint: their names, and when they may be deleted.

Each save of a job has a random token, which is in the names of its parts and at the start of its main file. So a save
never touches the parts of the checkpoint that it replaces, and a part that no file refers to is rubbish.
"""

import contextlib
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from torchrelay import _fs
from torchrelay._errors import TorchrelayError
from torchrelay._fs import Location
from torchrelay.formats.core import storage
from torchrelay.formats.core.storage import Files
from torchrelay.formats.native.schema import TOKEN_KEY, VERSION_KEY

_PART = re.compile(r"(?s)(?P<name>.+)\.(?P<token>[0-9a-f]{16})\.rank-[0-9]{5,}\.part")
_OPENING = re.compile(
    rf'{{"__metadata__":{{"{VERSION_KEY}":"(?P<version>[0-9]+)"(,"{TOKEN_KEY}":"(?P<token>[0-9a-f]{{16}})")?'.encode()
)
_OPENING_BYTES = 128


class Opening(NamedTuple):
    """What the first bytes of one of our files say."""

    version: int
    token: str  # empty if one process saved it


def part_name(name: str, token: str, rank: int) -> str:
    return f"{name}.{token}.rank-{rank:05d}.part"


def inner_name(rank: int) -> str:
    """The name of the tensor that holds a part which is small enough to be inside the main file."""
    return f"torchrelay.rank-{rank:05d}"


def opening(path: Location) -> Opening | None:
    """None, unless `path` is a file that our writer made."""
    if not path.is_file():
        return None
    with Files() as files:
        file = files.open(path)
        found = _OPENING.match(bytes(storage.read(file, 0, min(file.size, _OPENING_BYTES))), 8)
    return Opening(int(found["version"]), (found["token"] or b"").decode()) if found else None


def sweep(target: Location, is_in_series: Callable[[str], object]) -> None:
    """After a save to `target`, or a failed one, delete the parts of its series that nothing refers to.

    Those are the parts of replaced and deleted checkpoints, and of saves that were killed. A checkpoint that was
    copied or renamed within the folder keeps its parts.
    """
    with contextlib.suppress(TorchrelayError):  # The next save tries again.
        folder = target.parent
        names = _fs.listing(folder).keys()
        found = [part for name in names if (part := _PART.fullmatch(name)) and is_in_series(part["name"])]
        doubtful = [part for part in found if part["name"] == target.name or part["name"] not in names]
        unused = {part["token"] for part in doubtful}
        for name in _referrers(target, names, is_in_series):
            if not unused:
                return
            if start := opening(folder / name):
                unused.discard(start.token)
        _fs.remove(*(folder / part[0] for part in doubtful if part["token"] in unused))


def _referrers(target: Location, names: Collection[str], is_in_series: Callable[[str], object]) -> list[str]:
    """`target`, and the files that may be copies of a checkpoint."""
    marks = ".safetensors", target.suffix or target.name
    others = [name for name in names if not (is_in_series(name) or _PART.fullmatch(name))]
    return [target.name, *(name for name in others if any(mark in name for mark in marks))]
