"""transformers' `Trainer`, with one device's results on any number of devices."""

import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torchrelay as tr
from torchrelay._optional import needs_extra, refuse_older

with needs_extra(__name__):
    import torch
    import transformers

    refuse_older(__name__, transformers="5.27", accelerate="1.16")
    from accelerate import DistributedType  # type: ignore[import-untyped, unused-ignore]
    from torch import distributed, nn

    from torchrelay.integrations import _subclasses, _trainer_fsdp
    from torchrelay.integrations._shared import Devices, changed, chosen, in_job
    from torchrelay.integrations._trainer_run import Run
    from torchrelay.parallel.torchrun.group import current_job

__all__ = ["RelayMixin", "Seq2SeqTrainer", "Trainer"]

_Base = transformers.Trainer if TYPE_CHECKING else object


class RelayMixin(_Base):  # type: ignore[misc, valid-type]
    """Makes a subclass of `transformers.Trainer` see all devices as one. Put it first among the bases.

    While the trainer is built, trains, evaluates or predicts, its `args` are those of one device with the whole batch.
    So the loop, the callbacks and `compute_loss` see whole batches. The model, and any reference, reward or teacher
    model that the trainer holds, is parallelized for as long, and is a plain model before and after.
    With `fsdp=True` in `args`, FSDP2 shards the model when it is first used, and it stays sharded.

    Args:
        global_batch_size: The rows of one optimizer step, on all devices together. They are cut into micro-batches of
            `per_device_train_batch_size`, so gradient accumulation is needless.
        devices: As for `parallelize`. Under `torchrun` the ranks are the devices.
        modules: The names of the children to parallelize in place of the model, for a loss that calls them and not
            the model.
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
    _loss_only: "_LossOnly"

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
        if self.parallel_options.get("sharded"):
            raise tr.UsageError("The trainer's loop sees the whole batch on every rank, so leave sharded=True out.")
        _subclasses.refuse_unfit(self)
        self._micro_batch_size: int | None = None  # set while `args` has the whole batch's size
        self._relayed: list[nn.Module] = []
        self._loss_only = _LossOnly()
        self._run: Run | None = None
        given = next((x for x in (*args, *kwargs.values()) if isinstance(x, transformers.TrainingArguments)), None)
        if given is None:
            given = _subclasses.default_arguments(self, super().__init__)
            args, kwargs = ((args[0], given, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"args": given})
        with self._as_one_device(given) as own_values:
            super().__init__(*args, **kwargs)
        vars(self.args).update(own_values)  # A subclass may have made other arguments of the given ones.
        if self.is_model_parallel:
            raise tr.UsageError("device_map has spread the model over devices, but each replica needs all of it.")

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        _refuse_sharding(DeepSpeed=self.is_deepspeed_enabled)
        if self.is_fsdp_enabled:
            raise tr.UsageError("Accelerate's own FSDP plugin is on. Turn it off, and pass fsdp=True in the arguments.")

    # What the stock code sees

    @contextmanager
    def _as_one_device(self, args: Any) -> Iterator[dict[str, Any]]:
        """Within the block, `args` are those of the stock trainer on one device. Gives the values that they had."""
        if self._micro_batch_size is not None:
            yield {}
            return
        _refuse_sharding(DeepSpeed=args.deepspeed, parallelism_config=args.parallelism_config)
        size, micro, steps = self.global_batch_size, args.per_device_train_batch_size, args.gradient_accumulation_steps
        if steps > 1 and steps * micro != size:
            raise tr.UsageError(
                f"gradient_accumulation_steps={steps} of {micro} rows is not global_batch_size={size}, which is the "
                "whole batch of a step. Leave gradient_accumulation_steps out."
            )
        if args.auto_find_batch_size:
            raise tr.UsageError(
                "auto_find_batch_size would change the global batch. Leave it out, and lower "
                "per_device_train_batch_size if memory runs out."
            )
        values = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 1, "enable_jit_checkpoint": False}
        values |= _subclasses.batch_arguments(args, size)
        self._fsdp = _trainer_fsdp.settings_of(args)
        values |= _trainer_fsdp.stock_arguments(args, self._fsdp) if self._fsdp else {}
        args._n_gpu = min(args.n_gpu, 1)  # or Trainer would wrap the model in DataParallel
        self._is_preemptible = args.enable_jit_checkpoint
        own_values = {name: getattr(args, name) for name in values}
        with changed(args, **values), changed(self, _micro_batch_size=micro):
            yield own_values

    @contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """Under `torchrun`, every rank runs the loop of a lone process. Its rank only says whether it writes."""
        with ExitStack() as stack:
            if in_job():
                alone = {"distributed_type": DistributedType.NO, "num_processes": 1}
                state = self.args.distributed_state
                # Without a GPU or use_cpu, Accelerate has not noticed the job.
                ranks = dict.fromkeys(("process_index", "local_process_index"), distributed.get_rank())
                stack.enter_context(changed(state, **alone, **(ranks if state.num_processes == 1 else {})))
                stack.enter_context(changed(self.accelerator.state, **alone))
                # Subclasses find their rows among the gathered ones by the accelerator's index.
                stack.callback(setattr, self.accelerator, "__class__", kind := type(self.accelerator))
                self.accelerator.__class__ = type(kind.__name__, (kind,), {"process_index": 0})
            stack.enter_context(changed(self.accelerator.dataloader_config, dispatch_batches=False))
            yield

    def get_train_dataloader(self) -> Any:
        with self._as_one_device(self.args), self._as_one_process():
            return super().get_train_dataloader()

    # Every loop runs on parallelized models.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        owners = {base for base in type(self).__mro__ if vars(base).keys() & {"compute_loss", "training_step"}}
        self._loss_only.applies = owners == {transformers.Trainer} and not self.compute_loss_func
        with self._relaying():
            if job := current_job():
                job.adopt_generators()  # TRL has seeded each rank by its index.
            run = Run(self, self.global_batch_size, self._relayed, kwargs.get("resume_from_checkpoint"))
            with changed(self, _run=run), run.attached(is_preemptible=self._is_preemptible):
                return super()._inner_training_loop(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().predict(*args, **kwargs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with self._relaying(), changed(self._loss_only, applies=False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does all its work on one of", tr.TorchrelayWarning)
            with _subclasses.evaluating_on_every_rank():
                yield

    @contextmanager
    def _relaying(self) -> Iterator[None]:
        if self._relayed:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(self._as_one_device(self.args))
            self._unprepare()
            own = chosen(self.model, self.parallel_modules) if self.parallel_modules else _subclasses.trained(self)
            if self._fsdp:
                _trainer_fsdp.shard(self, self._fsdp, own)
                clip = partial(_trainer_fsdp.clip, self.accelerator)
                stack.enter_context(changed(self.accelerator, clip_grad_norm_=clip))
            stack.callback(tr.unparallelize, self.model)
            for module in own:
                is_stock = any(isinstance(layer, transformers.PreTrainedModel) for layer in module.modules())
                rules = self._loss_only if is_stock and module is self.model else "transformers"
                methods = ["generate"] if is_stock and hasattr(type(module), "generate") else []
                self._parallelize(module, {"combine": rules, "methods": methods, **self.parallel_options})
                if methods and self.accelerator.native_amp:  # The workers know nothing of Accelerate's wrapper.
                    vars(module)["generate"] = partial(_with_autocast, self.accelerator, module.generate)
            stack.callback(self._unprepare)
            others = _subclasses.other_models(self)
            for module in others:
                stack.enter_context(self._relaying_other(module))
            stack.enter_context(changed(self, _relayed=own + others))
            stack.enter_context(self._as_one_process())
            yield

    def _parallelize(self, module: nn.Module, options: dict[str, Any]) -> None:
        options = {"devices": self.devices, "micro_batch_size": self._micro_batch_size} | options
        tr.parallelize(module, **options)

    @contextmanager
    def _relaying_other(self, model: nn.Module) -> Iterator[None]:
        """Parallelize a reference, reward or teacher model, beneath Accelerate's mixed precision."""
        was_prepared = _unwrap(model)
        prepare = partial(self.accelerator.prepare_model, model, device_placement=False, evaluation_mode=True)
        shared = self.parallel_options.keys() & {"devices", "micro_batch_size", "timeout", "check"}
        with ExitStack() as stack:
            if was_prepared:
                stack.callback(prepare)
            self._parallelize(model, {name: self.parallel_options[name] for name in shared})
            stack.callback(tr.unparallelize, model)
            if was_prepared:
                prepare()
                stack.callback(_unwrap, model)
            yield

    def _unprepare(self) -> None:
        """Take off Accelerate's wrappers, which belong around the parallelized `forward`. Trainer puts them back."""
        _unwrap(self.model)
        self.accelerator._models.clear()
        self.model_wrapped = self.model

    # Checkpoints are those of one device. The other ranks wait for the one that writes, before they look for them.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # A model card may run the model, on one rank.
        with self._as_one_process(), tr.local(self.model), self._gathered(self.model):
            super().save_model(output_dir, _internal_call)
        if _internal_call and self._relayed and in_job():
            distributed.barrier()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._gathered(self.optimizer):
            super()._save_optimizer_and_scheduler(output_dir)

    def _gathered(self, owner: Any) -> AbstractContextManager[None]:
        if not _trainer_fsdp.is_sharded(self.model):
            return nullcontext()
        return _trainer_fsdp.gathered_state(owner, keeps=self.args.should_save)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _trainer_fsdp.taking_whole_tensors(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _trainer_fsdp.taking_whole_tensors(self.model):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and _trainer_fsdp.is_sharded(self.model):
            _trainer_fsdp.load_optimizer(self, checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if in_job():
            distributed.barrier()

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)
            if self._run is not None:
                self._run.save(output_dir)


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
    """`transformers.Seq2SeqTrainer`, changed as `Trainer` is. `predict_with_generate` decodes on every device."""


class _LossOnly:
    """A `combine` function. Without the logits to return, a step holds one micro-batch's, and recomputes nothing."""

    applies = False

    def __call__(self, output: Any) -> dict[str, None]:
        if self.applies and torch.is_grad_enabled() and isinstance(output, Mapping) and "loss" in output:
            return {key: None for key in output if not any(word in key for word in ("loss", "logits_per_"))}
        return {}


def _refuse_sharding(**settings: object) -> None:
    for name, setting in settings.items():
        if setting:
            raise tr.UsageError(
                f"torchrelay's Trainer cannot be used with {name}. Turn that off, and for a model larger than a device "
                "pass fsdp=True."
            )


def _with_autocast(accelerator: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    with accelerator.autocast():
        return method(*args, **kwargs)


def _unwrap(model: nn.Module) -> bool:
    """Undo Accelerate's `prepare`, and tell whether it had been done. Its own way also drops TRL's fused head."""
    attributes = vars(model)
    if (forward := attributes.pop("_original_forward", None)) is not None:
        attributes["forward"] = forward
        if getattr(forward, "__func__", None) is type(model).forward:
            del attributes["forward"]
    return bool(attributes.pop("_is_accelerate_prepared", False))
