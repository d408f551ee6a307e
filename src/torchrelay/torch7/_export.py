"""`convert`: a Torch7 network in a form that needs neither Torch7 nor torchrelay."""

import os
import runpy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from torchrelay._advice import option
from torchrelay._errors import FormatError, TorchrelayError, UsageError
from torchrelay._fs import Location, StrPath, as_location, atomic_file, atomic_folder, entries, listing, refuse_existing
from torchrelay._text import counted, listed, printable, size_text
from torchrelay._torch import private
from torchrelay.torch7._build import build
from torchrelay.torch7._examples import Shapes, example_inputs, largest_error, run
from torchrelay.torch7._load import read_network
from torchrelay.torch7._source import python_source

_FOLDER_ENTRIES = frozenset({"model.py", "model.safetensors", "__pycache__"})
_OTHER_FORMATS = (".safetensors", ".pt", ".pth", ".bin", ".t7", ".py")


@dataclass(frozen=True)
class ConvertReport:
    """What `convert` wrote, and how it was checked.

    Example:
        torch7.save("tanh.t7", torch7.Object("nn.Tanh"))
        report: torch7.ConvertReport = torch7.convert("tanh.t7", "tanh/", input_shape=(2, 3))
        assert report.max_error == 0
    """

    source: Location
    output: Location
    format: str  # "onnx" or "folder"
    output_size: int  # in bytes
    elements: int  # of the parameters; shared ones count once
    max_error: float | None  # against the loaded module; None if no input shape was given
    dynamic_batch: bool

    def __str__(self) -> str:
        checks = ["layers, settings and weights equal the loaded module's"] * (self.format == "folder")
        if self.max_error is not None:
            checks.append(f"outputs differ from the loaded module's by at most {self.max_error:.2g}")
        rows = [("weights", counted(self.elements, "element")), *(("checked", check) for check in checks)]
        if self.format == "onnx":
            rows.append(("batch", "dynamic" if self.dynamic_batch else "fixed: the network takes no other size"))
        rows.append(("size", size_text(self.output_size)))
        lines = [f"Converted {self.source} to {self.output}", *(f"  {label:8} {text}" for label, text in rows)]
        return "\n".join(map(printable, lines))


def convert(
    source: StrPath,
    output: StrPath,
    *,
    input_shape: Sequence[int] | Shapes | None = None,
    select: str | None = None,
    force: bool = False,
) -> ConvertReport:
    """Write a Torch7 network as ONNX or as PyTorch source. The result is kept only if it agrees with `load_module`.

    Args:
        source: A Torch7 file.
        output: An `.onnx` file, or a folder for `model.py` and `model.safetensors`.
        input_shape: The input's shape with its batch dimension, or a list of shapes for a table. ONNX needs it. Its
            batch is the first dimension, or the second if the first is a recurrent layer's time.
        select: The dotted key of the network, as `load_module` takes it.
        force: Replace an existing output, once the new one is complete.

    Raises:
        FormatError: A layer cannot be converted, or the result does not agree with the loaded module.
        MismatchError: The network does not take input of `input_shape`.

    Example:
        torch7.save("linear.t7", torch7.Object("nn.Linear", {"weight": np.ones((3, 4), np.float32)}))
        print(torch7.convert("linear.t7", "linear/", input_shape=(1, 4)))
    """
    path, target, shapes = as_location(source), as_location(output), _shapes(input_shape)
    suffix = "" if str(output).endswith(("/", os.sep)) else target.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise UsageError(f"convert writes an .onnx file or a folder, not {target}. For the weights alone, use release.")
    if suffix == ".onnx" and not shapes:
        raise UsageError(f"ONNX needs the input's shape. Give {option('input_shape')}, with the batch dimension.")
    refuse_existing(target, force=force)
    on_disk = isinstance(path, Path) and isinstance(target, Path)
    if path == target or (on_disk and path.exists() and target.exists() and os.path.samefile(str(path), str(target))):
        raise TorchrelayError(f"{target} is the source itself. Choose another output.")
    description = read_network(path, select, "select")
    description.check_size()
    network = build(description, "select")
    try:
        return _write(network, path, target, shapes, as_onnx=suffix == ".onnx", force=force)
    except RecursionError:
        raise FormatError(
            f"{path} nests its containers deeper than PyTorch can follow, which takes up to four calls for each. "
            f"Convert a part of it with {option('select')}, or raise Python's limit with sys.setrecursionlimit."
        ) from None


def _write(
    network: nn.Module, path: Location, target: Location, shapes: Shapes, *, as_onnx: bool, force: bool
) -> ConvertReport:
    elements = sum(parameter.numel() for parameter in network.parameters())
    if not as_onnx:
        error = _write_folder(network, target, shapes, force)
        size = sum(file.stat().st_size for file in entries(target))
        return ConvertReport(path, target, "folder", size, elements, max_error=error, dynamic_batch=True)
    from torchrelay.torch7._onnx import export

    data, error, dynamic_batch = export(str(path), network, shapes)
    with atomic_file(target, size=len(data), force=force) as out:
        out.write(data)
    return ConvertReport(path, target, "onnx", len(data), elements, max_error=error, dynamic_batch=dynamic_batch)


def _shapes(given: Any) -> Shapes:
    def is_shape(value: Any) -> bool:
        return isinstance(value, tuple | list) and bool(value) and all(type(n) is int and n > 0 for n in value)

    if given is None:
        return []
    shapes = [given] if is_shape(given) else given
    if not isinstance(shapes, tuple | list) or not all(map(is_shape, shapes)):
        raise UsageError(f"{given!r} is not an input shape. Give positive sizes such as (1, 3, 224, 224).")
    return shapes


def _write_folder(network: nn.Module, target: Location, shapes: Shapes, force: bool) -> float | None:
    if target.is_dir() and (others := sorted(set(listing(target)) - _FOLDER_ENTRIES)):
        raise TorchrelayError(f"{target} also holds {listed(others, 3)}, which would be lost. Choose another folder.")
    inputs = example_inputs(network, shapes) if shapes else None
    source = python_source(network)
    # safetensors refuses two names for one memory, and build() ties them again.
    state, seen = {}, set()
    for name, tensor in network.state_dict().items():
        state[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    files = {"model.safetensors": save(state, {"format": "pt"}), "model.py": source.encode()}
    with tempfile.TemporaryDirectory() as trial, torch.random.fork_rng(devices=[]):  # building draws initial weights
        for name, data in files.items():
            Path(trial, name).write_bytes(data)
        rebuilt = runpy.run_path(str(Path(trial, "model.py")))["load"]()
    error = None if inputs is None else largest_error(run(network, inputs), run(rebuilt, inputs))
    if not _same(network, rebuilt) or (inputs is not None and error is None):
        raise FormatError(
            f"The source written for {target} does not rebuild the loaded module, so it was not kept. "
            "Make any registered converter return stock torch.nn layers, or convert to .onnx."
        )
    with atomic_folder(target, size=sum(map(len, files.values())), force=force) as folder:
        for name, data in files.items():
            with folder.create(name, size=len(data)) as out:
                out.write(data)
    return error


def _same(first: nn.Module, second: nn.Module) -> bool:
    """Whether two modules have the same layers, settings, ties and weights."""
    weights = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return _blueprint(first) == _blueprint(second) and all(torch.allclose(a, b, 0, 0, True) for a, b in weights)


def _blueprint(network: nn.Module) -> list[Any]:
    first_names: dict[int, str] = {}
    parts: list[Any] = []
    for name, module in network.named_modules(remove_duplicate=False):
        # A size is the same whether it is given once or for each dimension.
        settings = {key: _plain(value) for key, value in vars(module).items() if not key.startswith("_")}
        hooks = len(private.forward_pre_hooks(module)), len(private.forward_hooks(module))
        parts.append((name, first_names.setdefault(id(module), name), type(module).__name__, settings, hooks))
    for name, tensor in network.state_dict(keep_vars=True).items():
        parts.append((name, first_names.setdefault(id(tensor), name), tensor.requires_grad))
    return parts


def _plain(value: Any) -> Any:
    if type(value) is tuple and value and all(item == value[0] for item in value):
        return _plain(value[0])
    return repr(float(value) if type(value) is int else value)
