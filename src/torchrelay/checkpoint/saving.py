"""`save`, and each rank's part in it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchrelay._fs import StrPath, as_path
from torchrelay.checkpoint import dtensor, ranks, sharded_writer
from torchrelay.checkpoint.capture import Snapshot
from torchrelay.checkpoint.items import zero
from torchrelay.formats.native import writer


def save(path: StrPath, /, **items: Any) -> None:
    """Write `items` to one safetensors file, which replaces `path` only once it is complete and on the disk.

    In a `torch.distributed` job, rank 0 writes, and any other rank that calls `save` waits for it. If an item is
    sharded, as under FSDP2, every rank must call it, and each writes its own shards.

    Args:
        path: The file to write. Missing folders are made.
        **items: Objects with a `state_dict`, tensors and plain data, by the names under which to load them.

    Raises:
        UsageError: An item holds something that only pickle could store. Nothing has been written.

    Example:
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        tr.save("state.safetensors", model=model, optimizer=optimizer, epoch=3)
    """
    target = as_path(path)
    pending = PendingSave(target, target, series=target.name)
    pending.prepare(items)
    pending.finish()


class PendingSave:
    """One save, in two parts: `prepare` reads the live objects, and `finish` may run on another thread.

    Ranks pair their calls by `given`, the path as the user spelled it. `series` is as for `atomic_file`.
    """

    def __init__(self, given: Path, path: Path, *, series: str) -> None:
        self._path, self._series = path, series
        self._call = ranks.saving(given)
        self._is_sharded = False

    @property
    def writes(self) -> bool:
        """Whether this rank has more to do in `finish` than to wait."""
        return self._call.rank == 0 or self._is_sharded

    def prepare(
        self,
        items: Mapping[str, Any],
        details: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        copies: bool = False,
        on_rank_0: Callable[[], object] = lambda: None,
    ) -> None:
        """With `copies`, the items may change before `finish`."""
        rank = self._call.rank
        self._is_sharded = dtensor.any_among(items.values())
        with self._call.together() if self._is_sharded else self._call.announcing_failure("saved", zero.TOPIC):
            with zero.consolidated(items, self._call) as at_hand:
                # Every rank takes part, because a state_dict may be a collective call.
                self._snapshot = Snapshot(at_hand, details or {})
            self._is_sharded |= self._snapshot.is_sharded
            if rank == 0:
                on_rank_0()
            for tensor in self._snapshot.tensors.values() if copies else ():
                if sharded_writer.is_written_by(rank, tensor):
                    tensor.copy_to_cpu()

    def finish(self, on_rank_0: Callable[[], object] = lambda: None) -> None:
        """Return once the file is on the disk, and rank 0 has then called `on_rank_0`."""
        call, snapshot = self._call, self._snapshot
        del self._snapshot  # Its copies go as soon as they are written.
        if not self.writes:
            return self.wait_for_rank_0()
        with self._reporting():
            if self._is_sharded:
                sharded_writer.write(call, self._path, snapshot, series=self._series)
            else:
                writer.write(self._path, snapshot.items, snapshot.tensors, series=self._series)
            if call.rank == 0:
                on_rank_0()

    def wait_for_rank_0(self) -> None:
        """All that there is to `finish` on a rank that does not write."""
        self._call.listen("saved")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        with self._call.together() if self._is_sharded else self._call.announcing_failure("saved"):
            yield
        if not self._is_sharded:
            self._call.announce("saved")
