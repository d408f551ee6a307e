"""Runs the user's model on the example inputs: for its outputs, or against the clock."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from torchrelay._torch import devices
from torchrelay._torch.trees import map_tensors, tensors_in

T = TypeVar("T")


class Runner:
    def __init__(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._module = module
        self._inputs = inputs
        tensors = [*module.parameters(), *module.buffers(), *tensors_in(inputs)]
        self.on_gpu = any(tensor.is_cuda for tensor in tensors)
        self._accelerators = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self._threads: dict[bool, ThreadPoolExecutor] = {}

    def outputs(self, evaluating: bool) -> list[torch.Tensor]:
        """Copies of the tensors that one step returns, in the module's own mode or else in eval mode."""
        modes = [(layer, layer.training) for layer in self._module.modules()]
        try:
            if evaluating:
                self._module.eval()
            return self._run(lambda: [output.detach().clone() for output in self._step(self._fresh_inputs())])
        finally:
            for layer, training in modes:
                layer.training = training

    def seconds(self, steps: int) -> float:
        """The median time of a step. One more step goes first, to pay for whatever has just been switched."""
        return self._run(lambda: statistics.median([self._timed_step() for _ in range(steps + 1)][1:]))

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()

    def _timed_step(self) -> float:
        inputs = self._fresh_inputs()
        self._wait_for_devices()
        start = time.perf_counter()
        self._step(inputs)
        self._wait_for_devices()
        return time.perf_counter() - start

    def _step(self, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
        try:
            with torch.set_grad_enabled(self._module.training):
                outputs = tensors_in(self._module(*inputs))
            if roots := [output for output in outputs if output.grad_fn is not None and self._module.training]:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
            return outputs
        finally:
            for parameter in self._module.parameters():
                parameter.grad = None
            torch.clear_autocast_cache()  # It holds casts of the weights in their present layout.

    def _fresh_inputs(self) -> tuple[Any, ...]:
        # The model may write to its inputs, and a backward pass must not reach the graph that they came from.
        with torch.enable_grad():
            return map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad).clone(), self._inputs)

    def _wait_for_devices(self) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)

    def _run(self, task: Callable[[], T]) -> T:
        if not self.on_gpu:
            return task()
        # Each thread remembers the first cuDNN algorithm that it chose for a shape, autotuned or not. So each setting
        # is measured on a thread of its own, backward pass included, and the caller's threads are left to choose anew.
        autotuning = torch.backends.cudnn.benchmark
        if autotuning not in self._threads:
            self._threads[autotuning] = ThreadPoolExecutor(1)
        autocasts, device = devices.autocast_dtypes(), devices.current()

        def as_the_caller_would() -> T:
            devices.select(device)
            with ExitStack() as stack:
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                for kind, dtype in autocasts.items():
                    stack.enter_context(torch.autocast(kind, dtype))
                return task()

        self._wait_for_devices()  # The caller may be on another stream.
        future = self._threads[autotuning].submit(as_the_caller_would)
        try:
            return future.result()
        finally:
            wait([future])  # After an interrupt, the model must be at rest before it is put back.
