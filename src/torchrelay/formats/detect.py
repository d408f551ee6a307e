"""Tells files apart by their content, because suffixes lie. To add a format, add a row to `_READERS`."""

from collections.abc import Callable

from torchrelay.formats import foreign, native, safetensors
from torchrelay.formats.core import compression, storage
from torchrelay.formats.core.storage import Bytes, Files
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.pytorch import archive, legacy

HEAD_BYTES = 512
Reader = Callable[[Bytes, Files], Contents]


def read_file(file: Bytes, files: Files) -> Contents:
    head = read_head(file)
    if not head.startswith(b"\x1f\x8b") or safetensors.matches(head):
        return _reader(file.name, head)(file, files)
    reader = _reader(file.name, compression.gunzip_head(file, HEAD_BYTES))
    contents = reader(compression.gunzip(file, files), files)
    contents.format += ", gzipped"
    return contents


def read_head(file: Bytes) -> bytes:
    return bytes(storage.read(file, 0, min(file.size, HEAD_BYTES)))


def _reader(name: str, head: bytes) -> Reader:
    for matches, reader in _READERS:
        if matches(head):
            return reader
    raise foreign.refusal(name, head)


def _read_safetensors(file: Bytes, _: Files) -> Contents:
    contents = safetensors.read(file)
    return native.read(file.name, contents) if native.matches(contents.metadata) else contents


def _is_torch7(head: bytes) -> bool:
    from torchrelay.formats import t7 as torch7

    return not head.startswith(bytes(64)) and torch7.matches(head)  # zeros would pass for Lua's nil


def _read_torch7(file: Bytes, _: Files) -> Contents:
    from torchrelay.formats import t7 as torch7

    return torch7.read(file)


# safetensors starts with a length, which can look like any short magic number, so it goes first. Torch7 has no magic
# number, so it goes last.
_READERS: list[tuple[Callable[[bytes], bool], Reader]] = [
    (safetensors.matches, _read_safetensors),
    (archive.matches, archive.read),
    (legacy.matches, lambda file, _: legacy.read(file)),
    (legacy.matches_tar, lambda file, _: legacy.read_tar(file)),
    (_is_torch7, _read_torch7),
]
