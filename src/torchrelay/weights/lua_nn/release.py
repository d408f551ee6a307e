"""Turns a file's value into one that Torch7 can run on a CPU, with nothing that only training needs."""

import re
from collections import Counter
from typing import Any

import numpy as np

from torchrelay._errors import TorchrelayError
from torchrelay._text import counted, listed
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.reader import Document
from torchrelay.weights.lua_nn.cudnn import without_cudnn
from torchrelay.weights.lua_nn.network import Network, find_networks
from torchrelay.weights.lua_nn.scratch import Clearer
from torchrelay.weights.lua_nn.structure import (
    LayerError,
    has_own_forward,
    is_layer,
    is_wrapper,
    matrix_takers,
    unwrapped,
)

_TYPE_NAME = re.compile(r"(torch\.\w+?)(Tensor|Storage)")


def strip(document: Document) -> list[str]:
    """Change the document's value in place, and say what was done. Tensors are converted as they are written."""
    notes = []
    root = document.value
    if isinstance(root, dict) and "models" in root and root.pop("info", None) is not None:
        notes.append("Removed the training state in 'info'.")
    if wrappers := _unwrap(document):
        notes.append(f"Kept one replica of {counted(wrappers, 'data-parallel wrapper')}.")
    clearer, layers, functions = Clearer(), 0, 0
    patched = set()
    for value in lua.walk(document.value):
        if is_layer(value):
            if has_own_forward(value):
                patched.add(value.class_name)
            clearer.clear(value)
            layers += 1
        elif isinstance(value, dict | list):
            functions += _drop_functions(value)
    if layers:
        notes.append(f"Emptied the gradients and scratch buffers of {counted(layers, 'layer')}.")
    if functions:
        notes.append(f"Removed {counted(functions, 'function')}.")
    if patched:
        notes.append(
            f"Among them was a forward pass that replaced that of the class, in {listed(sorted(patched))}. "
            "Those layers now compute what their class does, so check the outputs."
        )
    if replaced := _replace_cudnn(document):
        notes.append(f"Replaced {counted(replaced, 'cudnn layer')} by nn layers.")
    kinds: Counter[str] = Counter()
    for value in lua.walk(document.value):
        if isinstance(value, dict):
            _rename_types(value)
        elif lua.is_tensor(value) and value.size and (storage := lua.storage_of(value)) is not None:
            kinds.update(gpu=storage.cuda, cast=value.dtype.kind == "f" and value.dtype != np.float32)
    if kinds["gpu"]:
        notes.append(f"Moved {counted(kinds['gpu'], 'tensor')} from the GPU to the CPU.")
    if kinds["cast"]:
        notes.append(f"Converted {counted(kinds['cast'], 'tensor')} to float.")
    return notes


def _objects(document: Document) -> list[lua.Object]:
    return [value for value in lua.walk(document.value) if isinstance(value, lua.Object)]


def _unwrap(document: Document) -> int:
    wrappers = [value for value in _objects(document) if is_layer(value) and is_wrapper(value)]
    try:
        replicas = {id(wrapper): unwrapped(wrapper)[0] for wrapper in wrappers}
    except LayerError as error:
        raise TorchrelayError(f"{document.name} cannot be released: {error}. Save the model again.") from None
    if replicas:
        document.value = lua.substitute(document.value, replicas)
    return len(wrappers)


def _drop_functions(table: dict[Any, Any] | list[Any]) -> int:
    """Functions hold bytecode for one build of Lua, and their upvalues can hold anything."""
    pairs = table.items() if isinstance(table, dict) else enumerate(table)
    keys = [key for key, value in pairs if isinstance(value, lua.Function) or isinstance(key, lua.Function)]
    for key in keys:
        if isinstance(table, dict):
            del table[key]
        else:
            table[key] = None
    return len(keys)


def _replace_cudnn(document: Document) -> int:
    objects = _objects(document)
    layers = [value for value in objects if value.class_name.startswith("cudnn.")]
    if not layers:
        return 0
    takers = matrix_takers((each, lua.sequence(each.fields.get("modules"))) for each in objects)
    replacements, failures = {}, {}
    for layer in layers:
        try:
            replacements[id(layer)] = without_cudnn(layer, matrix_input=id(layer) in takers)
        except LayerError as error:
            failures[id(layer)] = layer.class_name, str(error)
    for container in objects:
        # It computes the weight of the very layer that it holds.
        if container.class_name == "nn.WeightNorm":
            for layer in lua.sequence(container.fields.get("modules")):
                if id(layer) in replacements and "modules" in replacements[id(layer)].fields:
                    failures[id(layer)] = layer.class_name, "nn has no such layer to put inside a WeightNorm"
    if failures:
        raise _no_equivalent(document, failures)
    document.value = lua.substitute(document.value, replacements)
    return len(layers)


def _no_equivalent(document: Document, failures: dict[int, tuple[str, str]]) -> TorchrelayError:
    keys: dict[int, str] = {}
    for key, root in find_networks(document.value).items():
        keys |= Network(document.name, key, root).keys
    lines = [
        f"  {name!r}{f' at {keys[layer]!r}' if keys.get(layer) else ''}: {cause};"
        for layer, (name, cause) in failures.items()
    ]
    return TorchrelayError(
        "\n".join([f"{document.name} has cudnn layers with no equivalent on a CPU:", *sorted(lines)])[:-1]
        + ".\nRelease the weights alone with -o NAME.safetensors, or run `torchrelay convert` on it."
    )


def _rename_types(table: dict[Any, Any]) -> None:
    """Layers name tensor classes in fields such as `_type`. Words of a vocabulary, which have number keys, stay."""
    for key, value in table.items():
        found = isinstance(key, str) and isinstance(value, str) and _TYPE_NAME.fullmatch(value)
        if found and found[1] in lua.PREFIXES:
            element = lua.PREFIXES[found[1]][0]
            table[key] = f"torch.{'Float' if lua.ELEMENTS[element].kind == 'f' else element}{found[2]}"
