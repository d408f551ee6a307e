"""A Lightning strategy with one device's results on any number of devices."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torchrelay as tr
from torchrelay._optional import needs_extra

with needs_extra(__name__):
    import torch
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.utilities.types import STEP_OUTPUT
    from torch import distributed, nn
    from torchmetrics import Metric

    from torchrelay.integrations._shared import Devices, chosen, generator_states, in_job

__all__ = ["RelayStrategy"]

_T = TypeVar("_T")
_GENERATORS = "torchrelay_generators"  # in a checkpoint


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
            self.global_rank, self.local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
        self._undo = ExitStack()
        self._calls = 0
        self._warned: set[str] = set()

    @property
    def root_device(self) -> torch.device:
        if not isinstance(self.devices, int | str) and self.devices and not _is_launched():
            return torch.device(self.devices[0])
        devices = self.parallel_devices or [torch.device("cpu")]
        return devices[self.local_rank % len(devices)]

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        assert self.lightning_module is not None
        devices = self.devices
        if devices == "auto" and self.parallel_devices not in ([], [torch.device("cpu")]):
            devices = self.parallel_devices
        self._undo.close()
        for module in chosen(self.lightning_module, self.modules):
            tr.parallelize(module, devices, **self.options)
            self._undo.callback(tr.unparallelize, module)
            self._undo.enter_context(self._counting_calls(module))
        if in_job():
            self._undo.enter_context(_unsynchronised_metrics(self.lightning_module))

    def teardown(self) -> None:
        self._undo.close()
        super().teardown()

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

    # Checkpoints carry the generators, so that dropout and shuffling go on as they would have.

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "optimizer_states" in checkpoint:
            checkpoint = checkpoint | {_GENERATORS: generator_states()}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if _GENERATORS in checkpoint:
            tr.RandomState().load_state_dict(checkpoint[_GENERATORS])

    # Under torchrun every rank has the same results, so nothing is reduced. One writes, and the others follow it.

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def setup_environment(self) -> None:
        super().setup_environment()
        if _is_launched():  # `prepare_data` needs its barrier before there is a model to parallelize.
            tr.unparallelize(tr.parallelize(nn.Identity(), timeout=self.options.get("timeout")))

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
def _unsynchronised_metrics(module: nn.Module) -> Iterator[None]:
    """torchmetrics adds up the ranks' states whenever there is a process group, but each rank has seen every row."""
    for metric in module.modules():
        if isinstance(metric, Metric):
            metric.sync_on_compute, metric.distributed_available_fn = False, bool
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "It is recommended to use `self.log.*sync_dist=True")
        yield
