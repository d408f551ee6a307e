"""A Lightning strategy with one device's results on any number of devices."""

import functools
import gc
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torchrelay as tr
from torchrelay._optional import needs_extra, refuse_older

with needs_extra(__name__):
    import torch

    refuse_older(__name__, lightning="2.6")
    from lightning.fabric.utilities.data import _auto_add_worker_init_fn
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.trainer.states import TrainerFn
    from lightning.pytorch.utilities.types import STEP_OUTPUT
    from torch import distributed, nn
    from torchmetrics import Metric

    from torchrelay.integrations._lightning_fit import Fit
    from torchrelay.integrations._shared import Devices, changed, chosen, in_job
    from torchrelay.parallel.patching import Patch, StandIn
    from torchrelay.parallel.torchrun.group import current_job

__all__ = ["RelayStrategy"]

_T = TypeVar("_T")


class RelayStrategy(SingleDeviceStrategy):
    """Parallelizes the `forward` of a LightningModule, or of some of its children. Lightning sees one device.

    The steps run once, on the whole batch, so `self.log` and metrics need no `sync_dist`, and loaders no distributed
    sampler. The module is plain again when `fit`, `validate`, `test` or `predict` returns.

    Args:
        devices: As for `parallelize`. "auto" follows the trainer's `devices`. Under `torchrun` the ranks are the
            devices, and each runs the steps.
        modules: The names of the children to parallelize, for steps that call them and not the module itself.
        **options: More arguments for `parallelize`, such as `micro_batch_size`.

    Example:
        import lightning

        trainer = lightning.Trainer(strategy=RelayStrategy(micro_batch_size=16), max_epochs=1)
    """

    strategy_name = "torchrelay"

    def __init__(
        self,
        devices: Devices = "auto",
        modules: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if options.get("sharded"):
            raise tr.UsageError("Lightning's steps see the whole batch on every rank, so leave sharded=True out.")
        try:
            inspect.signature(tr.parallelize).bind(None, devices, **options)
        except TypeError as error:
            raise tr.UsageError(f"RelayStrategy passes its options to parallelize, which {error}.") from None
        self.devices, self.options = devices, options
        self.modules = modules
        self.parallel_devices: list[torch.device] = []  # The trainer fills this in from its own `devices`.
        if _is_launched():
            ranks = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK", "GROUP_RANK"))
            self.global_rank, self.local_rank, self.node_rank = ranks
        self._writes = self.global_rank == 0
        self._own_gpu: torch.device | None = None
        self._undo = ExitStack()
        self._fit: Fit | None = None
        self._calls = 0
        self._warned: set[str] = set()

    @property
    def root_device(self) -> torch.device:
        if not isinstance(self.devices, int | str) and self.devices and not _is_launched():
            return torch.device(self.devices[0])
        devices = self.parallel_devices or [torch.device("cpu")]
        return self._own_gpu or devices[self.local_rank % len(devices)]

    def setup_environment(self) -> None:
        """`prepare_data` needs the job's barrier before there is a model to parallelize."""
        job = current_job(self.options.get("timeout")) if _is_launched() else None
        if job and job.own_gpu and self.root_device.type == "cuda":  # The batches and the model go to the same GPU.
            has_one_for_each = len(self.parallel_devices) >= int(os.environ.get("LOCAL_WORLD_SIZE", job.size))
            self._own_gpu = job.own_gpu = self.root_device if has_one_for_each else job.own_gpu
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        assert self.lightning_module is not None
        self._undo.close()
        if trainer.state.fn == TrainerFn.FITTING:  # `configure_optimizers` may ask for the loader.
            self._fit = Fit(trainer)
            self._undo.enter_context(self._fit.attached())
        super().setup(trainer)
        devices = self.devices
        if devices == "auto" and self.parallel_devices not in ([], [torch.device("cpu")]):
            devices = self.parallel_devices
        for module in chosen(self.lightning_module, self.modules):
            tr.parallelize(module, devices, **self.options)
            self._undo.callback(tr.unparallelize, module)
            self._undo.enter_context(self._counting_calls(module))
        if in_job():
            self._undo.enter_context(_unsynchronised_metrics())

    def teardown(self) -> None:
        self._undo.close()
        super().teardown()

    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        _auto_add_worker_init_fn(dataloader, 0)  # Every rank must draw the same augmentations.
        return self._fit.wrap(dataloader) if self._fit and self.lightning_module.trainer.training else dataloader

    # The steps

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._checked(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._checked(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._checked(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._checked(super().predict_step, args, kwargs)

    def _checked(self, step: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _T:
        """Run a step, and warn if no step of its kind has reached a parallelized module."""
        before, name = self._calls, step.__name__
        with changed(self, global_rank=0):  # A step finds its rows among the gathered ones by this.
            output = step(*args, **kwargs)
        assert self.lightning_module is not None
        is_skipped = output is None and name == "training_step" and self.lightning_module.automatic_optimization
        if self._calls == before and not is_skipped and name not in self._warned:
            called = f"any of modules={self.modules!r}" if self.modules else "self(...)"
            warnings.warn(
                f"{name} ran on one device, because it never called {called}, which RelayStrategy has parallelized. "
                "Name the children that it calls: RelayStrategy(modules=['encoder', 'decoder']).",
                tr.TorchrelayWarning,
                stacklevel=2,
            )
        if not is_skipped:
            self._warned.add(name)
        return output

    @contextmanager
    def _counting_calls(self, module: nn.Module) -> Iterator[None]:
        """A hook would miss a step that calls `forward` by name."""
        parallel = module.forward

        @functools.wraps(parallel)
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._calls += 1
            return parallel(*args, **kwargs)

        module.forward = forward
        try:
            yield
        finally:
            module.forward = parallel

    # Checkpoints carry the generators and the loaders' places, so that a run goes on as it would have.

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "optimizer_states" in checkpoint and self._fit is not None:
            self._fit.add_to(checkpoint)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._fit is not None:
            self._fit.load(checkpoint)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._fit is not None:
            self._fit.start()

    # Under torchrun every rank has the same results, so nothing is reduced. One writes, and the others follow it.

    @property
    def is_global_zero(self) -> bool:
        return self._writes

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if in_job():
            distributed.barrier()

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        objects = [obj]
        if in_job():
            distributed.broadcast_object_list(objects, src)
        return objects[0]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Early stopping and time limits must end every rank at the same step."""
        return self.broadcast(decision)


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@contextmanager
def _unsynchronised_metrics() -> Iterator[None]:
    """torchmetrics adds up the ranks' states whenever there is a process group, but each rank has seen every row."""
    try:
        with Patch([StandIn(Metric, "sync", lambda *_, **__: None)]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "It is recommended to use `self.log.*sync_dist=True")
            yield
    finally:  # Those that hold rows may be computed later.
        for metric in gc.get_objects():
            if issubclass(type(metric), Metric) and vars(metric).get("_update_count"):
                metric.sync_on_compute, metric.distributed_available_fn = False, bool
