"""The folder of a `Checkpoints`: one file a step, and no index that could disagree with them."""

import os
import re
from pathlib import Path

from torchrelay.formats.core.storage import unreadable
from torchrelay.formats.native.schema import VERSION, VERSION_KEY

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
_OPENING = f'{{"__metadata__":{{"{VERSION_KEY}":"{VERSION}"'.encode()


def step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def steps(folder: Path) -> list[int]:
    """The steps that have a file, the newest first. A folder that does not exist has none."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise unreadable(folder, error) from None
    return sorted((int(found[1]) for name in names if (found := _NAME.fullmatch(name))), reverse=True)


def is_own(path: Path) -> bool:
    """Whether our writer made this file. Nothing else is ever deleted, whatever its name."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with open(path, "rb") as file:
            return file.read(8 + len(_OPENING))[8:] == _OPENING
    except OSError:
        return False
