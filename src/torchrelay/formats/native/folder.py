"""The folder of a `Checkpoints`: one file a step, and no index that could disagree with them.

`resume`, `load` and `release` all choose among the files here, so that they agree.
"""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from torchrelay._advice import option
from torchrelay._errors import DamagedFileError, TorchrelayError, UsageError, warn
from torchrelay._fs import unreadable
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.reader import Checkpoint, open_checkpoint
from torchrelay.formats.native.schema import VERSION, VERSION_KEY, Item

_T = TypeVar("_T")
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
_OPENING = f'{{"__metadata__":{{"{VERSION_KEY}":"{VERSION}"'.encode()


class Criterion(NamedTuple):
    """What makes a checkpoint the best. Each one records it, among the details of its item `step`."""

    item: str
    mode: Literal["min", "max"]

    def ranking(self, scores: Mapping[int, float]) -> list[int]:
        """The steps that have a score other than NaN, the best first. Of equals, the earlier is better."""
        sign = 1 if self.mode == "min" else -1
        competing = [step for step, score in scores.items() if not math.isnan(score)]
        return sorted(competing, key=lambda step: (sign * scores[step], step))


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


def open_good(folder: Path, files: Files, *, best: bool = False, verify: bool = True) -> Checkpoint:
    """The newest checkpoint, or the best, whose every checksum holds. Without `verify`, only its header is checked."""

    def attempt(step: int) -> Checkpoint:
        try:
            checkpoint = open_checkpoint(step_path(folder, step), files)
            for tensor in checkpoint.tensors.values() if verify else ():
                tensor.verify()
        except DamagedFileError:
            files.close(step_path(folder, step))
            raise
        return checkpoint

    return first_undamaged(folder, _best_first(folder) if best else steps(folder), attempt)


def first_undamaged(folder: Path, candidates: Sequence[int], attempt: Callable[[int], _T]) -> _T:
    """The result of `attempt` for the first step at which it finds no damage."""
    errors: dict[int, DamagedFileError] = {}
    for step in candidates:
        try:
            result = attempt(step)
        except DamagedFileError as error:
            errors[step] = error
            continue
        for skipped, why in errors.items():
            age, name = "older" if step < skipped else "newer", step_path(folder, step).name
            warn(f"Passing over the checkpoint of step {skipped}. Using the {age} checkpoint {name}. {why}")
        return result
    for skipped, why in errors.items():
        warn(f"Passing over the checkpoint of step {skipped}. {why}")
    raise DamagedFileError(
        f"Every checkpoint in {folder} is damaged. Restore one, or move them away to start afresh. "
        f"{errors[candidates[0]]}"
    )


def scores(folder: Path, candidates: Iterable[int], item: str) -> dict[int, float]:
    """The value of `item` at each step. It is NaN where the file has no such number, or is damaged."""
    found = dict.fromkeys(candidates, math.nan)
    for step in found:
        with contextlib.suppress(DamagedFileError), Files() as files:
            if saved := open_checkpoint(step_path(folder, step), files).items.get(item):
                found[step] = _number(saved)
    return found


def _number(item: Item) -> float:
    value = item.state
    if isinstance(value, LazyTensor) and value.numel == 1 and value.dtype.kind in ("float", "int"):
        value = value.numpy().item()
    return float(value) if isinstance(value, numbers.Real) else math.nan


def _best_first(folder: Path) -> list[int]:
    """By the criterion of the newest checkpoint that records one."""
    found = steps(folder)
    for step in found:
        with contextlib.suppress(DamagedFileError), Files() as files:
            saved = open_checkpoint(step_path(folder, step), files).items.get("step")
            match saved and saved.details.get("best"):
                case [str(item), "min" | "max" as mode]:
                    if ranking := Criterion(item, mode).ranking(scores(folder, found, item)):
                        return ranking
                    raise TorchrelayError(
                        f"{folder} has no best checkpoint, because none holds a number for {item!r}. "
                        f"Leave out {option('best', True)} to take the newest."
                    )
    raise UsageError(
        f"{folder} does not record which checkpoint is the best. Save with Checkpoints(..., best=('val_loss', 'min')), "
        f"or leave out {option('best', True)} to take the newest."
    )
