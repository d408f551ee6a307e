"""Whether the chosen tensors are the finished model."""

from collections.abc import Iterator
from dataclasses import replace

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError
from torchrelay._text import listed
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Inert, Skipped, children, descendants, is_container
from torchrelay.weights.select.candidates import is_module, is_optimizer
from torchrelay.weights.select.choose import moving_averages, several_sets
from torchrelay.weights.select.weights import Weights

_OPTIMIZER_DEPTH = 4
_EMPTY = "are empty, as when a ZeRO 3 or FSDP model is saved without gathering it"


def settle_averages(weights: Weights, *, selected: bool) -> Weights:
    """A moving average that has no state_dict of its own must not be passed over unasked."""
    notes = list(weights.notes)
    stored = set(weights.stored_names.values())
    for average in moving_averages(weights.sources[0], weights.parts):
        if f"{weights.key}.".startswith(f"{average.key}.") or (average.inline and not average.inline & stored):
            continue
        if not selected:
            raise several_sets(weights.sources[0], [*weights.parts, average])
        if average.inline:
            notes.append(
                f"A moving average is among these tensors. {option('select', average.key)} gives it alone, and "
                f"{option('exclude')} leaves it out."
            )
    return replace(weights, notes=notes)


def unknown_tensors(weights: Weights) -> dict[str, LazyTensor]:
    """Of the chosen part of a Torch7 network, the tensors that are neither its weights nor known to be scratch."""
    source, under = weights.sources[0], weights.key and f"{weights.key}."
    if not source.is_torch7:
        return {}
    from torchrelay.weights import lua_nn

    found = lua_nn.left_out(source)
    return {name: tensor for name, tensor in found.items() if name.startswith(under)}


def check_ready(weights: Weights) -> Weights:
    """Refuse what holds no model, and remark on what is not the model yet."""
    source, names = weights.sources[0], weights.tensors
    if not any(tensor.numel for tensor in names.values()):
        raise TorchrelayError(f"{source.path} holds no values: its tensors {_EMPTY}. Save it again, gathered.")
    notes = []
    if (empty := sum(tensor.shape == (0,) for tensor in names.values())) > max(1, len(names) // 3):
        notes.append(f"{empty:,} tensors {_EMPTY}.")
    if pruned := [name for name in names if name.endswith("_orig") and f"{name[:-4]}mask" in names]:
        notes.append(
            f"The pruning of {listed(pruned, 3)} is still a separate mask, so only a pruned model loads these names. "
            "Call torch.nn.utils.prune.remove before saving."
        )
    if any(map(_is_in_train_mode, _optimizers(source.tree))):
        notes.append(
            "A schedule-free optimizer was saved in train mode, so these are the weights at which gradients are taken, "
            "and not their average. Call optimizer.eval() before saving."
        )
    if opaque := dict.fromkeys(node.class_name for part in weights.parts for node in _self_pickling(part.module)):
        notes.append(
            f"A module of class {listed(opaque, 3)} pickles part of itself in a form of its own, and any tensors in "
            "that part are left out. Load it with its own code, and save its state_dict."
        )
    if unknown := unknown_tensors(weights):
        notes.append(f"These tensors of unknown layers are left out, and may be weights: {listed(unknown)}.")
    return replace(weights, notes=[*weights.notes, *notes])


def _self_pickling(root: Inert | None) -> Iterator[Inert]:
    """The modules with an attribute that holds a pickle or an archive as bytes, as e3nn's do."""
    modules = [node for node in descendants(root) if isinstance(node, Inert) and is_module(node)]
    seen = set(map(id, modules))
    for module in modules:
        if any(
            map(_is_serialized, (node for value in module.attributes.values() for node in descendants(value, seen)))
        ):
            yield module


def _is_serialized(node: object) -> bool:
    if isinstance(node, Inert) and node.class_name == "bytes":  # too long to have been decoded
        return True
    return isinstance(node, Skipped) or (isinstance(node, bytes) and node.startswith((b"PK\x03\x04", b"\x80")))


def _optimizers(tree: object) -> Iterator[object]:
    level = [tree]
    for _ in range(_OPTIMIZER_DEPTH):
        yield from filter(is_optimizer, level)
        opened = [node for node in level if not (is_module(node) or is_optimizer(node))]
        level = list(
            {id(child): child for node in opened for _, child in children(node) if is_container(child)}.values()
        )


def _is_in_train_mode(optimizer: object) -> bool:
    groups = dict(children(optimizer)).get("param_groups")
    return any(
        name == "train_mode" and value is True for _, group in children(groups) for name, value in children(group)
    )
