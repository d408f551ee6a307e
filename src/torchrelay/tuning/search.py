"""Decides which choices to keep."""

import math
import statistics
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from torchrelay._errors import UsageError
from torchrelay.tuning.choices import ChannelsLast, Choice, WithContiguousOutputs, find_choices
from torchrelay.tuning.moments import watch_optimizers
from torchrelay.tuning.reference import LAYOUT_CHANGED, Reference
from torchrelay.tuning.report import Trial, TuneReport
from torchrelay.tuning.runner import Runner
from torchrelay.tuning.snapshot import Snapshot, gradients_set_aside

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
        report = tr.tune(model, images, exclude=lambda layer: layer is model.head)
        print(report)
    """
    _check_arguments(module, exclude)
    choices = find_choices(module, exclude)
    timed = "forward and backward" if module.training else "forward"
    if not choices:
        return TuneReport([], [], timed)
    with torch.inference_mode(False), gradients_set_aside(module), closing(Runner(module, example_inputs)) as runner:
        snapshot = Snapshot(module)
        try:
            search = _Search(module, runner, Reference(module, runner, snapshot))
            search.run(choices)
        finally:
            snapshot.restore()
    if any(choice.name == ChannelsLast.name for choice in search.kept):
        watch_optimizers()
    return TuneReport(search.trials, search.kept, timed)


class _Search:
    def __init__(self, module: nn.Module, runner: Runner, reference: Reference) -> None:
        self.trials: list[Trial] = []
        self.kept: list[Choice] = []
        self._module = module
        self._runner = runner
        self._reference = reference
        self._steps = min(math.ceil(_SECONDS_FOR_A_MEASUREMENT / self._seconds(1)), _MOST_STEPS_IN_A_MEASUREMENT)

    def run(self, choices: list[Choice]) -> None:
        """Try each choice on top of those kept so far. After an error or an interrupt, none is left on."""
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
        except BaseException:
            for choice in reversed(self.kept):
                choice.switch(False)
            raise

    def _try(self, choice: Choice) -> Trial:
        try:
            objection = self._objection(choice)
            if objection == LAYOUT_CHANGED:
                choice = WithContiguousOutputs(choice, self._module)
                objection = self._objection(choice)
            trial = Trial(choice.name, False, objection) if objection else self._race(choice)
        finally:
            choice.switch(False)
        if trial.kept:
            self.kept.append(choice)
            choice.switch(True)
        return trial

    def _objection(self, choice: Choice) -> str | None:
        choice.switch(True)
        return next(filter(None, _from_every_rank(self._reference.objection())), None)

    def _race(self, choice: Choice) -> Trial:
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
        return max(_from_every_rank(self._runner.seconds(steps)))


def _from_every_rank(value: T) -> list[T]:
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
