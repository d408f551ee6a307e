"""`inspect`: what a checkpoint is, and why it is so big."""

import contextlib
import struct
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._names import removed_segments
from torchrelay._text import counted, printable, size_text
from torchrelay.formats.core import limits
from torchrelay.formats.core.storage import Storage
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents, Unread, children, dotted, is_container, key_text
from torchrelay.formats.source import StrPath, open_source
from torchrelay.weights.networks import lua_nn
from torchrelay.weights.report.checking import Check, check_tensors
from torchrelay.weights.report.parts import Ledger, Part, other_files, source_size, stored_size
from torchrelay.weights.report.progress import progress_bar
from torchrelay.weights.select.candidates import Candidate, is_module, is_optimizer
from torchrelay.weights.select.choose import TOP_LEVEL, candidates, tied_names, unwrapped

Scalar = bool | int | float | str
_SHOWN = 12  # of any list, when printed
_DEPTH = 32
_SCALARS = 100
_STRUCT_CODES = {"float64": "<d", "float32": "<f", "float16": "<e", "int64": "<q", "int32": "<i", "bool": "?"}


@dataclass(frozen=True)
class InspectReport:
    """A description of a checkpoint. Sizes are in bytes, and keys are dotted from the top of the source."""

    source: Path
    format: str
    size: int
    parts: tuple[Part, ...]  # the largest first
    candidates: dict[str, int]  # the number of tensors in each set of weights, by the key that selects it
    wrappers: list[str]  # the segments that a release would remove from names
    tied: list[list[str]]
    devices: dict[str, int]  # the number of tensors that were saved from each
    dtypes: dict[str, int]
    scalars: dict[str, Scalar]
    classes: list[str]
    metadata: dict[str, str]
    unread: dict[str, str]  # the kind of each tensor that cannot be read
    layers: list[str]  # of a Torch7 network
    notes: list[str]
    check: Check | None
    ok: bool  # false if the check found damage or NaN; infinity is reported and allowed, because masks hold it

    def __str__(self) -> str:
        total = max(sum(part.size for part in self.parts), 1)
        table = list(_table(self.parts, total, "  "))
        width = min(max((len(name) for name, _ in table), default=0), 60)
        facts = {
            "weights": [_some(f"{key} ({counted(count, 'tensor')})" for key, count in self.candidates.items())],
            "wrappers": [_some(self.wrappers)],
            "tied": [_some(" = ".join(names[:_SHOWN]) for names in self.tied)],
            "devices": [_some(f"{name} ({count:,})" for name, count in self.devices.items())],
            "dtypes": [_some(f"{name} ({count:,})" for name, count in self.dtypes.items())],
            "scalars": [_some(f"{key}={_brief(value)}" for key, value in self.scalars.items())],
            "metadata": [_some(f"{key}={_brief(value)}" for key, value in self.metadata.items())],
            "classes": [_some(self.classes, 50)],
            "not read": [_some(f"{key} ({kind})" for key, kind in self.unread.items())],
            "note": self.notes,
            "check": self.check.lines() if self.check else [],
        }
        lines = [f"{self.source}: {self.format}, {size_text(self.size)}", ""]
        lines += [f"{name:{width}}  {figures}".rstrip() for name, figures in table] + [""] * bool(table)
        lines += [f"  {label:9} {text}" for label, texts in facts.items() for text in texts if text]
        lines += ["", *(f"  {line}" for line in self.layers)] if self.layers else []
        return "\n".join(map(printable, lines))


def inspect(source: StrPath, *, check: bool = False, depth: int = 2, progress: bool = False) -> InspectReport:
    """Describe a checkpoint: its format, the size of each part, its sets of weights, and the classes that it names.

    Args:
        source: A checkpoint file or folder, of any supported format.
        check: Also read every tensor, and report checksums, NaN and infinity. `.ok` gives the verdict.
        depth: How many levels of parts to list.
        progress: Show a progress bar during the check, if standard error is a terminal.

    Example:
        report = tr.inspect("last.ckpt", check=True)
        print(report.candidates, report.ok)
    """
    if not isinstance(depth, int) or not 1 <= depth <= _DEPTH:
        raise UsageError(f"A depth of {depth!r} is out of range. Give a whole number from 1 to {_DEPTH}.")
    with open_source(source, describe_only=True) as contents:
        notes, layers = list(contents.notes), []
        found: list[Candidate] = []
        wrappers: dict[str, None] = {}
        # What would stop a release is worth knowing, and is no reason to describe nothing.
        with _noting(notes):
            found = candidates(contents)
            for candidate in found:
                renamed = [pair for pair in unwrapped(candidate, notes).items() if pair[0] != pair[1]]
                wrappers.update(dict.fromkeys(segment for pair in renamed for segment in removed_segments(*pair)))
        if contents.is_torch7:
            with _noting(notes):
                layers = lua_nn().layers(contents)
        if len(found) != 1 and not contents.is_torch7:
            notes.append("To release it, choose with --select." if found else "It holds no weights to release.")
        leaves = _leaves(contents.tree, found)
        tensors = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, LazyTensor)}
        outcome = None
        if check:
            contents.check_expansion(tensors.values())
            total = sum(tensor.nbytes for tensor in tensors.values())
            with progress_bar("Checking", total, wanted=progress) as advance:
                outcome = check_tensors(tensors, advance)
        devices = Counter(name for t in tensors.values() for name in {each.device: None for each in t.storages})
        return InspectReport(
            contents.path,
            contents.format,
            source_size(contents),
            _parts(contents, tensors.values(), depth),
            {candidate.key or TOP_LEVEL: len(candidate.state) for candidate in found},
            list(wrappers),
            [[dotted(each.key, name) for name in names] for each in found for names in tied_names(each.state)],
            dict(devices.most_common()),
            dict(Counter(tensor.dtype.name for tensor in tensors.values()).most_common()),
            _scalars(contents.tree, found),
            contents.classes,
            contents.metadata,
            {key: leaf.kind for key, leaf in leaves.items() if isinstance(leaf, Unread)},
            layers,
            list(dict.fromkeys(notes)),
            outcome,
            outcome is None or not (outcome.damaged or outcome.nan),
        )


@contextlib.contextmanager
def _noting(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except TorchrelayError as error:
        notes.append(str(error))


def _joined(key: str, name: Any) -> str:
    return dotted(key, key_text(name))[: limits.KEY_LENGTH]


def _leaves(root: Any, found: list[Candidate]) -> dict[str, LazyTensor | Unread]:
    """Every distinct tensor, under its name as a weight if it is one, and else under its shortest key."""
    leaves: dict[str, LazyTensor | Unread] = {}
    seen: set[Hashable] = set()
    pending = deque((_joined(each.key, name), leaf) for each in found for name, leaf in each.state.items())
    pending.append(("", root))
    while pending:
        key, node = pending.popleft()
        if isinstance(node, LazyTensor | Unread):
            if (identity := getattr(node, "identity", node)) not in seen:
                seen.add(identity)
                leaves[f"{key} ({len(leaves)})" if key in leaves else key or TOP_LEVEL] = node
        elif is_container(node) and id(node) not in seen:
            seen.add(id(node))
            pending.extend((_joined(key, name), child) for name, child in children(node))
    return leaves


def _parts(contents: Contents, tensors: Iterable[LazyTensor], depth: int) -> tuple[Part, ...]:
    ledger = Ledger()
    entries = ledger.entries(contents.tree) if is_container(contents.tree) else [("value", contents.tree)]
    parts = [*ledger.divide(entries, depth), *other_files(contents)]
    # A view keeps its whole storage in the file.
    unused: dict[Storage, int] = {}
    for tensor in tensors:
        for storage in tensor.storages:
            used = stored_size(tensor) if isinstance(tensor, StridedTensor) else storage.size
            unused[storage] = max(0, unused.get(storage, storage.size) - used)
    if any(unused.values()):
        parts.append(Part("(storage that no tensor uses)", sum(unused.values())))
    return tuple(sorted(parts, key=lambda part: -part.size))


def _scalars(root: Any, found: list[Candidate]) -> dict[str, Scalar]:
    """Numbers and short strings near the top, outside the weights and the optimizer."""
    weights = {id(tensor) for each in found if each.likeness for tensor in each.state.values()}
    scalars: dict[str, Scalar] = {}
    level = [("", root)]
    for _ in range(3):
        opened = {id(node): (key, node) for key, node in level if is_container(node)}.values()
        opened_here = [
            (key, node)
            for key, node in opened
            if not (isinstance(node, list | tuple) or is_module(node) or is_optimizer(node))
        ]
        level = [(_joined(key, name), child) for key, node in opened_here for name, child in children(node)]
        for key, node in level:
            if len(scalars) < _SCALARS and id(node) not in weights and (value := _scalar(node)) is not None:
                scalars[key] = value
    return scalars


def _scalar(node: Any) -> Scalar | None:
    if isinstance(node, LazyTensor) and not node.shape and node.dtype.name in _STRUCT_CODES:
        with contextlib.suppress(TorchrelayError):  # damage is for the check to report
            return struct.unpack(_STRUCT_CODES[node.dtype.name], b"".join(map(bytes, node.chunks())))[0]
    if getattr(node, "shape", None) == () and hasattr(node, "item"):  # a NumPy scalar
        node = node.item()
    is_short = (isinstance(node, str) and len(node) <= 200) or (isinstance(node, int) and node.bit_length() <= 128)
    return node if is_short or isinstance(node, float) else None


def _table(parts: tuple[Part, ...], total: int, indent: str) -> Iterator[tuple[str, str]]:
    shown = [part for part in parts if part.tensors or part.size >= max(total // 1000, 100)]
    if len(shown) > _SHOWN:
        rest = shown[_SHOWN - 1 :]
        shown[_SHOWN - 1 :] = [Part(f"({len(rest):,} more)", sum(p.size for p in rest), sum(p.tensors for p in rest))]
    for part in shown:
        count = counted(part.tensors, "tensor") if part.tensors else ""
        yield indent + printable(part.name[:200]), f"{size_text(part.size):>9}  {part.size / total:6.1%}  {count}"
        yield from _table(part.parts, total, indent + "  ")


def _some(texts: Iterable[str], limit: int = _SHOWN) -> str:
    texts = list(texts)
    return ", ".join(text[:300] for text in texts[:limit]) + f" and {len(texts) - limit:,} more" * (len(texts) > limit)


def _brief(value: Scalar) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return repr(value[:57] + "..." if isinstance(value, str) and len(value) > 60 else value)
