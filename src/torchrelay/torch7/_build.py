"""Builds a PyTorch module from the description of a Torch7 network."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrelay._advice import option
from torchrelay._errors import warn
from torchrelay._text import shortened
from torchrelay.formats.t7.values import Array, to_floats
from torchrelay.torch7 import _sharded
from torchrelay.torch7._converters import LuaLayer, converter_of, is_registered
from torchrelay.torch7._layers import base, containers, pointwise, recurrent, shapes, spatial, tables, weighted
from torchrelay.torch7._overwrites import find_overwrites
from torchrelay.weights.lua_nn.blueprint import Blueprint, Reference
from torchrelay.weights.lua_nn.layer import Computed, Layer
from torchrelay.weights.lua_nn.network import Network
from torchrelay.weights.lua_nn.sharing import identity
from torchrelay.weights.lua_nn.structure import MALFORMED, LayerError, has_own_forward

# `_sharded` comes last, so that its View and Squeeze take the place of the plain ones.
_OURS = {
    name: value
    for module in (base, containers, pointwise, recurrent, shapes, spatial, tables, weighted, _sharded)
    for name, value in vars(module).items()
    if getattr(value, "__module__", None) == module.__name__
}


def build(network: Network, argument: str | None) -> nn.Module:
    """The network in eval mode. `argument` is the caller's name for the option that selects a part, if any."""
    sizes = {identity(array): array.nbytes for layer in network.layers for array in layer.weights.values()}
    network.copies.reserve(sum(sizes.values()))
    builder = _Builder(network)
    for layer in network.bottom_up:  # so that depth costs no stack
        builder.module(layer)
    builder.forget_unused_problems()
    otherwise = f", or load a part of the network with {option(argument)}" if argument else ""
    network.refuse_problems(
        "has layers that cannot be converted", f"Add converters with torchrelay.torch7.register{otherwise}."
    )
    _warn_of_guesses(network)
    root = builder.module(network.root)
    if builder.overwrites.reaches_input:
        root.register_forward_pre_hook(containers.copy_input)
    return root


def _warn_of_guesses(network: Network) -> None:
    layers = [layer for layer in network.layers if not is_registered(layer.class_name)]
    for note in filter(None, dict.fromkeys(layer.spec.caveat(layer.source) for layer in layers if layer.spec.caveat)):
        warn(f"{network.file_name}: {note}")


class _Builder:
    """Converts each layer and each weight once, so that what Torch7 shared stays shared."""

    def __init__(self, network: Network) -> None:
        self.overwrites = find_overwrites(network)
        self._network = network
        self._modules: dict[Layer, nn.Module] = {}
        self._tensors: dict[Hashable, tuple[Array, Any]] = {}

    def module(self, layer: Layer) -> nn.Module:
        if layer not in self._modules:
            # A stand-in lets the parents go on, so that all problems are found in one pass.
            self._modules[layer] = nn.Identity()
            try:
                if not layer.problem:
                    self._modules[layer] = self._protected(layer, self._tied(layer, self._convert(layer)))
            except LayerError as error:
                layer.problem = str(error)
        return self._modules[layer]

    def forget_unused_problems(self) -> None:
        """A user's converter may do without the layers inside its own."""
        used = {self._network.root}
        for layer in reversed(self._network.bottom_up):
            if layer not in used:
                layer.problem = None
            elif is_registered(layer.class_name):
                kept = set(self._modules[layer].modules())
                used.update(child for child in layer.inside if self._modules[child] in kept)
            else:
                used.update(layer.inside)

    def _convert(self, layer: Layer) -> nn.Module:
        if is_registered(layer.class_name):
            module = converter_of(layer.class_name)(LuaLayer(layer, self.module, self._parameter))
            if not isinstance(module, nn.Module):
                raise LayerError(f"its converter returned a {type(module).__name__}, not a torch.nn.Module")
            return module.eval()
        if layer.spec.convert is None:
            raise LayerError("no converter")
        if has_own_forward(layer.source):
            raise LayerError("a Lua function in one of its fields replaces its forward pass, and cannot be run")
        if cause := layer.spec.refusal and layer.spec.refusal(layer.source):
            raise LayerError(cause)
        try:
            return self._filled(layer, self._make(layer.spec.convert(layer)))
        except LayerError:
            raise
        except (*MALFORMED, RuntimeError, AssertionError) as error:
            cause = shortened(str(error).partition("\n")[0])
            raise LayerError(f"its fields do not describe such a layer ({cause})") from None

    def _make(self, value: object) -> Any:
        """What a blueprint, or one of its arguments, stands for."""
        match value:
            case Blueprint(namespace, name, args, kwargs):
                constructor = getattr(nn, name) if namespace == "nn" else _OURS[name]
                positional, keywords = self._make(list(args)), {key: self._make(item) for key, item in kwargs.items()}
                with torch.device("meta"):  # which skips the random weights
                    return _in_eval_mode(constructor(*positional, **keywords))
            case Reference(name):
                return _OURS[name]
            case Layer():
                return self.module(value)
            case np.ndarray():
                return self._parameter(value)
            case list():
                return list(map(self._make, value))
        return value

    def _filled(self, layer: Layer, module: nn.Module) -> nn.Module:
        """`module`, with the layer's weights in place of its own."""
        parameters = dict(module.named_parameters(recurse=False))
        buffers = {name: own for name, own in module.named_buffers(recurse=False) if own.is_meta}
        for name, own in (parameters | buffers).items():
            if layer.shape(name) != own.shape:
                raise LayerError(f"its {name} has the size {list(layer.shape(name))} where {list(own.shape)} is needed")
            if not isinstance(array := layer.tensors[name], Computed):
                setattr(module, name, self._parameter(array) if name in parameters else self._buffer(array))
        return module

    def _parameter(self, array: Array) -> nn.Parameter:
        key = "parameter", identity(array)
        if key not in self._tensors:
            self._tensors[key] = array, nn.Parameter(self._floats(array))
        return self._tensors[key][1]

    def _buffer(self, array: Array) -> torch.Tensor:
        key = "buffer", identity(array)
        if key not in self._tensors:
            is_float = array.dtype.kind == "f"
            self._tensors[key] = (
                array,
                self._floats(array) if is_float else torch.from_numpy(np.array(array, order="C")),
            )
        return self._tensors[key][1]

    def _floats(self, array: Array) -> torch.Tensor:
        floats, overflows = to_floats(array)
        if overflows:
            raise LayerError("it holds a double that is too large for float32")
        return torch.from_numpy(floats)

    def _tied(self, layer: Layer, module: nn.Module) -> nn.Module:
        own = dict(module.named_parameters(recurse=False))
        aliases = {name: alias for name, alias in self._network.aliases(layer).items() if name in own}
        if not aliases:
            return module
        sources = {name: alias.source.shape for name, alias in aliases.items()}
        arrangements = {name: weighted.Arrangement(a.shape, a.strides, a.offset) for name, a in aliases.items()}
        tied = weighted.Tied(module, sources, arrangements)
        for name, alias in aliases.items():
            tied.register_parameter(name, self._parameter(alias.source))
        return _in_eval_mode(tied)

    def _protected(self, layer: Layer, module: nn.Module) -> nn.Module:
        if layer in self.overwrites.writers:
            return _in_eval_mode(containers.Overwrite(module))
        if layer in self.overwrites.readers:
            module.register_forward_pre_hook(containers.copy_input)
        if layer in self.overwrites.producers:
            module.register_forward_hook(containers.copy_output)
        return module


def _in_eval_mode(made: Any) -> Any:
    """`eval()` would go through the children again, once for each use of a shared one."""
    if isinstance(made, nn.Module):
        made.training = False
    return made
