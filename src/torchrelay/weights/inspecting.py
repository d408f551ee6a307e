"""`inspect`: what a checkpoint is, and why it is so big."""

import contextlib
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import Location, StrPath
from torchrelay._names import removed_segments
from torchrelay._text import counted, listed, printable, shortened, size_text
from torchrelay.formats.core import limits
from torchrelay.formats.core.storage import Storage
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents, Unread, children, dotted, is_container, key_text, named_leaves
from torchrelay.weights.progress import progress_bar
from torchrelay.weights.report.checking import Check, check_tensors
from torchrelay.weights.report.parts import Ledger, Part, stored_size
from torchrelay.weights.select.candidates import Candidate, is_module, is_optimizer
from torchrelay.weights.select.choose import candidates, moving_averages, unwrapped
from torchrelay.weights.select.weights import TOP_LEVEL, tied_names
from torchrelay.weights.sources import open_model

Scalar = bool | int | float | str
_SHOWN = 12  # of any list, when printed
_DEPTH = 32
_SCALARS = 100
_STRUCT_CODES = {"float64": "<d", "float32": "<f", "float16": "<e", "int64": "<q", "int32": "<i", "bool": "?"}


@dataclass(frozen=True)
class TensorInfo:
    name: str  # dotted, from the top of the source
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class InspectReport:
    """A description of a checkpoint. It prints as a table. Sizes are in bytes, and keys are dotted from the top.

    Attributes:
        source: What was read.
        format: Its format, in words.
        size: Its size on disk.
        parts: Its parts, the largest first. Each has a `name`, a `size`, a count of `tensors`, and `parts` of its own.
        candidates: The number of tensors in each set of weights, by the key that selects it.
        wrappers: The segments that a release would remove from names.
        tied: Each group of names for one tensor.
        devices: The number of tensors that were saved from each device.
        dtypes: The number of tensors of each type.
        scalars: Numbers and short texts near the top, such as the epoch.
        classes: Every class and function that the file names.
        metadata: The metadata of a safetensors file.
        unread: The kind of each tensor that cannot be read.
        layers: The lines that list a Torch7 network's layers.
        notes: Sentences on what else a user should know.
        check: With `check=True`, the number of `tensors` read and of those `verified` by a checksum, and by name,
            those that are `damaged` or hold `nan` or `infinite` values.
        ok: False if the check found damage, NaN or no values. Infinity is allowed, because masks hold it.
        tensors: With `tensors=True`, the `name`, `dtype` and `shape` of each.

    Example:
        import torch

        torch.save({"model": torch.nn.Linear(4, 2).state_dict(), "epoch": 3}, "last.pt")
        report = tr.inspect("last.pt")
        assert (report.candidates, report.scalars) == ({"model": 2}, {"epoch": 3})
    """

    source: Location
    format: str
    size: int
    parts: tuple[Part, ...]
    candidates: dict[str, int]
    wrappers: list[str]
    tied: list[list[str]]
    devices: dict[str, int]
    dtypes: dict[str, int]
    scalars: dict[str, Scalar]
    classes: list[str]
    metadata: dict[str, str]
    unread: dict[str, str]
    layers: list[str]
    notes: list[str]
    check: Check | None
    ok: bool
    tensors: Sequence[TensorInfo] = ()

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
        lines += [f"{name:{width}}  {figures}".rstrip() for name, figures in table] + ([""] if table else [])
        lines += [f"  {label:9} {shortened(text, 4000)}" for label, texts in facts.items() for text in texts if text]
        width = min(max((len(each.name) for each in self.tensors), default=0), 80)
        tensors = [f"{shortened(each.name):{width}}  {each.dtype:9} {each.shape}" for each in self.tensors]
        for section in filter(None, (self.layers, tensors)):
            lines += ["", *(f"  {shortened(line, 1000)}" for line in section)]
        return "\n".join(map(printable, lines))


def inspect(
    source: StrPath, *, check: bool = False, tensors: bool = False, depth: int = 2, progress: bool = False
) -> InspectReport:
    """Describe a checkpoint: its format, the size of each part, its sets of weights, and the classes that it names.

    Args:
        source: A checkpoint file or folder, of any supported format.
        check: Also read every tensor, and report checksums, NaN and infinity. `.ok` gives the verdict.
        tensors: Also list every tensor's name, type and shape.
        depth: How many levels of parts to list.
        progress: Show a progress bar during the check, if standard error is a terminal.

    Example:
        import torch

        torch.save(torch.nn.Linear(4, 2).state_dict(), "last.pt")
        print(tr.inspect("last.pt", check=True, tensors=True))
    """
    if not isinstance(depth, int) or not 1 <= depth <= _DEPTH:
        raise UsageError(f"A depth of {depth!r} is out of range. Give a whole number from 1 to {_DEPTH}.")
    with open_model(source, describe_only=True, shapes_only=not check) as contents:
        notes, layers = list(contents.notes), []
        found: list[Candidate] = []
        averages: list[Candidate] = []
        wrappers: dict[str, None] = {}
        # What would stop a release is worth knowing, and is no reason to describe nothing.
        with _noting(notes):
            found = candidates(contents)
            averages = moving_averages(contents, found)
            for candidate in found:
                renamed = [pair for pair in unwrapped(candidate, notes).items() if pair[0] != pair[1]]
                wrappers.update(dict.fromkeys(segment for pair in renamed for segment in removed_segments(*pair)))
        if contents.is_torch7:
            with _noting(notes):
                from torchrelay.weights import lua_nn

                layers = lua_nn.layers(contents)
        if not contents.is_torch7 and len(found + averages) != 1:
            notes.append(
                f"To release it, choose with {option('select')}." if found else "It holds no weights to release."
            )
        named = [(_joined(each.key, name), leaf) for each in found for name, leaf in each.state.items()]
        leaves = _leaves(named, contents.tree)
        readable = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, LazyTensor)}
        weights = [leaf for _, leaf in named if isinstance(leaf, LazyTensor)]
        if is_hollow := bool(weights) and not any(tensor.numel for tensor in weights):
            notes.append("Every tensor of the weights is empty.")
        outcome = None
        if check:
            contents.check_expansion(readable.values())
            with progress_bar("Checking", sum(t.nbytes for t in readable.values()), wanted=progress) as advance:
                outcome = check_tensors(readable, advance)
        devices = Counter(name for t in readable.values() for name in {each.device: None for each in t.storages})
        listing = {**dict(named), **leaves} if tensors else {}
        return InspectReport(
            source=contents.path,
            format=contents.format,
            size=contents.size,
            parts=_parts(contents, readable.values(), depth),
            candidates={candidate.key or TOP_LEVEL: len(candidate.state) for candidate in found + averages},
            wrappers=list(wrappers),
            tied=[[dotted(each.key, name) for name in names] for each in found for names in tied_names(each.state)],
            devices=dict(devices.most_common()),
            dtypes=dict(Counter(tensor.dtype.name for tensor in readable.values()).most_common()),
            scalars=_scalars(contents.tree, found),
            classes=contents.classes,
            metadata=contents.metadata,
            unread={key: leaf.kind for key, leaf in leaves.items() if isinstance(leaf, Unread)},
            layers=layers,
            notes=list(dict.fromkeys(notes)),
            check=outcome,
            ok=outcome is None or not (outcome.damaged or outcome.nan or is_hollow),
            tensors=[
                TensorInfo(key, t.dtype.name, list(t.shape)) for key, t in listing.items() if isinstance(t, LazyTensor)
            ],
        )


@contextlib.contextmanager
def _noting(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except TorchrelayError as error:
        notes.append(str(error))


def _joined(key: str, name: Any) -> str:
    return dotted(key, key_text(name))[: limits.KEY_LENGTH]


def _leaves(weights: list[tuple[str, LazyTensor | Unread]], root: object) -> dict[str, LazyTensor | Unread]:
    """Every distinct tensor, under its name as a weight if it is one, and else under its shortest key."""
    leaves: dict[str, LazyTensor | Unread] = {}
    for key, leaf in named_leaves([*weights, ("", root)]):
        leaves[f"{key} ({len(leaves)})" if key in leaves else key or TOP_LEVEL] = leaf
    return leaves


def _parts(contents: Contents, tensors: Iterable[LazyTensor], depth: int) -> tuple[Part, ...]:
    ledger = Ledger()
    entries = ledger.entries(contents.tree) if is_container(contents.tree) else [("value", contents.tree)]
    parts = [*ledger.divide(entries, depth), *(Part(name, size) for name, size in contents.unread_files.items())]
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
        yield indent + printable(shortened(part.name)), f"{size_text(part.size):>9}  {part.size / total:6.1%}  {count}"
        yield from _table(part.parts, total, indent + "  ")


def _some(texts: Iterable[str], limit: int = _SHOWN) -> str:
    return listed(texts, limit, show=shortened)


def _brief(value: Scalar) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return repr(shortened(value, 60) if isinstance(value, str) else value)
