"""What `torch.cuda` would ask of the CUDA runtime: devices, memory and streams."""

import ctypes
import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import _C, cuda

from tests.simcuda import counts, library

MEMORY = 80 << 30  # bytes a device
CYCLES_A_SECOND = 1.5e9


def install(visible):
    """`visible` names this process's devices, as CUDA_VISIBLE_DEVICES does."""
    _devices(visible)
    _memory(visible)
    _streams()


def _index(device=None):
    return cuda._get_device_index(device, optional=True)


def _devices(visible):
    def exchange(device):
        if device < 0:
            return -1
        if device >= len(visible):
            raise RuntimeError("CUDA error: invalid device ordinal")
        cuda._lazy_init()
        old = library.sim_device()
        library.sim_set_device(device)
        return old

    def properties(device=None):
        uuid = f"GPU-{visible[_index(device)]}"
        return SimpleNamespace(
            name="Simulated GPU", major=9, minor=0, uuid=uuid, total_memory=MEMORY, multi_processor_count=132
        )

    def forget_context():
        if cuda._initialized:
            cuda._initialized, cuda._is_in_bad_fork = False, lambda: True

    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(len(visible)))
    for index, generator in enumerate(cuda.default_generators):
        library.sim_set_generator(index, ctypes.c_void_p(generator._cdata))
    os.register_at_fork(after_in_child=forget_context)
    _C._cuda_getDeviceCount = lambda: len(visible)
    _C._cuda_getDevice = lambda: library.sim_device()
    _C._cuda_setDevice = cuda._exchange_device = exchange
    cuda._maybe_exchange_device = lambda device: exchange(device)  # The compiler wants two functions.
    _C._cuda_init = _C._cuda_ipc_collect = lambda: None
    cuda._cudart = object()
    cuda._device_count_nvml = lambda: -1
    cuda._is_in_bad_fork = lambda: False
    cuda.get_device_properties = properties
    cuda.is_bf16_supported = lambda *_, **__: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False


def _memory(visible):
    def resize(storage, size, plain=torch.UntypedStorage.resize_):
        if storage.device.type != "cuda":
            return plain(storage, size)
        library.sim_resize(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
        return storage

    def new_storage(cls, *args, device=None, plain=torch.UntypedStorage.__new__, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return plain(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    def limit(fraction, device=None):
        library.sim_set_capacity(_index(device), ctypes.c_int64(int(fraction * MEMORY)))

    for index in range(len(visible)):
        limit(1, index)
    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = resize, new_storage
    _C._cuda_emptyCache = torch.accelerator.empty_cache = lambda: None
    cuda.set_per_process_memory_fraction = limit
    cuda.memory_allocated = cuda.memory_reserved = lambda device=None: counts(_index(device)).live
    cuda.max_memory_allocated = cuda.max_memory_reserved = lambda device=None: counts(_index(device)).peak
    cuda.reset_peak_memory_stats = lambda device=None: library.sim_reset_peak(_index(device))
    cuda.mem_get_info = lambda device=None: (MEMORY - cuda.memory_allocated(device), MEMORY)


def _streams():
    def place(device):
        return torch.device("cuda", _index(device))

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **identity):
            return super().__new__(cls, **identity) if identity else super().__new__(cls, place(device))

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return super().__new__(cls, "cuda", enable_timing=enable_timing)

    @contextmanager
    def stream(new):
        if new is None:
            yield
            return
        with cuda.device(new.device):
            old = cuda.current_stream()
            torch.accelerator.set_stream(new)
            try:
                yield
            finally:
                torch.accelerator.set_stream(old)

    cuda.Stream, cuda.Event, cuda.stream, cuda.set_stream = Stream, Event, stream, torch.accelerator.set_stream
    cuda.current_stream = lambda device=None: torch.accelerator.current_stream(place(device))
    cuda.default_stream = lambda device=None: Stream(stream_id=0, device_index=_index(device), device_type=1)
    cuda.is_current_stream_capturing = cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    _C._cuda_isCurrentStreamCapturing = lambda: False
    _C._cuda_getCurrentRawStream = lambda device: 0
    _C._cuda_synchronize = lambda: library.sim_wait()
    _C._cuda_sleep = lambda cycles: library.sim_stay_busy(ctypes.c_double(cycles / CYCLES_A_SECOND))
