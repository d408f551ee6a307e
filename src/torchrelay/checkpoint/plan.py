"""What a `load` is going to do, gathered before it does any of it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torchrelay._errors import TorchrelayError
from torchrelay.checkpoint.ranks import Call
from torchrelay.checkpoint.transfer import Transfer
from torchrelay.formats.core.tree import Contents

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


@dataclass
class Plan:
    """Each kind of target adds its part. Names have the form `item.name`."""

    contents: Contents
    transfer: Transfer
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misfits: dict[str, str] = field(default_factory=dict)  # names on both sides that do not fit, and why
    trials: list[Change] = field(default_factory=list)  # changes that may add to the three above
    changes: list[Change] = field(default_factory=list)

    def carry_out(self, call: Call, *, strict: bool) -> None:
        """All or nothing: whatever can fail comes first and can be undone, and live tensors are overwritten last."""
        with contextlib.ExitStack() as undo:
            self._apply(self.trials, undo)
            if strict and (self.missing or self.unexpected or self.misfits):
                raise self._mismatch()
            self.transfer.read()
            self.contents.check_unchanged()
            self._apply(self.changes, undo)
            call.all_gather()
            undo.pop_all()
        self.transfer.overwrite()

    def _apply(self, changes: list[Change], undo: contextlib.ExitStack) -> None:
        for change in changes:
            undo.push(change.undo_after)
            with self._explained(change.target):
                change.apply()

    @contextlib.contextmanager
    def _explained(self, target: str) -> Iterator[None]:
        try:
            yield
        except TorchrelayError:
            raise
        except Exception as error:
            raise TorchrelayError(
                f"{self.contents.path}: {target} refused its saved state ({type(error).__name__}: {error}). "
                "Nothing was changed. Build it as it was when saved, or leave it out."
            ) from error

    def _mismatch(self) -> TorchrelayError:
        groups = {
            "missing from the file": [repr(name) for name in self.missing],
            "unexpected in the file": [repr(name) for name in self.unexpected],
            "misshapen": [f"{name!r} ({why})" for name, why in self.misfits.items()],
        }
        lines = [f"{self.contents.path} does not fit its targets, and nothing was changed."]
        for title, names in groups.items():
            if names:
                more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
                lines.append(f"  {title}: {', '.join(names[:_LISTED])}{more}")
        lines.append("Build the targets as they were when saved, or pass strict=False to load what fits.")
        return TorchrelayError("\n".join(lines))
