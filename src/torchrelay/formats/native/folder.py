"""The folder of a `Checkpoints`: one file a step, and no index that could disagree with them.

`resume`, `load` and `release` all choose among the files here, so that they agree.
"""

import contextlib
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from torchrelay import _fs
from torchrelay._advice import option
from torchrelay._errors import DamagedFileError, TorchrelayError, UsageError, WaitTimeoutError, WorkerError, warn
from torchrelay._fs import Location, Url
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.parts import opening
from torchrelay.formats.native.reader import Checkpoint, open_checkpoint
from torchrelay.formats.native.schema import VERSION

_T = TypeVar("_T")
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
SERIES = "step-*.safetensors"
_RELISTINGS = 20  # after which a reader that is slower than the writer gives up


class Criterion(NamedTuple):
    """What makes a checkpoint the best. Each one records it, among the details of its item `step`."""

    item: str
    mode: Literal["min", "max"]

    def ranking(self, scores: Mapping[int, float]) -> list[int]:
        """The steps that have a score other than NaN, the best first. Of equals, the earlier is better."""
        sign = 1 if self.mode == "min" else -1
        competing = [step for step, score in scores.items() if not math.isnan(score)]
        return sorted(competing, key=lambda step: (sign * scores[step], step))


def step_path(folder: Location, step: int) -> Location:
    return folder / f"step-{step:08d}.safetensors"


def step_of(name: str) -> int | None:
    return int(found[1]) if (found := _NAME.fullmatch(name)) else None


def steps(folder: Location) -> list[int]:
    """The steps that have a file, the newest first. A folder that does not exist has none."""
    return sorted((step for name in _fs.listing(folder) if (step := step_of(name)) is not None), reverse=True)


def is_own(path: Location) -> bool:
    """Whether our writer made this file. Nothing else is ever deleted, whatever its name."""
    return not path.is_symlink() and (start := opening(path)) is not None and start.version <= VERSION


def open_good(folder: Location, files: Files, *, best: bool = False, verify: bool = True) -> Checkpoint:
    """The newest checkpoint, or the best, whose every checksum holds. Without `verify`, only its header is checked.

    So it is in a store, where verifying would fetch far more than the caller needs. What is read is verified then.
    """

    def attempt(step: int) -> Checkpoint:
        before = set(files.opened)
        try:
            checkpoint = open_checkpoint(step_path(folder, step), files)
            for tensor in checkpoint.tensors.values() if verify and not isinstance(folder, Url) else ():
                tensor.verify()
        except TorchrelayError:
            for path in files.opened.keys() - before:
                files.close(path)
            raise
        return checkpoint

    def candidates() -> list[int]:
        return best_first(folder) if best else steps(folder)

    return first_undamaged(folder, candidates(), attempt, candidates)


def first_undamaged(
    folder: Location, candidates: Sequence[int], attempt: Callable[[int], _T], relist: Callable[[], Sequence[int]]
) -> _T:
    """The result of `attempt` for the first step at which it finds no damage.

    A writer may delete a step at any moment. `relist` then gives the candidates anew.
    """
    errors: dict[int, DamagedFileError] = {}
    relistings = 0
    while untried := [step for step in candidates if step not in errors]:
        step = untried[0]
        try:
            result = attempt(step)
        except (WaitTimeoutError, WorkerError):
            raise
        except TorchrelayError as error:
            if relistings < _RELISTINGS and step not in (fresh := relist()) and fresh:
                candidates, relistings = fresh, relistings + 1
            elif isinstance(error, DamagedFileError):
                errors[step] = error
            else:
                raise
            continue
        for skipped, why in errors.items():
            age, name = "older" if step < skipped else "newer", step_path(folder, step).name
            warn(f"Passing over the checkpoint of step {skipped}. Using the {age} checkpoint {name}. {why}")
        return result
    if not errors:
        raise TorchrelayError(f"{folder} holds no checkpoint any more. Check the path.")
    for skipped, why in errors.items():
        warn(f"Passing over the checkpoint of step {skipped}. {why}")
    raise DamagedFileError(
        f"Every checkpoint in {folder} is damaged. Restore one, or move them away to start afresh. "
        f"{errors[candidates[0]]}"
    )


def scores(folder: Location, candidates: Iterable[int], item: str) -> dict[int, float]:
    """The value of `item` at each step. It is NaN where the file has no such number, or is damaged."""
    found = dict.fromkeys(candidates, math.nan)
    for step in found:
        with _unless_lost(folder, step), Files() as files:
            found[step] = _number(open_checkpoint(step_path(folder, step), files).tree.get(item))
    return found


def _number(value: object) -> float:
    if isinstance(value, LazyTensor) and value.numel == 1 and value.dtype.kind in ("float", "int"):
        value = value.numpy().item()
    return float(value) if isinstance(value, numbers.Real) else math.nan


def criteria(folder: Location, candidates: Iterable[int]) -> Iterator[Criterion | None]:
    """What each undamaged checkpoint records."""
    for step in candidates:
        recorded: object = False
        with _unless_lost(folder, step), Files() as files:
            saved = open_checkpoint(step_path(folder, step), files).items.get("step")
            recorded = saved and saved.details.get("best")
        match recorded:
            case [str(item), "min" | "max" as mode]:
                yield Criterion(item, mode)
            case None:
                yield None


@contextlib.contextmanager
def _unless_lost(folder: Location, step: int) -> Iterator[None]:
    """Pass over a checkpoint that is damaged, or that has been deleted since the folder was listed."""
    try:
        yield
    except TorchrelayError as error:
        if not isinstance(error, DamagedFileError) and step_path(folder, step).is_file():
            raise


def best_first(folder: Location) -> list[int]:
    """The steps that compete, by the criterion of the newest checkpoint that records one."""
    found = steps(folder)
    for _ in range(_RELISTINGS):
        criterion = next(filter(None, criteria(folder, found)), None)
        ranking = criterion.ranking(scores(folder, found, criterion.item)) if criterion else []
        listed, found = found, steps(folder)
        if set(listed) <= set(found):  # Otherwise the best may have been replaced by a better one.
            break
    if ranking:
        return ranking
    if criterion:
        raise TorchrelayError(
            f"{folder} has no best checkpoint, because none holds a number for {criterion.item!r}. "
            f"Leave out {option('best', True)} to take the newest."
        )
    raise UsageError(
        f"{folder} does not record which checkpoint is the best. Save with Checkpoints(..., best=('val_loss', 'min')), "
        f"or leave out {option('best', True)} to take the newest."
    )
