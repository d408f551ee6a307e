"""Folds a LoRA adapter into its base, as PEFT's `merge_and_unload` does."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrelay._errors import FormatError, MismatchError
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.weights.edits.adapter import Adapter
from torchrelay.weights.edits.cast import refuse_quantised
from torchrelay.weights.edits.computed import Computed, Values, all_values, in_step
from torchrelay.weights.select.weights import Weights

INPUT_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|embeddings?)\.weight"
)
OUTPUT_HEAD = "lm_head.weight"
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")  # their blocks store (in, out)


def merge(weights: Weights, adapter: Adapter, base: Weights) -> Weights:
    """`weights` are what `adapter` was read from."""
    refuse_quantised(base, "merged into")
    in_base = _naming(adapter, base)
    tensors = _with_replaced(adapter, base, in_base)
    touched = {in_base(f"{module}.weight") for module in adapter.layers} | set(map(in_base, adapter.copied))
    tie = _embedding_tie(adapter, base, tensors, touched)
    for name in tie[1:]:
        tensors.setdefault(name, tensors[tie[0]])
    for name in adapter.copied:
        tensors[in_base(name)] = _like_base(in_base(name), adapter.replaced[name], base)
    for module in adapter.layers:
        tensors |= _merged_layer(adapter, module, in_base(module), tensors, base)

    changes: dict[str, Any] = {}
    notes = [f"Merged {counted(len(adapter.layers), 'LoRA layer')} into {base.sources[0].path}."]
    if adapter.config.get("ensure_weight_tying") and len(changed := touched.intersection(tie)) == 1:
        tensors |= dict.fromkeys(tie, tensors[changed.pop()])
    if len({tensors[name].identity for name in tie}) > 1:
        changes["tie_word_embeddings"] = False
        notes.append(f"The adapter trained {listed(tie)} apart, so they are no longer tied.")
    for name, tensor in base.tensors.items():
        if tensors[name].shape != tensor.shape and INPUT_EMBEDDING.fullmatch(name):
            changes["vocab_size"] = size = tensors[name].shape[0]
            notes.append(f"The adapter has a vocabulary of {size:,}, and the base of {tensor.shape[0]:,}.")
    if changes and isinstance(text := base.config.get("text_config"), dict):  # a multimodal model's language model
        changes["text_config"] = text | changes
    if added := [name for name in tensors if name not in base.tensors and name not in tie]:
        notes.append(
            f"The adapter adds {listed(added, 5)}. Load the result with the class and labels that it was trained as."
        )
    return replace(
        base,
        key=weights.key,
        tensors=tensors,
        sources=[*weights.sources, *base.sources],
        config_changes=changes,
        dropped=base.dropped | weights.dropped | adapter.unused,
        notes=[*base.notes, *weights.notes, *notes],
    )


def _naming(adapter: Adapter, base: Weights) -> Callable[[str], str]:
    """`from_pretrained` adds or removes one prefix, such as `transformer.`, so the base's file may differ by that."""
    modules = {name.rpartition(".")[0] for name in base.tensors}
    inner = f"{next(iter(adapter.layers)).partition('.')[0]}."
    outers = dict.fromkeys(f"{name.partition('.')[0]}." for name in modules)
    namings = [("", ""), (inner, ""), *(("", outer) for outer in sorted(outers))]
    old, new = max(
        namings, key=lambda pair: sum(pair[1] + each.removeprefix(pair[0]) in modules for each in adapter.layers)
    )
    return lambda name: new + name.removeprefix(old)


def _with_replaced(adapter: Adapter, base: Weights, in_base: Callable[[str], str]) -> dict[str, LazyTensor]:
    """The base as training saw it. A trained bias or a resized embedding is changed in place, under all its names."""
    ties = {name: names for names in base.ties for name in names}
    replaced = {in_base(name): tensor for name, tensor in adapter.replaced.items() if name not in adapter.copied}
    tensors = base.tensors | {
        alias: _like_base(alias, t, base) for name, t in replaced.items() for alias in ties.get(name, ())
    }
    return tensors | {name: _like_base(name, tensor, base) for name, tensor in replaced.items()}


def _like_base(name: str, tensor: LazyTensor, base: Weights) -> LazyTensor:
    """PEFT loads a saved tensor into a module of the base's type."""
    old = base.tensors.get(name)
    # The first size may differ: it is that of a vocabulary, or a count of labels.
    if old and (old.dtype.kind, old.shape[1:]) != (tensor.dtype.kind, tensor.shape[1:]):
        raise MismatchError(
            f"{quoted(name)} is {tensor} in the adapter, but {old} in {base.sources[0].path}. Name the base that it "
            "was trained on."
        )
    like = old or max(base.tensors.values(), key=lambda each: each.numel)
    return Computed.cast(name, tensor, like.dtype) if tensor.dtype.kind == like.dtype.kind == "float" else tensor


def _embedding_tie(adapter: Adapter, base: Weights, tensors: dict[str, LazyTensor], touched: set[str]) -> list[str]:
    """The input embedding and the head, if the base's config ties them. Its file then holds only the first."""
    config = base.config
    tied = config.get("tie_word_embeddings", bool(config) and OUTPUT_HEAD not in base.tensors)
    embeddings = [name for name in base.tensors if INPUT_EMBEDDING.fullmatch(name)]
    changed = touched.intersection([*embeddings, OUTPUT_HEAD])
    if not tied or not (changed or OUTPUT_HEAD in tensors):
        return []
    classes, task = str(config.get("architectures")), adapter.config.get("task_type")
    has_head = (
        OUTPUT_HEAD in touched | tensors.keys()
        or task == "CAUSAL_LM"
        or (not task and re.search("CausalLM|LMHead", classes))
    )
    if has_head and len(embeddings) == 1 and not config.get("is_encoder_decoder"):
        return [embeddings[0], OUTPUT_HEAD]
    hidden_tie = config.get("is_encoder_decoder") or (
        not task and re.search("MaskedLM|PreTraining|Generation", classes)
    )
    if changed and (has_head or hidden_tie):
        raise FormatError(
            f"{adapter.path} changes {listed(sorted(changed))}, which its base ties to tensors that only the model's "
            "class can name. Merge it with PEFT."
        )
    return []


def _merged_layer(
    adapter: Adapter, module: str, target: str, tensors: dict[str, LazyTensor], base: Weights
) -> dict[str, LazyTensor]:
    parts, name, bias = adapter.layers[module], f"{target}.weight", f"{target}.bias"
    is_embedding = "embedding_A" in parts
    down, up = (parts.get(f"embedding_{role}" if is_embedding else role) for role in "AB")
    magnitude = parts.get("magnitude_vector")
    if down is None or up is None or bool(magnitude) != bool(adapter.config.get("use_dora")):
        raise MismatchError(
            f"{adapter.path} holds {listed(f'lora_{role}' for role in parts)} for {quoted(module)}, which is not "
            "what its config calls for. Save the adapter again."
        )
    for needed in [name, bias] if "bias" in parts else [name]:
        if needed not in tensors or tensors[needed].dtype.kind != "float":
            raise MismatchError(
                f"{adapter.path} adapts {quoted(needed)}, which {base.sources[0].path} lacks as a floating tensor. "
                "Name the base that it was trained on, or merge it with PEFT."
            )
    weight, product = tensors[name], (*up.shape[:1], *down.shape[1:])
    transposed = is_embedding or _is_transposed(adapter, module, weight.shape, product, base)
    fits = (
        len(product) > 1 and up.numel == product[0] * down.shape[0] and (not magnitude or magnitude.numel == product[0])
    )
    if (
        not fits
        or weight.shape != (product[::-1] if transposed else product)
        or parts.get("bias", up).shape[:1] != product[:1]
    ):
        raise MismatchError(
            f"{quoted(name)} is {weight} in {base.sources[0].path}, which does not fit the adapter's {down} and {up}. "
            "Name the base that it was trained on."
        )
    scale = adapter.scale(module, down.shape[0])
    update = _Update(weight, down, up, scale, transposed, magnitude)
    merged: dict[str, LazyTensor] = {name: Computed(name, update, [weight], weight.dtype, elementwise=False)}
    if "bias" in parts:
        inputs = [tensors[bias], parts["bias"]]
        merged[bias] = Computed(bias, lambda _, pair: _wide(pair[0]) + _wide(pair[1]) * scale, inputs, inputs[0].dtype)
    return merged


def _is_transposed(adapter: Adapter, module: str, shape: Shape, product: Shape, base: Weights) -> bool:
    """PEFT goes by each layer's class, and saves `fan_in_fan_out` as it was for the last, so a shape counts first."""
    if len(shape) != 2 or shape[0] != shape[1]:
        return len(shape) == 2 and shape != product
    if base.config.get("model_type") in _CONV1D_MODELS:
        return re.search(r"\.(c_\w+|q_attn)$", module) is not None
    return bool(adapter.config.get("fan_in_fan_out"))


def _wide(values: Values) -> Values:
    return values if values.dtype.name == "float64" else values.astype("float32", copy=False)


@dataclass(eq=False)
class _Update:
    """W + scale * up @ down, a box at a time. DoRA then gives each output's weights the length `magnitude`."""

    weight: LazyTensor
    down: LazyTensor
    up: LazyTensor
    scale: float
    transposed: bool
    magnitude: LazyTensor | None
    _loaded: "tuple[Values, Values, Values | None] | None" = None  # held only while this weight streams

    def __call__(self, corner: Shape, inputs: Sequence[Values]) -> Values:
        import numpy as np

        [values] = inputs
        left, right, lengths = self._loaded = self._loaded or self._load()
        box = _slices(corner, values.shape)
        if tuple(each.stop for each in box) == self.weight.shape:
            self._loaded = None
        merged = self._sum(left, right, corner, values)
        if lengths is not None:
            merged *= np.broadcast_to(lengths, self.weight.shape)[box]
        return merged

    def _sum(self, left: Values, right: Values, corner: Shape, values: Values) -> Values:
        rows, *rest = _slices(corner, values.shape)
        delta = (left[rows] @ right[(slice(None), *rest)].reshape(len(right), -1)).reshape(values.shape)
        delta *= self.scale
        delta += _wide(values)
        return delta

    def _load(self) -> "tuple[Values, Values, Values | None]":
        import numpy as np

        dtype = np.float64 if self.weight.dtype.size == 8 else np.float32
        down, up = all_values(self.down).astype(dtype), all_values(self.up).astype(dtype).reshape(self.up.shape[0], -1)
        left, right = (down.T, up.T) if self.transposed else (up, down)
        if self.magnitude is None:
            return left, right, None
        shape, axis = self.weight.shape, int(self.transposed)
        squares = np.zeros([size if each == axis else 1 for each, size in enumerate(shape)])
        others = tuple(each for each in range(len(shape)) if each != axis)
        for corner, [values] in in_step([self.weight], shape):
            part = np.square(self._sum(left, right, corner, values), dtype=np.float64).sum(others)
            squares.reshape(-1)[corner[axis] : corner[axis] + len(part)] += part
        # A padding row of zeros stays zeros.
        lengths = all_values(self.magnitude).astype(np.float64).reshape(squares.shape) / np.sqrt(
            np.where(squares, squares, 1)
        )
        return left, right, lengths.astype(dtype)


def _slices(corner: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(corner, shape, strict=True))
