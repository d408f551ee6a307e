"""Turns a file's value into one that Torch7 can run on a CPU, with nothing that only training needs."""

import re
from collections import Counter
from typing import Any

import numpy as np

from torchrelay._advice import option
from torchrelay._errors import FormatError
from torchrelay._text import counted, listed
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.reader import Document
from torchrelay.weights.lua_nn.keys import find_networks
from torchrelay.weights.lua_nn.layer import Flow, gradient_name, is_filled, trained_fields
from torchrelay.weights.lua_nn.network import Network, problem_line
from torchrelay.weights.lua_nn.packages import UNKNOWN, scratch_fields, spec_of
from torchrelay.weights.lua_nn.structure import (
    MALFORMED,
    LayerError,
    after_linear,
    has_own_forward,
    is_layer,
    is_wrapper,
    unwrapped,
)

_TYPE_NAME = re.compile(r"(torch\.\w+?)(Tensor|Storage)")
# Old GPU layers held indices in floating tensors, which their CPU forms refuse.
_INDEX_TYPES = {"indices": np.int64, "_indices": np.int64, "_sorted": np.int64, "_count": np.int32}


class Stripper:
    """Changes a document's value in place, and records what it did. Tensors are converted as they are written.

    `element` is the floating type of the result, "Float" or "Double".
    """

    def __init__(self, document: Document, element: str) -> None:
        self._document, self._element = document, element
        self._emptied: dict[tuple[int, np.dtype[Any]], tuple[lua.Array, lua.Array]] = {}
        self.notes: list[str] = []
        self.dropped: dict[str, int] = {}  # bytes

    def run(self, *, keep_gradients: bool) -> None:
        root = self._document.value
        size = _stored_bytes(root)
        if isinstance(root, dict) and "models" in root and root.pop("info", None) is not None:
            self.notes.append("Removed the training state in 'info'.")
            self.dropped["info"] = size - _stored_bytes(root)
        self._unwrap()
        self._clear_layers()
        if (rest := size - sum(self.dropped.values()) - _stored_bytes(self._document.value)) > 0:
            self.dropped["buffers" if keep_gradients else "gradients and buffers"] = rest
        self._replace_gpu_layers()
        if keep_gradients:
            self._add_gradients()
        self._change_types()

    def _replace(self, replacements: dict[int, lua.Object]) -> None:
        self._document.value = lua.substitute(self._document.value, replacements)

    def _unwrap(self) -> None:
        wrappers = [value for value in _objects_in(self._document.value) if is_layer(value) and is_wrapper(value)]
        try:
            replicas = {id(wrapper): unwrapped(wrapper)[0] for wrapper in wrappers}
        except LayerError as error:
            raise FormatError(f"{self._document.name} cannot be released: {error}. Save the model again.") from None
        if replicas:
            self._replace(replicas)
            self.notes.append(f"Kept one replica of {counted(len(wrappers), 'data-parallel wrapper')}.")

    def _clear_layers(self) -> None:
        layers = functions = 0
        patched, unknown, needed = set(), set(), set()
        for value in lua.walk(self._document.value):
            if is_layer(value):
                if has_own_forward(value):
                    patched.add(value.class_name)
                    functions_in = [each for each in value.fields.values() if isinstance(each, lua.Function)]
                    needed |= {id(value.fields), *map(id, lua.walk(functions_in))}  # all that its function may call
                if spec_of(value) is UNKNOWN and not value.class_name.endswith("Criterion"):
                    unknown.add(value.class_name)
                self._clear(value)
                layers += 1
            elif isinstance(value, dict | list) and id(value) not in needed:
                functions += _drop_functions(value)
        if layers:
            self.notes.append(f"Emptied the gradients and scratch buffers of {counted(layers, 'layer')}.")
        if unknown:
            self.notes.append(f"Any other buffers of {listed(sorted(unknown))} stay, since their use is not known.")
        if functions:
            self.notes.append(f"Removed {counted(functions, 'function')}.")
        if patched:
            self.notes.append(
                f"Kept the functions that replace the forward pass of {listed(sorted(patched))}. They load only in "
                "the kind of Lua that saved them."
            )

    def _clear(self, layer: lua.Object) -> None:
        """As Torch7's `clearState` and OpenNMT's release tool do."""
        spec, fields = spec_of(layer), layer.fields
        # These hold another layer's tensor as their output, and so must get an empty one of their own.
        borrows = "modules" in fields or spec.flow in (Flow.SAME, Flow.SELECT)
        for key in scratch_fields(spec):
            value = fields.get(key)
            if lua.is_tensor(value):
                dtype = np.dtype(_INDEX_TYPES.get(key, value.dtype))
                empty = lua.empty_tensor(dtype)
                if not (borrows and key in ("output", "gradInput")):
                    # Layers that shared a scratch tensor share an empty one.
                    empty = self._emptied.setdefault((id(value), dtype), (value, empty))[1]
                fields[key] = empty
            elif isinstance(value, dict | list):
                fields[key] = {}
            elif isinstance(value, np.ndarray):
                del fields[key]
        for key in spec.removed.split():
            fields.pop(key, None)
        for node in lua.sequence(fields.get("forwardnodes")):  # of a graph, whatever its class
            if isinstance(data := getattr(node, "data", None), dict):
                for key in ("input", "gradOutput", "gradOutputBuffer", "gradInput"):
                    data.pop(key, None)
        if spec.finish:
            spec.finish(layer)

    def _replace_gpu_layers(self) -> None:
        objects = _objects_in(self._document.value)
        layers = [value for value in objects if value.class_name.startswith("cudnn.")]
        if not layers:
            return
        after = after_linear((each.class_name, lua.sequence(each.fields.get("modules"))) for each in objects)
        normed = {
            id(layer)
            for each in objects
            if each.class_name == "nn.WeightNorm"
            for layer in lua.sequence(each.fields.get("modules"))
        }
        replacements, failures, caveats = {}, [], set()
        for layer in layers:
            spec = spec_of(layer)
            try:
                if spec.for_cpu is None:
                    raise LayerError("nn has no such layer")
                replacements[id(layer)] = spec.for_cpu(layer, id(layer) in after)
                if id(layer) in normed and "modules" in replacements[id(layer)].fields:
                    raise LayerError("nn has no such layer to put inside a WeightNorm")
                caveats.add(spec.caveat and spec.caveat(layer))
            except LayerError as error:
                failures.append((layer, str(error)))
            except MALFORMED:
                failures.append((layer, "its fields are incomplete or do not agree"))
        if failures:
            raise self._no_equivalent(failures)
        self._replace(replacements)
        self.notes.append(f"Replaced {counted(len(layers), 'cudnn layer')} by nn layers.")
        if any(each.class_name == "nn.Recurrence" for each in _objects_in(list(replacements.values()))):
            self.notes.append("Its recurrent layers need the rnn package: require 'rnn' before loading it.")
        self.notes += sorted(filter(None, caveats))

    def _no_equivalent(self, failures: list[tuple[lua.Object, str]]) -> FormatError:
        networks = [Network(self._document, *found) for found in find_networks(self._document.value).items()]
        lines = []
        for layer, cause in failures:
            key = next((found.key for network in networks if (found := network.find(layer))), "an unused field")
            lines.append(problem_line(layer.class_name, key, cause))
        return FormatError(
            f"{self._document.name} has cudnn layers with no equivalent on a CPU:\n"
            + ";\n".join(sorted(lines))
            + f".\nRelease the weights alone with {option('output', 'NAME.safetensors')}."
        )

    def _add_gradients(self) -> None:
        """Zeros that share storage exactly as the weights do, which `getParameters` needs."""
        twins: dict[int, lua.Storage] = {}
        for layer in filter(is_layer, _objects_in(self._document.value)):
            for name in trained_fields(layer.fields):
                weight, gradient = layer[name], layer[gradient_name(name)]
                storage = lua.storage_of(weight) if is_filled(weight) and not is_filled(gradient) else None
                if storage is not None and (place := lua.placement(weight, storage)):
                    if id(storage) not in twins:
                        twins[id(storage)] = np.zeros(storage.shape, storage.dtype).view(lua.Storage)
                    start = place[0] * weight.itemsize
                    zeros = np.ndarray(weight.shape, weight.dtype, twins[id(storage)], start, weight.strides)
                    layer[gradient_name(name)] = zeros
        self.notes.append("The gradients are zeros, so that Torch7 can train it.")

    def _change_types(self) -> None:
        kinds: Counter[str] = Counter()
        for value in lua.walk(self._document.value):
            if isinstance(value, dict):
                self._rename_types(value)
            elif is_filled(value) and (storage := lua.storage_of(value)) is not None:
                kinds.update(
                    gpu=storage.cuda, cast=value.dtype.kind == "f" and value.dtype != lua.ELEMENTS[self._element]
                )
        if kinds["gpu"]:
            self.notes.append(f"Moved {counted(kinds['gpu'], 'tensor')} from the GPU to the CPU.")
        if kinds["cast"]:
            self.notes.append(f"Converted {counted(kinds['cast'], 'tensor')} to {self._element.lower()}.")

    def _rename_types(self, table: dict[Any, Any]) -> None:
        """Layers name tensor classes in fields such as `_type`. Words of a vocabulary, which have number keys, stay."""
        for key, value in table.items():
            found = isinstance(key, str) and isinstance(value, str) and _TYPE_NAME.fullmatch(value)
            if found and found[1] in lua.PREFIXES:
                element = lua.PREFIXES[found[1]][0]
                table[key] = f"torch.{self._element if lua.ELEMENTS[element].kind == 'f' else element}{found[2]}"


def storages_in(value: object) -> list[lua.Storage]:
    found = (lua.storage_of(each) for each in lua.walk(value) if isinstance(each, np.ndarray))
    return list({id(storage): storage for storage in found if storage is not None}.values())


def _stored_bytes(value: object) -> int:
    return sum(storage.nbytes for storage in storages_in(value))


def _objects_in(value: object) -> list[lua.Object]:
    return [each for each in lua.walk(value) if isinstance(each, lua.Object)]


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
