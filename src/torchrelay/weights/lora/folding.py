"""Folds one adapter into the tensors of one model, once its layout is known."""

import functools
from collections.abc import Iterable

from torchrelay._errors import FormatError, MismatchError
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.storage import Memory, Storage
from torchrelay.formats.core.tensor import LazyTensor, Shape, StridedTensor
from torchrelay.formats.folders.companions import CONFIG
from torchrelay.weights.edits.computed import Computed, Function, same_values
from torchrelay.weights.lora.adapter import Adapter, unwrapped
from torchrelay.weights.lora.layout import Config, Layout, is_parameter
from torchrelay.weights.lora.updates import RowUpdate, Stack, Update, wide
from torchrelay.weights.select.weights import Weights

_STACKS_HELD = 4  # two threads, each between an expert's two stacks


def fold(adapter: Adapter, base: Weights, layout: Layout) -> Weights:
    """The merged tensors, not yet rounded, with the config and the notes that go with them."""
    return _Merge(adapter, base, layout).result()


class _Merge:
    """The merge of one adapter into one model. All names here are stored ones, unless they are the adapter's."""

    def __init__(self, adapter: Adapter, base: Weights, layout: Layout) -> None:
        self.adapter, self.base, self.layout = adapter, base, layout
        unread = set(layout.unread)
        self.tensors = {name: tensor for name, tensor in base.tensors.items() if name not in unread}
        self.origins: dict[str, tuple[LazyTensor | None, DType]] = {}
        self.largest = max(base.tensors.values(), key=lambda tensor: (tensor.dtype.kind == "float", tensor.numel))

    def result(self) -> Weights:
        layout = self.layout
        ties = self._tie()
        for name, tensor in self._whole(ties).items():
            self._replace(name, tensor)
        self._fit_shapes()
        for module, name in layout.weights.items():
            if name not in layout.rows:
                self._add_layer(module, layout.stored[name])
        self._add_rows()
        config, notes = self._settle(ties)
        if config.get("architectures") != self.base.config.get("architectures"):
            notes.append(f"The config now names the trained class, {listed(config['architectures'])}.")
        if "LABEL_0" in (labels := config.get("label2id") or ()) and labels != self.base.config.get("label2id"):
            notes.append(f"The adapter has {counted(len(labels), 'label')}, and does not record their names.")
        configs = {CONFIG: config} if config != self.base.config else {}
        return Weights("", self.tensors, origins=self.origins, configs=configs, notes=notes)

    def _whole(self, ties: Iterable[list[str]]) -> dict[str, LazyTensor]:
        """The tensors that the adapter replaces.

        A trained bias or a resized embedding was changed in place, and so under all its names. A copy was not: the
        other names kept its original, which may have been resized too.
        """
        adapter, stored = self.adapter, self.layout.stored
        shared = {stored[name]: tensor for name, tensor in adapter.originals.items() if name in stored}
        shared |= {stored[name]: tensor for name, tensor in adapter.replaced.items() if name not in adapter.copied}
        followers = {name: shared[each] for names in ties for each in names if each in shared for name in names}
        return followers | {stored[name]: tensor for name, tensor in adapter.replaced.items()}

    def _fit_shapes(self) -> None:
        """Refuse a tensor that the trained config would not load. A buffer is resized, as by a new vocabulary."""
        for name, shape in self.layout.shapes.items():
            if not (tensor := self.tensors.get(name)) or tensor.shape == shape:
                continue
            if name in self.origins:
                raise MismatchError(
                    f"{quoted(name)} is {tensor} in {self.adapter.path}, but the config of {self.base.sources[0].path} "
                    f"needs the shape {list(shape)}. Name the base that it was trained on."
                )
            if name not in self.layout.buffers or self.layout.config.get("vocab_size") not in shape:
                raise MismatchError(
                    f"The trained sizes need {quoted(name)} in the shape {list(shape)}, but {self.adapter.path} lacks "
                    f"it, and the base's is {tensor}. Save the adapter with save_embedding_layers=True, or with that "
                    "layer in modules_to_save."
                )
            self.tensors[name] = _resized(name, tensor, shape)

    def _tie(self) -> list[list[str]]:
        """Give every tied name its tensor, as the loader does. It leaves apart those stored with other values."""
        touched, ties = set(self.layout.stored.values()), []
        for names in self.layout.ties:
            if first := self.tensors.get(names[0]):
                if touched.intersection(names):
                    names = [name for name in names if same_values(first, self.tensors.get(name, first))]
                for name in names:
                    self.tensors.setdefault(name, first)
            ties.append(names)
        return ties

    def _settle(self, ties: Iterable[list[str]]) -> tuple[Config, list[str]]:
        """The config and the notes for the ties. While all of them hold, the files need no name that they lacked."""
        touched = set(self.layout.stored.values())
        ties = [[name for name in names if name in self.tensors] for names in ties]
        apart = []
        for names in ties:
            if changed := [name for name in names if name in touched and name in self.origins]:
                if all(same_values(self.tensors[changed[0]], self.tensors[name]) for name in names):
                    self.tensors |= dict.fromkeys(names, self.tensors[changed[0]])
                    self.origins |= dict.fromkeys(names, self.origins[changed[0]])
                else:
                    apart += names
        if not apart:
            for name in (name for names in ties for name in names[1:] if name not in self.base.tensors):
                del self.tensors[name]
            return self.layout.config, []
        if self.layout.untied is None:
            raise FormatError(
                f"{self.adapter.path} trained {listed(apart, 4)} apart, but this model ties them, and the setting that "
                "would untie them also rescales its outputs. Keep it as an adapter."
            )
        return self.layout.untied, [f"The adapter trained {listed(apart, 4)} apart, so they are no longer tied."]

    def _replace(self, name: str, tensor: LazyTensor) -> None:
        old = self.tensors.get(name)
        # The first size may differ: it is that of a vocabulary, or a count of labels.
        if old and (old.dtype.kind, old.shape[1:]) != (tensor.dtype.kind, tensor.shape[1:]):
            raise MismatchError(
                f"{quoted(name)} is {tensor} in the adapter, but {old} in {self.base.sources[0].path}. Name the base "
                "that it was trained on."
            )
        self.tensors[name], self.origins[name] = tensor, (old, (old or self.largest).dtype)

    def _update(self, name: str, function: Function, *others: LazyTensor) -> None:
        old = self.tensors[name]
        dtype = self.origins[name][1] if name in self.origins else old.dtype
        exact = DTYPES["float64" if old.dtype.size == 8 else "float32"]
        self.tensors[name] = Computed(name, function, [old, *others], exact, elementwise=bool(others))
        self.origins[name] = old, dtype

    def _floating(self, name: str) -> LazyTensor:
        if name not in self.tensors or self.tensors[name].dtype.kind != "float":
            raise MismatchError(
                f"{self.adapter.path} adapts {quoted(name)}, which neither it nor {self.base.sources[0].path} holds as "
                "a floating tensor. Name the base that it was trained on, or merge it with PEFT."
            )
        return self.tensors[name]

    def _scale(self, module: str, rank: int) -> float:
        """PEFT's patterns match a targeted parameter by its own name, and any other layer by its module's."""
        name = self.layout.weights[module]
        return self.adapter.scale(name if is_parameter(self.adapter, name) else unwrapped(module), rank)

    def _misfit(self, name: str, shape: Shape, down: LazyTensor, up: LazyTensor) -> MismatchError:
        is_grouped = (
            len(shape) > 2 and shape[2:] == down.shape[2:] and shape[0] == up.shape[0] and shape[1] < down.shape[1]
        )
        if is_grouped and down.shape[1] % shape[1] == 0:
            return MismatchError(
                f"{quoted(name)} is a grouped convolution, and its LoRA mixes the groups, so no merged weight exists. "
                "Keep it as an adapter."
            )
        return MismatchError(
            f"{quoted(name)} has the shape {list(shape)} in {self.base.sources[0].path}, which does not fit the "
            f"adapter's {down} and {up}. Name the base that it was trained on; a layer that was made anew belongs "
            "in modules_to_save."
        )

    def _add_layer(self, module: str, name: str) -> None:
        parts, (down, up), weight = self.adapter.layers[module], self.adapter.factors(module), self._floating(name)
        product, magnitude = (up.shape[0], *down.shape[1:]), parts.get("magnitude_vector")
        transposed = (
            "embedding_A" in parts or name in self.layout.transposed or (len(product) == 2 and weight.shape != product)
        )
        extras = [parts[role].numel for role in ("magnitude_vector", "bias") if role in parts]
        if weight.shape != (product[::-1] if transposed else product) or any(size != product[0] for size in extras):
            raise self._misfit(name, weight.shape, down, up)
        scale = self._scale(module, down.shape[0])
        self._update(name, Update(weight, down, up, scale, transposed, magnitude))
        if "bias" in parts:
            self._floating(bias := self.layout.stored[f"{unwrapped(module)}.bias"])
            self._update(bias, lambda _, both: wide(both[0]) + wide(both[1]) * scale, parts["bias"])

    def _add_rows(self) -> None:
        """Add the updates of stacked experts, and of the tensors that loading cuts from or joins of stored ones."""
        modules = {module: name for module, name in self.layout.weights.items() if name in self.layout.rows}
        flips: dict[str, list[bool]] = {}
        for module, name in modules.items():
            (down, up), shape = self.adapter.factors(module), self.layout.rows[name][0]
            if self.adapter.layers[module].keys() != {"A", "B"} or len(down.shape) != 2:
                raise FormatError(
                    f"{self.adapter.path} has more than plain LoRA on {quoted(name)}, which transformers converts as "
                    "it loads. Merge it with PEFT."
                )
            product = up.shape[0], down.shape[1]
            flips[module] = [flip for flip in (False, True) if shape[-2:] == (product[::-1] if flip else product)]
            if not flips[module] or down.shape[0] % (shape[0] if len(shape) == 3 else 1):
                raise self._misfit(name, shape, down, up)
        # PEFT's versions lay experts out either way round, so a square stack follows the others.
        stacked = {
            flip[0]
            for module, flip in flips.items()
            if len(flip) == 1 and len(self.layout.rows[modules[module]][0]) == 3
        }
        runs: dict[str, list[tuple[int, int, Stack, int]]] = {}
        for module, name in modules.items():
            (down, up), (shape, pieces) = self.adapter.factors(module), self.layout.rows[name]
            flip, count = flips[module], shape[0] if len(shape) == 3 else 1
            if len(flip) > 1 and len(shape) == 3 and len(flip := list(stacked)) != 1:
                raise FormatError(
                    f"{self.adapter.path} adapts the square experts of {quoted(name)}, and does not record which way "
                    "round their factors go. Merge it with PEFT."
                )
            stack = Stack(down, up, self._scale(module, down.shape[0] // count), shape, flip[0])
            for stored, first, length, start in pieces:
                runs.setdefault(stored, []).append((first, length, stack, start))
        load = functools.lru_cache(_STACKS_HELD)(Stack.load)
        for name, own in runs.items():
            self._update(name, RowUpdate(self._floating(name).shape, own, load))


def _resized(name: str, tensor: LazyTensor, shape: Shape) -> LazyTensor:
    """A small buffer cut to `shape`, or padded with zeros."""
    import numpy as np

    values = np.zeros(shape, tensor.dtype.bits)
    common = tuple(map(min, shape, tensor.shape))
    tensor.verify()
    tensor.fill((0,) * len(shape), values[tuple(map(slice, common))])
    return StridedTensor(
        Storage(Memory(name, values.reshape(-1).view(np.uint8)), 0, values.nbytes), tensor.dtype, shape
    )
