"""Zip archives, tar archives and folders, alike as named storages. No member is ever written out under its name."""

import functools
import struct
import zipfile
from collections.abc import Callable, Mapping

from torchrelay._errors import FormatError, TorchrelayError
from torchrelay._fs import Location, files_under
from torchrelay._fs.ranges import Span
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.compression import Crc32, Unpacked, decompressed
from torchrelay.formats.core.storage import Bytes, Checksum, Files, Storage, damaged, truncated

LOCAL_HEADER = struct.Struct("<4s22xHH")
ZIP_MAGIC = b"PK\x03\x04"
_TAIL_BYTES = 4 << 10  # zipfile reads a file's end backwards, in several steps
_PADDING_BYTES = 128  # the most that a header usually holds after the member's name
_DESCRIPTION_FLOOR = 16 << 20  # a pickle grows again in memory, so it may expand less than tensors may


class Archive:
    """Members by name. `opened` records the ones that a reader took, so that the others can be reported."""

    def __init__(self, name: str, size: int, sizes: Mapping[str, int], locate: Callable[[str], Storage]) -> None:
        self.name, self.size, self.sizes, self._locate = name, size, sizes, locate
        self.opened: dict[str, Storage] = {}

    def __contains__(self, member: str) -> bool:
        return member in self.sizes

    def open(self, member: str) -> Storage:
        if member not in self.sizes:
            raise damaged(self.name, f"its member {member!r:.200} is missing")
        if member not in self.opened:
            self.opened[member] = self._locate(member)
        return self.opened[member]

    def description(self, member: str) -> Storage:
        """A member that will be parsed whole, with its checksum verified."""
        data = self.open(member)
        limits.check_expansion(self.name, self.size, data.size, floor=_DESCRIPTION_FLOOR)
        data.label = member
        data.verify()
        return data

    def text(self, member: str) -> str:
        data = self.description(member)
        return storage.read(data, 0, min(data.size, limits.HEADER_BYTES)).decode(errors="replace")

    def inside(self, folder: str) -> "Archive":
        """The members whose names start with `folder`, under the rest of their names."""
        sizes = {name.removeprefix(folder): size for name, size in self.sizes.items() if name.startswith(folder)}
        return Archive(self.name, self.size, sizes, lambda member: self.open(folder + member))

    def unopened(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes.items() if name not in self.opened}


class _Unlocated(Storage):
    """A zip member in a store. Its header costs a request, and so waits until the data behind it is wanted."""

    __slots__ = ("_member", "_start")
    _start: int | None

    def __init__(self, file: Bytes, member: zipfile.ZipInfo, checksum: Checksum | None) -> None:
        super().__init__(file, member.header_offset, member.file_size, checksum=checksum)
        self._member = member

    @property
    def start(self) -> int:
        if self._start is None:
            self._start = Storage(self.source, _data_start(self.source, self._member), self.size).start
        return self._start

    @start.setter
    def start(self, _: int) -> None:
        self._start = None

    def spans(self, start: int, size: int) -> list[Span]:
        if self._start is not None or size != self.size:
            return super().spans(start, size)
        header = LOCAL_HEADER.size + len(self._member.filename) + _PADDING_BYTES
        return Storage(self.source, 0, self.source.size).spans(self._member.header_offset, header + size)


def open_zip(file: Bytes, files: Files) -> Archive:
    tail = min(file.size, _TAIL_BYTES)
    Storage(file, file.size - tail, tail).expect(0, tail)
    try:
        archive = zipfile.ZipFile(storage.stream(file))
    except TorchrelayError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error) as error:
        if "not a zip file" in str(error):
            raise truncated(file.name, "the zip archive has no end, as after an interrupted save or copy") from None
        raise damaged(file.name, f"its zip directory is corrupt ({error})") from None
    members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
    if len(members) < len(archive.infolist()):
        raise damaged(file.name, "two of its members have one name")
    sizes = {name: member.file_size for name, member in members.items() if not name.endswith("/")}
    limits.check_expansion(file.name, file.size, sum(sizes.values()))
    return Archive(file.name, file.size, sizes, lambda name: _zip_member(file, archive, members[name], files))


def _data_start(file: Bytes, member: zipfile.ZipInfo) -> int:
    """Only the local header knows the padding that aligns the data."""
    signature, name_size, extra_size = LOCAL_HEADER.unpack(storage.read(file, member.header_offset, LOCAL_HEADER.size))
    if signature != ZIP_MAGIC:
        raise damaged(file.name, f"its member {member.filename!r:.200} is not where the directory says")
    return member.header_offset + LOCAL_HEADER.size + name_size + extra_size


def _zip_member(file: Bytes, archive: zipfile.ZipFile, member: zipfile.ZipInfo, files: Files) -> Storage:
    start = None if storage.is_remote(file) else _data_start(file, member)
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FormatError(
            f"{file.name} is encrypted, or compressed by a method other than deflate. Unpack it, and zip it again."
        )
    checksum = Checksum(Crc32, member.CRC) if member.CRC else None  # torch writes 0 when told to skip checksums
    if member.compress_type == zipfile.ZIP_STORED:
        if start is None:
            return _Unlocated(file, member, checksum)
        return Storage(file, start, member.file_size, checksum=checksum)
    chunks = functools.partial(decompressed, file.name, lambda: archive.open(member))
    return Storage(Unpacked(file.name, member.file_size, files, chunks), 0, member.file_size, checksum=checksum)


def open_tar(file: Bytes) -> Archive:
    """Regular files only: links are not followed."""
    import tarfile

    members: dict[str, Storage] = {}
    try:
        with tarfile.open(fileobj=storage.stream(Storage(file, 0, file.size)), mode="r:") as archive:
            for count, member in enumerate(archive):
                if count >= limits.TAR_MEMBERS or member.issparse():
                    raise FormatError(
                        f"{file.name} has sparse members, or more than {limits.TAR_MEMBERS:,}. Unpack it, and name "
                        "the checkpoint inside."
                    )
                if member.isfile():
                    members[member.name.removeprefix("./")] = Storage(file, member.offset_data, member.size)
    except TorchrelayError:
        raise
    except (tarfile.TarError, MemoryError, OSError, OverflowError, RecursionError, ValueError) as error:
        raise truncated(file.name, f"its tar archive cannot be followed ({error})") from None
    return Archive(file.name, file.size, {name: data.size for name, data in members.items()}, members.__getitem__)


def open_folder(folder: Location, files: Files) -> Archive:
    """An archive that its owner has unpacked."""
    paths = files_under(folder)
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    return Archive(
        str(folder), sum(sizes.values()), sizes, lambda name: Storage(files.open(paths[name]), 0, sizes[name])
    )
