"""Decides which choices to keep."""

import math
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from torchrelay._errors import UsageError
from torchrelay._torch.module_state import ModuleSnapshot, gradients_set_aside
from torchrelay.tuning.choices import ChannelsLast, Choice, WithContiguousOutputs, find_choices
from torchrelay.tuning.moments import MomentsFollowWeights
from torchrelay.tuning.reference import LAYOUT_CHANGED, Reference
from torchrelay.tuning.report import Trial, TuneReport
from torchrelay.tuning.runner import Runner

T = TypeVar("T")

# A choice wins a round by being this much faster. It is kept if it reaches the wins before it reaches the losses.
_MARGIN = 1.03
_WINS = 8
_LOSSES = 3
_SECONDS_FOR_A_MEASUREMENT = 0.03
_MOST_STEPS_IN_A_MEASUREMENT = 25


def tune(module: nn.Module, *example_inputs: Any, exclude: Callable[[nn.Module], bool] | None = None) -> TuneReport:
    """Try back-end choices on `module(*example_inputs)`, and keep, in place, those that make it measurably faster.

    The choices are channels-last convolution weights, our softmax in place of stock softmax layers, and cuDNN
    autotuning. One is kept only if the outputs still agree. A module in training mode is timed forward and backward.
    Contiguous outputs, parameter identity, `state_dict` keys, gradients, buffers and the random generators stay as they
    were. In a `torch.distributed` job every rank must make the call, and all keep the same choices.

    Args:
        module: The model, on its device and in the mode in which it will run.
        example_inputs: Typical arguments for it, at the real batch size.
        exclude: Gets each layer, and returns True for those to leave alone, with everything in them.

    Returns:
        A report that prints as a table of what was tried. Its `undo()` switches the kept choices off again.

    Example:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 21, 3), torch.nn.Softmax(dim=1))
        report = tr.tune(model, torch.randn(2, 3, 16, 16))
        print(report)
    """
    _check_arguments(module, exclude)
    runner = Runner(module, example_inputs)
    choices = find_choices(module, exclude, runner.on_gpu)
    timed = "forward and backward" if module.training else "forward"
    if not choices:
        return TuneReport([], [], timed)
    with torch.inference_mode(False), gradients_set_aside(list(module.parameters())), closing(runner):
        snapshot = ModuleSnapshot(module)
        try:
            search = _Search(module, runner, Reference(module, runner, snapshot))
            search.run(choices)
        finally:
            snapshot.restore()
    undo_steps: list[Callable[[], None]] = []
    for choice in search.kept:  # Now that the gradients are back, they move with their weights.
        if choice.name == ChannelsLast.name:
            undo_steps.append(MomentsFollowWeights(module).stop)
        choice.switch(True)
        undo_steps.append(partial(choice.switch, False))
    return TuneReport(search.trials, undo_steps, timed)


class _Search:
    def __init__(self, module: nn.Module, runner: Runner, reference: Reference) -> None:
        self.trials: list[Trial] = []
        self.kept: list[Choice] = []
        self._module = module
        self._runner = runner
        self._reference = reference
        self._steps = min(math.ceil(_SECONDS_FOR_A_MEASUREMENT / self._seconds(1)), _MOST_STEPS_IN_A_MEASUREMENT)

    def run(self, choices: list[Choice]) -> None:
        """Try each choice on top of those kept so far. None is left on."""
        queue = list(choices)
        too_slow: list[Choice] = []
        try:
            while queue:
                choice = queue.pop(0)
                trial = self._try(choice)
                self.trials.append(trial)
                if trial.kept:
                    # One choice can make another worthwhile: the stock softmax is slowest on channels-last input.
                    queue, too_slow = queue + too_slow, []
                elif trial.after is not None:
                    too_slow.append(choice)
        finally:
            for choice in reversed(self.kept):
                choice.switch(False)

    def _try(self, choice: Choice) -> Trial:
        try:
            failure = self._failure(choice)
            if failure == LAYOUT_CHANGED:
                choice = WithContiguousOutputs(choice, self._module)
                failure = self._failure(choice)
            trial = Trial(choice.name, False, failure) if failure else self._compare_speed(choice)
        finally:
            choice.switch(False)
        if trial.kept:
            self.kept.append(choice)
            choice.switch(True)
        return trial

    def _failure(self, choice: Choice) -> str | None:
        return next(filter(None, _all_gather(self._reference.failure([*self.kept, choice]))), None)

    def _compare_speed(self, choice: Choice) -> Trial:
        seconds: dict[bool, list[float]] = {False: [], True: []}
        wins = losses = 0
        while wins < _WINS and losses < _LOSSES:
            # The two settings take turns to go first, so that a drifting machine favours neither.
            for on in (False, True) if (wins + losses) % 2 else (True, False):
                choice.switch(on)
                seconds[on].append(self._seconds(self._steps))
            if seconds[False][-1] > _MARGIN * seconds[True][-1]:
                wins += 1
            else:
                losses += 1
        before, after = statistics.median(seconds[False]), statistics.median(seconds[True])
        return Trial(choice.name, wins == _WINS, f"faster in {wins} of {wins + losses} rounds", before, after)

    def _seconds(self, steps: int) -> float:
        return max(_all_gather(self._runner.seconds(steps)))


def _all_gather(value: T) -> list[T]:
    """Ranks must decide alike: a parallel module's steps are collective, so all have to take the same number."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _check_arguments(module: nn.Module, exclude: object) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"tune got a {type(module).__name__} as its first argument. Pass a torch.nn.Module.")
    if exclude is not None and (isinstance(exclude, type | nn.Module) or not callable(exclude)):
        raise UsageError(
            f"tune got exclude={exclude!r}. Pass a function of a layer, "
            "such as lambda layer: isinstance(layer, nn.Softmax)."
        )
    if any(isinstance(layer, nn.parallel.DistributedDataParallel) for layer in module.modules()):
        raise UsageError(
            "DistributedDataParallel has recorded the layout of this module's weights. Tune it first, then wrap it."
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(
                f"tune cannot run {type(module).__name__}, because {name!r} has no values yet. "
                "Load its weights first, or run it once if it has lazy layers."
            )
