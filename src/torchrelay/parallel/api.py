"""Turning replication on and off."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from torchrelay._errors import UsageError
from torchrelay._torch import attachment
from torchrelay.parallel.engine import Engine, attach
from torchrelay.parallel.options import CheckPolicy, Devices, Options
from torchrelay.parallel.turns import pass_lock
from torchrelay.parallel.workers.pool import pool

_Module = TypeVar("_Module", bound=nn.Module)


def parallelize(
    module: _Module,
    devices: Devices = "auto",
    *,
    split: Any = 0,
    combine: Any = 0,
    sharded: bool = False,
    micro_batch_size: int | None = None,
    recompute: bool | None = None,
    sync_batch_norm: bool = True,
    check: CheckPolicy = "auto",
    whole_batch: Collection[str | type[nn.Module]] = (),
    methods: Collection[str] = (),
    timeout: float | None = None,
) -> _Module:
    """Run `module`'s `forward` on several replicas, with one device's outputs, gradients and buffers.

    The module is changed in place and returned: its class, attributes and `state_dict` keys stay as they are.

    Args:
        module: Any module. A part of it in which samples mix is found, and runs on the whole batch. If
            `fully_shard` has sharded it, FSDP2 goes on holding the weights, and such a part is an error.
        devices: A list of devices, or a count of the kind that the module is on at each call. "auto" is every visible
            GPU for a CUDA module. For a CPU module it is one replica, or with `micro_batch_size` one for each core.
            Under `torchrun` the ranks are the replicas.
        split: The batch dimension of the arguments, `None` to send one whole, or "items" for a list with one entry a
            sample; or a dict of those by argument name, nested like the arguments.
        combine: Nested like the output: a dimension, `Join`, "items", "sum", "mean", `Mean`, or `None` to leave an
            output behind. Or a function from one shard's output to such rules. If it takes more, it also gets the
            shard's arguments: `combine(output, *args, **kwargs)`. A model of transformers needs no rules, and a dict
            overrides only the outputs that it names. "transformers" treats any other module as such a model.
        sharded: Under `torchrun`, each rank passes only its own rows, which it gets from `shard`.
        micro_batch_size: Cut each batch into micro-batches of at most this many rows, whatever the devices. Results
            then have the same bits on any number of devices, dropout included, and memory follows the micro-batch.
        recompute: With `micro_batch_size`, `True` holds one micro-batch's activations at a time, and `False` keeps them
            all, which is faster. `None` recomputes unless the micro-batches must meet, as in batch norm.
        sync_batch_norm: `False` normalises each shard by its own statistics, as DistributedDataParallel does.
        check: What to do if the check finds that a call cut into shards is not one device's. "auto" makes it right in
            that same call, by giving the layers at fault the whole batch. "error" raises, and "warn" goes on with
            samples that mix within each shard. `False` turns the check off.
        whole_batch: The names or classes of layers that get the whole batch's rows. The check adds to them.
        methods: More methods to cut and spread as `forward` is, such as "generate" or "encode". Results of unequal
            length are padded as one device pads them. A dict gives each method its `combine` rules.
        timeout: The seconds to wait for another replica before giving up. By default a worker is waited for without
            end, and a rank for as long as the process group says.

    Example:
        model = tr.parallelize(torch.nn.Linear(8, 2), micro_batch_size=16)
        model(torch.randn(16, 8)).square().mean().backward()
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"parallelize takes a torch.nn.Module, not a {type(module).__name__}.")
    options = Options(
        devices=devices,
        split=split,
        combine=combine,
        sharded=sharded,
        micro_batch_size=micro_batch_size,
        recompute=recompute,
        sync_batch_norm=sync_batch_norm,
        check=check,
        whole_batch=whole_batch,
        methods=methods,
        timeout=timeout,
    )
    attachment.retire(module)
    engine = attach(module, options)
    if "_original_forward" in vars(module) and not engine.is_bypassed() and engine.job is None:
        attachment.retire(module)
        raise UsageError(
            "Accelerate has wrapped this module's forward for mixed precision, and its wrapper cannot be sent to other "
            "replicas. Parallelize first: accelerator.prepare(torchrelay.parallelize(model)). To undo an earlier "
            "prepare, call accelerator.unwrap_model(model, keep_fp32_wrapper=False)."
        )
    return module


def unparallelize(module: _Module) -> _Module:
    """Make `module`, and any parallelized module inside it, plain again. Returns `module`.

    Example:
        model = tr.unparallelize(tr.parallelize(torch.nn.Linear(8, 2), devices=2))
    """
    for layer in module.modules():
        attachment.retire(layer)
    return module


@contextmanager
def local(module: _Module) -> Iterator[_Module]:
    """Within the block, `module` and any parallelized module inside it run as plain modules, on their own device.

    Example:
        model = tr.parallelize(torch.nn.Linear(8, 2), devices=2)
        with tr.local(model):
            prediction = model(torch.randn(8))
    """
    engines = engines_in(module)
    for engine in engines:
        engine.pause()
    try:
        yield module
    finally:
        for engine in engines:
            engine.resume()


def shutdown() -> None:
    """End the worker processes, and free what they hold. A later call of a parallelized module starts new ones.

    Example:
        tr.shutdown()
    """
    with pass_lock:
        pool.close()


def engines_in(module: nn.Module) -> list[Engine]:
    return [engine for layer in module.modules() if (engine := attachment.engine_of(layer))]
