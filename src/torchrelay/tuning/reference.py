"""What the untuned model returns, and whether a tuned one still agrees."""

from collections.abc import Sequence

import torch
from torch import nn

from torchrelay._errors import UsageError
from torchrelay._torch.devices import autocast_dtypes
from torchrelay._torch.module_state import ModuleSnapshot
from torchrelay.tuning.choices import Choice
from torchrelay.tuning.runner import Runner

LAYOUT_CHANGED = "outputs are no longer contiguous"


class Reference:
    def __init__(self, module: nn.Module, runner: Runner, snapshot: ModuleSnapshot) -> None:
        self._runner = runner
        self._snapshot = snapshot
        self._outputs = {False: self._run(evaluating=False)}
        if not self._outputs[False]:
            raise UsageError(
                f"tune found no tensor in what {type(module).__name__} returns, so it cannot check that a choice is "
                "harmless. Return tensors, or lists, tuples, dicts or dataclasses of them."
            )
        self._epsilon = _coarsest_epsilon(module)
        self._own_mode_is_comparable = True
        if module.training:
            is_random = snapshot.drew_random_numbers()
            try:
                self._outputs[True] = self._run(evaluating=True)
            except Exception:
                return  # Some models take other arguments in eval mode.
            # Dropout draws its mask in memory order, so one seed drops other values in another layout.
            self._own_mode_is_comparable = not is_random

    def failure(self, choices: Sequence[Choice]) -> str | None:
        """Why the model cannot be kept with these choices, if there is a reason. They are left on."""
        for evaluating, expected in self._outputs.items():
            try:
                outputs = self._run(evaluating, choices)
            except Exception as error:
                first_line = str(error).partition("\n")[0]
                return f"failed with {type(error).__name__}: {first_line}"
            comparable = evaluating or self._own_mode_is_comparable
            if comparable and not (len(outputs) == len(expected) and all(map(self._agree, outputs, expected))):
                return "outputs differ"
            if any(
                old.is_contiguous() and not new.is_contiguous() for new, old in zip(outputs, expected, strict=False)
            ):
                return LAYOUT_CHANGED
        return None

    def _run(self, evaluating: bool, choices: Sequence[Choice] = ()) -> list[torch.Tensor]:
        self._snapshot.restore()
        for choice in choices:
            choice.switch(True)
        return self._runner.outputs(evaluating)

    def _agree(self, output: torch.Tensor, expected: torch.Tensor) -> bool:
        if output.shape != expected.shape or output.dtype != expected.dtype:
            return False
        if not (expected.is_floating_point() or expected.is_complex()):
            return torch.equal(output, expected)
        # Half the digits: another order of summation keeps far more than that, and another computation far fewer.
        # Each value is compared by itself, since in a norm a mask of -1e9 would hide every other.
        tolerance = max(self._epsilon, torch.finfo(expected.dtype).eps) ** 0.5
        typical = expected[expected.isfinite() & (expected != 0)].abs().median().nan_to_num().item()
        return torch.allclose(output, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _coarsest_epsilon(module: nn.Module) -> float:
    """The precision of the least precise arithmetic that the module is likely to use."""
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    dtypes |= set(autocast_dtypes().values())
    if any(parameter.is_cuda and parameter.dtype == torch.float32 for parameter in module.parameters()):
        dtypes.add(torch.float16)  # cuDNN convolves in TF32 by default, which has as many digits.
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
