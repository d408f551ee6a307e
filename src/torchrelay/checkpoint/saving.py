"""`save`, and each rank's part in it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchrelay._paths import StrPath, as_path
from torchrelay.checkpoint import ranks
from torchrelay.checkpoint.capture import Snapshot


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
    with pending.preparing(items, {}, copies=False):
        pass
    pending.finish()


class PendingSave:
    """One save, in two parts: `preparing` reads the live objects, and `finish` may run on another thread.

    Ranks pair their calls by `given`, the path as the user spelled it. `series` is as for `atomic_file`.
    """

    def __init__(self, given: Path, path: Path, *, series: str) -> None:
        self._path, self._series = path, series
        self._call = ranks.saving(given)
        self.is_leader = self.writes = self._call.rank == 0

    @contextlib.contextmanager
    def preparing(
        self, items: Mapping[str, Any], details: Mapping[str, Mapping[str, Any]], *, copies: bool
    ) -> Iterator[None]:
        """With `copies`, the items may change before `finish`. An error in the block fails the save on all ranks."""
        with self._call.announcing_failure("saved"):
            # Every rank takes part, because a state_dict may be a collective call.
            self._snapshot = Snapshot(items, details)
            yield
            if copies and self.writes:
                self._snapshot.detach()

    def finish(self, then: Callable[[], None] = lambda: None) -> None:
        """Return once the file is on the disk, and rank 0 has called `then`."""
        if not self.is_leader:
            self._call.listen("saved")
            return
        with self._call.announcing_failure("saved"):
            self._snapshot.write(self._path)
            then()
        self._call.announce("saved")
