"""The modes and global switches that change what a forward pass computes. They travel with every call."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import backends

from torchrelay._torch import devices, private, trees

_T = TypeVar("_T")
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_cuda: Any = backends.cuda
_cudnn: Any = backends.cudnn
_mkldnn: Any = backends.mkldnn
_PRECISIONS = (_cuda.matmul, _cudnn.conv, _cudnn.rnn, _mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn)
_SWITCHES: list[_Switch] = [
    (torch.get_default_device, torch.set_default_device),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (private.is_inductor_deterministic, private.set_inductor_deterministic),
    (private.attention_order, private.set_attention_order),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    *(_attribute(_cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(_attribute(_mkldnn, name) for name in ("enabled", "deterministic")),
    *(_attribute(_cuda.matmul, f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
    _attribute(_cuda.matmul, "allow_fp16_accumulation"),
    (_cuda.fp16_bf16_reduction_math_sdp_allowed, _cuda.allow_fp16_bf16_reduction_math_sdp),
    *(_attribute(owner, "fp32_precision") for owner in _PRECISIONS),
    *(
        (getattr(_cuda, f"{kernel}_sdp_enabled"), getattr(_cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
]


class Modes(NamedTuple):
    """The calling thread's modes."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    autocast_cache: bool

    @classmethod
    def current(cls) -> "Modes":
        autocast = tuple(devices.autocast_dtypes().items())
        return cls(
            torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.is_autocast_cache_enabled()
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=self.autocast_cache))
            # A recomputation may run inside a block that forward did not.
            for device in devices.autocast_dtypes().keys() - dict(self.autocast).keys():
                stack.enter_context(torch.autocast(device, enabled=False))
            yield


class Surroundings:
    """What a `forward` on this thread sees apart from its `Modes`, kept for running it again from a backward pass."""

    def __init__(self) -> None:
        self._device, *self._switches = read_switches()
        self._context = contextvars.copy_context()

    def run(self, function: Callable[[], _T]) -> _T:
        before = read_switches()[1:]
        try:
            set_switches([None, *self._switches])
            # `backward()` takes the default device off, though torch goes on reporting it.
            with self._device if self._device.type != "cpu" else nullcontext():
                return self._context.copy().run(function)
        finally:
            set_switches([None, *before])


def plain_saved_tensors() -> AbstractContextManager[Any]:
    """Hide the `saved_tensors_hooks` in force, such as an enclosing activation checkpoint's, from a graph of ours."""
    if private.saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Leave the other cores to the other replicas for a pass, and take them back for the optimizer."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def limit_threads_in_backward(output: Any) -> None:
    """Have a backward pass that reaches `output` go on with one thread, and give the others back when it ends."""
    for tensor in trees.tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(_limit_threads)


class _ThreadCount:
    def __init__(self) -> None:
        self._count = torch.get_num_threads()

    def __call__(self) -> None:
        torch.set_num_threads(self._count)

    __del__ = __call__  # A backward pass that fails drops its callbacks.


def _limit_threads(_: object) -> None:
    if torch.get_num_threads() > 1:
        private.after_backward(_ThreadCount())
        torch.set_num_threads(1)


def thread_settings(device: torch.device) -> Callable[[ExitStack], None]:
    """A function that gives another thread what torch keeps for this one, apart from its `Modes`."""
    threads, modes, default_device = torch.get_num_threads(), private.active_modes(), torch.get_default_device()
    stream = devices.stream(device)

    def adopt(stack: ExitStack) -> None:
        torch.set_num_threads(threads)
        if stream is not None:
            torch.accelerator.set_stream(stream)  # and its device
        stack.enter_context(torch.no_grad())
        for mode in modes if default_device.type == "cpu" else [default_device, *modes]:
            stack.enter_context(mode)

    return adopt


def advice_for_repeatable_bits() -> str:
    """Names the settings for deterministic kernels that are not yet in force."""
    settings = {
        "torch.use_deterministic_algorithms(True)": torch.get_deterministic_debug_mode() == 2,
        "torch.backends.cudnn.benchmark = False": not _cudnn.benchmark,
    }
    if missing := [setting for setting, is_in_force in settings.items() if not is_in_force]:
        return f"To mend that, begin the script with: {'; '.join(missing)}"
    return (
        "torch's own settings for that are in force, so the cause is GPUs of different models, or a custom kernel: "
        "look for that kernel's own setting, such as deterministic=True in flash-attn."
    )


def read_switches() -> list[Any]:
    return [_read(get) for get, _ in _SWITCHES]


def set_switches(values: list[Any]) -> None:
    for (get, put), value in zip(_SWITCHES, values, strict=True):
        if value is not None and _read(get) != value:
            put(value)


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # torch's older TF32 getters refuse to answer once the newer setters have been used.
        return None
