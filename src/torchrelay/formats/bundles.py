"""Checkpoints inside an archive of other files: `.nemo`, `model.tar.gz`, or Stable-Baselines3's zip."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

from torchrelay._errors import DamagedFileError, FormatError, TorchrelayError
from torchrelay._text import listed, quoted
from torchrelay.formats import naming
from torchrelay.formats.core.archives import Archive
from torchrelay.formats.core.storage import Storage, damaged
from torchrelay.formats.core.tree import Contents


def read(archive: Archive, kind: str, read_file: Callable[[Storage], Contents]) -> Contents:
    """One checkpoint stands for itself. Several are under their names, as short as tells them apart."""
    groups: dict[str, list[str]] = {}
    for member in sorted(archive.sizes, key=naming.natural_order):
        name = PurePosixPath(member).name
        is_named_so = naming.CHECKPOINT_SUFFIX.search(name) or name.endswith((".npz", ".pt2"))
        if (
            is_named_so
            and archive.sizes[member]
            and not name.endswith(".json")
            and not naming.TRAINING_STATE.match(name)
        ):
            groups.setdefault(naming.NUMBERED.sub("", member), []).append(member)
    parts: dict[str, Contents] = {}
    notes, others = [], dict(archive.sizes)
    for name, members in groups.items():
        try:
            shards = {member: read_file(_member(archive, member)) for member in members}
        except DamagedFileError:
            raise
        except FormatError as error:
            notes.append(str(error))
            continue
        if name != members[0]:
            check_numbers(archive.name, members)
        parts[name] = shards[name] if name == members[0] else merged(archive.name, shards, {})
        others = {member: size for member, size in others.items() if member not in shards}
    if not parts:
        cause = notes[0] if notes else f"It holds {listed(archive.sizes) or 'nothing'}."
        raise FormatError(f"{archive.name} is a {kind} archive of other files, with no checkpoint among them. {cause}")
    if len(parts) == 1:
        [contents] = parts.values()
        contents.format += f", in a {kind} archive"
    else:
        short = {naming.stem(PurePosixPath(name).name): part for name, part in parts.items()}
        contents = side_by_side(f"{kind} archive of checkpoints", short if len(short) == len(parts) else parts)
    contents.notes += notes
    contents.unread_files |= others
    return contents


def _member(archive: Archive, member: str) -> Storage:
    data = archive.open(member)
    data.name, data.label = f"{member!r:.200} in {archive.name}", member
    data.verify()  # the tensors inside read past this checksum
    return data


def side_by_side(kind: str, parts: Mapping[str, Contents]) -> Contents:
    """Several files as one tree."""
    classes = dict.fromkeys(name for part in parts.values() for name in part.classes)
    notes = [note for part in parts.values() for note in part.notes]
    return Contents(kind, {name: part.tree for name, part in parts.items()}, list(classes), notes=notes)


def merged(subject: str, shards: Mapping[str, Contents], tree: dict[object, object]) -> Contents:
    """Shards of one table of tensors. `tree` has those whose shard an index has settled."""
    placed = set(tree)
    for shard in shards.values():
        for name, tensor in table_of(subject, shard).items():
            if name not in placed and tree.setdefault(name, tensor) is not tensor:
                raise damaged(subject, f"two shards hold {quoted(name)}, and no index says which counts")
    contents = side_by_side(f"{next(iter(shards.values())).format}, sharded", shards)
    contents.tree = tree
    contents.metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    return contents


def table_of(subject: str, shard: Contents) -> Mapping[object, object]:
    if not isinstance(shard.tree, Mapping):
        raise damaged(subject, "a shard is not a table of tensors, as it should be")
    return shard.tree


def check_numbers(subject: object, names: Sequence[str]) -> None:
    """The names of shards say how many there should be."""
    numbers = [(int(found[1]), int(found[2])) for name in names if (found := naming.NUMBERED.search(name))]
    total, first = numbers[0][1], min(numbers[0][0], 1)
    if any(count != total for _, count in numbers):
        raise TorchrelayError(f"{subject} mixes the shards of several saves, and has no index. Remove the old.")
    if absent := sorted(set(range(first, first + total)) - {number for number, _ in numbers}):
        raise missing(subject, f"number {absent[0]} of {total}")


def missing(subject: object, shard: str) -> DamagedFileError:
    return DamagedFileError(
        f"{subject} is incomplete: shard {shard} is missing. Copy every shard into the folder; another machine of the "
        "job may have it."
    )
