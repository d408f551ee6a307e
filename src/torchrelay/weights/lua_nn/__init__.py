"""What `release`, `inspect`, `diff` and `load` need to know of Torch7 networks."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from torchrelay._atomic import atomic_file
from torchrelay._text import counted
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, dotted
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.lazy import Torch7Contents, lazy_tensor
from torchrelay.formats.t7.reader import Document
from torchrelay.formats.t7.writer import CpuFloatWriter
from torchrelay.weights.lua_nn.listing import describe
from torchrelay.weights.lua_nn.network import Network, find_networks
from torchrelay.weights.lua_nn.release import strip


class Written(NamedTuple):
    weights: dict[str, LazyTensor]
    dropped: dict[str, int]
    notes: list[str]


def weight_sets(contents: Contents) -> dict[str, dict[str, LazyTensor]]:
    """The weights, under the names that `load_module` gives them, by the key at which they were found.

    Several networks in one file, such as an encoder and a decoder, are parts of one model. So they make one set, in
    which each name starts with the rest of its network's key.
    """
    found = {key: _weights(network) for key, network in _networks(_document(contents))}
    if len(with_weights := [key for key in found if found[key]]) < 2:
        return found
    levels = zip(*(key.split(".")[:-1] for key in with_weights), strict=False)
    common = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    names = ((dotted(key, name), tensor) for key in with_weights for name, tensor in found[key].items())
    return {common: {name.removeprefix(f"{common}.") if common else name: tensor for name, tensor in names}}


def select_key(contents: Contents, select: str) -> str:
    return select


def left_out(contents: Contents) -> dict[str, LazyTensor]:
    return {}


def layers(contents: Contents) -> list[str]:
    """The lines that list every network's layers."""
    lines = []
    for key, network in _networks(_document(contents)):
        first, *rest = describe(network)
        lines += [f"{key!r}: {first}" if key else first, *rest]
    return lines


def write_release(contents: Contents, output: Path, *, force: bool, advance: Callable[[int], object]) -> Written:
    """Write the file for a CPU. Returns the weights that it holds, and sentences on what was changed."""
    document = _document(contents)
    notes = strip(document)
    weights = {
        dotted(key, name): tensor
        for key, network in _networks(document)
        if not network.problems
        for name, tensor in _weights(network).items()
    }
    storages = {id(lua.storage_of(value)): lua.storage_of(value) for value in lua.walk(document.value)}
    size = sum(each.size * min(each.itemsize, 4) for each in storages.values() if each is not None)
    with atomic_file(output, size=size, force=force) as out:
        writer = CpuFloatWriter(out, advance)
        writer.write(document.value)
        contents.check_unchanged()
    if writer.overflows:
        notes.append(f"Too large for a float, {counted(writer.overflows, 'number')} became infinite.")
    return Written(weights, {}, notes)


def _document(contents: Contents) -> Document:
    assert isinstance(contents, Torch7Contents)
    return contents.document


def _networks(document: Document) -> Iterator[tuple[str, Network]]:
    return ((key, Network(document.name, key, root)) for key, root in find_networks(document.value).items())


def _weights(network: Network) -> dict[str, LazyTensor]:
    return {name: lazy_tensor(network.file_name, array) for name, array in network.state_dict().items()}
