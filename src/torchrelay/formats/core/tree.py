"""What a reader returns: a tree of plain containers, inert objects and lazy tensors, and some facts about it."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrelay._fs import Location
from torchrelay.formats.core import limits
from torchrelay.formats.core.storage import File, Storage, check_unchanged
from torchrelay.formats.core.tensor import LazyTensor


@dataclass(eq=False, repr=False)
class Inert:
    """An object of a class that the file names. The class is never imported, and none of its code runs."""

    class_name: str
    state: Any = None  # usually a dict of attributes
    args: tuple[Any, ...] = ()  # what the class would have been called with
    entries: dict[Any, Any] = field(default_factory=dict)  # if it was filled like a dict or a list

    def __repr__(self) -> str:
        return f"<{self.class_name}>"

    @property
    def attributes(self) -> Mapping[Any, Any]:
        """The state by name, including the pair of dicts that a class with `__slots__` leaves."""
        state = self.state
        if isinstance(state, tuple) and len(state) == 2 and all(isinstance(part, dict | None) for part in state):
            return {**(state[0] or {}), **(state[1] or {})}
        return state if isinstance(state, Mapping) else {}


@dataclass(eq=False)
class Unread:
    """A tensor whose values we cannot give. It stays in the tree, so that it is never dropped in silence."""

    kind: str  # such as "sparse tensor"
    remedy: str
    size: int = field(default=0, kw_only=True)  # of its data in the file, where that is known


@dataclass(eq=False)
class Skipped:
    """A long string or array inside a pickle. It is located and not loaded."""

    data: Storage

    @property
    def size(self) -> int:
        return self.data.size


@dataclass(eq=False)
class Contents:
    """One source, as its reader found it. The tensors can be read for as long as the source is open."""

    format: str  # for people, such as "PyTorch zip"
    tree: Any
    classes: list[str] = field(default_factory=list)  # every class or function that the file names
    metadata: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # sentences for whoever releases or inspects it
    # Where the format records which parts are models: their state_dicts by dotted key, so that nothing is guessed.
    weight_sets: dict[str, Mapping[str, Any]] | None = None
    bare: bool = False  # all names are final: a segment called `module` is no wrapper
    flattened: bool = False  # the format has turned every key into text, and some lists into tables
    unread_files: dict[str, int] = field(
        default_factory=dict
    )  # the sizes of the rest of its folder or archive, by name
    components: dict[str, "Contents"] = field(default_factory=dict)  # of a pipeline, by the prefix of their names
    # The remaining fields are set on the way out of `open_source`.
    path: Location = field(default_factory=Path)
    files: list[File] = field(default_factory=list)  # those that were opened to read it
    size: int = 0  # on disk, with the rest of its folder

    @property
    def others(self) -> list[Location]:
        """The rest of its folder, such as optimizer.pt."""
        return [self.path / name for name in self.unread_files] if self.unread_files and self.path.is_dir() else []

    @property
    def is_torch7(self) -> bool:
        """Torch7 has rules of its own for what is a weight, and for its release."""
        return self.format.startswith("Torch7")

    def check_expansion(self, tensors: Iterable[LazyTensor]) -> None:
        """Refuse to read tensors that are out of all proportion to the files."""
        sizes = {tensor.identity: tensor.nbytes for tensor in tensors}
        limits.check_expansion(str(self.path), sum(file.size for file in self.files), sum(sizes.values()))

    def check_unchanged(self) -> None:
        """Refuse a source that was overwritten while it was being read."""
        check_unchanged(self.files)


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values directly inside a node of a tree. A leaf has none."""
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return enumerate(node, getattr(node, "first_position", 0))  # Lua counts from 1
    if isinstance(node, Inert):
        found = [*node.entries.items(), *node.attributes.items()]
        if node.state is not None and not node.attributes:
            found.append(("state", node.state))
        if node.args:
            found.append(("args", node.args))
        return found
    return ()


def descendants(root: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """`root` and all that is inside it. A container is entered once, however often it occurs, and noted in `seen`."""
    seen = set() if seen is None else seen
    pending = [root]
    while pending:
        node = pending.pop()
        if is_container(node):
            if id(node) in seen:
                continue
            seen.add(id(node))
            pending.extend(child for _, child in children(node))
        yield node


def named_leaves(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, "LazyTensor | Unread"]]:
    """Every distinct tensor at or under the named `roots`, by its shortest key."""
    seen: set[Hashable] = set()
    pending = deque(roots)
    while pending:
        key, node = pending.popleft()
        if isinstance(node, LazyTensor | Unread):
            if (identity := getattr(node, "identity", node)) not in seen:
                seen.add(identity)
                yield key, node
        elif is_container(node) and id(node) not in seen:
            seen.add(id(node))
            pending.extend((dotted(key, name)[: limits.KEY_LENGTH], child) for name, child in entries(node))


def entries(node: Any) -> Iterator[tuple[str, Any]]:
    """`children`, with keys as text. A pickled module shows as its state_dict does."""
    for key, child in children(node):
        if isinstance(node, Inert) and key in ("_parameters", "_buffers", "_modules"):
            yield from ((key_text(name), value) for name, value in children(child))
        else:
            yield key_text(key), child


def is_container(node: Any) -> bool:
    return isinstance(node, dict | list | tuple | Inert | Mapping)


def key_text(key: Any) -> str:
    """A key as one segment of a dotted path."""
    if isinstance(key, str):
        return key
    if isinstance(key, bytes):
        return key.decode(errors="replace")
    if key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() <= 256):
        return str(key)
    return f"<{type(key).__name__}>"


def dotted(*keys: str) -> str:
    return ".".join(key for key in keys if key)
