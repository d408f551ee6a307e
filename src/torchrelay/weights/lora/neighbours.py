"""Finds the trained weights that lie in other files of an adapter's folder."""

import contextlib
import re
from dataclasses import replace

from torchrelay._errors import DamagedFileError, FormatError, MismatchError, TorchrelayError
from torchrelay._fs import entries
from torchrelay._text import quoted
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, named_leaves
from torchrelay.formats.folders.companions import ADAPTER_FILES
from torchrelay.formats.naming import CHECKPOINT_SUFFIX, TRAINING_STATE
from torchrelay.formats.source import open_source
from torchrelay.weights.edits.computed import same_values
from torchrelay.weights.lora.adapter import LORA_NAME, PEFT_ROOT, is_factor
from torchrelay.weights.select.choose import choose_weights
from torchrelay.weights.select.weights import Weights
from torchrelay.weights.sources import WEIGHTS_SUFFIXES, is_adapter

_EXTRAS = "non_lora_trainables"  # where LLaVA's scripts, and their descendants, keep what they train in full
_NAMED_AS_WEIGHTS = re.compile(r"emb|prompt|head|proj", re.IGNORECASE)


def with_neighbours(weights: Weights, base: Contents | None, stack: contextlib.ExitStack) -> Weights:
    """An adapter's tensors, and those that were trained with it but saved in other files of its folder.

    Weights that cannot be shown to be the same model's are refused. Naming the adapter's own file leaves those out.
    """
    source = weights.sources[0]
    is_folder = source.path.is_dir()
    folder = source.path if is_folder else source.path.parent
    paths = entries(folder) if is_folder and is_adapter(source) else [folder / f"{_EXTRAS}.bin"]
    known = {file.path.resolve() for each in (source, base) if each for file in each.files}
    tensors, added = dict(weights.tensors), []
    for path in paths:
        could_hold = CHECKPOINT_SUFFIX.search(path.name) and not TRAINING_STATE.match(path.name)
        if not could_hold or path.name in ADAPTER_FILES or path.resolve() in known or not path.is_file():
            continue
        try:
            contents = stack.enter_context(open_source(path))
        except FormatError as error:
            if path.stem == _EXTRAS or (isinstance(error, DamagedFileError) and path.suffix in WEIGHTS_SUFFIXES):
                raise
            continue
        if found := _trained(contents, weights, merges=base is not None):
            for name, tensor in found.items():
                if not same_values(tensors.setdefault(name, tensor), tensor):
                    raise MismatchError(
                        f"{path} and the adapter beside it hold different values for {quoted(name)}. Move away the "
                        "file that is not of this training."
                    )
            added.append(contents)
            source.size -= source.unread_files.pop(path.name, 0)
    notes = [*weights.notes, *(f"Took the trained weights in {quoted(each.path.name)} too." for each in added)]
    return replace(weights, tensors=tensors, sources=[source, *added, source] if added else [source], notes=notes)


def _trained(contents: Contents, adapter: Weights, *, merges: bool) -> dict[str, LazyTensor]:
    """The tensors of a neighbouring file that belong to the adapter's model."""
    leaves = {name: t for name, t in named_leaves([("", contents.tree)]) if isinstance(t, LazyTensor)}
    floating = [name for name, tensor in leaves.items() if tensor.dtype.kind == "float" and tensor.shape]
    is_extras = contents.path.stem == _EXTRAS
    if any(map(is_factor, leaves)) and not is_extras:
        return _beside_factors(contents, adapter) if merges else {}
    if floating and ((is_extras and merges) or all(map(PEFT_ROOT.match, floating))):
        return choose_weights(contents).tensors
    is_module = any(name.rpartition(".")[2] in ("weight", "bias") for name in floating)
    if is_module or (floating and (is_extras or _NAMED_AS_WEIGHTS.search(contents.path.name))):
        raise TorchrelayError(
            f"{contents.path} lies beside the adapter and holds weights, such as {quoted(floating[0])}, with no sign "
            f"of where they belong. If they are no part of the model, name {adapter.sources[0].files[0].path} as the "
            "source. Otherwise merge them with the code that trained them."
        )
    return {}


def _beside_factors(contents: Contents, adapter: Weights) -> dict[str, LazyTensor]:
    """The other tensors of a whole PEFT model, if its factors are the adapter's. Otherwise it is another model."""

    def factors(tensors: dict[str, LazyTensor]) -> dict[tuple[str, ...], LazyTensor]:
        matches = ((LORA_NAME.fullmatch(PEFT_ROOT.sub("", name)), tensor) for name, tensor in tensors.items())
        return {found.group("module", "role", "leaf"): tensor for found, tensor in matches if found}

    try:
        tensors = choose_weights(contents).tensors
    except TorchrelayError:
        return {}
    ours, theirs = factors(adapter.tensors), factors(tensors)
    if ours.keys() != theirs.keys() or not all(same_values(ours[key], theirs[key]) for key in ours):
        return {}
    others = {name: tensor for name, tensor in tensors.items() if not is_factor(name)}
    return {} if others.keys() <= adapter.tensors.keys() else others
