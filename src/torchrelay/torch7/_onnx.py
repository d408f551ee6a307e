"""Exports a network to ONNX, and checks the result with onnxruntime."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import FormatError, MismatchError
from torchrelay._optional import needs_extra
from torchrelay.torch7._examples import FlatSignature, Shapes, example_inputs, largest_error, run
from torchrelay.torch7._layers.recurrent import SequenceLayer, Sequencer, StepLSTM

with needs_extra("Converting to ONNX"):
    import onnxruntime
    import onnxscript  # noqa: F401 (the exporter needs it)

_LARGEST_FILE = 2**31 - 1  # protobuf's limit


class Exported(NamedTuple):
    data: bytes
    error: float
    dynamic_batch: bool


def export(name: str, network: nn.Module, shapes: Shapes) -> Exported:
    """The batch is dynamic if the network takes other sizes of it."""
    if sum(tensor.nbytes for tensor in network.parameters()) > _LARGEST_FILE:
        raise FormatError(f"{name} has more weights than fit in one ONNX file (2 GB). Convert it to a folder.")
    if any(getattr(layer, "always", False) is True for layer in network.modules()):
        raise FormatError(
            f"{name} has dropout that also acts in eval mode, so an ONNX file could not be checked. "
            "Convert it to a folder."
        )
    given = example_inputs(network, shapes)
    axis, batches = _other_batches(network, shapes)
    # The exporter takes a size of 1 for a constant.
    data = _export(name, network, batches[0] if batches else given, axis)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    errors = []
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        for inputs in (given, *batches):
            feed = dict(zip(_names("input", len(inputs)), (each.numpy() for each in inputs), strict=True))
            outputs = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
            found, expected = list(map(torch.from_numpy, outputs)), run(network, inputs)
            if axis is not None and inputs[0].shape[axis] == 1:  # View and Squeeze drop a batch of one; ONNX keeps it
                found, expected = [y.squeeze() for y in found], tuple(y.squeeze() for y in expected)
            errors.append(largest_error(expected, found))
    except Exception as error:  # onnxruntime's errors share no other base
        raise _failed(name, f"onnxruntime cannot run the result: {_cause(error)}") from error
    if None in errors:
        raise _failed(name, "the result does not compute what the loaded module does")
    return Exported(data, max(error or 0.0 for error in errors), axis is not None)


def _other_batches(network: nn.Module, shapes: Shapes) -> tuple[int | None, list[list[Tensor]]]:
    """The batch dimension, if there is one, and inputs for two sizes of it."""
    axis = _batch_axis(network, shapes)
    if len({shape[axis] for shape in shapes}) > 1:
        return None, []
    try:
        return axis, [
            example_inputs(network, [(*shape[:axis], size, *shape[axis + 1 :]) for shape in shapes]) for size in (2, 5)
        ]
    except MismatchError:
        return None, []


def _batch_axis(network: nn.Module, shapes: Shapes) -> int:
    """0, unless the input's first dimension turns out to be the time of a recurrent layer."""
    sequences = (layer for layer in network.modules() if isinstance(layer, nn.RNNBase | SequenceLayer | Sequencer))
    recurrent = next((layer for layer in sequences if not isinstance(layer, StepLSTM)), None)
    if recurrent is None or min(map(len, shapes)) < 2:
        return 0
    lengths: set[int] = set()

    def note_length(layer: nn.Module, inputs: tuple[Any]) -> None:
        (x,) = inputs
        if isinstance(layer, Sequencer):
            lengths.add(len(x))
        else:
            lengths.add((x if isinstance(x, Tensor) else x[-1]).shape[bool(layer.batch_first)])

    hook = recurrent.register_forward_pre_hook(note_length)
    with hook, contextlib.suppress(MismatchError):
        for factor in (1, 2):
            example_inputs(network, [(factor * shape[0], *shape[1:]) for shape in shapes])
    return int(len(lengths) > 1)


def _export(name: str, network: nn.Module, inputs: list[Tensor], axis: int | None) -> bytes:
    dynamic = None if axis is None else {"inputs": tuple({axis: "batch"} for _ in inputs)}
    try:
        with _silence():
            program: Any = torch.onnx.export(
                FlatSignature(_exportable(network)).eval(),
                tuple(inputs),
                input_names=_names("input", len(inputs)),
                output_names=_names("output", len(run(network, inputs))),
                dynamic_shapes=dynamic,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _failed(name, _cause(error)) from error
    # The exporter notes the stack trace of every operation, with the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    return program.model_proto.SerializeToString()


def _exportable(network: nn.Module) -> nn.Module:
    """ONNX has no RReLU, which in eval mode is a LeakyReLU."""
    slopes = {id(each): (each.lower + each.upper) / 2 for each in network.modules() if isinstance(each, nn.RReLU)}
    return copy.deepcopy(network, {key: nn.LeakyReLU(slope) for key, slope in slopes.items()}) if slopes else network


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that it could have used."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300]


def _failed(name: str, cause: str) -> FormatError:
    return FormatError(f"{name} cannot be converted to ONNX ({cause}). Convert it to a folder.")
