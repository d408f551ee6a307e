"""What the file tools need to know of Torch7 networks, with no PyTorch. `packages/` is the table of layers.

The rest of `weights/` imports this only when it meets such a file, since it needs NumPy and a plain release does not.
"""

import contextlib
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError
from torchrelay._fs import Location, atomic_file
from torchrelay._text import counted, quoted
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, children, dotted, key_text
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.lazy import Torch7Contents, lazy_tensor
from torchrelay.formats.t7.reader import Document
from torchrelay.formats.t7.writer import CpuWriter
from torchrelay.weights.lua_nn.keys import find_networks
from torchrelay.weights.lua_nn.layer import Tensors
from torchrelay.weights.lua_nn.listing import describe, other_tensors
from torchrelay.weights.lua_nn.network import Network, locate
from torchrelay.weights.lua_nn.release import Stripper, storages_in
from torchrelay.weights.lua_nn.structure import LayerError, is_layer, unwrapped


class Written(NamedTuple):
    weights: dict[str, LazyTensor]
    dropped: dict[str, int]
    notes: list[str]


def weight_sets(contents: Contents) -> dict[str, dict[str, LazyTensor]]:
    """The weights, under the names that `load_module` gives them, by the key at which they were found.

    Several networks in one file, such as an encoder and a decoder, are parts of one model. So they make one set, in
    which each name starts with the rest of its network's key.
    """
    found = {key: _lazy(network, network.state_dict()) for key, network in _networks(contents)}
    if len(with_weights := [key for key in found if found[key]]) < 2:
        return found
    levels = zip(*(key.split(".")[:-1] for key in with_weights), strict=False)
    common = ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    names = ((dotted(key, name), tensor) for key in with_weights for name, tensor in found[key].items())
    return {common: {name.removeprefix(f"{common}.") if common else name: tensor for name, tensor in names}}


def select_key(contents: Contents, select: str) -> str:
    """`select` in the terms of `weight_sets`, where it is a layer's Lua key: `net.modules.1` becomes `net.0`."""
    value = locate(_document(contents), select)[1]
    with contextlib.suppress(LayerError):
        for key, network in _networks(contents):
            if is_layer(value) and (layer := network.find(unwrapped(value)[0])):
                return dotted(key, next(use.name for use in network.uses(repeats=False) if use.layer is layer))
    return select


def left_out(contents: Contents) -> dict[str, LazyTensor]:
    """The tensors inside networks that are not among their weights, and are not known to be needless."""
    return {
        dotted(key, name): tensor
        for key, network in _networks(contents)
        for name, tensor in _lazy(network, other_tensors(network)).items()
    }


def data(contents: Contents) -> dict[str, object]:
    """The parts of the tree that lie beside the networks, by dotted key."""
    networks = find_networks(_document(contents).value)
    above = {key[:end] for key in networks for end in range(len(key)) if key[end] == "." or not end}
    found: dict[str, object] = {}
    pending = [("", contents.tree)]
    for key, node in pending:
        if key in above:
            above.remove(key)
            pending += [(dotted(key, key_text(name)), child) for name, child in children(node)]
        elif key not in networks:
            found[key] = node
    return found


def layers(contents: Contents) -> list[str]:
    """The lines that list every network's layers."""
    lines = []
    for key, network in _networks(contents):
        first, *rest = describe(network)
        lines += [f"{quoted(key)}: {first}" if key else first, *rest]
    return lines


def write_release(
    contents: Contents,
    output: Location,
    *,
    force: bool,
    advance: Callable[[int], object],
    dtype: str = "float32",
    keep_gradients: bool = False,
) -> Written:
    """Write the file for a CPU, with floating tensors of `dtype`, which is "float32" or "float64"."""
    document, element = _document(contents), {"float32": "Float", "float64": "Double"}[dtype]
    stripper = Stripper(document, element)
    stripper.run(keep_gradients=keep_gradients)
    weights = {
        dotted(key, name): tensor
        for key, network in _networks(contents)
        if not any(layer.problem for layer in network.layers)
        for name, tensor in _lazy(network, network.state_dict()).items()
    }
    width = lua.ELEMENTS[element].itemsize
    size = sum(each.size * width if each.dtype.kind == "f" else each.nbytes for each in storages_in(document.value))
    with atomic_file(output, size=size, force=force, frugal=True) as out:
        writer = CpuWriter(out, element, advance)
        writer.write(document.value)
        contents.check_unchanged()
        if writer.overflows:
            raise TorchrelayError(
                f"{document.name} holds {counted(writer.overflows, 'double')} that would overflow float32. "
                f"Pass {option('dtype', 'float64')}."
            )
    return Written(weights, stripper.dropped, stripper.notes)


def _document(contents: Contents) -> Document:
    assert isinstance(contents, Torch7Contents)
    return contents.document


def _networks(contents: Contents) -> Iterator[tuple[str, Network]]:
    document = _document(contents)
    return ((key, Network(document, key, root)) for key, root in find_networks(document.value).items())


def _lazy(network: Network, tensors: Tensors) -> dict[str, LazyTensor]:
    # One for each array, so that names which share a copy are seen to be tied.
    lazy = {id(array): lazy_tensor(network.file_name, array) for array in {id(a): a for a in tensors.values()}.values()}
    return {name: lazy[id(array)] for name, array in tensors.items()}
