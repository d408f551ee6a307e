"""What a `load` is going to do, gathered before it does any of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import DamagedFileError, MismatchError, TorchrelayError, UsageError, warn
from torchrelay._text import listed, quoted
from torchrelay._torch.tensors import dtype_name
from torchrelay.checkpoint import compounds, dtensor, memory
from torchrelay.checkpoint.rank_state import RankState
from torchrelay.checkpoint.ranks import Call
from torchrelay.checkpoint.transfer import Transfer
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.native.values import Compound

_LISTED = 20


@dataclass
class Change:
    """A call of a target's own code, which may fail, and how to take it back."""

    target: str
    apply: Callable[[], object]
    undo: Callable[[], object]

    def undo_after(self, _kind: object, cause: BaseException | None, _traceback: object) -> None:
        """An exit handler. A target that will not go back must not hide why the load failed."""
        try:
            self.undo()
        except Exception as error:
            if cause:
                cause.add_note(f"{self.target} may have changed, since it refused its earlier state too: {error}")


class SavedWeight(NamedTuple):
    """What the file says of a parameter, for the optimizers that were saved by position."""

    dtype: torch.dtype
    shape: Shape
    position: int | None  # among its module's weights, if the format keeps their order


@dataclass
class Plan:
    """Each kind of target adds its part. Names have the form `item.name`."""

    contents: Contents
    call: Call
    ranks: RankState
    strict: bool
    resuming: bool  # by `Checkpoints.resume`
    continues: bool  # a run is to go on: this is a resume, or an optimizer is among the targets
    has_ddp: bool  # a module is wrapped in DistributedDataParallel, which has fixed the parameters that it averages
    transfer: Transfer = field(init=False)

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misfits: dict[str, str] = field(default_factory=dict)  # names on both sides that do not fit, and why
    losses: dict[str, str] = field(default_factory=dict)  # values that the target's type harms, and how
    departures: list[str] = field(default_factory=list)  # sentences on why the result would not be what was saved

    trials: list[Change] = field(default_factory=list)  # changes that may add to `missing` and its like
    changes: list[Change] = field(default_factory=list)
    checks: list[Callable[[], object]] = field(default_factory=list)  # of the changed targets, adding `departures`
    finishes: list[Callable[[], object]] = field(default_factory=list)  # last touches, which cannot fail

    weights: dict[int, SavedWeight] = field(default_factory=dict)  # by a live parameter's id
    is_reordered: bool = False  # some module or optimizer has its parameters in another order than when saved
    spare_shapes: set[Shape] = field(default_factory=set)  # of the tensors outside the file's models and optimizers

    def __post_init__(self) -> None:
        self.transfer = Transfer(self.contents, self.call, self.departures)

    def fill(self, name: str, saved: Any, live: Tensor) -> None:
        """Plan to overwrite a tensor."""
        if compounds.is_compound(live) and isinstance(saved, Compound):
            return self._fill_compound(name, self.transfer.value(saved, (name,), live, live), live)
        if not nn.parameter.is_lazy(live) and (problem := dtensor.why_opaque(live)):
            raise UsageError(f"{name} cannot be filled: it is {problem.kind}. {problem.remedy}.")
        if why := misfit(saved, live):
            self.misfits[name] = why
        else:
            self.transfer.into(name, saved, live)

    def _fill_compound(self, name: str, value: Any, live: Tensor) -> None:
        def described(tensor: Tensor) -> str:
            return f"{dtype_name(tensor.dtype)}{[*tensor.shape]} ({tensor.layout})"

        if not isinstance(value, Tensor) or described(value) != described(live):
            found = described(value) if isinstance(value, Tensor) else "another kind of tensor"
            self.misfits[name] = f"{found} in the file, {described(live)} in the target"
        else:
            apply, undo = (partial(compounds.assign, live, each) for each in (value, live.detach().clone()))
            self.changes.append(Change(name, apply, undo))

    def carry_out(self, also_verify: Iterable[LazyTensor] = ()) -> None:
        """All or nothing, on all ranks: what can fail comes first and can be undone, and overwriting comes last."""
        with contextlib.ExitStack() as undo:
            self._apply(self.trials, undo)
            if self.strict and (self.missing or self.unexpected or self.misfits):
                raise self._mismatch()
            self.transfer.read(also_verify)
            self.contents.check_unchanged()
            self.call.all_gather()  # Other ranks may have verified data that this one has read.
            self.losses |= self.transfer.losses(exact=self.continues)
            self._apply(self.changes, undo)
            self._refuse_departures()
            self.call.all_gather()
            self._stream()
            undo.pop_all()
        try:
            self.transfer.overwrite()
        finally:
            for finish in self.finishes:
                finish()

    def discard(self) -> None:
        """The steps refer back to the plan, a cycle that would keep their backups in memory until it was collected."""
        for steps in self.trials, self.changes, self.checks, self.finishes:
            steps.clear()

    def _stream(self) -> None:
        """The one step that changes targets and may fail. An older checkpoint can follow only if it fills them all."""
        if not any(file.is_remote for file in self.contents.files):
            return
        try:
            self.transfer.stream()
            self.contents.check_unchanged()
            self.call.all_gather()
        except TorchrelayError as error:
            if not self.transfer.streams:
                raise
            words = f"{error} The targets' tensors are partly overwritten, so load again before you use them."
            if isinstance(error, DamagedFileError) and not self.strict:
                raise TorchrelayError(words) from error
            error.args = (words,)
            raise

    def _apply(self, changes: list[Change], undo: contextlib.ExitStack) -> None:
        for change in changes:
            undo.push(change.undo_after)
            with self._explained(change.target):
                change.apply()

    def _refuse_departures(self) -> None:
        for check in self.checks:
            check()
        if self.losses:
            self.departures.append(
                f"Some values do not survive the target's type: {_explained_names(self.losses)}. "
                "Build the target with the types that were saved."
            )
        if self.strict and self.departures:
            raise MismatchError(
                "\n".join(
                    [
                        f"{self.contents.path} would not give what was saved, so nothing was changed.",
                        *(f"  {sentence}" for sentence in self.departures),
                        "To go on all the same, pass strict=False.",
                    ]
                )
            )
        for sentence in self.departures:
            warn(f"{self.contents.path}: {sentence}")

    @contextlib.contextmanager
    def _explained(self, target: str) -> Iterator[None]:
        try:
            yield
        except TorchrelayError:
            raise
        except Exception as error:
            raise MismatchError(
                f"{self.contents.path}: {target} refused its saved state ({type(error).__name__}: {error}). "
                "Nothing was changed. Build it as it was when saved, or leave it out."
            ) from error

    def _mismatch(self) -> MismatchError:
        groups = {
            "missing from the file": _few(map(quoted, self.missing)),
            "unexpected in the file": _few(map(quoted, self.unexpected)),
            "misshapen": _explained_names(self.misfits),
        }
        lines = [f"{self.contents.path} does not fit its targets, and nothing was changed."]
        lines += [f"  {title}: {names}" for title, names in groups.items() if names]
        lines.append("Build the targets as they were when saved, or pass strict=False to load what fits.")
        return MismatchError("\n".join(lines))


def misfit(saved: Any, live: Tensor) -> str | None:
    """Why `saved` cannot go into `live`."""
    if not isinstance(saved, LazyTensor):
        return f"a {saved.kind} in the file" if isinstance(saved, Compound) else "not a tensor in the file"
    if not nn.parameter.is_lazy(live) and saved.shape != tuple(live.shape):
        return f"{list(saved.shape)} in the file, {list(live.shape)} in the target"
    dtype = memory.torch_dtype(saved.dtype)
    fractional = dtype.is_floating_point or dtype.is_complex
    if dtype != live.dtype and (saved.dtype.kind == "packed" or (fractional and not torch.can_cast(dtype, live.dtype))):
        return f"{saved.dtype} in the file, {dtype_name(live.dtype)} in the target"
    return None


def _explained_names(reasons: dict[str, str]) -> str:
    return _few(f"{quoted(name)} ({why})" for name, why in reasons.items())


def _few(texts: Iterable[str]) -> str:
    texts = list(texts)
    return ", ".join(texts) if len(texts) <= _LISTED else listed(texts, _LISTED, show=str)
