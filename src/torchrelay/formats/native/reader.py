"""Checks a checkpoint's headers against their checksums, and rebuilds its items around lazy tensors."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import xxhash

from torchrelay import _fs
from torchrelay._errors import DamagedFileError, FormatError, TorchrelayError
from torchrelay._fs import Location
from torchrelay._text import quoted
from torchrelay.formats import safetensors
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import Bytes, File, Files, damaged
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.native.checksums import CheckedTensor
from torchrelay.formats.native.parts import inner_name, part_name
from torchrelay.formats.native.schema import CHECKSUM_KEY, MANIFEST_KEY, VERSION, VERSION_KEY, Item, Kind, stored_form
from torchrelay.formats.native.values import decode


class _Stored(NamedTuple):
    """One file: the main one, or a rank's part."""

    subject: str
    manifest: dict[str, Any]
    tensors: dict[str, CheckedTensor]
    checksum: str


class Job:
    """The ranks that saved a checkpoint, and what each had of its own. A part is opened when it is first needed."""

    def __init__(self, main: _Stored, file: Bytes, files: Files) -> None:
        self._main, self._file, self._files = main, file, files
        self._record = main.manifest.get("job", {"size": 1, "parts": []})
        self.size: int = self._record["size"]
        if type(self.size) is not int or not 0 < self.size <= 1 << 20:
            raise ValueError("it has an impossible number of ranks")
        self.expects_parts = self._record.get("expects_parts") is True
        self._parts: dict[int, _Stored] = {}
        self.tensors: dict[str, LazyTensor] = dict(main.tensors)  # as rank 0 had them
        if sharded := main.manifest.get("sharded"):
            tiles: dict[str, list[Any]] = {name: [] for name in sharded}
            for part in self._opened(self._record["parts"]):
                for name, corner in part.manifest["corners"].items():
                    tiles[name].append((corner, part.tensors[name]))
            for name, entry in sharded.items():
                subject = f"tensor {quoted(name)} of {main.subject}"
                self.tensors[name] = TiledTensor(subject, DTYPES[entry["dtype"]], entry["shape"], tiles[name])

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether every rank's state is there. It is not if rank 0 saved alone."""
        if self._record["parts"] is not None or not isinstance(self._file, File):
            return self._record["parts"] is not None
        # Rank 0 did not wait, and the others may have come later.
        with self._checked():
            names = _fs.listing(self._file.path.parent)
            return all(self._path(rank).name in names for rank in range(1, self.size))

    def own_items(self, ranks: Sequence[int], *, plain: bool = False) -> dict[int, dict[str, Item]]:
        """For each of `ranks`, the items in which it differed from rank 0. `plain` is as for `decode`."""
        with self._checked():
            listed = self._record["parts"]
            stored = set(listed if listed is not None else range(1, self.size) if self.is_complete else ())
            ranks = [rank for rank in ranks if rank in stored]
            parts = dict(zip(ranks, self._opened(ranks), strict=True))
            return {rank: self._items(part, plain) for rank, part in parts.items() if part.manifest["items"]}

    def shared_items(self, *, plain: bool = False) -> dict[str, Item]:
        """Rank 0's items, which are also those of any rank that has none of its own by that name."""
        return self._items(self._main, plain)

    def _items(self, stored: _Stored, plain: bool) -> dict[str, Item]:
        corners = stored.manifest.get("corners", ())
        tensors = self.tensors | {name: tensor for name, tensor in stored.tensors.items() if name not in corners}
        return {name: _item(entry, tensors, plain) for name, entry in stored.manifest["items"].items()}

    def _opened(self, ranks: Sequence[int]) -> list[_Stored]:
        wanted = [rank for rank in ranks if rank not in self._parts]
        with contextlib.suppress(TorchrelayError):  # `_part` says what is wrong.
            self._files.open_all([self._path(rank) for rank in wanted if inner_name(rank) not in self._main.tensors])
        self._parts |= {rank: self._part(rank) for rank in wanted}
        return [self._parts[rank] for rank in ranks]

    def _part(self, rank: int) -> _Stored:
        source: Bytes
        if inner := self._main.tensors.get(inner_name(rank)):
            source = inner.storage
            source.name = f"{self._main.subject} (the part of rank {rank})"
        else:
            try:
                source = self._files.open(self._path(rank))
            except TorchrelayError:
                if self._path(rank).exists():
                    raise
                raise DamagedFileError(
                    f"{self._main.subject} is incomplete: {quoted(self._path(rank).name)}, which rank {rank} wrote, "
                    "is not beside it. Copy the checkpoint together with its .part files."
                ) from None
        part = _stored(source.name, safetensors.read(source))
        if part.manifest.get("part") != {"token": self._record["token"], "rank": rank}:
            raise damaged(source.name, f"it is not rank {rank}'s part of {self._main.subject}")
        return part

    def _path(self, rank: int) -> Location:
        if not isinstance(self._file, File) or self._file.path not in self._files.opened:
            raise FormatError(f"{self._main.subject} needs the .part files that were saved beside it. Unpack them all.")
        name = part_name(self._record["name"], self._record["token"], rank)
        if re.search(r"[/\0]", name):
            raise ValueError("it names a part in another folder")
        return self._file.path.with_name(name)

    def _checked(self) -> contextlib.AbstractContextManager[None]:
        return _valid(self._main.subject)


@dataclass(eq=False)
class Checkpoint(Contents):
    """The contents of one of our files, as rank 0 had them. `tree` has each item's state as plain data, by name."""

    items: dict[str, Item] = field(default_factory=dict)
    checksum: str = ""  # of the manifest, which has those of the tensors, so that it stands for the whole state
    job: Job = field(kw_only=True)

    @property
    def tensors(self) -> Mapping[str, LazyTensor]:
        return self.job.tensors


def matches(metadata: Mapping[str, str]) -> bool:
    """Whether a safetensors file is ours. Any one key will do, so that damage to another cannot turn the checks off."""
    return any(key in metadata for key in (VERSION_KEY, MANIFEST_KEY, CHECKSUM_KEY))


def open_checkpoint(path: Location, files: Files) -> Checkpoint:
    """Open a file that should be ours, so that anything else counts as damage."""
    before = set(files.opened) - {path}
    file = files.open(path)
    contents = read(file, safetensors.read(file), files)
    contents.path, contents.files = path, [files.opened[each] for each in sorted(files.opened.keys() - before, key=str)]
    return contents


def read(file: Bytes, container: Contents, files: Files) -> Checkpoint:
    """Interpret what the safetensors reader found in `file`."""
    with collector_paused():
        main = _stored(file.name, container)
        if "part" in main.manifest:
            raise FormatError(
                f"{file.name} is one rank's part of a checkpoint. Name the file that its name starts with."
            )
        with _valid(file.name):
            job = Job(main, file, files)
            items = job.shared_items()
            plain = job.shared_items(plain=True) if '{"object":[' in container.metadata[MANIFEST_KEY] else items
    modules = {name: item.state for name, item in plain.items() if item.kind == "module"}
    return Checkpoint(
        f"torchrelay checkpoint, version {container.metadata[VERSION_KEY]}",
        {name: item.state for name, item in plain.items()},
        weight_sets=modules or None,
        items=items,
        checksum=main.checksum,
        job=job,
    )


def _stored(subject: str, container: Contents) -> _Stored:
    version, manifest, checksum = (container.metadata.get(key, "") for key in (VERSION_KEY, MANIFEST_KEY, CHECKSUM_KEY))
    if version not in map(str, range(1, VERSION + 1)):
        if not version.isdecimal() or version.startswith("0"):
            raise damaged(subject, "it has no valid format version")
        raise FormatError(
            f"{subject} is a checkpoint of format version {version[:20]}, which is newer than this torchrelay reads "
            f"(version {VERSION}). Upgrade torchrelay."
        )
    if xxhash.xxh3_64_hexdigest(manifest.encode(errors="replace")) != checksum:
        raise damaged(subject, "checksum mismatch in its manifest, so the header is corrupt")
    with _valid(subject):
        parsed = json.loads(manifest)
        if parsed["tensors"].keys() != container.tree.keys():
            raise damaged(subject, "its header and its manifest name different tensors")
        tensors = {name: _tensor(name, entry, container.tree[name]) for name, entry in parsed["tensors"].items()}
    return _Stored(subject, parsed, tensors, checksum)


@contextlib.contextmanager
def _valid(subject: str) -> Iterator[None]:
    try:
        yield
    except TorchrelayError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(subject, f"its manifest is not valid ({type(error).__name__}: {error})") from None


def _tensor(name: str, entry: Mapping[str, Any], stored: StridedTensor) -> CheckedTensor:
    tensor = CheckedTensor(stored.storage, DTYPES[entry["dtype"]], entry["shape"], entry)
    if stored_form(tensor) != (stored.dtype, stored.shape):
        raise ValueError(f"the header gives {name!r} another type or shape")
    return tensor


def _item(entry: Mapping[str, Any], tensors: Mapping[str, LazyTensor], plain: bool) -> Item:
    item = Item(entry["kind"], *(decode(entry[key], tensors, plain=plain) for key in ("state", "details")))
    if item.kind not in get_args(Kind) or not isinstance(item.details, dict):
        raise ValueError("an item is of an unknown kind")
    if item.kind == "module" and not all(isinstance(name, str) for name, _ in item.state.items()):
        raise ValueError("a module's names are not strings")
    return item
