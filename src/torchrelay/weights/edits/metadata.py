"""A release's metadata. None of it depends on the time or on a path, so the same input gives the same bytes."""

import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath

from torchrelay._advice import option
from torchrelay._errors import FormatError, TorchrelayError, UsageError
from torchrelay._names import bare_names
from torchrelay._text import listed, quoted
from torchrelay.formats.core import limits
from torchrelay.formats.core.jsonfile import parse_json
from torchrelay.formats.core.tree import Contents, Inert, children, is_container, key_text
from torchrelay.formats.safetensors import is_alias
from torchrelay.weights.options import Options
from torchrelay.weights.select.choose import value_at
from torchrelay.weights.select.weights import BARE_KEY, Weights

# Read by diffusers and kohya's scripts for a LoRA's scale, and by ComfyUI and quanto for types and schedules.
_FOR_LOADERS = re.compile(
    r"lora_adapter_metadata|ss_network_(module|dim|alpha|args)|modelspec\.(architecture|prediction_type)|_?quantization_\w+"
)
_TORCHAO_NAMES = "tensor_names"  # lists the tensors that each have an entry on their layout
_OF_THE_FILE = re.compile(r"format|torchrelay.*|DCP_\w+", re.DOTALL)  # says nothing of the model


def with_metadata(weights: Weights, options: Options, *, items: Contents) -> Weights:
    """`items` is the source in which to find the plain data to keep."""
    metadata = {"format": "pt"}
    if weights.key:
        metadata["torchrelay.select"] = weights.key
    if not options.keep_names and _look_wrapped(weights):
        metadata[BARE_KEY] = "true"
    stored = {key: value for key, value in weights.metadata.items() if not _OF_THE_FILE.fullmatch(key)}
    metadata |= stored if options.keep_metadata else for_loaders(stored)
    if _TORCHAO_NAMES in metadata:
        metadata[_TORCHAO_NAMES] = _remaining_layouts(weights, metadata)
    metadata |= {key: _as_json(items, key) for key in options.keep}
    if reserved := [key for key in [*options.keep, *options.metadata] if key.startswith("torchrelay")]:
        raise UsageError(
            f"Metadata keys that start with 'torchrelay' are reserved. Give {quoted(reserved[0])} another."
        )
    metadata |= options.metadata
    for key, value in metadata.items():
        if is_alias(key, value, weights.tensors):
            raise TorchrelayError(
                f"The metadata {quoted(key)} would be {quoted(value)}, which names a tensor, so safetensors would "
                "take it for a tie. Give it another value."
            )
    notes = list(weights.notes)
    if lost := [key for key in stored if key not in metadata]:
        notes.append(f"The source's metadata is left out: {listed(lost)}.")
    dropped = {name: size for name, size in weights.dropped.items() if name not in options.keep}
    return replace(weights, metadata=metadata, notes=notes, dropped=dropped)


def for_loaders(metadata: Mapping[str, str]) -> dict[str, str]:
    """The entries without which the tensors would load as another model, or not at all."""
    layouts = _layout_names(metadata)
    needed = {_TORCHAO_NAMES, *layouts} if layouts else set()
    return {key: value for key, value in metadata.items() if key in needed or _FOR_LOADERS.fullmatch(key)}


def _look_wrapped(weights: Weights) -> bool:
    suspect = any("module." in name for name in weights.tensors)
    return suspect and any(old != new for old, new in bare_names(weights.tensors).items())


def _layout_names(metadata: Mapping[str, str]) -> list[str]:
    try:
        names = parse_json(_TORCHAO_NAMES, metadata.get(_TORCHAO_NAMES, "[]"), list)
    except FormatError:  # another program's entry of that name
        return []
    return [name for name in names if isinstance(name, str) and name in metadata]


def _remaining_layouts(weights: Weights, metadata: Mapping[str, str]) -> str:
    """torchao stores `a.weight` as `a._weight_qdata` and its like, and describes it under the first name."""
    names = _layout_names(metadata)
    if not names:
        return metadata[_TORCHAO_NAMES]
    if renamed := [stored for name, stored in weights.stored_names.items() if name != stored]:
        raise TorchrelayError(
            f"{quoted(renamed[0])} cannot be renamed, since torchao's metadata describes the tensors by name. Rename "
            "the model's layers before quantising it."
        )
    modules = {name.rpartition(".")[0] for name in weights.tensors if name.rpartition(".")[2].startswith("_")}
    return json.dumps([name for name in names if name in weights.tensors or name.rpartition(".")[0] in modules])


def _as_json(contents: Contents, key: str) -> str:
    budget = limits.NAMES

    def plain(node: object, depth: int) -> object:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > 100:
            raise ValueError("too many entries, or too many levels")
        if getattr(node, "shape", None) == () and hasattr(node, "item"):  # a NumPy scalar
            node = node.item()
        if isinstance(node, str | int | float | None):
            return node
        if isinstance(node, PurePath) or (isinstance(node, Inert) and node.class_name.startswith("pathlib.")):
            return str(PurePath(*map(key_text, node.args)) if isinstance(node, Inert) else node)
        if isinstance(node, set | frozenset):
            return sorted((plain(each, depth + 1) for each in node), key=repr)
        if isinstance(node, list | tuple | deque):
            return [plain(each, depth + 1) for each in node]
        if isinstance(node, Inert) and node.class_name == "collections.Counter" and node.args:
            return plain(node.args[0], depth + 1)
        # An object with attributes or entries, such as an argparse.Namespace or a defaultdict, counts as a dict.
        if not is_container(node) or (isinstance(node, Inert) and not (node.attributes or node.entries)):
            raise ValueError(
                f"a {getattr(node, 'class_name', 'tensor' if hasattr(node, 'shape') else type(node).__name__)}"
            )
        entries = [*node.entries.items(), *node.attributes.items()] if isinstance(node, Inert) else list(children(node))
        table = {key_text(name): plain(each, depth + 1) for name, each in entries}
        if len(table) < len(entries) or not all(isinstance(name, str | int | float | None) for name, _ in entries):
            raise ValueError("keys that JSON cannot tell apart")
        return table

    try:
        return json.dumps(plain(value_at(contents.tree, key), 0), allow_nan=False)
    except KeyError:
        names = listed(key_text(name) for name, _ in children(contents.tree))
        raise TorchrelayError(f"{contents.path} has no item {key!r} for {option('keep')}. It has {names}.") from None
    except ValueError as error:
        raise TorchrelayError(
            f"{key!r} in {contents.path} is not plain data that JSON can hold ({error!s:.200}). "
            f"Give {option('keep')} a dotted key inside it."
        ) from None
