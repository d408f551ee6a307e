"""`save`."""

import os
from typing import Any

from torchrelay.checkpoint import ranks
from torchrelay.checkpoint.capture import Snapshot
from torchrelay.formats.source import as_path


def save(path: str | os.PathLike[str], /, **items: Any) -> None:
    """Write `items` to one safetensors file, which replaces `path` only once it is complete and on the disk.

    An item is an object with a `state_dict`, a tensor, or plain data. Anything else is refused before a byte is
    written. In a `torch.distributed` job, rank 0 writes, and any other rank that calls `save` waits for it.

    Example:
        tr.save("state.safetensors", model=model, optimizer=optimizer, epoch=3)
    """
    target = as_path(path)
    errand = ranks.saving(target)
    with errand.reporting_failure():
        # Every rank takes part, because a state_dict may be a collective call.
        snapshot = Snapshot(items)
        if errand.is_ours:
            snapshot.write(target)
    if errand.is_ours:
        errand.report()
    else:
        errand.result()
