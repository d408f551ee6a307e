"""`load`: has each target plan how it is to be filled, and carries the plan out."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from torchrelay._errors import MismatchError, TorchrelayError, UsageError
from torchrelay._fs import StrPath, as_path
from torchrelay._torch.optimizers import innermost, is_optimizer
from torchrelay.checkpoint import dtensor, ranks
from torchrelay.checkpoint.items import optimizer, optimizer_target, scheduler, stateful
from torchrelay.checkpoint.items.module import ModuleTarget
from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.checkpoint.plan import Plan
from torchrelay.checkpoint.rebuilding import is_plain
from torchrelay.checkpoint.sources import Source
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, descendants
from torchrelay.formats.native.folder import first_undamaged, step_path, steps
from torchrelay.formats.native.reader import open_checkpoint
from torchrelay.formats.native.schema import Item
from torchrelay.formats.source import open_source

_RETURNED_BYTES = 64 << 20  # the most of one item that every rank reads, in a load into sharded targets


class _LeftOutError(TorchrelayError, KeyError):
    """An entry is in the file, but was not returned."""


class Loaded(dict[str, Any]):
    """What `load` and `Checkpoints.resume` return: a dict of the items that were not targets.

    Attributes:
        missing: The names that `strict=False` left unfilled in the targets.
        unexpected: The names that `strict=False` left unused in the file.

    Example:
        tr.save("state.safetensors", model=torch.nn.Linear(4, 2), epoch=3)
        loaded = tr.load("state.safetensors", model=torch.nn.Linear(4, 2, bias=False), strict=False)
        assert loaded == {"epoch": 3} and loaded.unexpected == ["model.bias"]
    """

    def __init__(
        self, items: Mapping[str, Any], missing: list[str], unexpected: list[str], left_out: Mapping[str, str]
    ) -> None:
        super().__init__(items)
        self.missing, self.unexpected, self._left_out = missing, unexpected, left_out

    def __missing__(self, name: str) -> Any:
        if name in getattr(self, "_left_out", ()):
            raise _LeftOutError(f"{name} {self._left_out[name]}.")
        raise KeyError(name)


class Request(NamedTuple):
    """The arguments of one `load` or `resume`, and the ranks that take part."""

    targets: Mapping[str, Any]
    call: ranks.Call
    strict: bool
    select: str | None = None
    resuming: bool = False


def load(path: StrPath, /, *, select: str | None = None, strict: bool = True, **targets: Any) -> Loaded:
    """Fill `targets` in place from the items of the same names, and return the other items.

    If anything is damaged or does not fit, no target changes. If a target is sharded, as under FSDP2, every rank must
    make the call, and each reads its own shards.

    Args:
        path: A checkpoint, a `Checkpoints` folder, or anything else that `release` reads.
        select: The key of the weights for the one module among the targets, where the file has several sets.
        strict: If False, load whatever fits, and name the rest in the result's `missing` and `unexpected`.
        **targets: Modules, optimizers, tensors and other objects with a `load_state_dict`.

    Returns:
        A dict of the other items. They are read into CPU memory, an optimizer's state included.

    Raises:
        MismatchError: The file does not fit the targets.
        DamagedFileError: The file is truncated or corrupt.

    Example:
        model = torch.nn.Linear(4, 2)
        tr.save("state.safetensors", model=model, epoch=3)
        state = tr.load("state.safetensors", model=model)
        assert state["epoch"] == 3
    """
    check_targets(targets)
    if select is not None and sum(isinstance(target, nn.Module) for target in targets.values()) != 1:
        raise UsageError("select chooses the weights for one module. Pass exactly one module as a target.")
    source = as_path(path)
    call = ranks.loading(source) if dtensor.any_among(targets.values()) else ranks.Call(alone=True)
    with call.together():
        found = call.all_gather(steps(source) if os.path.isdir(source) else [])[0]
    request = Request(targets, call, strict, select)
    if found:
        return first_undamaged(source, found, lambda step: load_step(source, step, request))
    with call.together(), open_source(source) as contents:
        return _restore(contents, request)


def load_step(folder: Path, step: int, request: Request) -> Loaded:
    """Load one file of a `Checkpoints` folder. All of it is verified, as `release` does, so that both choose alike."""
    path, call = step_path(folder, step), request.call
    remedy = f"Every node must see the same {folder}: use a shared file system, or copy the checkpoint."
    with call.together(), Files() as files:
        if call.rank and not path.exists():
            raise MismatchError(f"{path} does not exist on rank {call.rank}. {remedy}")
        contents = open_checkpoint(path, files)
        if call.all_gather(contents.checksum)[0] != contents.checksum:
            raise MismatchError(f"{path} holds another state than rank 0's file of that name. {remedy}")
        return _restore(contents, request, verify=contents.tensors.values())


def check_targets(targets: Mapping[str, Any]) -> None:
    for name, target in targets.items():
        if isinstance(target, type) or not (isinstance(target, Tensor) or hasattr(target, "load_state_dict")):
            raise UsageError(
                f"{name} cannot be filled: it is a {stateful.class_name(target)}, with no load_state_dict. "
                "Leave it out, and take its value from the dict that is returned."
            )


def _restore(contents: Contents, request: Request, verify: Iterable[LazyTensor] = ()) -> Loaded:
    targets, call, strict, select, resuming = request
    is_sharded = dtensor.any_among(targets.values())
    modules = {name: target for name, target in targets.items() if isinstance(target, nn.Module)}
    has_ddp = any(isinstance(layer, DistributedDataParallel) for each in modules.values() for layer in each.modules())
    continues = resuming or any(map(optimizer.takes_steps, targets.values()))
    plan = Plan(contents, call, strict=strict, resuming=resuming, continues=continues, has_ddp=has_ddp)
    with contextlib.ExitStack() as stack:
        stack.callback(plan.discard)
        source = Source(contents, stack)
        # Our own files have the names that the user gave, so among several targets an unknown name is a mistake.
        guess = not resuming and len(targets if source.is_ours else modules) == 1
        for name, module in modules.items():
            target = ModuleTarget(name, module)
            if saved := source.module(target, select, guess=guess):
                target.plan(plan, saved)
            else:
                plan.missing.append(name)
        _plan_others(plan, source, targets)
        rest = {name: item for name, item in source.items.items() if name not in source.used and name not in targets}
        left_out = {name: why for name, item in rest.items() if (why := _why_left_out(item, is_sharded))}
        states = {name: item.state for name, item in rest.items() if name not in left_out}
        contents.check_expansion(_tensors(states))
        values = {name: plan.transfer.value(state, (name,)) for name, state in states.items()}
        plan.carry_out(verify)
    return Loaded(values, [*plan.missing, *plan.misfits], [*plan.unexpected, *plan.misfits], left_out)


def _plan_others(plan: Plan, source: Source, targets: Mapping[str, Any]) -> None:
    """Every kind of target but modules, each by the file in `items` that knows it."""
    names = optimizer.names_among(targets)
    spare = [item.state for name, item in source.items.items() if name not in source.used]
    plan.spare_shapes = {tensor.shape for tensor in _tensors([each for each in spare if not _has_optimizer(each)])}
    orders: optimizer_target.GroupOrders = {}
    has_scheduler = any(hasattr(each, "optimizer") and not is_optimizer(each) for each in targets.values())
    # A scheduler needs to know how its optimizer's groups were paired, and others may draw from the generators.
    for name in sorted(targets, key=lambda name: _turn(targets[name])):
        if isinstance(target := targets[name], nn.Module):
            continue
        if (saved := source.state(name, targets)) is None:
            plan.missing.append(name)
        elif isinstance(target, Tensor):
            plan.fill(name, saved.state, target)
        elif optimizer.takes_steps(target):
            orders |= optimizer_target.plan_load(plan, name, target, saved, names)
            # After `load`, a script may restore its scheduler by a second call, or from the returned dict.
            if id(target) in orders and not has_scheduler and (plan.resuming or not source.has_scheduler()):
                scheduler.check_unscheduled(plan, name, target, saved)
        elif isinstance(target, LRScheduler):
            scheduled = getattr(target, "optimizer", None)
            scheduler.plan_load(
                plan, name, target, saved, orders.get(id(scheduled), orders.get(id(innermost(scheduled))))
            )
        else:
            stateful.plan_load(plan, name, target, saved)


def _turn(target: object) -> int:
    return 0 if optimizer.takes_steps(target) else 2 if isinstance(target, RandomState) else 1


def _tensors(tree: object) -> list[LazyTensor]:
    return [node for node in descendants(tree) if isinstance(node, LazyTensor)]


def _has_optimizer(tree: object) -> bool:
    return any(isinstance(node, Mapping) and "param_groups" in node for node in descendants(tree))


def _why_left_out(item: Item, is_sharded: bool) -> str | None:
    if not is_plain(item.state):
        return "holds objects that only unpickling could rebuild. Use torch.load if you trust the file"
    if is_sharded and (
        item.kind == "module"
        or _has_optimizer(item.state)
        or sum(tensor.nbytes for tensor in _tensors(item.state)) > _RETURNED_BYTES
    ):
        return "is not returned beside sharded targets, since every rank would hold it whole. Give it a target"
    return None
