"""Tells files apart by their content, because suffixes lie. To add a format, add a row to `_READERS`."""

from collections.abc import Callable

from torchrelay._errors import FormatError
from torchrelay.formats import arrays, bundles, foreign, native, safetensors, t7
from torchrelay.formats.core import archives, compression, storage
from torchrelay.formats.core.archives import Archive
from torchrelay.formats.core.storage import Bytes, Files
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.pytorch import archive as saved
from torchrelay.formats.pytorch import legacy, programs

HEAD_BYTES = 512
_ARCHIVE_DEPTH = 3  # a tar archive, a program inside it, and that program's pickled weights
Reader = Callable[[Bytes, Files], Contents]


def read_file(file: Bytes, files: Files) -> Contents:
    head = read_head(file)
    if not head.startswith(compression.GZIP_MAGIC) or safetensors.matches(head):
        return _reader(file.name, head)(file, files)
    reader = _reader(file.name, compression.gunzip_head(file, HEAD_BYTES))
    contents = reader(compression.gunzip(file, files), files)
    contents.format += ", gzipped"
    return contents


def read_head(file: Bytes) -> bytes:
    return bytes(storage.read(file, 0, min(file.size, HEAD_BYTES)))


def read_archive(archive: Archive, kind: str, files: Files) -> Contents:
    """What an archive is shows in the names of its members. `kind` is "zip", "tar" or "unpacked"."""

    def read_member(member: Bytes) -> Contents:
        if files.depth >= _ARCHIVE_DEPTH:
            raise FormatError(f"{archive.name} is past the limit of {_ARCHIVE_DEPTH} nested archives. Unpack it.")
        files.depth += 1
        try:
            return read_file(member, files)
        finally:
            files.depth -= 1

    folders = {member.rpartition("/")[2]: member for member in sorted(archive.sizes, key=len, reverse=True)}
    if "extern_modules" in folders:
        raise foreign.refused(
            archive.name, "a torch.package archive", "Load it with PackageImporter, and save its state_dict"
        )
    if leaf := next(filter(programs.is_export, folders), None):
        return programs.read_export(archive.inside(folders[leaf].removesuffix(leaf)), read_member)
    if saved.PICKLE in folders:
        inner = archive.inside(folders[saved.PICKLE].removesuffix(saved.PICKLE))
        if "constants.pkl" in inner:
            return programs.read_script(inner, files)
        # Among other files, a data.pkl with none of torch's records beside it is someone's own.
        if len(folders) == 1 or any(
            name in ("version", "byteorder") or name.startswith("data/") for name in inner.sizes
        ):
            return saved.read(inner, files)
    if kind == "tar" and legacy.is_tar_layout(archive):
        return legacy.read_tar(archive, files)
    if kind == "zip" and arrays.is_npz(archive):
        return arrays.read_npz(archive)
    return bundles.read(archive, kind, read_member)


def _reader(name: str, head: bytes) -> Reader:
    for matches, reader in _READERS:
        if matches(head):
            return reader
    raise foreign.refusal(name, head)


def _read_safetensors(file: Bytes, files: Files) -> Contents:
    contents = safetensors.read(file)
    return native.read(file, contents, files) if native.matches(contents.metadata) else contents


def _read_zip(file: Bytes, files: Files) -> Contents:
    return read_archive(archives.open_zip(file, files), "zip", files)


def _read_tar(file: Bytes, files: Files) -> Contents:
    return read_archive(archives.open_tar(file), "tar", files)


def _is_torch7(head: bytes) -> bool:
    return not head.startswith(bytes(64)) and t7.matches(head)  # zeros would pass for Lua's nil


# safetensors starts with a length, which can look like any short magic number, so it goes first. Torch7 has no magic
# number, so it goes last.
_READERS: list[tuple[Callable[[bytes], bool], Reader]] = [
    (safetensors.matches, _read_safetensors),
    (saved.matches, _read_zip),
    (legacy.matches, legacy.read),
    (legacy.matches_tar, _read_tar),
    (legacy.matches_pickle, legacy.read_pickle),
    (_is_torch7, t7.read),
]
