"""Opens what a user names as a model. A Trainer's run folder stands for one of its checkpoints."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError, UsageError, warn
from torchrelay._fs import Location, StrPath, as_location, entries, unreadable
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.jsonfile import load_json
from torchrelay.formats.core.storage import well_formed
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.folders.companions import ADAPTER_FILES, CONFIG, MODULES, PIPELINE
from torchrelay.formats.naming import TRAINING_STATE
from torchrelay.formats.native.folder import Criterion, best_first, step_path, steps
from torchrelay.formats.source import open_source, unread_files

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STEP = re.compile(r"checkpoint-([0-9]+)")
_STATE = "trainer_state.json"


@contextlib.contextmanager
def open_model(source: StrPath, *, best: bool = False, adapter: bool = False, **reading: bool) -> Iterator[Contents]:
    """Open a source with all its components. `reading` has further options of `open_source`.

    A folder's adapter is its model unless a whole model's config lies there too; with `adapter`, it is even then.
    """
    path, file = as_location(source), None
    with reading_errors(path):
        names = set()
        if path.is_dir() and not steps(path):
            if (best or not _holds_model(path)) and (saved := trainer_steps(path)):
                path, best = saved[_best_step(path, saved) if best else max(saved)], False
            names = {each.name for each in entries(path)}
        if not best and (adapter or not names & {CONFIG, MODULES, PIPELINE}):
            file = next((path / name for name in ADAPTER_FILES if name in names), None)
    with open_source(file or path, best=best, whole=True, **reading) as contents:
        if file:
            unread = unread_files(path, [file])
            contents.path, contents.size = path, contents.size + sum(unread.values())
            contents.unread_files |= unread
        yield contents


@contextlib.contextmanager
def reading_errors(path: Location) -> Iterator[None]:
    """Turn the failure of a look at a file or folder into our error. It is about `path` unless it names another."""
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


def is_adapter(contents: Contents) -> bool:
    """Whether a source is the file that PEFT or diffusers saves an adapter in, or its folder."""
    return any(file.path.name in ADAPTER_FILES for file in contents.files)


def trainer_steps(run: Location) -> dict[int, Location]:
    """The checkpoints of a Trainer's run, by step. Its state is written last, so one without that is unfinished."""
    found = {int(name[1]): path for path in entries(run) if (name := _TRAINER_STEP.fullmatch(path.name))}
    found = {step: path for step, path in found.items() if path.is_dir()}
    newest = max((step for step, path in found.items() if (path / _STATE).is_file()), default=math.inf)
    for step in [step for step in found if step > newest]:
        warn(f"Passing over the checkpoint of step {step}. {found.pop(step)} has no {_STATE}, so it is unfinished.")
    return found


def checkpoints_of(run: Location, count: int, *, best: bool) -> list[Location]:
    """The newest or the best `count` checkpoints of a Checkpoints or a Trainer, in the order of their steps."""
    flag = "best" if best else "last"
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise UsageError(f"{option(flag, count)} is not a count. Give a whole number, 1 or more.")
    own = {step: step_path(run, step) for step in steps(run)}
    saved = own or (trainer_steps(run) if run.is_dir() else {})
    ranking = sorted(saved, reverse=True)
    if best and saved:
        ranking = best_first(run) if own else _trainer_ranking(run, saved, count)
    if len(ranking) < count:
        raise TorchrelayError(
            f"{run} holds {counted(len(ranking), 'checkpoint')} of a Checkpoints or a Trainer{' with a score' * best}, "
            f"and {count} were asked for. Lower {option(flag)}, or name the sources one by one."
        )
    return [saved[step] for step in sorted(ranking[:count])]


def _holds_model(folder: Location) -> bool:
    names = [path.name for path in entries(folder)]
    has_file = any(name.endswith(WEIGHTS_SUFFIXES) and not TRAINING_STATE.match(name) for name in names)
    return has_file or PIPELINE in names or MODULES in names


def _trainer_state(run: Location, saved: Mapping[int, Location]) -> dict[str, Any]:
    """The newest checkpoint's record comes first, since the run's own may be of an earlier training."""
    paths = [folder / _STATE for folder in (saved[max(saved)], run)]
    state: dict[str, Any] = next((load_json(path) for path in paths if path.is_file()), {})
    if not state.get("best_model_checkpoint"):
        raise UsageError(
            f"{run} does not record which checkpoint is the best. Train with metric_for_best_model, or leave out "
            f"{option('best', True)}."
        )
    return state


def _best_step(run: Location, saved: Mapping[int, Location]) -> int:
    # Only the last segment counts, because the run may have been moved, even from another system.
    name = PureWindowsPath(str(_trainer_state(run, saved)["best_model_checkpoint"])).name
    for step, path in saved.items():
        if path.name == name:
            return step
    raise TorchrelayError(
        f"The best checkpoint of {run} is {quoted(name)}, which is missing. Restore it, or name another checkpoint."
    )


def _trainer_ranking(run: Location, saved: Mapping[int, Location], count: int) -> list[int]:
    """The state has the best score but not its name, so the metric is the logged one whose extreme is that score."""
    state = _trainer_state(run, saved)
    rankings: dict[str, list[int]] = {}
    with well_formed(run, f"its {_STATE}"):
        series: dict[str, dict[int, float]] = {}
        for entry in state["log_history"]:
            for name, value in entry.items():
                if name.startswith("eval_") and isinstance(value, int | float):
                    series.setdefault(name, {}).setdefault(entry["step"], value)
        for name, scores in series.items():
            for criterion in (Criterion(name, "min"), Criterion(name, "max")):
                if (order := criterion.ranking(scores)) and scores[order[0]] == state["best_metric"]:
                    rankings[f"{criterion.mode} {name}"] = [step for step in order if step in saved]
    if len({frozenset(ranking[:count]) for ranking in rankings.values()}) != 1:
        fits = f"{listed(rankings)} all give" if rankings else "no logged metric gives"
        raise TorchrelayError(
            f"The checkpoints of {run} cannot be ranked: {fits} the best score in its {_STATE}. Name the sources one "
            "by one."
        )
    return rankings.popitem()[1]
