"""Writes weights as one safetensors or `.pt` file. Ties are found here, after every edit."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

from torchrelay._advice import option
from torchrelay._fs import Location, atomic_file
from torchrelay._text import listed
from torchrelay.formats import safetensors
from torchrelay.formats.core.tensor import LazyTensor, expect
from torchrelay.weights.edits.cast import check_updates
from torchrelay.weights.edits.metadata import for_loaders
from torchrelay.weights.options import Options
from torchrelay.weights.output.target import Target
from torchrelay.weights.progress import Advance, progress_bar
from torchrelay.weights.select.weights import Weights

Ties = list[list[str]]
_THREADED_BYTES = 1 << 18  # with smaller tensors, on average, threads lose more to the GIL than they gain


@dataclass
class Written:
    size: int
    tensors: list[LazyTensor]  # those that were stored
    notes: list[str]
    copied: set[Location] = field(default_factory=set)  # the files that went into a folder
    names: set[str] = field(default_factory=set)  # the files that the folder now holds beside its weights


class Shard:
    """One safetensors file. Its layout is known before any data, so two threads can fill in a tensor each.

    One's checksums and arithmetic then overlap the other's writing. More would only wait for the disk.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> None:
        self.tensors, self.layout = tensors, safetensors.layout(tensors, metadata)

    def write(self, out: BinaryIO, advance: Advance) -> None:
        if self.layout.size < _THREADED_BYTES * len(self.tensors) or not (out.seekable() and hasattr(os, "pwrite")):
            return safetensors.write(out, self.layout, self.tensors, advance)
        out.write(self.layout.header)
        out.flush()
        expect(self.tensors[name] for name in self.layout.starts)
        pending = iter(list(self.layout.starts.items()))  # each step of a list's iterator is atomic
        errors: list[BaseException] = []

        def work() -> None:
            try:
                for name, position in pending:
                    for chunk in self.tensors[name].chunks():
                        if errors:
                            return
                        advance(len(chunk))
                        while chunk:
                            count = os.pwrite(out.fileno(), chunk, position)
                            chunk, position = chunk[count:], position + count
            except BaseException as error:  # Ctrl-C too, which must stop the other thread
                errors.append(error)

        helper = threading.Thread(target=contextvars.copy_context().run, args=(work,), name="torchrelay-write")
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            helper.start()
        work()
        while helper.is_alive():  # it must not outlive the file's descriptor
            try:
                helper.join()
            except KeyboardInterrupt as error:
                errors.append(error)
        if errors:
            raise errors[0]


def check_written(weights: Weights) -> None:
    """The checks that need every tensor to have been read. They come before the output takes its name."""
    weights.check_unchanged()
    check_updates(weights)


def write_safetensors(weights: Weights, target: Target, options: Options) -> Written:
    aliases = {} if options.untie else aliases_of(weights.ties, weights.metadata)
    shard = Shard({name: t for name, t in weights.tensors.items() if name not in aliases}, weights.metadata | aliases)
    with (
        progress_bar("Releasing", sum(t.nbytes for t in shard.tensors.values()), wanted=options.progress) as advance,
        atomic_file(target.path, size=shard.layout.size, force=options.force, frugal=True) as out,
    ):
        shard.write(out, advance)
        check_written(weights)
    return Written(shard.layout.size, list(shard.tensors.values()), ties_note(weights.ties, aliases, advice=True))


def write_pt(weights: Weights, target: Target, options: Options) -> Written:
    from torchrelay.formats.pytorch import writer

    aliases = {} if options.untie else {alias: names[0] for names in weights.ties for alias in names[1:]}
    stored = {name: tensor for name, tensor in weights.tensors.items() if name not in aliases}
    names = {name: aliases.get(name, name) for name in weights.tensors}
    total = sum(tensor.nbytes for tensor in stored.values())
    with (
        progress_bar("Releasing", total, wanted=options.progress) as advance,
        atomic_file(
            target.path, size=total + writer.BYTES_PER_TENSOR * len(names), force=options.force, frugal=True
        ) as out,
    ):
        writer.write(out, stored, names, metadata=weights.metadata, versions=weights.layer_versions(), advance=advance)
        check_written(weights)
        size = out.tell()
    notes = ties_note(weights.ties, aliases, advice=False)
    if needed := for_loaders(weights.metadata):
        notes.append(f"A loader needs the metadata {listed(needed, 3)}, and looks for it only in a .safetensors file.")
    return Written(size, list(stored.values()), notes)


def aliases_of(ties: Ties, metadata: Mapping[str, str]) -> dict[str, str]:
    """For each name that safetensors metadata can record as tied, the name to store."""
    pairs = ((alias, names[0]) for names in ties for alias in names[1:] if alias not in metadata)
    return {alias: kept for alias, kept in pairs if safetensors.is_alias(alias, kept, {kept: None})}


def ties_note(ties: Ties, aliases: Mapping[str, str], *, advice: bool) -> list[str]:
    count = sum(len(names) - 1 for names in ties)
    if len(aliases) < count:
        return [f"Tied tensors are stored under each of their names{f', except {listed(aliases)}' if aliases else ''}."]
    how = f" Load with safetensors.torch.load_model, or pass {option('untie', True)} to store every name."
    return [f"Tied tensors are stored once.{how if advice else ''}"] if count else []
