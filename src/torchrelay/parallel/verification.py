"""Compares a parallelized module with one device, on the user's own input."""

import copy
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import trees
from torchrelay._torch.tensors import is_plain
from torchrelay.parallel import randomness, tracing
from torchrelay.parallel.api import engines_in, local
from torchrelay.parallel.context import current
from torchrelay.parallel.leaves import borrowed, take_gradient
from torchrelay.parallel.tracing import Event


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
    The module, its gradients and the generators are left as they were.

    Example:
        report = tr.verify(model, x)
        assert report.ok, report  # names the first layer that differs
    """
    engines = engines_in(module)
    if not engines:
        raise TorchrelayError(
            "verify needs a module that is parallelized, or has such a child. Call parallelize first."
        )
    if any(engine.sharded and engine.job for engine in engines):
        raise TorchrelayError(
            "verify needs the whole batch, which no rank has with sharded=True. Run it without torchrun."
        )
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise TorchrelayError("verify changes nothing, so it cannot set up lazy layers. Call the module once first.")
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


def _judge(module: nn.Module, arguments: Any, *, widen: bool) -> VerifyReport:
    spread = _run(module, arguments, None, widen)
    alone = _run(module, arguments, set(spread.outputs), widen)
    coarsest = max((torch.finfo(t.dtype).eps for t in alone.outputs.values() if t.is_floating_point()), default=0.0)
    if not widen and any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
        coarsest = max(coarsest, torch.finfo(torch.bfloat16).eps)
    outputs = _compare(spread.outputs, alone.outputs, "{}", coarsest)
    buffers = _compare(spread.buffers, alone.buffers, "buffer {!r}", coarsest)
    gradients = _compare(spread.gradients, alone.gradients, "the gradient of {!r}", coarsest)
    differences = [*outputs.values(), *buffers.values(), *gradients.values()]
    error = max((difference.error for difference in differences), default=0.0)
    faults = [difference for difference in differences if difference.error > difference.tolerance]
    if not faults and not any(len(replicas) > 1 for _, replicas in spread.traces):
        return VerifyReport(True, None, error, "One replica did all the work. Use more rows or devices to compare.")
    if not faults:
        return VerifyReport(True, None, error, f"Outputs, gradients and buffers agree with one device, to {error:.1e}.")

    layer = None
    if any(difference in faults for difference in outputs.values()):
        layer = _first_layer(module, alone.events, spread.traces, math.sqrt(coarsest)) or ""
    # Buffers go wrong from the front, and gradients from the back.
    for name, difference in (*buffers.items(), *reversed(gradients.items())):
        if layer is None and difference in faults:
            layer = name.rpartition(".")[0]
    where = f"layer {layer!r} ({type(module.get_submodule(layer)).__name__})" if layer else "the module's own forward"
    lines = [f"The replicas differ from one device, first in {where}."]
    lines += [
        f"  {fault.what} is off by {fault.error:.1e} (rounding allows {fault.tolerance:.0e})" for fault in faults[:5]
    ]
    lines += [f"  and {len(faults) - 5} more"] * (len(faults) > 5)
    lines.append("If it mixes samples, parallelize the layers around it instead. If it is a loss, check `combine`.")
    return VerifyReport(False, layer, error, "\n".join(lines))


def _run(module: nn.Module, arguments: Any, wanted: set[str] | None, widen: bool) -> _Run:
    """One forward and backward pass: on the replicas, or, for the outputs that those gave, on one device."""
    template, tensors = trees.extract(arguments)
    inputs = [
        (_wide(tensor) if widen and _is_narrow(tensor) else tensor)
        .detach()
        .clone()
        .requires_grad_(tensor.requires_grad)
        for tensor in tensors
    ]
    leaves = {f"argument {position}": leaf for position, leaf in enumerate(inputs) if leaf.requires_grad}
    leaves |= {name: p for name, p in module.named_parameters() if p.requires_grad and p.is_leaf}
    on_replicas = wanted is None
    traces: list[Any] = []
    with (
        borrowed(list(leaves.values())),
        _undone_afterwards(module, widen),
        nullcontext() if on_replicas else local(module),
        torch.autograd.set_multithreading_enabled(False),
    ):
        current.traces = traces
        try:
            with tracing.still_and_traced({} if on_replicas else dict(module.named_modules())) as events:
                args, kwargs = template.fill([tensor.clone() for tensor in inputs])
                outputs = _named_tensors(module(*args, **kwargs))
            outputs = {path: tensor for path, tensor in outputs.items() if wanted is None or path in wanted}
            roots = [tensor for tensor in outputs.values() if tensor.requires_grad]
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots]
            with tracing.HeldStill():
                torch.autograd.backward(roots, seeds) if roots else None
        finally:
            current.traces = None
        gradients = {name: take_gradient(leaf) for name, leaf in leaves.items()}
        buffers = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
        return _Run(
            {path: tensor.detach().clone() for path, tensor in outputs.items()}, gradients, buffers, events, traces
        )


def _named_tensors(output: Any) -> dict[str, Tensor]:
    leaves: list[trees.Leaf] = []
    trees.flatten(output, 0, "output", leaves, default=0, stop=lambda node, rule: False)
    values = {
        path: value.data if isinstance(value, tuple) and hasattr(value, "data") else value for path, value, _ in leaves
    }
    return {path: value for path, value in values.items() if is_plain(value)}


@contextmanager
def _undone_afterwards(module: nn.Module, widen: bool) -> Iterator[None]:
    tables: list[Any] = [
        table for layer in module.modules() for table in (vars(layer), layer._parameters, layer._buffers)
    ]
    values: list[Any] = [value for table in tables for value in table.values()]
    found = {id(table): table for table in tables}
    for value in values:  # This grows as it goes, to take in nested state.
        inner = (
            vars(value)
            if type(value) is SimpleNamespace or (is_dataclass(value) and hasattr(value, "__dict__"))
            else value
        )
        if type(inner) in (list, dict, set, OrderedDict) and id(inner) not in found:
            found[id(inner)] = inner
            values.extend(inner.values() if isinstance(inner, dict) else inner)
    containers = list(found.values())
    contents = [copy.copy(container) for container in containers]
    tensors: list[Any] = [t for t in values if is_plain(t) and not t.is_sparse]
    saved = [(tensor.data, tensor.detach().clone()) for tensor in tensors]
    generators = randomness.get_states()
    try:
        for tensor in filter(_is_narrow, tensors if widen else ()):
            tensor.data = _wide(tensor.data)
        for table in tables:  # No gradient may run on into what was computed before the call.
            computed = {name: value for name, value in table.items() if isinstance(value, Tensor) and not value.is_leaf}
            table.update({name: tensor.detach().requires_grad_() for name, tensor in computed.items()})
        yield
    finally:
        randomness.set_states(generators)
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for tensor, (data, value) in zip(tensors, saved, strict=True):
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            if not torch.equal(data, value):
                data.copy_(value)


def _compare(found: dict[str, Any], expected: dict[str, Any], label: str, eps: float) -> dict[str, Difference]:
    # A gradient that is zero on paper, like a bias's before batch norm, is all rounding. Its fellows set its scale.
    norms = {name: _norm(tensor) for name, tensor in expected.items()}
    floor = 0.01 * max(norms.values(), default=0.0) if "gradient" in label else 0.0
    differences = {}
    for name in expected | found:
        ours, theirs = found.get(name), expected.get(name)
        error, tolerance = math.inf, 0.0
        if ours is None or theirs is None:
            error = 0.0 if _norm(ours) == _norm(theirs) == 0 else math.inf
        elif ours.shape == theirs.shape:
            ours, theirs = ours.to_dense(), theirs.to_dense()
            if theirs.is_floating_point() or theirs.is_complex():
                tolerance = math.sqrt(max(eps, torch.finfo(theirs.dtype).eps))
            same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            distance = (_wide(ours) - _wide(theirs)).masked_fill(same, 0).norm().nan_to_num(math.inf, math.inf).item()
            error = distance and distance / max(norms[name], floor, 1e-300)
        differences[name] = Difference(label.format(name), error, tolerance)
    return differences


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else _wide(tensor.to_dense()).abs().nan_to_num(0, 0, 0).norm().item()


def _first_layer(module: nn.Module, reference: list[Event], traces: list[Any], tolerance: float) -> str | None:
    """The layer that was running when the replicas' values first stopped adding up to one device's."""
    names = {id(layer): name for name, layer in module.named_modules()}
    seen: dict[tuple[str, bool, int], list[list[float]]] = {}
    counts: Counter[Any] = Counter()
    for root, replicas in traces:
        for rank, events in enumerate(replicas):
            for layer, leaving, summary in events:
                name = f"{names[id(root)]}.{layer}".lstrip(".")
                counts[rank, name, leaving] += 1
                seen.setdefault((name, leaving, counts[rank, name, leaving]), []).append(summary)

    running = [""]
    for name, leaving, expected in reference:
        counts[None, name, leaving] += 1
        summaries = seen.get((name, leaving, counts[None, name, leaving]), [])
        if summaries and all(len(summary) == len(expected) for summary in summaries):
            for value, *parts in zip(expected, *summaries, strict=True):
                # A value that does not depend on the batch, such as a position embedding, is whole on every replica.
                if not any(
                    math.isclose(value, found, rel_tol=tolerance, abs_tol=1e-30) for found in (sum(parts), parts[0])
                ):
                    return running[-1]
        running.pop() if leaving else running.append(name)
    roots = {names[id(root)] for root, _ in traces}
    return roots.pop() if len(roots) == 1 else None
