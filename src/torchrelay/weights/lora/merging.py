"""Folds a LoRA adapter into its base, so that `from_pretrained` gives the model that was trained."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from torchrelay._advice import option
from torchrelay._errors import MismatchError
from torchrelay._fs import Location
from torchrelay._text import counted, listed, quoted
from torchrelay.formats.core.tree import dotted
from torchrelay.formats.folders import companions
from torchrelay.formats.folders.companions import CONFIG, MODULES
from torchrelay.formats.folders.components import component_folders, has_weights, prefix_of
from torchrelay.formats.source import open_source
from torchrelay.weights.edits.cast import refuse_quantised
from torchrelay.weights.loader.pairing import pair
from torchrelay.weights.lora.adapter import Adapter, read_adapters, unwrapped
from torchrelay.weights.lora.folding import fold
from torchrelay.weights.lora.layout import Config, layout_of
from torchrelay.weights.select.choose import choose_weights
from torchrelay.weights.select.weights import Weights

# What a config that was saved during training says of the training, and not of the merged weights.
_OF_THE_BASE = ("dtype", "torch_dtype", "quantization_config", "use_cache", "_name_or_path")


def merge(weights: Weights, base: Weights, config_from: Location | None, stack: contextlib.ExitStack) -> Weights:
    """The base with the adapters in `weights` folded in. The changed tensors are not yet rounded to its types."""
    refuse_quantised(base, "merged into")
    contents, source = base.sources[0], weights.sources[0].path
    for_diffusers = contents.format == "diffusers pipeline" or "_diffusers_version" in base.config
    adapters = read_adapters(weights, config_from, for_diffusers=for_diffusers)
    if len(adapters) > 1 and not contents.components:
        raise MismatchError(
            f"{source} adapts the components {listed(adapters)}, and {contents.path} is a single model. Name the "
            f"pipeline's folder, or choose one component with {option('select')}."
        )
    own = companions.adapter_folder(source, config_from)
    parts = {prefix: _component(base, prefix) for prefix in contents.components} or {"": base}
    for component, adapter in adapters.items():
        prefix = _place(adapter, component, parts) if contents.components else ""
        config = parts[prefix].config
        if config_from and config_from != own:
            config = companions.read_config(config_from) if not prefix else config
        elif not prefix:
            config = _trained_config(own, config, contents.path)
        parts[prefix] = fold(adapter, parts[prefix], layout_of(adapter, parts[prefix], config))
    added = {}
    if own and (own / MODULES).is_file():  # sentence-transformers' modules after the first are the adapter's own
        if "" not in parts:
            raise MismatchError(
                f"{own / MODULES} has the model in the top folder, and {contents.path} has not. Name the folder of "
                "the base's first module."
            )
        folders = [part for part in component_folders(own) if part != own and has_weights(part)]
        added = {prefix_of(part, own): choose_weights(stack.enter_context(open_source(part))) for part in folders}
        parts = {"": parts[""], **added}
    tensors = {dotted(prefix, name): t for prefix, part in parts.items() for name, t in part.tensors.items()}
    gone = {name: tensor.nbytes for name, tensor in base.tensors.items() if name not in tensors}
    originals = {name: tensor.nbytes for name, tensor in weights.tensors.items() if ".original_module." in name}
    layers = sum(len(adapter.layers) for adapter in adapters.values())
    return replace(
        base,
        key=weights.key,
        tensors=tensors,
        stored_names={name: stored for name, stored in base.stored_names.items() if name in tensors},
        sources=[*weights.sources, *(part.sources[0] for part in added.values()), *base.sources],
        configs={
            f"{prefix.replace('.', '/')}/{CONFIG}".lstrip("/"): config
            for prefix, part in parts.items()
            for config in part.configs.values()
        },
        origins={dotted(prefix, name): each for prefix, part in parts.items() for name, each in part.origins.items()},
        dropped=base.dropped | weights.dropped | gone | originals,
        notes=[
            *weights.notes,
            f"Merged {counted(layers, 'LoRA layer')} into {contents.path}.",
            *base.notes,
            *(note for part in parts.values() for note in part.notes),
        ],
    )


def _component(base: Weights, prefix: str) -> Weights:
    source = base.sources[0].components[prefix]
    return Weights("", {str(name): tensor for name, tensor in source.tree.items()}, sources=[source])


def _place(adapter: Adapter, component: str, parts: Mapping[str, Weights]) -> str:
    """The component that an adapter is for. One that does not say is for the only component that has its layers."""
    if component in parts:
        return component
    names = [f"{unwrapped(module)}.weight" for module in adapter.layers]
    fitting = [
        prefix for prefix, part in parts.items() if not component and len(pair(names, part.tensors)) == len(names)
    ]
    if len(fitting) != 1:
        what = f"is for the component {quoted(component)}" if component else f"fits {len(fitting)} components"
        raise MismatchError(
            f"{adapter.path} {what}, and the base has {listed(parts)}. Name the pipeline that it was trained on, or "
            "the folder of its component."
        )
    return fitting[0]


def _trained_config(folder: Location | None, base: Config, base_path: Location) -> Config:
    """The config that was saved beside the adapter, which alone has the labels' names, or else the base's."""
    trained = companions.read_config(folder)
    is_text_part = trained.get("model_type") == (base.get("text_config") or {}).get("model_type")
    if (
        "model_type" not in trained
        or "model_type" not in base
        or (is_text_part and trained["model_type"] != base["model_type"])
    ):
        return base
    if trained["model_type"] != base["model_type"]:
        raise MismatchError(
            f"{folder} has the config of a {quoted(trained['model_type'])} model, but {base_path} is a "
            f"{quoted(base['model_type'])} model. Name the base that it was trained on, or remove that {CONFIG}."
        )
    kept = {
        key: value
        for key, value in base.items()
        if key in _OF_THE_BASE or (key == "architectures" and not trained.get(key))
    }
    return {key: value for key, value in trained.items() if key not in _OF_THE_BASE} | kept
