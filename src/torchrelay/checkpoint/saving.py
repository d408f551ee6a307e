"""`save`, and each rank's part in it.

Rank 0 writes the main file, and writes it last, so that it commits the parts that the other ranks have written. It may
also be the only rank that saves. So it waits for the others only if one of them has come in time, and ranks that come
later add their parts to the finished checkpoint.
"""

import contextlib
import glob
import io
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from torchrelay import _fs
from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._fs import Location, StrPath, Url, as_location
from torchrelay._torch import aborts
from torchrelay.checkpoint import dtensor, members, own_part, ranks
from torchrelay.checkpoint.capture import Snapshot
from torchrelay.checkpoint.items import zero
from torchrelay.checkpoint.own_part import OwnPart, Summary
from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import Shape
from torchrelay.formats.native import parts
from torchrelay.formats.native.reader import open_checkpoint
from torchrelay.formats.native.writer import Outline
from torchrelay.formats.safetensors import Streamed
from torchrelay.weights.progress import progress_bar

_INNER_BYTES = 1 << 20  # A smaller part, such as a rank's generators, goes to rank 0 and into the main file.
_SUMMARY, _SAVED = "summary", "saved"


def save(path: StrPath, /, **items: Any) -> None:
    """Write `items` to a safetensors file, which replaces `path` only once it is complete and durable.

    In a `torch.distributed` job, call it on every rank, so that what differs between them is saved too. If no item is
    sharded, rank 0 may also call it alone. Each rank writes its shards to a `.part` file beside `path`.

    Args:
        path: The file to write, or its URL in a bucket. Missing folders are made.
        **items: Objects with a `state_dict`, tensors and plain data, by the names under which to load them.

    Raises:
        UsageError: An item holds something that only pickle could store. Nothing has been written.

    Example:
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        tr.save("state.safetensors", model=model, optimizer=optimizer, epoch=3)
    """
    target = as_location(path)
    pending = PendingSave(target, target, series=glob.escape(target.name))
    pending.prepare(items)
    pending.finish()


class _Inner(NamedTuple):
    """A part, as a tensor of the main file."""

    data: bytes
    dtype: DType = DTYPES["uint8"]

    @property
    def shape(self) -> Shape:
        return (len(self.data),)

    def chunks(self) -> Iterator[memoryview]:
        yield memoryview(self.data)


class PendingSave:
    """One save, in two steps: `prepare` reads the live objects, and `finish` may run on another thread.

    Ranks pair their calls by `given`, the path as the user spelled it. `series` is as for `atomic_file`. On rank 0,
    `expects_all` says that every rank saved the run's last checkpoint, so that this one is not whole without them.
    """

    def __init__(
        self, given: Location, path: Location, *, series: str, expects_all: Callable[[], bool] = lambda: False
    ) -> None:
        self._path, self._series, self._expects_all = path, series, expects_all
        self._call = ranks.saving(given)
        self.was_joined = self._call.was_joined
        self._is_joined = self._call.join()  # On rank 0, this is settled in `finish`.
        self._shows_progress = isinstance(path, Url) and self._call.rank == 0

    def prepare(
        self,
        items: Mapping[str, Any],
        *,
        copies: bool = False,
        on_rank_0: Callable[[], Mapping[str, Mapping[str, Any]]] = dict,
    ) -> None:
        """With `copies`, the items may change before `finish`. `on_rank_0` may refuse, or give details to record."""
        call, (items, places) = self._call, members.spread(items)
        details = {name: {"member": [*place]} for name, place in places.items()}
        is_sharded = dtensor.any_among(items.values())
        with call.together() if is_sharded else call.reporting_failure(_SUMMARY, _SAVED, zero.TOPIC):
            aborts.refuse_spoilt_weights(waits=True)
            with zero.consolidated(items, call) as at_hand:
                # Every rank takes part, because a state_dict may be a collective call.
                self._snapshot = snapshot = Snapshot(at_hand, details)
            recorded = on_rank_0() if call.rank == 0 else {}
        with call.reporting_failure(_SUMMARY, _SAVED):
            self._summary = Summary({}, [], {})
            if call.rank == 0:
                if call.size > 1:
                    self._summary = own_part.summary_of(snapshot)
                    _fs.clear_abandoned(self._path.parent, f"{self._series}.*.part")
                self._token = os.urandom(8).hex()
                call.announce(_SUMMARY, [self._token, self._summary])
            else:
                self._token, summary = call.listen(_SUMMARY)
                self._summary = Summary(*summary)
            # With one rank, a sharded tensor is whole.
            self._whole = {
                n: t for n, t in snapshot.tensors.items() if not call.rank and n not in self._summary.sharded
            }
            self._own = OwnPart(call.rank, snapshot, self._summary) if call.size > 1 else None
            for tensor in (self._whole | (self._own.tensors if self._own else {})).values() if copies else ():
                tensor.copy_to_cpu()
        for name, more in recorded.items():  # only now, so that they are no difference between the ranks
            snapshot.items[name]["details"]["dict"] += map(list, more.items())
        self._shows_progress &= not copies

    def finish(self, committing: Callable[[], contextlib.AbstractContextManager[bool]] | None = None) -> None:
        """Return once the checkpoint is durable.

        On rank 0, `committing` surrounds the writing of the main file, and says whether that may replace another.
        """
        try:
            if self._call.rank:
                self._contribute()
            else:
                with self._call.reporting_failure(_SAVED):
                    self._lead(committing or (lambda: contextlib.nullcontext(True)))
                self._call.announce(_SAVED)
        finally:
            del self._snapshot, self._whole, self._own  # Their copies go as soon as they are written.

    def _lead(self, committing: Callable[[], contextlib.AbstractContextManager[bool]]) -> None:
        manifest: dict[str, Any] = {"items": self._snapshot.items}
        tensors: dict[str, Streamed] = dict(self._whole)
        try:
            if self._own:
                self._gather(self._own, manifest, tensors)
            with committing() as replaces:
                self._write(self._path, Outline(manifest, tensors), force=replaces, series=self._series)
        finally:
            parts.sweep(self._path, lambda name: fnmatchcase(name, self._series))

    def _gather(self, own: OwnPart, manifest: dict[str, Any], tensors: dict[str, Streamed]) -> None:
        """Add the other ranks' parts to the main file's contents, once they are all durable."""
        call, sharded = self._call, self._summary.sharded
        job = manifest["job"] = {"size": call.size, "name": self._path.name, "token": self._token, "parts": None}
        if not (sharded or call.is_joined()):
            job["expects_parts"] = self._expects_all()
            return
        try:
            reports = [(own.report | {"size": self._write_part(own) if sharded else 0}, b"")]
        finally:  # Even after a failure: what they write can be cleared only when they have finished.
            others = call.collect(forgets=_SUMMARY)
        reports += others
        own_part.check_shards(self._summary, [report for report, _ in reports])
        written = {self._part_path(rank).name: report["size"] for rank, (report, _) in enumerate(reports)}
        found = _fs.listing(self._path.parent) if any(written.values()) else {}
        if unseen := [
            name for name, size in written.items() if size and (name not in found or found[name].st_size != size)
        ]:
            raise MismatchError(
                f"Rank 0 cannot see {unseen[0]}, which another rank wrote to {self._path.parent}. Every rank must save "
                "to the same folder: use a shared file system, or a bucket."
            )
        job["parts"] = [rank for rank, (report, data) in enumerate(reports) if report["size"] or data]
        tensors |= {parts.inner_name(rank): _Inner(data) for rank, (_, data) in enumerate(reports) if data}
        if sharded:
            manifest["sharded"] = {
                name: {"dtype": dtype, "shape": shape} for name, (dtype, shape, _) in sharded.items()
            }

    def _contribute(self) -> None:
        call, own = self._call, self._own
        assert own
        if not (self._is_joined or self._summary.sharded):
            call.listen(_SAVED)
            try:
                self._write_part(own)  # even if it is empty, which says that this rank has nothing of its own
            except TorchrelayError:
                if (start := parts.opening(self._path)) is None or start.token == self._token:
                    raise  # Otherwise rank 0 has already saved again.
            return
        try:
            with call.reporting_failure():
                size, inner = 0, io.BytesIO()
                if not own.is_empty:
                    if self._summary.sharded or (outline := own.outline(self._token)).size > _INNER_BYTES:
                        size = self._write_part(own)
                    else:
                        outline.write(inner)
                call.send(own.report | {"size": size}, inner.getvalue())
        except TorchrelayError:
            with contextlib.suppress(TorchrelayError):  # The launcher would end rank 0 before it had cleared up.
                call.listen(_SAVED)
            raise
        call.listen(_SAVED)

    def _part_path(self, rank: int) -> Location:
        return self._path.with_name(parts.part_name(self._path.name, self._token, rank))

    def _write_part(self, own: OwnPart) -> int:
        path, outline = self._part_path(self._call.rank), own.outline(self._token)
        self._write(path, outline, force=True, series=parts.part_name(self._series, "*", self._call.rank))
        if isinstance(path, Path) and isinstance(self._path, Path):
            with contextlib.suppress(OSError):  # A private checkpoint has private parts.
                shutil.copymode(self._path, path)
        return outline.size

    def _write(self, path: Location, outline: Outline, *, force: bool, series: str) -> None:
        try:
            with (
                progress_bar("Saving", outline.size, wanted=self._shows_progress) as advance,
                _fs.atomic_file(path, size=outline.size, force=force, series=series) as out,
            ):
                outline.write(out, advance)
        except _fs.AlreadyExistsError:
            with Files() as files:  # A request whose answer was lost is sent again, and then meets its own result.
                if not isinstance(path, Url) or open_checkpoint(path, files).checksum != outline.checksum:
                    raise
