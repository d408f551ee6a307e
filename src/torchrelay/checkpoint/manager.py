"""`Checkpoints`: when to save, which files to keep, and which to resume from."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import numpy as np
from torch import Tensor

from torchrelay import _fs
from torchrelay._arguments import whole_number
from torchrelay._errors import Preempted, TorchrelayError, UsageError, warn
from torchrelay._fs import Location, StrPath, as_location
from torchrelay.checkpoint import foresight, ranks
from torchrelay.checkpoint.background import Background
from torchrelay.checkpoint.loading import Loaded, Request, load_newest
from torchrelay.checkpoint.ownership import Known, Ownership
from torchrelay.checkpoint.saving import PendingSave
from torchrelay.checkpoint.signals import Listener
from torchrelay.formats.native.folder import SERIES, Criterion, criteria, is_own, scores, step_path, steps


@dataclass
class _Rotation:
    """What rank 0 has decided about one save."""

    is_new: bool = True  # The step has no file yet.
    score: float = math.nan
    obsolete: list[int] = field(default_factory=list)


class Checkpoints:
    """The checkpoints of one training run, one file for each saved step.

    Args:
        folder: Where the files go: a path, or a URL in a bucket. It is made at the first save, and belongs to one run.
        keep: How many of the newest checkpoints to keep, or None for all of them.
        background: Whether `save` returns as soon as it has copied the state. A failure to write is then raised by
            the next call, or ends the process with status 1.
        every: When `should_save` is true: at the multiples of a number of steps, or a `timedelta` after the last save.
        preemption: Whether to catch SIGTERM and SIGUSR1 while this object lives. After either, `should_save` is true,
            and the next `save` raises `Preempted` once its file is on the disk.
        best: The name of an item and "min" or "max". The checkpoint with that item's best value is kept as well. A
            resumed run keeps the criterion that its checkpoints record.
        overwrite: Whether the first save may replace another run's checkpoints, and any save those of later steps.

    Example:
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        run = tr.Checkpoints("run", every=5)
        state = run.resume(model=model, optimizer=optimizer)
        for step in range(state["step"] + 1 if state else 1, 11):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            if run.should_save(step):
                run.save(step, model=model, optimizer=optimizer)
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        keep: int | None = 3,
        background: bool = False,
        every: int | timedelta | None = None,
        preemption: bool = False,
        best: tuple[str, Literal["min", "max"]] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._given = as_location(folder)  # which ranks agree on, even if they work in different directories
        self._folder = self._given.absolute()
        self._keep = None if keep is None else whole_number("keep", keep, least=1)
        self._background = background
        self._every = _interval(every)
        self._best = _criterion(best)
        self._listener = Listener() if preemption else None
        self._pending: Callable[[], object] | None = None
        self._overwrite = overwrite
        self._ownership = Ownership(self._folder, overwrite=overwrite)
        self._inherits_best = best is None  # until the folder has been asked for its criterion
        self._scores: dict[int, float] = {}  # of the steps that are ours to delete
        self._saved_at = time.monotonic()
        self._all_saved_last: Callable[[], bool] = lambda: False  # whether every rank took part in the last save
        self._poll: ranks.Call | None = None
        self._agreed: dict[int, int] = {}  # the signal that the ranks last agreed on, by the step at which they did

    def __repr__(self) -> str:
        options = {"every": self._every, "preemption": bool(self._listener), "best": self._best and (*self._best,)}
        options["overwrite"] = self._overwrite
        chosen = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"Checkpoints({str(self._given)!r}, keep={self._keep}, background={self._background}{chosen})"

    @property
    def paths(self) -> list[Location]:
        """The checkpoints in the folder, the oldest first, once any background save has finished.

        Example:
            run = tr.Checkpoints("run")
            run.save(1, epoch=1)
            assert run.paths[-1].is_file()
        """
        self.wait()
        return [step_path(self._folder, step) for step in reversed(steps(self._folder))]

    @property
    def best_path(self) -> Location | None:
        """The checkpoint with the best value of the item that `best` names, or None if none has a value.

        Example:
            run = tr.Checkpoints("scored", best=("val_loss", "min"))
            run.save(1, val_loss=0.3)
            run.save(2, val_loss=0.4)
            assert tr.load(run.best_path)["step"] == 1
        """
        self.wait()
        sound = [step for step in steps(self._folder) if step not in self._ownership.damaged]
        best = self._best or next(criteria(self._folder, sound), None)
        ranking = best.ranking(scores(self._folder, sound, best.item)) if best else []
        return step_path(self._folder, ranking[0]) if ranking else None

    def should_save(self, step: int) -> bool:
        """Whether `every` is due at `step`, or, with `preemption`, a signal has come.

        In a `torch.distributed` job all ranks get the same answer. So with `preemption` or a `timedelta`, every rank
        must ask at the same steps.

        Example:
            run = tr.Checkpoints("run", every=500)
            assert run.should_save(1000) and not run.should_save(1001)
        """
        step = whole_number("step", step, least=0)
        is_due = isinstance(self._every, int) and step > 0 and step % self._every == 0
        if self._listener or isinstance(self._every, timedelta):
            is_due |= self._vote(step)
        return is_due

    def save(self, step: int, /, **items: Any) -> None:
        """Save `items` as `torchrelay.save` does, and only then delete the checkpoints that are no longer kept.

        Raises:
            TorchrelayError: The folder belongs to another run, or another job is saving there. Nothing was written.
            Preempted: With `preemption`, after a signal, once the checkpoint is on the disk.

        Example:
            tr.Checkpoints("run").save(1000, model=torch.nn.Linear(4, 2), rng=tr.RandomState())
        """
        step = whole_number("step", step, least=0)
        if "step" in items and whole_number("the item 'step'", items["step"], least=0) != step:
            raise UsageError(f"The item 'step' would hide the step, {step}, that resume returns. Rename the item.")
        signal = self._signal_at(step)
        try:
            self.wait()
        except TorchrelayError as error:
            if not signal:
                raise
            warn(f"The checkpoint before this one was not saved. {error}")  # and this is the last chance

        in_background = self._background and not signal
        given, path = step_path(self._given, step), step_path(self._folder, step)
        pending = PendingSave(given, path, series=SERIES, expects_all=self._all_saved_last)
        self._all_saved_last = pending.was_joined
        rotation = _Rotation()
        # Old files are read now, since a worker that forked while another thread had one open would keep it.
        pending.prepare(
            {**items, "step": step}, copies=in_background, on_rank_0=lambda: self._plan(rotation, step, items)
        )

        def finish() -> None:
            pending.finish(lambda: self._committing(rotation, step))

        if in_background:
            self._pending = Background(finish).wait
        else:
            finish()
        self._saved_at = time.monotonic()
        if signal and self._listener:
            self._listener.received = 0
            self._ownership.release()  # The next job may start before this one has gone.
            raise Preempted(128 + signal)

    def wait(self) -> None:
        """Return once the last `save` is on the disk, or raise its failure.

        Example:
            run = tr.Checkpoints("run", background=True)
            run.save(2000, epoch=2)
            run.wait()
        """
        if self._pending:
            try:
                self._pending()
            except Exception:  # but after Ctrl-C the write is still going on
                self._pending = None
                raise
            self._pending = None

    def resume(self, /, *, strict: bool = True, **targets: Any) -> Loaded | None:
        """Load the newest good checkpoint into `targets`, as `torchrelay.load` does.

        A damaged checkpoint is skipped with a warning. If all are damaged, that is an error, not a fresh start.
        In a `torch.distributed` job every rank must make this call, and all load the same checkpoint or none.
        A target that could not be saved is refused now, or, if it is an optimizer, after its first step.

        Returns:
            The checkpoint's other items and its `step`, or None if the folder has no checkpoint.

        Example:
            state = tr.Checkpoints("new-run").resume(model=torch.nn.Linear(4, 2))
            assert state is None
        """
        request = Request.of(targets, strict=strict, resuming=True)
        self.wait()
        if self._listener:
            self._listener.keep_listening()
        call, known = ranks.resuming(self._given), Known()
        with call.together():
            found = call.all_gather(steps(self._folder) if call.rank == 0 else None)[0]
            if not (found and strict):  # What has been saved once can be saved again.
                foresight.check_savable({**request.targets, **request.examples})
        state = None
        if found:
            step, state = load_newest(self._folder, found, request, call, known)
            state["step"] = step
        self._ownership.adopt(known)
        self._all_saved_last = lambda: known.has_every_rank
        self._scores.clear()
        foresight.check_after_first_step(request.targets)
        self._saved_at = time.monotonic()
        return state

    def _vote(self, step: int) -> bool:
        """Whether any rank has had a signal, or finds that it is time."""
        if self._listener:
            self._listener.keep_listening()
        if self._poll is None or self._poll.size == 1:  # A process group may have been made since.
            self._poll = ranks.Call(f"ask whether to save in {str(self._given)!r}", "Call should_save on every rank")
        is_late = (
            isinstance(self._every, timedelta) and time.monotonic() - self._saved_at >= self._every.total_seconds()
        )
        votes = self._poll.all_gather([self._listener.received if self._listener else 0, is_late])
        signal = max(received for received, _ in votes)
        self._agreed = {step: signal} if self._poll.size > 1 else {}
        return bool(signal) or any(late for _, late in votes)

    def _signal_at(self, step: int) -> int:
        """The signal that this save answers, or 0. It is the same on every rank."""
        if self._listener is None:
            return 0
        if step not in self._agreed:
            self._vote(step)
        return self._agreed.pop(step, self._listener.received)

    def _plan(self, rotation: _Rotation, step: int, items: Mapping[str, Any]) -> dict[str, Any]:
        """On rank 0: claim the folder, and note what can go once `step` is saved. Returns the details to record."""
        found = steps(self._folder)
        rotation.is_new, rotation.obsolete = step not in found, self._ownership.admit(step, found)
        earlier = [other for other in found if other < step and other not in rotation.obsolete]
        sound = [other for other in earlier if other not in self._ownership.damaged]
        if self._inherits_best:
            ours = [other for other in found if other in sound or (other == step and not self._overwrite)]
            self._best, self._inherits_best = next(criteria(self._folder, ours), None), False
        rotation.score = _score(self._best.item, items.get(self._best.item)) if self._best else math.nan
        if self._keep is not None:
            fresh = [other for other in earlier if other not in self._scores and is_own(step_path(self._folder, other))]
            self._scores |= (
                scores(self._folder, fresh, self._best.item) if self._best else dict.fromkeys(fresh, math.nan)
            )
            # A damaged checkpoint never takes a good one's place.
            ranked = {other: self._scores[other] for other in sound if other in self._scores}
            kept = list(ranked)[: self._keep - 1]
            kept += self._best.ranking(ranked | {step: rotation.score})[:1] if self._best else []
            rotation.obsolete += [other for other in earlier if other in self._scores and other not in kept]
        return {"step": {"best": list(self._best)}} if self._best else {}

    @contextlib.contextmanager
    def _committing(self, rotation: _Rotation, step: int) -> Iterator[bool]:
        with self._ownership.saving(step):
            yield not rotation.is_new
        self._scores[step] = rotation.score
        for other in rotation.obsolete:
            self._scores.pop(other, None)
            try:
                _fs.remove(step_path(self._folder, other))
            except TorchrelayError as error:
                warn(f"An old checkpoint cannot be deleted. {error}")


def _interval(every: object) -> int | timedelta | None:
    if every is None or (isinstance(every, timedelta) and every > timedelta(0)):
        return every
    with contextlib.suppress(UsageError):
        return whole_number("every", every, least=1)
    raise UsageError(f"every must be a whole number of steps, 1 or more, or a positive timedelta, not {every!r}.")


def _criterion(best: object) -> Criterion | None:
    match best:
        case None:
            return None
        case [str(item), "min" | "max" as mode]:
            return Criterion(item, mode)
    raise UsageError(f"best must name an item and 'min' or 'max', as in ('val_loss', 'min'), not {best!r}.")


def _score(name: str, value: object) -> float:
    """NaN for a save that does not compete."""
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or (isinstance(value, numbers.Real) and not isinstance(value, bool)):
        return math.nan if value is None else float(value)
    raise UsageError(f"{name} decides which checkpoint is the best, so it must be one number, not {value!r:.80}.")
