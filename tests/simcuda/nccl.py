"""NCCL, by way of gloo."""

from types import SimpleNamespace

import torch
from torch import distributed as dist

_asked = {}  # the back end that each group was meant to have


def install():
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.is_nccl_available = lambda: True
    dist.get_backend_config = _backend_config
    dist.init_process_group = _on_gloo(dist.init_process_group, 0)
    dist.new_group = _on_gloo(dist.new_group, 2)


class ProcessGroupNCCL:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        own = dist.ProcessGroupGloo._Options()
        own._timeout, own._devices = options._timeout, [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, own)

    def __getattr__(self, name):
        return lambda *args: getattr(self._gloo, name)(*map(_on_host, args))


def _on_host(value):
    if isinstance(value, list):
        return list(map(_on_host, value))
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda or not value.is_contiguous():
        raise ValueError("NCCL takes only contiguous CUDA tensors")
    return torch.ops.simcuda.host(value.detach())


def _on_gloo(function, position):
    """`position` is that of the argument `backend`."""

    def call(*args, **kwargs):
        args = list(args)
        if len(args) > position:
            backend, args[position] = args[position], "gloo"
        else:
            backend, kwargs["backend"] = kwargs.get("backend"), "gloo"
        kwargs.pop("device_id", None)
        group = function(*args, **kwargs)
        default = "cpu:gloo,cuda:nccl" if group is None else _asked[dist.group.WORLD]
        _asked[group or dist.group.WORLD] = backend or default
        return group

    return call


def _backend_config(group=None):
    backend = _asked.get(group or dist.group.WORLD, "gloo")
    return {"nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo"}.get(backend, backend)
