"""DeepSpeed ZeRO folders. Under stage 3, the weights exist only as slices of each rank's flat float32 buffers."""

import math
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchrelay._errors import FormatError, TorchrelayError
from torchrelay._fs import Location
from torchrelay.formats import detect
from torchrelay.formats.bundles import missing
from torchrelay.formats.core import storage
from torchrelay.formats.core.assembled import joined
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import File, Files, damaged, well_formed
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor, checked_shape
from torchrelay.formats.core.tree import Contents, Unread, key_text
from torchrelay.formats.folders.shards import path_inside

_MODEL = re.compile(r"(?:zero_pp_rank_([0-9]+)_)?mp_rank_00_model_states\.pt", re.IGNORECASE)
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]+)_mp_rank_00_optim_states\.pt", re.IGNORECASE)


class _Buffer:
    """Flat tensors laid end to end, from which slices are taken in order."""

    def __init__(self, parts: Iterable[StridedTensor]) -> None:
        self._parts = deque(part if len(part.shape) == 1 else _flattened(part) for part in parts)

    def take(self, count: int) -> list[StridedTensor]:
        pieces = []
        while count:
            part = self._parts.popleft()
            pieces.append(part.narrow(0, 0, taken := min(count, part.numel)))
            if taken < part.numel:
                self._parts.appendleft(part.narrow(0, taken, part.numel - taken))
            count -= taken
        return pieces

    def check_used(self, subject: str, padding: int) -> None:
        """Elements that no parameter accounts for mean a layout that we do not know, and so wrong values."""
        if (left := sum(part.numel for part in self._parts)) > padding:
            raise FormatError(
                f"{subject} has {left:,} elements left over in a flat buffer, so its layout is not plain ZeRO's. "
                "Merge it with the converter of the framework that trained it."
            )


def is_step_folder(entries: Iterable[Location]) -> bool:
    return any(_MODEL.fullmatch(path.name) or _OPTIMIZER.fullmatch(path.name) for path in entries)


def latest(file: File) -> Location:
    """The step folder that the file `latest` names."""
    from charset_normalizer import from_bytes

    name = str(from_bytes(storage.read(file, 0, min(file.size, 1024))).best() or "").strip()
    step = path_inside(file, name)
    if not step.is_dir():
        raise TorchrelayError(f"{file.name} names the step {name!r}, which is missing. Name another step's folder.")
    return step


def read(folder: Location, entries: Sequence[Location], files: Files) -> Contents:
    for path in entries:
        if path.name.lower().endswith("model_states.pt") and not _MODEL.fullmatch(path.name):
            raise _split(folder, path.name)
    model_paths, optimizer_paths = _by_rank(_MODEL, entries), _by_rank(_OPTIMIZER, entries)

    def rank_file(paths: Mapping[int, Location], rank: int, kind: str) -> Contents:
        if rank not in paths:
            raise missing(folder, f"of rank {rank} (its {kind}_states.pt)")
        return detect.read_file(files.open(paths[rank]), files)

    contents = rank_file(model_paths, 0, "model")
    with well_formed(folder, "its DeepSpeed state"):
        state = contents.tree
        if state.get("ds_autoep_layers"):
            raise _split(folder, "ds_autoep_layers")
        is_stage3 = model_paths[0].name.lower().startswith("zero")
        optimizers = []
        if is_stage3 or 0 in optimizer_paths:
            first = rank_file(optimizer_paths, 0, "optim").tree["optimizer_state_dict"]
            counts = first["partition_count"]
            count = max(counts) if isinstance(counts, list) else counts
            if is_stage3 or all(rank in optimizer_paths for rank in range(count)):
                rest = [rank_file(optimizer_paths, rank, "optim") for rank in range(1, count)]
                optimizers = [first, *(each.tree["optimizer_state_dict"] for each in rest)]
        if is_stage3:
            others = range(1, len(optimizers) if state.get("frozen_param_shapes") else 0)
            models = [state, *(rank_file(model_paths, rank, "model").tree for rank in others)]
            state["module"] = _completed(state, _stage3(str(folder), models, optimizers))
            state.pop("frozen_param_fragments", None)
            contents.notes.append("The parameters are joined from the ranks' master copies, in that copy's type.")
        elif optimizers and all("single_partition_of_fp32_groups" in each for each in optimizers):
            state["master"] = _completed(state, _stage2(str(folder), state, optimizers))
            contents.notes.append("'module' has the training type; --select master gives the float32 master copy.")
        state["optimizer"] = optimizers or state.get("optimizer")
        contents.weight_sets = {"module": dict(state["module"])}
    contents.format = "DeepSpeed ZeRO 3" if is_stage3 else "DeepSpeed ZeRO 1 or 2" if optimizers else "DeepSpeed"
    return contents


def mark_placeholders(contents: Contents) -> None:
    """In a stage 3 model file taken alone, the parameters are empty, and must not pass for the weights."""
    state = contents.tree
    if isinstance(state, dict) and isinstance(state.get("module"), dict) and "ds_version" in state:
        with well_formed(contents.path, "its DeepSpeed state"):
            state["module"] = _completed(state, {})
            contents.weight_sets = {"module": state["module"]}


def _split(folder: Location, sign: str) -> FormatError:
    return FormatError(
        f"{folder} is split by tensor, pipeline or expert parallelism ({sign!r}), and does not record how to join the "
        "parts. Merge it with the converter of the framework that trained it."
    )


def _by_rank(pattern: re.Pattern[str], entries: Sequence[Location]) -> dict[int, Location]:
    return {int(found[1] or 0): path for path in entries if (found := pattern.fullmatch(path.name))}


def _stage2(subject: str, state: Any, optimizers: Sequence[Any]) -> dict[str, LazyTensor]:
    """Each group of parameters was laid end to end, and then cut into one part for each rank."""
    parameters = {}
    for group, shapes in enumerate(state["param_shapes"]):
        buffer = _Buffer(optimizer["single_partition_of_fp32_groups"][group] for optimizer in optimizers)
        for name, shape in shapes.items():
            parameters[name] = _parameter(subject, name, shape, buffer.take(_numel(subject, shape)))
        buffer.check_used(subject, padding=2 * len(optimizers) - 1)
    return parameters


def _stage3(subject: str, models: Sequence[Any], optimizers: Sequence[Any]) -> dict[str, LazyTensor]:
    """Each parameter was padded and cut into equal parts, and each rank laid its parts end to end."""
    buffers = [_Buffer(optimizer["fp32_flat_groups"]) for optimizer in optimizers]
    parameters = {}
    for shapes in models[0]["param_shapes"]:
        for name, shape in shapes.items():
            each = -(-_numel(subject, shape) // len(buffers))
            parameters[name] = _parameter(subject, name, shape, [p for buffer in buffers for p in buffer.take(each)])
    for buffer in buffers:
        buffer.check_used(subject, padding=0)
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        parameters[name] = _parameter(subject, name, shape, [model["frozen_param_fragments"][name] for model in models])
    return parameters


def _parameter(subject: str, name: str, shape: Any, padded: Sequence[StridedTensor]) -> LazyTensor:
    dtype = padded[0].dtype if padded else DTYPES["float32"]
    pieces = _Buffer(padded).take(_numel(subject, shape))
    return joined(f"tensor {key_text(name)!r} in {subject}", dtype, shape, pieces)


def _completed(state: Any, parameters: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The state_dict with `parameters` in it, and with any placeholder that remains marked as such."""
    module = {**state["module"], **parameters}
    shared = state.get("shared_params") or {}
    for alias, name in dict(shared).items():
        if name in parameters:
            module[alias] = parameters[name]
    shapes = {name: shape for group in state.get("param_shapes") or () for name, shape in group.items()}
    buffers = set(state.get("buffer_names") or ())
    is_empty = {name for name, value in module.items() if isinstance(value, StridedTensor) and value.shape == (0,)}
    if any(name in is_empty and 0 not in shape for name, shape in shapes.items()) or parameters:
        for name in is_empty - buffers - {name for name, shape in shapes.items() if 0 in shape}:
            module[name] = Unread("ZeRO 3 placeholder with no data", "Name the folder that holds every rank's files")
    return module


def _numel(subject: str, shape: Any) -> int:
    return math.prod(checked_shape(subject, shape))


def _flattened(tensor: StridedTensor) -> StridedTensor:
    if not tensor.is_plain and tensor.numel:
        raise damaged(tensor.storage.name, "a flat buffer is not contiguous")
    return StridedTensor(tensor.storage, tensor.dtype, (tensor.numel,), offset=tensor.offset)
