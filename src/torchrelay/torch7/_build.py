"""Builds a PyTorch module from a Torch7 network."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrelay._errors import TorchrelayError
from torchrelay._text import listed
from torchrelay.formats.core import limits
from torchrelay.formats.source import StrPath, as_path
from torchrelay.formats.t7.reader import Document, load_document
from torchrelay.formats.t7.values import Array, Object, entries
from torchrelay.torch7._converters import find_converter, is_registered
from torchrelay.torch7._layers.containers import Overwrite, copy_input, copy_output
from torchrelay.torch7._layers.weighted import Arrangement, Tied
from torchrelay.torch7._lua_layer import Fields, LuaLayer
from torchrelay.torch7._overwrites import find_overwrites
from torchrelay.weights.lua_nn.network import Network, find_networks
from torchrelay.weights.lua_nn.sharing import identity
from torchrelay.weights.lua_nn.structure import LayerError, has_own_forward, is_layer, matrix_takers


def load_module(path: StrPath, key: str | None = None) -> nn.Module:
    """A Torch7 network as a trainable `torch.nn.Module`, in float32 and in eval mode.

    It takes one argument, as in Torch7: a tensor, or a list for a Lua table. Indices in the input count from 1.
    `key` is a dotted path to one of several networks in the file, or to a part of one; list positions count from 1.

    Example:
        generator = torch7.load_module("checkpoint.t7", key="models.decoder.modules.2")
        (log_probabilities,) = generator(torch.randn(8, 500))
    """
    document = load_document(path)
    network = Network(document.name, *_choose(document, "" if key is None else str(key)))
    sizes = {identity(array): array.nbytes for layer in network.layers for array in network.tensors(layer).values()}
    limits.check_expansion(document.name, as_path(path).stat().st_size, sum(sizes.values()))
    _warn_of_own_forwards(network)
    try:
        return Builder(network).build().eval()
    except RecursionError:
        raise TorchrelayError(
            f"{document.name} nests containers deeper than PyTorch can follow. Raise sys.setrecursionlimit."
        ) from None


def _warn_of_own_forwards(network: Network) -> None:
    patched = [layer for layer in network.layers if has_own_forward(layer) and not is_registered(layer.class_name)]
    if patched:
        warnings.warn(
            f"In {network.file_name}, a Lua function replaces the forward pass of the layers at "
            f"{listed(network.keys[id(layer)] or '.' for layer in patched)}. It cannot be run, so they compute what "
            "their class does. If that differs, give the class a converter with torchrelay.torch7.register.",
            stacklevel=3,
        )


def _choose(document: Document, key: str) -> tuple[str, Object]:
    value = _follow(document.value, "" if key == "." else key)
    found = find_networks(value, key.strip("."))
    if isinstance(value, Object) and (is_layer(value) or is_registered(value.class_name) or not found):
        return key.strip("."), value
    if len(found) == 1:
        return found.popitem()
    where = f" at {key!r}" if key else ""
    if choices := list(found or find_networks(document.value)):
        raise TorchrelayError(
            f"{document.name} holds {'several networks' if found else 'no network'}{where}. Choose with key= "
            f"(--select for convert) among {listed((each or '.' for each in choices), 20)}, or inside one of them. "
            "List positions count from 1."
        )
    raise TorchrelayError(f"{document.name} holds no network{where}. Read its data with torch7.load.")


def _follow(value: Any, key: str) -> Any:
    """The value at a dotted key, or None. The keys of a table may hold dots themselves."""
    while key:
        steps = {str(name): item for name, item in entries(value) if f"{key}.".startswith(f"{name}.")}
        if not steps:
            return None
        step = max(steps, key=len)
        value, key = steps[step], key[len(step) + 1 :]
    return value


class Builder:
    """Converts each layer and each weight once, so that what Torch7 shared stays shared."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.unpooled = {id(layer.fields.get("pooling")) for layer in network.layers}
        self.matrix_takers = matrix_takers(
            (layer, [child.layer for child in network.children(layer)]) for layer in network.layers
        )
        self._modules: dict[int, nn.Module] = {}
        self._tensors: dict[Hashable, tuple[Array, Any]] = {}
        self._overwrites = find_overwrites(network)

    def build(self) -> nn.Module:
        # Children first, so that depth costs no stack.
        for layer in reversed(self.network.layers):
            self.module(layer)
        self._forget_unused_problems()
        self.network.refuse_problems(
            "has layers that cannot be converted",
            "Add converters with torchrelay.torch7.register, or load a part of the network with key=.",
        )
        root = self.module(self.network.root)
        if self._overwrites.reaches_input:
            root.register_forward_pre_hook(copy_input)
        return root

    def module(self, layer: Object) -> nn.Module:
        if id(layer) not in self._modules:
            # A stand-in lets the parents go on, so that all problems are found in one pass.
            self._modules[id(layer)] = nn.Identity()
            try:
                if id(layer) not in self.network.problems:
                    self._modules[id(layer)] = self._protected(layer, self._tied(layer, self.convert(layer)))
            except LayerError as error:
                self.network.problems[id(layer)] = str(error)
        return self._modules[id(layer)]

    def convert(self, layer: Object) -> nn.Module:
        converter = find_converter(layer.class_name)
        if converter is None:
            raise LayerError("no converter")
        if is_registered(layer.class_name):
            module = converter(LuaLayer(self, layer))
            if not isinstance(module, nn.Module):
                raise LayerError(f"its converter returned a {type(module).__name__}, not a torch.nn.Module")
            return module
        try:
            return converter(Fields(self, layer))
        except (ValueError, TypeError, IndexError, ArithmeticError, RuntimeError, AssertionError) as error:
            raise LayerError(f"its fields do not describe such a layer ({str(error).splitlines()[0]})") from None

    def parameter(self, array: Array) -> nn.Parameter:
        key = "parameter", identity(array)
        if key not in self._tensors:
            self._tensors[key] = array, nn.Parameter(torch.from_numpy(np.array(array, np.float32, order="C")))
        return self._tensors[key][1]

    def buffer(self, array: Array) -> torch.Tensor:
        key = "buffer", identity(array)
        if key not in self._tensors:
            dtype = np.float32 if array.dtype.kind == "f" else array.dtype
            self._tensors[key] = array, torch.from_numpy(np.array(array, dtype, order="C"))
        return self._tensors[key][1]

    def _tied(self, layer: Object, module: nn.Module) -> nn.Module:
        own = dict(module.named_parameters(recurse=False))
        aliases = {name: alias for name, alias in self.network.aliases(layer).items() if name in own}
        if not aliases:
            return module
        sources = {name: alias.source.shape for name, alias in aliases.items()}
        tied = Tied(module, sources, {name: Arrangement(a.shape, a.strides, a.offset) for name, a in aliases.items()})
        for name, alias in aliases.items():
            tied.register_parameter(name, self.parameter(alias.source))
        return tied

    def _protected(self, layer: Object, module: nn.Module) -> nn.Module:
        if id(layer) in self._overwrites.writers:
            return Overwrite(module)
        if id(layer) in self._overwrites.readers:
            module.register_forward_pre_hook(copy_input)
        if id(layer) in self._overwrites.producers:
            module.register_forward_hook(copy_output)
        return module

    def _forget_unused_problems(self) -> None:
        """A user's converter may do without the layers inside its own."""
        used = {id(self.network.root)}
        for layer in self.network.layers:
            if id(layer) in used:
                inside = [id(child.layer) for child in self.network.children(layer)]
                if is_registered(layer.class_name):
                    kept = set(map(id, self.module(layer).modules()))
                    inside = [child for child in inside if id(self._modules[child]) in kept]
                used.update(inside)
        self.network.problems = {layer: cause for layer, cause in self.network.problems.items() if layer in used}
