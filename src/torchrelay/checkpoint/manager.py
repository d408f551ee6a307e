"""`Checkpoints`: a folder of the newest few."""

import contextlib
import operator
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torchrelay._errors import DamagedFileError, TorchrelayError, UsageError
from torchrelay._job import rank_and_size
from torchrelay.checkpoint import ranks
from torchrelay.checkpoint.background import Background
from torchrelay.checkpoint.capture import Snapshot
from torchrelay.checkpoint.loading import Loaded, check_targets, restore
from torchrelay.formats.native.folder import is_own, step_path, steps
from torchrelay.formats.native.reader import open_checkpoint
from torchrelay.formats.source import as_path


class Checkpoints:
    """The newest `keep` checkpoints of a run, in `folder`; all of them if `keep` is None.

    With `background=True`, `save` returns once it has copied the state, and a failure to write it is raised by the
    next call, or ends the process with status 1.

    Example:
        run = tr.Checkpoints("run")
        state = run.resume(model=model, optimizer=optimizer)
        for epoch in range(state["step"] if state else 0, 10):
            train(model, optimizer)
            run.save(epoch + 1, model=model, optimizer=optimizer)
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int | None = 3, background: bool = False) -> None:
        self._given = as_path(folder)  # which ranks agree on, even if they work in different directories
        self._folder = self._given.absolute()
        self._keep = None if keep is None else _whole_number("keep", keep, least=1)
        self._background = background
        self._pending: Callable[[], object] | None = None
        self._damaged: set[int] = set()

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._given)!r}, keep={self._keep}, background={self._background})"

    def save(self, step: int, /, **items: Any) -> None:
        """Save `items` as `torchrelay.save` does, and only then delete the checkpoints that are too old.

        Example:
            run.save(1000, model=model, optimizer=optimizer, rng=tr.RandomState())
        """
        step = _whole_number("step", step, least=0)
        if "step" in items and _whole_number("the item 'step'", items["step"], least=0) != step:
            raise UsageError(f"The item 'step' would hide the step, {step}, that resume returns. Rename the item.")
        self.wait()
        errand = ranks.saving(step_path(self._given, step))
        with errand.reporting_failure():
            snapshot = Snapshot({**items, "step": step})
            if errand.is_ours:
                self._warn_of_later(step)
                if self._background:
                    snapshot.detach()

        def write() -> None:
            with errand.reporting_failure():
                snapshot.write(step_path(self._folder, step))
                self._rotate(step)
            errand.report()

        if self._background:
            self._pending = Background(write).wait if errand.is_ours else errand.result
        elif errand.is_ours:
            write()
        else:
            errand.result()

    def wait(self) -> None:
        """Return once the last `save` is on the disk, or raise its failure.

        Example:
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
        """Load the newest good checkpoint as `torchrelay.load` does. Returns its other items and `step`, or None.

        A damaged checkpoint is passed over with a warning. If all are damaged, that is an error, not a fresh start.
        In a `torch.distributed` job every rank must make this call, and all load what rank 0 has chosen.

        Example:
            state = run.resume(model=model, optimizer=optimizer)
        """
        check_targets(targets)
        self.wait()
        errand = ranks.resuming(self._given)
        if errand.is_ours:
            with errand.reporting_failure():
                state, checksum = self._newest_good(targets, strict)
            errand.report(state and {"step": state["step"], "checksum": checksum})
            errand.hear_from_all()
        else:
            chosen = errand.result()
            with errand.reporting_failure():
                state = self._follow(chosen["step"], chosen["checksum"], targets, strict) if chosen else None
            errand.report()
        return state

    def _newest_good(self, targets: Mapping[str, Any], strict: bool) -> tuple[Loaded | None, str]:
        found = steps(self._folder)
        for step in found:
            try:
                return self._load(step, targets, strict)
            except DamagedFileError as error:
                self._damaged.add(step)
                warnings.warn(f"Passing over the checkpoint of step {step}: {error}", stacklevel=3)
        if found:
            raise DamagedFileError(
                f"Every checkpoint in {self._folder} is damaged. Restore one, or move them away to start afresh."
            )
        return None, ""

    def _follow(self, step: int, checksum: str, targets: Mapping[str, Any], strict: bool) -> Loaded:
        """Load what rank 0 has loaded, or nothing at all."""
        try:
            return self._load(step, targets, strict, checksum)[0]
        except TorchrelayError as error:
            raise TorchrelayError(
                f"Rank 0 resumed from step {step}, but rank {rank_and_size()[0]} cannot: {error}\n"
                f"Every node must see the same {self._folder}: use a shared file system, or copy the checkpoint."
            ) from None

    def _load(self, step: int, targets: Mapping[str, Any], strict: bool, checksum: str = "") -> tuple[Loaded, str]:
        with open_checkpoint(step_path(self._folder, step)) as contents:
            if checksum and contents.checksum != checksum:
                raise TorchrelayError(f"{contents.path} holds another state than rank 0's file of that name.")
            state = restore(contents, targets, strict=strict)
        state["step"] = step
        return state, contents.checksum

    def _warn_of_later(self, step: int) -> None:
        if later := [other for other in steps(self._folder) if other > step and other not in self._damaged]:
            warnings.warn(
                f"{self._folder} has a later checkpoint, of step {later[0]}, which resume will prefer to those being "
                "saved now. Resume from it, or use another folder.",
                stacklevel=3,
            )

    def _rotate(self, step: int) -> None:
        """Later steps are not ours to judge, and a damaged checkpoint must not take a good one's place."""
        self._damaged.discard(step)
        if self._keep is None:
            return
        own = [other for other in steps(self._folder) if other <= step and is_own(step_path(self._folder, other))]
        kept = [other for other in own if other not in self._damaged][: self._keep]
        for other in set(own).difference(kept):
            try:
                step_path(self._folder, other).unlink(missing_ok=True)
            except OSError as error:
                warnings.warn(f"An old checkpoint cannot be deleted: {error}. Delete it yourself.", stacklevel=1)


def _whole_number(name: str, value: Any, *, least: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
