"""`load`: has each target plan how it is to be filled, and carries the plan out."""

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from torchrelay._errors import DamagedFileError, MismatchError, TorchrelayError, UsageError
from torchrelay._fs import Location, StrPath, Url, as_location
from torchrelay._text import counted
from torchrelay._torch import aborts
from torchrelay._torch.optimizers import innermost, is_optimizer
from torchrelay.checkpoint import dtensor, foresight, lone_saves, members, objects, ownership, ranks
from torchrelay.checkpoint.items import optimizer, optimizer_target, record, scheduler, stateful
from torchrelay.checkpoint.items.module import ModuleTarget
from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.checkpoint.ownership import Known
from torchrelay.checkpoint.plan import Plan
from torchrelay.checkpoint.rank_state import RankState
from torchrelay.checkpoint.rebuilding import is_plain
from torchrelay.checkpoint.sources import Source
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, descendants
from torchrelay.formats.native.folder import first_undamaged, step_of, step_path, steps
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
    """The arguments of one `load` or `resume`. In `targets`, the members of a list or a dict stand in its place."""

    targets: Mapping[str, Any]
    examples: Mapping[str, Any]  # of the classes in which some items are to be returned
    members: Mapping[str, members.Member]
    strict: bool
    select: str | None
    resuming: bool

    @classmethod
    def of(cls, given: Mapping[str, Any], *, strict: bool, select: str | None = None, resuming: bool = False) -> Self:
        targets, places = members.spread(given)
        examples = {name: value for name, value in targets.items() if objects.is_example(value)}
        for name, target in targets.items():
            if name not in places and name not in examples and not members.can_be_filled(target):
                raise UsageError(
                    f"{name} cannot be filled: it is a {objects.class_name(target)}, with no load_state_dict. "
                    "Leave it out, and take its value from the dict that is returned."
                )
        targets = {name: target for name, target in targets.items() if members.can_be_filled(target)}
        if select is not None and sum(isinstance(target, nn.Module) for target in targets.values()) != 1:
            raise UsageError("select chooses the weights for one module. Pass exactly one module as a target.")
        return cls(targets, examples, places, strict, select, resuming)


def load(path: StrPath, /, *, select: str | None = None, strict: bool = True, **targets: Any) -> Loaded:
    """Fill `targets` in place from the items of the same names, and return the other items.

    If anything is damaged or does not fit, no target changes. Only a store that fails while it fills over 64 MiB of
    tensors leaves them half done, and the error says so. If a target is sharded, as under FSDP2, every rank must make
    the call, and each reads its own shards.

    Args:
        path: A checkpoint, a `Checkpoints` folder, or anything else that `release` reads, by path or URL.
        select: The key of the weights for the one module among the targets, where the file has several sets.
        strict: If False, load whatever fits, and name the rest in the result's `missing` and `unexpected`. It
            also turns the refusal of a run that would not be the saved one into a warning.
        **targets: Modules, optimizers and other objects with a `load_state_dict`, or lists and dicts of them; tensors,
            dataclasses and namespaces. An enum or a named tuple is not filled, but gives its class to what is returned.

    Returns:
        A dict of the other items. They are read into CPU memory, an optimizer's state included.

    Raises:
        MismatchError: The file does not fit the targets, or they would not be what was saved.
        DamagedFileError: The file is truncated or corrupt.

    Example:
        model = torch.nn.Linear(4, 2)
        tr.save("state.safetensors", model=model, epoch=3)
        state = tr.load("state.safetensors", model=model)
        assert state["epoch"] == 3
    """
    request, source = Request.of(targets, strict=strict, select=select), as_location(path)
    call = ranks.loading(source) if dtensor.any_among(request.targets.values()) else ranks.Call(alone=True)
    with call.together():
        found = call.all_gather(steps(source) if call.rank == 0 and source.is_dir() else [])[0]
    if found:
        return load_newest(source, found, request, call, Known())[1]
    with call.together(), open_source(source) as contents:
        loaded = _restore(contents, request, call)
    if step_of(source.name) is not None:
        with contextlib.suppress(TorchrelayError):  # A reader need not be allowed to list the folder.
            ownership.note_load(source.parent, Known(set(steps(source.parent))))
    return loaded


def load_newest(
    folder: Location, found: list[int], request: Request, call: ranks.Call, known: Known
) -> tuple[int, Loaded]:
    """Load the newest good one of the steps `found`, and say which. `known` gets what was seen in the folder."""

    def attempt(step: int) -> tuple[int, Loaded]:
        try:
            return step, _load_step(folder, step, request, call, known)
        except DamagedFileError:
            known.damaged.add(step)
            raise

    def relist() -> list[int]:
        with call.together():
            fresh: list[int] = call.all_gather(steps(folder) if call.rank == 0 else None)[0]
        seen.extend(fresh)
        return fresh

    seen = [*found]
    step, loaded = first_undamaged(folder, found, attempt, relist)
    # A step that appeared meanwhile, and was not loaded, is another job's.
    known.steps |= {other for other in seen if other <= step} | known.damaged
    ownership.note_load(folder, known)
    return step, loaded


def _load_step(folder: Location, step: int, request: Request, call: ranks.Call, known: Known) -> Loaded:
    """On a disk all of the checkpoint is verified, as `release` does, so that both choose alike."""
    path = step_path(folder, step)
    remedy = f"Every node must see the same {folder}: use a shared file system, or copy the checkpoint."
    with call.together(), Files() as files:
        if call.rank and not path.exists():
            raise MismatchError(f"{path} does not exist on rank {call.rank}. {remedy}")
        contents = open_checkpoint(path, files)
        if call.all_gather(contents.checksum)[0] != contents.checksum:
            raise MismatchError(f"{path} holds another state than rank 0's file of that name. {remedy}")
        known.has_every_rank = contents.job.size > 1 and contents.job.is_complete
        return _restore(contents, request, call, verify=() if isinstance(path, Url) else contents.tensors.values())


def _restore(contents: Contents, request: Request, call: ranks.Call, verify: Iterable[LazyTensor] = ()) -> Loaded:
    targets, examples, places, strict, select, resuming = request
    is_sharded = dtensor.any_among(targets.values())
    modules = {name: target for name, target in targets.items() if isinstance(target, nn.Module)}
    has_ddp = any(isinstance(layer, DistributedDataParallel) for each in modules.values() for layer in each.modules())
    continues = resuming or any(map(optimizer.takes_steps, targets.values()))
    saved_ranks = RankState(contents, strict=strict)
    if resuming and call.size > 1:
        foresight.compare_ranks(saved_ranks, targets, call)
    plan = Plan(contents, call, saved_ranks, strict=strict, resuming=resuming, continues=continues, has_ddp=has_ddp)
    with contextlib.ExitStack() as stack:
        stack.callback(plan.discard)
        source = Source(contents, saved_ranks.items, places, stack)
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
        containers = {member.keyword for member in places.values()}
        left_out = {name: why for name, item in rest.items() if (why := _why_left_out(item, is_sharded))}
        left_out |= _refuse_differences(plan, targets)
        lone_saves.plan_checks(plan, targets)
        plan.unexpected += [
            name
            for name, item in rest.items()
            if item.kind != "data" and (member := members.member_of(item)) and member.keyword in containers
        ]
        states = {name: item.state for name, item in rest.items() if name not in left_out}
        contents.check_expansion(_tensors(states))
        values = {n: plan.transfer.value(state, (n,), examples.get(n), examples.get(n)) for n, state in states.items()}
        plan.carry_out(verify)
    if modules:
        aborts.note_loaded_weights()
    values = members.gathered(values, source.items)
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
        elif not hasattr(target, "load_state_dict"):
            record.plan_load(plan, name, target, saved)
        else:
            stateful.plan_load(plan, name, target, saved)
            if isinstance(target, RandomState):
                plan.finishes.append(partial(target._part_streams, name, plan.ranks))


def _refuse_differences(plan: Plan, targets: Mapping[str, Any]) -> dict[str, str]:
    """For the items that differ between ranks, and have no rank to go back to. Returns those to leave out, and why."""
    left_out = {}
    remedy = f"Use {counted(plan.ranks.saved_size, 'rank')}" if plan.ranks.is_known else "Save on every rank"
    for name, why in plan.ranks.differing(targets):
        if plan.resuming or (name in targets and (plan.continues or not isinstance(targets[name], nn.Module))):
            plan.departures.append(f"{name} {why}. {remedy}, or make it the same on all; otherwise each gets rank 0's.")
        elif plan.strict and name not in targets:
            left_out[name] = f"{why}. Pass strict=False to get rank 0's"
    return left_out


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
