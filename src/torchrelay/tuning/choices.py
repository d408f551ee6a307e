"""The back-end choices. Each can be switched on and off any number of times."""

import collections
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.fx
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchrelay._torch import private
from torchrelay._torch.tensors import is_dense
from torchrelay._torch.trees import map_tensors
from torchrelay.softmax.spatial import SpatialSoftmax, softmax_along
from torchrelay.tuning.layouts import channels_last_strides, is_in_shared_memory, with_strides

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Choice(Protocol):
    name: str

    def switch(self, on: bool) -> None: ...


def find_choices(module: nn.Module, exclude: Callable[[nn.Module], bool] | None, on_gpu: bool) -> list[Choice]:
    """The choices that would change something in `module`, in the order in which to try them."""
    excluded = {
        inner for layer in module.modules() if exclude is not None and exclude(layer) for inner in layer.modules()
    }
    layers = [layer for layer in module.modules() if layer not in excluded]
    choices: list[Choice] = []
    if weights := list(_convolution_weights(module, layers, excluded)):
        choices.append(ChannelsLast(weights))
    stock = [layer for layer in layers if layer is not module and _is_stock_softmax(layer)]
    triton = on_gpu and importlib.util.find_spec("triton") is not None
    ours = [layer for layer in layers if triton and isinstance(layer, SpatialSoftmax) and not layer._uses_triton]
    if stock or ours:
        choices.append(OurSoftmax(module, stock, ours, triton))
    cudnn = torch.backends.cudnn
    # Autotuning may choose another algorithm in each run, so it is not for those who have asked for repeatable results.
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    convolutions = [layer for layer in layers if isinstance(layer, private.Convolution)]
    uses_cudnn = cudnn.enabled and any(p.is_cuda for layer in convolutions for p in layer.parameters())
    if uses_cudnn and not cudnn.benchmark and not repeatable:
        choices.append(CudnnAutotuning())
    return choices


class ChannelsLast:
    """A convolution with channels-last weights gives channels-last results, and the layers after it follow suit."""

    name = "channels-last weights"

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self._weights = [(weight, weight.stride()) for weight in weights]

    def switch(self, on: bool) -> None:
        for weight, strides in self._weights:
            wanted = channels_last_strides(weight) if on else strides
            if weight.stride() != wanted:
                weight.data = with_strides(weight, wanted)
                if weight.grad is not None:
                    weight.grad.data = with_strides(weight.grad, wanted)


class OurSoftmax:
    """Replaces the `stock` layers. With `triton`, their replacements and the `present` ones run our GPU kernel."""

    name = "torchrelay's softmax"

    def __init__(self, module: nn.Module, stock: list[nn.Module], present: list[SpatialSoftmax], triton: bool) -> None:
        ours = {layer: _SoftmaxAlong(getattr(layer, "dim", -3), isinstance(layer, nn.LogSoftmax)) for layer in stock}
        self._with_triton = [*ours.values(), *present] if triton else []
        self._places: list[tuple[nn.Module, str, nn.Module, nn.Module]] = [
            (parent, name, child, ours[child])
            for parent in module.modules()
            for name, child in private.child_table(parent).items()  # named_children() skips a layer's second place
            if child is not None and child in ours
        ]

    def switch(self, on: bool) -> None:
        for layer in self._with_triton:
            layer._uses_triton = on
        for parent, name, stock, ours in self._places:
            old, new = (stock, ours) if on else (ours, stock)
            if private.child_table(parent).get(name) is old:
                setattr(parent, name, new.train(old.training))


class CudnnAutotuning:
    name = "cuDNN autotuning"

    def switch(self, on: bool) -> None:
        torch.backends.cudnn.benchmark = on


class WithContiguousOutputs:
    """A choice, and a hook that hides it from the module's caller: `view` and `nll_loss` refuse channels-last data."""

    def __init__(self, choice: Choice, module: nn.Module) -> None:
        self.name = choice.name
        self._choice = choice
        self._module = module
        self._hook: RemovableHandle | None = None

    def switch(self, on: bool) -> None:
        self._choice.switch(on)
        if self._hook is not None:
            self._hook.remove()
        self._hook = self._module.register_forward_hook(_make_outputs_contiguous, prepend=True) if on else None


def _make_outputs_contiguous(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor if tensor.is_sparse else tensor.contiguous(), outputs)


class _SoftmaxAlong(SpatialSoftmax):
    """Stands in for a stock layer. It keeps that layer's `dim`, and so means the same at any input rank."""

    def __init__(self, dim: int | None, log: bool) -> None:
        super().__init__(log=log)
        self.dim = dim

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _stock_softmax(input, self.dim, self.log, self._uses_triton)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, log={self.log}"


@torch.fx.wrap
def _stock_softmax(x: torch.Tensor, dim: int | None, log: bool, triton: bool = False) -> torch.Tensor:
    if dim is None:
        dim = 0 if x.dim() in (0, 1, 3) else 1
    if x.is_nested or not -x.dim() <= dim < x.dim():
        return x.log_softmax(dim) if log else x.softmax(dim)
    return softmax_along(x, dim % x.dim(), log, triton=triton)


def _is_stock_softmax(layer: nn.Module) -> bool:
    contents = [*layer.parameters(), *layer.buffers(), *layer.children()]
    customised = any(private.call_hook_tables(layer)) or "forward" in vars(layer) or contents
    return type(layer) in (nn.Softmax, nn.LogSoftmax, nn.Softmax2d) and not customised


def _convolution_weights(
    module: nn.Module, layers: list[nn.Module], excluded: set[nn.Module]
) -> Iterator[nn.Parameter]:
    """The weights that can be given new memory: an excluded layer does not use them, and nothing else views theirs."""
    tensors = *module.parameters(), *module.buffers()
    users = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in tensors if is_dense(tensor))
    taken = {parameter for layer in excluded for parameter in layer.parameters()}
    for layer in layers:
        weight = private.parameter_table(layer).get("weight") if isinstance(layer, _CONVOLUTIONS) else None
        if type(weight) is nn.Parameter and weight not in taken and weight.stride() != channels_last_strides(weight):
            storage = weight.untyped_storage()
            if users[storage.data_ptr()] == 1 and storage.nbytes() == weight.nbytes and not is_in_shared_memory(weight):
                taken.add(weight)
                yield weight
