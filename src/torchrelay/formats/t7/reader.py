"""Opens a `.t7` file, and finds out how it is encoded."""

import contextlib
import io
import mmap
from dataclasses import dataclass
from typing import Any

from torchrelay._errors import FormatError, TorchrelayError
from torchrelay._fs import StrPath, as_location
from torchrelay.formats import foreign, safetensors
from torchrelay.formats.core import compression
from torchrelay.formats.core import storage as stored
from torchrelay.formats.pytorch import archive, legacy
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.decoding import AsciiDecoder, BinaryDecoder, Malformed
from torchrelay.formats.t7.parser import Parser
from torchrelay.formats.t7.sniff import matches

_HELD_BYTES = 32 << 20  # of a file in a store, past which it goes to the temporary folder
_SMALL_FILE = 1 << 18  # is read whole: each mapping holds a file descriptor, and data sets have thousands of files


@dataclass
class Document:
    """A file's value, and how it was encoded."""

    name: str
    size: int  # in bytes, unpacked
    value: Any
    mode: str
    long_size: int
    classes: list[str]


def load(path: StrPath) -> Any:
    """Read the value in a Torch7 file, in any mode and from any machine. No Lua code is run, and PyTorch is not needed.

    Args:
        path: A binary or ascii file, perhaps gzipped.

    Returns:
        A whole number is an int, and a string that is not UTF-8 is bytes. A table is a list if its keys are 1..n, and
        otherwise a dict, as the empty one is; `Key` stands for a key that a dict cannot hold. A tensor is a NumPy array
        whose `base` is its `Storage`. It maps the file: changing it leaves the file alone, but nobody may overwrite the
        file in place while you hold it. An instance of a Lua class is an `Object`, a function is a `Function`, and the
        tds classes have their own. A file with several values, one after another, gives `Several`.

    Raises:
        FormatError: It is not a Torch7 file, or it is damaged (`DamagedFileError`).

    Example:
        torch7.save("data.t7", {"images": np.zeros((10, 28, 28), np.uint8), "classes": ["cat", "dog"]})
        assert torch7.load("data.t7")["images"].shape == (10, 28, 28)
    """
    return load_document(path).value


def load_document(path: StrPath) -> Document:
    with stored.Files() as files:
        file: stored.Bytes = files.open(as_location(path))
        return parse(compression.gunzip(file, files) if _head(file).startswith(b"\x1f\x8b") else file, files)


def parse(file: stored.Bytes, files: stored.Files) -> Document:
    head = _head(file)
    if not matches(head):
        raise _refusal(file.name, head)
    decoder, long_sizes = (BinaryDecoder, (8, 4)) if head[0] <= lua.FUNCTION else (AsciiDecoder, (8,))
    if stored.is_remote(file) and not files.shapes_only:
        file = _fetched(file, files)
    memory = None if stored.is_remote(file) else _memory(file)
    attempts: list[Parser] = []
    readings: list[Document] = []
    # Nothing records the size of a long, or that a class writes two values. A wrong guess fails, or leaves values over.
    for guess_subclasses in (False, True):
        for long_size in long_sizes:
            parser = Parser(decoder(file, _stream(file), memory, long_size), guess_subclasses)
            attempts.append(parser)
            with contextlib.suppress(Malformed):
                value = parser.run()
                readings.append(Document(file.name, file.size, value, decoder.mode, long_size, sorted(parser.classes)))
                if not isinstance(value, lua.Several):
                    return readings[-1]
        if not any(parser.saw_gpu_list for parser in attempts):
            break
    if readings:
        return min(readings, key=lambda reading: len(reading.value))
    raise max(attempts, key=lambda parser: parser.records).error()


def _head(file: stored.Bytes) -> bytes:
    return bytes(stored.read(file, 0, min(file.size, 512)))


def _fetched(file: stored.Bytes, files: stored.Files) -> stored.Bytes:
    """A copy of a file in a store. Lua's tensors become arrays, which need memory or a file to map."""
    if file.size <= _HELD_BYTES:
        return stored.Memory(file.name, stored.read(file, 0, file.size))
    return files.spill(file.name, map(bytes, stored.Storage(file, 0, file.size).chunks(0, file.size)))


def _stream(file: stored.Bytes) -> io.BufferedReader:
    """Records are a few bytes each, and small reads are much faster on a real file than on one written in Python."""
    if not isinstance(file, stored.DiskFile):
        return stored.stream(file)
    raw = io.FileIO(file.handle.fileno(), closefd=False)
    raw.seek(0)
    return io.BufferedReader(raw)


def _memory(file: stored.Bytes) -> mmap.mmap | bytearray:
    on_disk = file.source if isinstance(file, stored.Storage) and not file.start else file
    if isinstance(on_disk, stored.DiskFile) and file.size > _SMALL_FILE:
        with contextlib.suppress(OSError, ValueError):  # some file systems cannot map
            return mmap.mmap(on_disk.handle.fileno(), file.size, access=mmap.ACCESS_COPY)
    return stored.read(file, 0, file.size)


def _refusal(name: str, head: bytes) -> TorchrelayError:
    if not head:
        return stored.truncated(name, "it is empty, and ends at offset 0")
    if head.startswith(b"\x80") or archive.matches(head) or legacy.matches_tar(head) or safetensors.matches(head):
        return FormatError(f"{name} is not a Torch7 file, but looks like PyTorch's. Open it with torchrelay.load.")
    error = foreign.refusal(name, head)
    return type(error)(f"{name} is not a Torch7 file. It{str(error).removeprefix(name)}")
