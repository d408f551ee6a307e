"""transformers' `Trainer`, with one device's results on any number of devices."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchrelay as tr
from torchrelay._optional import needs_extra

with needs_extra(__name__):
    import torch
    import transformers
    from accelerate import DistributedType  # type: ignore[import-untyped, unused-ignore]
    from torch import distributed, nn
    from torch.utils.data import BatchSampler
    from transformers.trainer_pt_utils import find_batch_size
    from transformers.trainer_utils import seed_worker

    from torchrelay.integrations._replay import ReplayedBatches
    from torchrelay.integrations._shared import Devices, chosen, in_job

__all__ = ["RelayMixin", "Seq2SeqTrainer", "Trainer"]

_Base = transformers.Trainer if TYPE_CHECKING else object
_LOADER_STATES = "rng_state_loader.pth"


class RelayMixin(_Base):  # type: ignore[misc, valid-type]
    """Makes a subclass of `transformers.Trainer` see all devices as one. Put it first among the bases.

    The loop, the callbacks and `compute_loss` see whole batches. The model is parallelized while the trainer trains,
    evaluates or predicts, and is a plain model before and after.

    Args:
        global_batch_size: The rows of one optimizer step, on all devices together. They are cut into micro-batches of
            `per_device_train_batch_size`, so gradient accumulation is needless.
        devices: As for `parallelize`. Under `torchrun` the ranks are the devices.
        modules: The names of the children to parallelize in place of the model, for a head that must see the whole
            batch, such as `["vision_model", "text_model"]` for CLIP.
        parallel_options: More arguments for `parallelize`, such as `combine` or `sync_batch_norm`.

    Example:
        import trl

        class SFTTrainer(RelayMixin, trl.SFTTrainer):
            pass
    """

    global_batch_size: int
    devices: Devices
    parallel_modules: str | Sequence[str] | None
    parallel_options: dict[str, Any]
    _is_relaying: bool
    _loss_only: "_LossOnly"
    _train_batch_size: int

    def __init__(
        self,
        *args: Any,
        global_batch_size: int,
        devices: Devices = "auto",
        modules: str | Sequence[str] | None = None,
        parallel_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        size = global_batch_size
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
            raise tr.UsageError(f"global_batch_size={size!r} is not a positive integer. It is a number of rows.")
        self.global_batch_size, self.devices = int(size), devices
        self.parallel_modules = modules
        self.parallel_options = dict(parallel_options or {})
        if taken := self.parallel_options.keys() & {"devices", "micro_batch_size", "sharded"}:
            raise tr.UsageError(
                f"The trainer sets {min(taken)} itself, so leave it out of parallel_options. It has devices=, and "
                "per_device_train_batch_size is the micro-batch size."
            )
        self._is_relaying = False
        self._loss_only = _LossOnly()
        self._batches: ReplayedBatches | None = None
        self._last_saved: tuple[int, str] | None = None  # a step, and the folder with its generators
        super().__init__(*args, **kwargs)
        self._train_batch_size = self.global_batch_size
        if self.is_model_parallel:
            raise tr.UsageError("device_map has spread the model over devices, but each replica needs all of it.")

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        _refuse_sharding(DeepSpeed=args.deepspeed, FSDP=args.fsdp, parallelism_config=args.parallelism_config)
        args._n_gpu = min(args.n_gpu, 1)  # or Trainer would wrap the model in DataParallel
        super().create_accelerator_and_postprocess()
        _refuse_sharding(DeepSpeed=self.is_deepspeed_enabled, FSDP=self.is_fsdp_enabled)
        if args.gradient_accumulation_steps > 1:
            raise tr.UsageError(
                f"gradient_accumulation_steps={args.gradient_accumulation_steps} is needless: global_batch_size is the "
                "whole batch of a step, and per_device_train_batch_size limits the memory. Leave it out."
            )
        if args.auto_find_batch_size:
            raise tr.UsageError(
                "auto_find_batch_size would change the global batch. Leave it out, and lower "
                "per_device_train_batch_size if memory runs out."
            )

    # Every loop runs on a parallelized model.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._relaying():
            return super()._inner_training_loop(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._relaying():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._relaying():
            return super().predict(*args, **kwargs)

    @contextmanager
    def _relaying(self) -> Iterator[None]:
        if self._is_relaying:
            yield
            return
        model, size = self.model, self.args.per_device_train_batch_size
        with ExitStack() as stack:
            self._unprepare()
            stack.callback(tr.unparallelize, model)
            for module in chosen(model, self.parallel_modules):
                is_stock = any(isinstance(layer, transformers.PreTrainedModel) for layer in module.modules())
                rules = self._loss_only if is_stock and module is model else "transformers"
                options: dict[str, Any] = {"combine": rules, **self.parallel_options}
                tr.parallelize(module, self.devices, micro_batch_size=size, **options)
            stack.callback(self._unprepare)
            stack.enter_context(_changed(self, _is_relaying=True))
            stack.enter_context(self._as_one_process())
            yield

    def _unprepare(self) -> None:
        """Take off Accelerate's wrappers, which belong around the parallelized `forward`. Trainer puts them back."""
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.model.__dict__.pop("_is_accelerate_prepared", None)
        self.accelerator._models.clear()
        self.model_wrapped = self.model

    @contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """Under `torchrun`, every rank runs the loop of a lone process. Its rank only says whether it writes."""
        with ExitStack() as stack:
            if in_job():
                alone = {"distributed_type": DistributedType.NO, "num_processes": 1}
                for state in self.args.distributed_state, self.accelerator.state:
                    # Without a GPU or use_cpu, Accelerate has not noticed the job.
                    ranks = dict.fromkeys(("process_index", "local_process_index"), distributed.get_rank())
                    stack.enter_context(_changed(state, **alone, **(ranks if state.num_processes == 1 else {})))
                stack.enter_context(_changed(self.accelerator.dataloader_config, dispatch_batches=False))
            yield

    # The batch

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with _changed(self.args, per_device_train_batch_size=self.global_batch_size):
            return super()._get_train_sampler(*args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """It compares the batch size with the checkpoint's."""
        with _changed(self.args, per_device_train_batch_size=self.global_batch_size):
            return super()._init_training_state(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        inner = getattr(loader, "base_dataloader", loader)
        if isinstance(seeding := getattr(inner, "worker_init_fn", None), partial) and seeding.func is seed_worker:
            inner.worker_init_fn = partial(seeding, rank=0)  # Every rank must draw the same augmentations.
        self._batches = self._last_saved = None
        if type(getattr(inner, "batch_sampler", None)) is BatchSampler:
            self._batches = ReplayedBatches(inner.batch_sampler, loads_here=not inner.num_workers)
            vars(inner)["batch_sampler"] = self._batches
        return loader

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        owners = {base for base in type(self).__mro__ if vars(base).keys() & {"compute_loss", "training_step"}}
        self._loss_only.applies = owners == {RelayMixin, transformers.Trainer} and not self.compute_loss_func
        return super().training_step(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_one_shard = (find_batch_size(inputs) or 0) <= self.args.per_device_train_batch_size
        with tr.local(self.model) if is_one_shard else nullcontext():
            return super().prediction_step(model, inputs, *args, **kwargs)

    # Checkpoints are those of one device. The other ranks wait for the one that writes, before they look for them.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with self._as_one_process():
            super().save_model(output_dir, _internal_call)
        if _internal_call and self._is_relaying and in_job():
            distributed.barrier()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if in_job():
            distributed.barrier()

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)
            self._last_saved = self.state.global_step, output_dir
            if self._batches is not None and not float(self.state.epoch or 0).is_integer():
                torch.save(self._batches.noted, Path(output_dir, _LOADER_STATES))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """An evaluation at the end of an epoch draws random numbers after its last step has been saved."""
        step, folder = self._last_saved or (None, "")
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if step == self.state.global_step and float(self.state.epoch or 0).is_integer() and Path(folder).is_dir():
            self._save_rng_state(folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self._batches is None or self.args.ignore_data_skip:
            return
        if (path := Path(checkpoint, _LOADER_STATES)).exists():
            self._batches.resume(torch.load(path, weights_only=True), partial(super()._load_rng_state, checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._batches is None or not self._batches.has_caught_up:
            super()._load_rng_state(checkpoint)


class Trainer(RelayMixin, transformers.Trainer):
    """`transformers.Trainer`, whose results are one device's on any number of devices, with or without `torchrun`.

    It takes the stock arguments, a required `global_batch_size`, and the others of `RelayMixin`.

    Example:
        import transformers

        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        args = transformers.TrainingArguments("run", per_device_train_batch_size=2, max_steps=1)
        Trainer(model, args, train_dataset=rows, global_batch_size=8).train()
    """


class Seq2SeqTrainer(RelayMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, changed as `Trainer` is. `predict_with_generate` decodes on one device."""


class _LossOnly:
    """A `combine` function. With nothing but the loss to return, each micro-batch goes backward at once."""

    applies = False

    def __call__(self, output: Any) -> dict[str, None]:
        if self.applies and torch.is_grad_enabled() and isinstance(output, Mapping) and "loss" in output:
            return {key: None for key in output if not any(word in key for word in ("loss", "logits_per_"))}
        return {}


def _refuse_sharding(**settings: object) -> None:
    for name, setting in settings.items():
        if setting:
            raise tr.UsageError(
                f"torchrelay's Trainer keeps a whole model on each device, so it cannot be used with {name}. Turn "
                f"{name} off, or use transformers.Trainer."
            )


@contextmanager
def _changed(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
