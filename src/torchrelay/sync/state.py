"""The small dict that workers share."""

import json
import os
import sys
from typing import Any, cast

from torchrelay._errors import UsageError
from torchrelay.sync.folder import Folder
from torchrelay.sync.locks import Mutex, Region, held_by_this_thread


class State(Mutex):
    """Locks and reads the dict on entry, and writes it back if the block ends without an exception."""

    def __init__(self, folder: Folder, timeout: float | None) -> None:
        super().__init__(folder.locks, Region.STATE, timeout)
        self.values: dict[str, Any] = {}
        self._folder: Folder | None = folder
        self._entered_with: tuple[int, BaseException | None] | None = None
        self._content = b""

    def __enter__(self) -> dict[str, Any]:  # type: ignore[override]
        try:
            super().__enter__()
            values = cast(State, held_by_this_thread(self.path, self.region)).values
            self._entered_with = os.getpid(), sys.exception()
            return values
        except BaseException:
            self.close()
            raise

    def acquired(self) -> None:
        self._content = cast(Folder, self._folder).read("state") or b"{}"
        self.values = json.loads(self._content)

    def flush(self) -> None:
        # FileIO's __exit__ calls this, and closes the file whatever happens here. An __exit__ of our own could be
        # interrupted before its first line, with the lock still held.
        folder, self._folder = self._folder, None
        entered_with, self._entered_with = self._entered_with, None
        if folder is not None and not self.closed and entered_with == (os.getpid(), sys.exception()):
            _refuse_unusual(self.values, "state")
            content = json.dumps(self.values).encode()
            if content != self._content:
                folder.write("state", content)


def _refuse_unusual(value: Any, where: str) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise UsageError(f"The shared {where} has the key {key!r}, so no change was kept. Use strings as keys.")
            _refuse_unusual(item, f"{where}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _refuse_unusual(item, f"{where}[{index}]")
    elif not isinstance(value, str | int | float | None):
        raise UsageError(
            f"The shared {where} is a {type(value).__name__}, so no change was kept. "
            "Use numbers (a tensor's .item()), strings, None, lists and dicts."
        )
