"""Runs the check on the user's own input, on all of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._torch import private, trees
from torchrelay._torch.module_state import ModuleSnapshot
from torchrelay.parallel.api import engines_in
from torchrelay.parallel.check.verdict import Status, Verdict, describe_layer
from torchrelay.parallel.context import current
from torchrelay.parallel.engine import Unverified


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. Printing it gives the verdict.

    Attributes:
        ok: Whether the outputs, gradients and buffers all agree with one device's. It is false too if they could not
            be compared.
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


def verify(module: nn.Module, /, *args: Any, **kwargs: Any) -> VerifyReport:
    """Compare `module(*args, **kwargs)` on its replicas with one device: outputs, gradients and buffers.

    This is the check that `parallelize` runs, on the whole batch. It judges the module with the repairs that earlier
    calls have made, and makes none for samples that mix. The module, its gradients and the generators are left as they
    were. With `sharded=True`, each rank passes its own rows.

    Example:
        model = tr.parallelize(torch.nn.Linear(8, 2), devices=2)
        report = tr.verify(model, torch.randn(6, 8))
        assert report.ok, report  # names the first layer that differs
    """
    if not engines_in(module):
        raise UsageError("verify needs a module that is parallelized, or has such a child. Call parallelize first.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError("verify changes nothing, so it cannot set up lazy layers. Call the module once first.")
    snapshot, verdicts = ModuleSnapshot(module), list[tuple[nn.Module, Verdict | None]]()
    try:
        current.verdicts = verdicts
        _detach_computed_attributes(module)
        with torch.inference_mode(False):
            args, kwargs = trees.map_tensors(
                lambda t: t.detach().requires_grad_(t.requires_grad).clone(), (args, kwargs)
            )
        module(*args, **kwargs)
    except Unverified as failure:
        return _failed(module, *failure.args)
    finally:
        current.verdicts = None
        snapshot.restore()
    if not (errors := [verdict.error for _, verdict in verdicts if verdict is not None]):
        return VerifyReport(True, None, 0.0, "One replica did all the work. Use more rows or devices to compare.")
    return VerifyReport(
        True, None, max(errors), f"Outputs, gradients and buffers agree with one device, to {max(errors):.1e}."
    )


def _detach_computed_attributes(module: nn.Module) -> None:
    for layer in module.modules():
        for table in (vars(layer), private.parameter_table(layer), private.buffer_table(layer)):
            computed = {name: t for name, t in table.items() if isinstance(t, Tensor) and not t.is_leaf}
            table.update({name: tensor.detach().requires_grad_() for name, tensor in computed.items()})


def _failed(module: nn.Module, inner: nn.Module, error: Exception) -> VerifyReport:
    verdict, layers = getattr(error, "verdict", Verdict(Status.UNKNOWN, str(error))), dict(module.named_modules())
    prefix = next((name for name, layer in layers.items() if layer is inner), "")
    layer = f"{prefix}.{verdict.layer or ''}".strip(".")
    if verdict.status is Status.UNKNOWN:
        return VerifyReport(
            False, layer, torch.inf, f"The replicas could not be compared with one device. {verdict.reason}"
        )
    text = f"The replicas differ from one device, first in {describe_layer(layers, layer)}.\n{verdict.reason}"
    return VerifyReport(False, layer, verdict.error or torch.inf, text)
