"""Compares a parallelized module with one device, on the user's own input."""

import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._torch import attachment, private, trees
from torchrelay._torch.module_state import ModuleSnapshot, gradients_set_aside, take_gradient
from torchrelay._torch.tensors import finite_norm, relative_distance, widened
from torchrelay.parallel.api import engines_in, local
from torchrelay.parallel.context import current
from torchrelay.parallel.replica import trace
from torchrelay.parallel.replica.trace import Event
from torchrelay.parallel.torchrun.feed import feed


class Difference(NamedTuple):
    what: str
    error: float  # the distance from one device's value, relative to its size
    tolerance: float


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. Printing it gives the verdict.

    Attributes:
        ok: Whether the outputs, gradients and buffers all agree with one device's.
        layer: The first layer that differs: "" for the module's own `forward`, and `None` if all agree.
        error: The largest relative distance from one device's value.
    """

    ok: bool
    layer: str | None
    error: float
    _text: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


class _Run(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor | None]
    buffers: dict[str, Tensor]
    events: list[Event]
    traces: list[Any]


def verify(module: nn.Module, /, *args: Any, **kwargs: Any) -> VerifyReport:
    """Compare `module(*args, **kwargs)` on its replicas with one device: outputs, gradients and buffers.

    Random layers are held still, and a difference in lower precision is confirmed in float64 before it is reported.
    The module, its gradients and the generators are left as they were. With `sharded=True`, each rank passes its own
    rows, and the whole batch is gathered.

    Example:
        model = tr.parallelize(torch.nn.Linear(8, 2), devices=2)
        report = tr.verify(model, torch.randn(6, 8))
        assert report.ok, report  # names the first layer that differs
    """
    engines = engines_in(module)
    if not engines:
        raise UsageError("verify needs a module that is parallelized, or has such a child. Call parallelize first.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError("verify changes nothing, so it cannot set up lazy layers. Call the module once first.")
    if any(engine.options.sharded and engine.job for engine in engines):
        args, kwargs = _whole_batch(module, args, kwargs)
    # What forward caches out of our reach, such as a random matrix, must be the real one.
    _run(module, (args, kwargs), None, widen=False, holds_still=False)
    report = _judge(module, (args, kwargs), widen=False)
    if report.ok or not any(map(_is_narrow, module.parameters())):
        return report
    # In a deep network rounding alone can flip a ReLU, and move the gradients by a percent. A real fault stays.
    try:
        exact = _judge(module, (args, kwargs), widen=True)
    except RuntimeError:  # The module insists on its own dtype.
        return report
    if not exact.ok:
        return exact
    return VerifyReport(
        True, None, report.error, f"{exact} That is in float64; rounding makes it {report.error:.1e} here."
    )


def _whole_batch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that one process would have, from those of every rank."""
    if (engine := attachment.engine_of(module)) is None or feed.plan is None:
        raise UsageError(
            "With sharded=True, verify takes the parallelized module itself, and a batch from shard(loader)."
        )
    template, tensors = trees.extract((args, kwargs))
    with engine.job.linked(torch.device("cpu")) as link:
        own = None if feed.is_empty(tensors) else link.dumps((template, [tensor.cpu() for tensor in tensors]))
        everyones = [pickle.loads(data) for data in link.share("verify", own) if data]
    parts = [
        engine.split(
            *theirs.fill([tensor.to(like.device) for tensor, like in zip(values, cycle(tensors), strict=False)])
        )
        for theirs, values in everyones
    ]
    count = sum(part.rows for part in parts)
    return parts[0].joined(parts, feed.plan.batch_order() if count == feed.plan.rows else list(range(count)))


def _judge(module: nn.Module, arguments: Any, *, widen: bool) -> VerifyReport:
    parallel = _run(module, arguments, None, widen)
    alone = _run(module, arguments, set(parallel.outputs), widen)
    coarsest = max((torch.finfo(t.dtype).eps for t in alone.outputs.values() if t.is_floating_point()), default=0.0)
    if not widen and any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
        coarsest = max(coarsest, torch.finfo(torch.bfloat16).eps)
    outputs = _compare(parallel.outputs, alone.outputs, "{}", coarsest)
    buffers = _compare(parallel.buffers, alone.buffers, "buffer {!r}", coarsest)
    gradients = _compare(parallel.gradients, alone.gradients, "the gradient of {!r}", coarsest)
    differences = [*outputs.values(), *buffers.values(), *gradients.values()]
    error = max((difference.error for difference in differences), default=0.0)
    faults = [difference for difference in differences if difference.error > difference.tolerance]
    if not faults and not any(len(replicas) > 1 for _, replicas in parallel.traces):
        return VerifyReport(True, None, error, "One replica did all the work. Use more rows or devices to compare.")
    if not faults:
        return VerifyReport(True, None, error, f"Outputs, gradients and buffers agree with one device, to {error:.1e}.")

    layer = None
    if any(difference in faults for difference in outputs.values()):
        layer = _first_layer(module, alone.events, parallel.traces, math.sqrt(coarsest)) or ""
    # Buffers go wrong from the front, and gradients from the back.
    for name, difference in (*buffers.items(), *reversed(gradients.items())):
        if layer is None and difference in faults:
            layer = name.rpartition(".")[0]
    where = trace.describe_layer(dict(module.named_modules()), layer)
    lines = [f"The replicas differ from one device, first in {where}."]
    lines += [
        f"  {fault.what} is off by {fault.error:.1e} (rounding allows {fault.tolerance:.0e})" for fault in faults[:5]
    ]
    if len(faults) > 5:
        lines.append(f"  and {len(faults) - 5} more")
    lines.append(
        "If it mixes samples, use all_sum, or parallelize the layers around it. If it is a loss, check `combine`. "
        "If the shards are padded to different lengths, pad to the input's length (pad_packed_sequence's total_length)."
    )
    return VerifyReport(False, layer, error, "\n".join(lines))


def _run(module: nn.Module, arguments: Any, wanted: set[str] | None, widen: bool, *, holds_still: bool = True) -> _Run:
    """One forward and backward pass: on the replicas, or, for the outputs that those gave, on one device."""
    template, tensors = trees.extract(arguments)
    inputs = [
        (widened(tensor) if widen and _is_narrow(tensor) else tensor)
        .detach()
        .clone()
        .requires_grad_(tensor.requires_grad)
        for tensor in tensors
    ]
    leaves = {f"argument {position}": leaf for position, leaf in enumerate(inputs) if leaf.requires_grad}
    leaves |= {name: p for name, p in module.named_parameters() if p.requires_grad and p.is_leaf}
    on_replicas = wanted is None
    traces: list[Any] = []
    draws = trace.HeldStill if holds_still else nullcontext
    with (
        gradients_set_aside(list(leaves.values())),
        _undone_afterwards(module, widen),
        nullcontext() if on_replicas else local(module),
        torch.autograd.set_multithreading_enabled(False),
    ):
        current.traces, current.holds_still, current.has_whole_batch = traces, holds_still, True
        try:
            with trace.traced({} if on_replicas else dict(module.named_modules())) as events, draws():
                args, kwargs = template.fill([tensor.clone() for tensor in inputs])
                outputs = trees.named_tensors(module(*args, **kwargs), "output")
            outputs = {path: tensor for path, tensor in outputs.items() if wanted is None or path in wanted}
            roots = [tensor for tensor in outputs.values() if tensor.requires_grad]
            generator = torch.Generator().manual_seed(0)
            grad_outputs = [torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots]
            with draws():
                torch.autograd.backward(roots, grad_outputs) if roots else None
        finally:
            current.traces, current.holds_still, current.has_whole_batch = None, False, False
        gradients = {name: take_gradient(leaf) for name, leaf in leaves.items()}
        buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        return _Run(
            {path: tensor.detach().clone() for path, tensor in outputs.items()}, gradients, buffers, events, traces
        )


@contextmanager
def _undone_afterwards(module: nn.Module, widen: bool) -> Iterator[None]:
    snapshot = ModuleSnapshot(module)
    try:
        for tensor in filter(_is_narrow, snapshot.tensors if widen else ()):
            tensor.data = widened(tensor.data)
        for layer in module.modules():  # No gradient may run on into what was computed before the call.
            for table in (vars(layer), private.parameter_table(layer), private.buffer_table(layer)):
                computed = {name: t for name, t in table.items() if isinstance(t, Tensor) and not t.is_leaf}
                table.update({name: tensor.detach().requires_grad_() for name, tensor in computed.items()})
        yield
    finally:
        snapshot.restore()


def _compare(found: dict[str, Any], expected: dict[str, Any], label: str, eps: float) -> dict[str, Difference]:
    # A gradient that is zero on paper, like a bias's before batch norm, is all rounding. Its fellows set its scale.
    norms = [finite_norm(tensor) for tensor in expected.values() if tensor is not None]
    floor = 0.01 * max(norms, default=0.0) if "gradient" in label else 0.0
    differences = {}
    for name in expected | found:
        ours, theirs, tolerance = found.get(name), expected.get(name), 0.0
        if ours is None or theirs is None:
            error = math.inf if any(tensor is not None and finite_norm(tensor) for tensor in (ours, theirs)) else 0.0
        else:
            error = relative_distance(ours, theirs, floor)
            if theirs.is_floating_point() or theirs.is_complex():
                tolerance = math.sqrt(max(eps, torch.finfo(theirs.dtype).eps))
        differences[name] = Difference(label.format(name), error, tolerance)
    return differences


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _first_layer(module: nn.Module, reference: list[Event], traces: list[Any], tolerance: float) -> str | None:
    """The layer that was running when the shards' values first stopped adding up to one device's."""
    names = {id(layer): name for name, layer in module.named_modules()}
    by_shard: dict[int, list[Event]] = {}
    for root, shards in traces:
        for position, events in enumerate(shards):
            renamed = [event._replace(layer=f"{names[id(root)]}.{event.layer}".lstrip(".")) for event in events]
            by_shard.setdefault(position, []).extend(renamed)
    if (layer := trace.first_difference(reference, by_shard.values(), tolerance)) is not None:
        return layer
    roots = {names[id(root)] for root, _ in traces}
    return roots.pop() if len(roots) == 1 else None
