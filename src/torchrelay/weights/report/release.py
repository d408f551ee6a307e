"""What `release` and `average` report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchrelay._advice import option
from torchrelay._fs import Location, files_under
from torchrelay._names import removed_segments
from torchrelay._text import counted, listed, printable, shortened, size_text
from torchrelay.weights.edits.computed import Computed
from torchrelay.weights.output.files import Written
from torchrelay.weights.select.weights import TOP_LEVEL, Weights


@dataclass(frozen=True)
class ReleaseReport:
    """What a release kept, dropped and renamed. It prints as a summary. Sizes are in bytes.

    Attributes:
        source: What was read; of several sources, the first.
        output: The file or folder that was written.
        format: The format of `source`.
        source_size: The size of all the sources.
        output_size: The size of the output.
        tensors: The number of names in the state_dict, tied ones included.
        elements: The number of elements. Tied tensors count once.
        dtypes: How many tensors of each type were stored.
        select: The dotted key at which the weights were found, or "." for the top level.
        renamed: The new names, by stored name.
        tied: Each group of names for one tensor.
        dropped: The size of everything that was left out, by dotted key or file name, the largest first.
        notes: Sentences on what else a user of the output should know.
        sources: Everything that was read: the sources of an average, or an adapter and its base.

    Example:
        import torch

        torch.save({"model": torch.nn.Linear(4, 2).state_dict(), "epoch": 3}, "last.pt")
        report = tr.release("last.pt", force=True)
        assert (report.tensors, list(report.dropped)) == (2, ["epoch"])
    """

    source: Location
    output: Location
    format: str
    source_size: int
    output_size: int
    tensors: int
    elements: int
    dtypes: dict[str, int]
    select: str = TOP_LEVEL
    renamed: dict[str, str] = field(default_factory=dict)
    tied: list[list[str]] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sources: Sequence[Location] = ()

    def __str__(self) -> str:
        where = "" if self.select == TOP_LEVEL else f" from {shortened(self.select)!r}"
        kept = f"{counted(self.tensors, 'tensor')}{where}, {counted(self.elements, 'element')}"
        removed = {old: removed_segments(old, new) for old, new in self.renamed.items()}
        lost = dict.fromkeys(segment for segments in removed.values() for segment in segments)
        others = [f"{old} -> {self.renamed[old]}" for old, segments in removed.items() if not segments]
        parts = [
            shortened(name) + (f" ({size_text(size)})" if size >= 100 else "") for name, size in self.dropped.items()
        ]
        rows = [
            ("with", listed(map(str, self.sources[1:]), show=str)),
            ("kept", f"{kept} ({', '.join(self.dtypes)})" if self.dtypes else kept),
            ("renamed", f"{counted(len(removed) - len(others), 'name')} lost {listed(lost, 5)}" if lost else ""),
            ("renamed", listed(others, 3, show=shortened)),
            ("tied", listed((" = ".join(names) for names in self.tied), 5, show=shortened)),
            ("dropped", listed(parts, show=str)),
            *(("note", shortened(note, 2000)) for note in self.notes),
            ("size", f"{size_text(self.source_size)} -> {size_text(self.output_size)}"),
        ]
        lines = [f"Released {self.source} ({self.format}) to {self.output}"]
        return "\n".join(map(printable, lines + [f"  {label:8} {text}" for label, text in rows if text]))


def report_of(weights: Weights, written: Written, output: Location) -> ReleaseReport:
    sources = list(dict.fromkeys(weights.sources))
    dropped = dict(weights.dropped)
    for source in sources:
        dropped |= {
            name: size for name, size in source.unread_files.items() if not _is_copied(source.path, name, written)
        }
    computed = [tensor for tensor in written.tensors if isinstance(tensor, Computed)]
    repeated = {name for names in weights.ties for name in names[1:]}
    notes = list(weights.notes)
    if collapsed := [tensor.name for tensor in computed if tensor.collapsed]:
        notes.append(
            f"Rounding collapsed the values of {listed(collapsed, 5)}: its error is a quarter of their spread or more. "
            f"{option('keep_dtype')} exempts tensors from a cast."
        )
    return ReleaseReport(
        source=sources[0].path,
        output=output,
        format=sources[0].format,
        source_size=sum(source.size for source in sources),
        output_size=written.size,
        tensors=len(weights.tensors),
        elements=sum(tensor.numel for name, tensor in weights.tensors.items() if name not in repeated),
        dtypes=dict(Counter(tensor.dtype.name for tensor in written.tensors)),
        select=weights.key or TOP_LEVEL,
        renamed={old: new for new, old in weights.stored_names.items() if old != new},
        tied=weights.ties,
        dropped=dict(sorted(dropped.items(), key=lambda entry: -entry[1])),
        notes=list(dict.fromkeys([*notes, *written.notes])),
        sources=[source.path for source in sources],
    )


def _is_copied(source: Location, name: str, written: Written) -> bool:
    """Whether an output folder holds this file or folder of a source, or one of the same name in its place."""
    if not (written.names and name.endswith("/")):
        return name in written.names or source / name in written.copied
    return all(
        name + inner in written.names or path in written.copied for inner, path in files_under(source / name).items()
    )
