"""The weights of TorchScript and `torch.export` archives. Their graphs are left out, and never run."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torchrelay._errors import FormatError
from torchrelay.formats.core.archives import Archive
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.jsonfile import read_json
from torchrelay.formats.core.storage import Files, Storage, well_formed
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents, Inert, Unread, descendants
from torchrelay.formats.pytorch import archive as saved

_MODULE_CLASS = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\])?", re.M)
_WEIGHTS = re.compile(r"data/weights/([^/]+?)(_weights_config\.json|\.pt)")
_EARLY_WEIGHTS = "serialized_state_dict.pt"  # before PyTorch 2.8
# The values of ScalarType in torch/_export/serde/schema.py, which come in two runs.
_SCALAR_TYPES = {
    number: DTYPES[name]
    for first, names in (
        (1, "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"),
        (28, "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"),
    )
    for number, name in enumerate(names.split(), first)
}
_STRIDED = 7  # the Layout of an ordinary tensor


def read_script(archive: Archive, files: Files) -> Contents:
    """The tree is what a pickled `torch.nn.Module` would give."""
    contents = saved.read(archive, files)
    contents.format = "TorchScript"
    classes = _module_classes(archive)
    modules = [node for node in descendants(contents.tree) if isinstance(node, Inert) and node.class_name in classes]
    has_weights = False
    for module in modules:
        if isinstance(module.state, dict):  # or else the class has a __getstate__ of its own
            rest = dict(module.state)
            weights = {name: rest.pop(name) for name in classes[module.class_name] if name in rest}
            inner = [name for name, value in rest.items() if isinstance(value, Inert) and value.class_name in classes]
            module.state = {"_parameters": weights, "_modules": {name: rest.pop(name) for name in inner}, **rest}
            has_weights |= bool(weights)
    if constants := [node for node in descendants(saved.read(archive, files, "constants").tree) if _is_tensor(node)]:
        if not has_weights:
            raise FormatError(
                f"{archive.name} is a frozen TorchScript module, whose weights are nameless constants in its code. "
                "Name the module from before torch.jit.freeze."
            )
        contents.unread_files["constants/"] = sum(node.nbytes for node in constants if isinstance(node, LazyTensor))
    contents.unread_files["code/"] = sum(size for name, size in archive.sizes.items() if name.startswith("code/"))
    contents.unread_files |= {name: size for name, size in archive.sizes.items() if name.startswith("extra/")}
    return contents


def _is_tensor(node: object) -> bool:
    return isinstance(node, LazyTensor | Unread)


def _module_classes(archive: Archive) -> dict[str, list[str]]:
    """The names of each class's parameters and buffers. Only the archive's source text tells them from attributes."""
    return {
        f"{member[len('code/') : -len('.py')].replace('/', '.')}.{name}": re.findall(r'"([^"]*)"', parameters + buffers)
        for member in archive.sizes
        if member.startswith("code/") and member.endswith(".py")
        for name, parameters, buffers in _MODULE_CLASS.findall(archive.text(member))
    }


def is_export(member: str) -> bool:
    return member in ("archive_format", _EARLY_WEIGHTS)


def read_export(archive: Archive, read_file: Callable[[Storage], Contents]) -> Contents:
    """Each program's state_dict is under the program's name, which is `model` unless the archive holds several."""
    tree: dict[str, Any] = {}
    for member in archive.sizes:
        if found := _WEIGHTS.fullmatch(member):
            is_pickle = found[2] == ".pt"
            tree[found[1]] = read_file(archive.open(member)).tree if is_pickle else _state(archive, member, read_file)
        elif member == _EARLY_WEIGHTS:
            tree["model"] = read_file(archive.open(member)).tree
    sets = {name: state for name, state in tree.items() if isinstance(state, Mapping)}
    return Contents("torch.export", tree, weight_sets=sets, unread_files=archive.unopened())


def _state(archive: Archive, member: str, read_file: Callable[[Storage], Contents]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    big_endian = saved.is_big_endian(archive)
    with well_formed(archive.name, "its table of weights"):
        for name, entry in read_json(archive.description(member))["config"].items():
            data, meta = archive.open(f"data/weights/{entry['path_name']}"), entry["tensor_meta"]
            if entry["use_pickle"]:
                state[name] = read_file(data).tree
                continue
            shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            data.big_endian, data.device = big_endian, str(meta["device"]["type"])
            if meta["dtype"] not in _SCALAR_TYPES or meta["layout"] != _STRIDED or not (data.size or 0 in shape):
                state[name] = Unread("tensor with no data, or of an unknown kind", "Export the model with real weights")
            else:
                offset = meta["storage_offset"]["as_int"]
                state[name] = StridedTensor(data, _SCALAR_TYPES[meta["dtype"]], shape, strides, offset)
    return state
