"""Decides, for each call of a parallelized module, where it runs."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.lazy import LazyModuleMixin

from torchrelay import _os
from torchrelay._errors import MismatchError, TorchrelayError, warn
from torchrelay._torch import attachment, private, trees
from torchrelay._torch.attachment import ModuleRef
from torchrelay._torch.devices import require, visible
from torchrelay._torch.tensors import ALIGNMENT, is_dense
from torchrelay.parallel.batch import combine, guess
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.batch.split import Batch, Splitter
from torchrelay.parallel.check.verdict import Disagreement, SamplesMix
from torchrelay.parallel.context import CannotCut, current, logger
from torchrelay.parallel.driver import Cut, Driver, LocalDriver, Notices, Request
from torchrelay.parallel.fsdp import refusals
from torchrelay.parallel.fsdp.driver import ShardedDriver, lone_job
from torchrelay.parallel.fsdp.weights import ShardedWeights, take_over
from torchrelay.parallel.ladder import Repairs, form_of
from torchrelay.parallel.methods import Methods
from torchrelay.parallel.options import Options
from torchrelay.parallel.patching import Patch
from torchrelay.parallel.replica.modes import limit_threads_in_backward, limited_threads
from torchrelay.parallel.replica.stand_ins import SYNC_BATCH_NORM
from torchrelay.parallel.state.tracker import ModuleTracker
from torchrelay.parallel.state.watch import Inventory
from torchrelay.parallel.torchrun import collectives, own_rows
from torchrelay.parallel.torchrun.driver import JobDriver
from torchrelay.parallel.torchrun.feed import feed
from torchrelay.parallel.torchrun.group import current_job, in_job
from torchrelay.parallel.torchrun.state import join_job
from torchrelay.parallel.turns import own_turn
from torchrelay.parallel.workers import arena
from torchrelay.parallel.workers.driver import PoolDriver
from torchrelay.parallel.workers.serialize import take_inventory

Devices = tuple[torch.device, ...]


def attach(module: nn.Module, options: Options, parent: "Engine | None" = None, name: str = "") -> "Engine":
    """Put an engine on `module`: for the user, or on the layer `name` of a module that gets the whole batch."""
    may_drop_outputs = type(options.combine) is not int and not attachment.names_adapter(options.combine)
    adapters = attachment.adapters_for(module, options.combine, sharded=options.sharded)
    adapters += [Methods(module, options.methods, adapters)] if options.methods else []
    weights = None if options.is_layer else take_over(module, options)
    reference = ModuleRef(module, adapters, weights and weights.forward)
    split, rules = options.split, 0 if attachment.names_adapter(options.combine) else options.combine
    combine.check_rules(rules)
    for adapter in adapters:
        split, rules = adapter.split_rules(split), adapter.combine_rules(rules)
    engine = Engine(reference, replace(options, split=split, combine=rules), parent, name, weights)
    attachment.attach(reference, engine, may_drop_outputs=may_drop_outputs)
    if weights:
        weights.install()
    return engine


def _attach_layer(layer: nn.Module, parent: "Engine", name: str) -> "Engine":
    """The layer's rules are guesses, so it is checked even if the user has turned the check off."""
    options = replace(parent.root.options, split=0, combine=0, sharded=False, whole_batch=(), is_layer=True)
    return attach(layer, replace(options, check=options.check or "auto", methods=()), parent, name)


class Engine:
    """Stands in for one module's `forward`."""

    def __init__(
        self, module: ModuleRef, options: Options, parent: "Engine | None", name: str, weights: ShardedWeights | None
    ) -> None:
        self.module, self.options, self.weights = module, options, weights
        self.split = Splitter(module().forward, options.split)
        self.job = current_job(options.timeout)
        self.notices: Notices = parent.notices if parent else Notices()
        self.repairs: Repairs = parent.repairs if parent else Repairs(module(), options.whole_batch)
        self._parent, self._name = parent, name
        self._holds_named_layer = self.repairs.holds_named_layer(module())
        self._layer_sizes: dict[int, int] = {}  # a layer's micro-batch size, by its rows
        self._pauses = 0
        self._driver: Driver | None = None
        self._cores_used, self._has_spread = 1, options.is_layer
        self._lazy = any(isinstance(layer, LazyModuleMixin) for layer in module().modules())
        if self.job is not None and not options.is_layer:
            join_job(self.job, module(), self._device)
        few_gpus = options.devices == "auto" and len(visible()) < 2 and not options.micro_batch_size
        self._is_single = self.job is None and (in_job() or options.devices == 1 or few_gpus or bool(weights))
        self._unused = None if options.is_layer or self.is_bypassed() else _warn_if_trained(module())

    @property
    def root(self) -> "Engine":
        """The engine of the module that the user has parallelized."""
        return self._parent.root if self._parent else self

    def pause(self) -> None:
        self._pauses += 1
        self._note_use()

    def resume(self) -> None:
        self._pauses -= 1
        if self.weights and not self._pauses and current.shard is None:
            self.weights.reshard()

    def release(self) -> None:
        """Let go of all that refers to the module's tensors, here and in the workers."""
        self._driver = None
        self._note_use()
        if self.weights:
            self.weights.remove()
        if not self.options.is_layer:
            collectives.forget(self)
            self.repairs.release()

    def is_bypassed(self) -> bool:
        if self._parent is not None and (current.shard is not None or self._parent.is_bypassed()):
            return True
        return self._pauses > 0 or (self._is_single and self.options.micro_batch_size is None)

    def run_plain(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Callable[..., Any] | None = None
    ) -> Any:
        output = (forward or self.module.plain_forward())(*args, **kwargs)
        if self._pauses or type(self.options.combine) is int:
            return output
        return combine.without_dropped(output, self.options.combine, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._note_use()
        forward = self.module.plain_forward()
        if current.shard is not None:
            return forward(*args, **kwargs)
        if reason := self._why_plain():
            logger.debug("Running %s on one device, because %s.", type(self.module()).__name__, reason)
            return self.run_plain(args, kwargs)
        if compiler := private.enclosing_compiler():
            forward = compiler(forward)
        devices = self._devices(args, kwargs)
        if len(devices) == 1 and self.job is None and self.options.micro_batch_size is None:
            logger.debug("Running %s on one device, %s.", type(self.module()).__name__, devices[0])
            return self.run_plain(args, kwargs, forward)
        if self.job is not None and not self.options.is_layer:
            collectives.guard(self)
            if self.options.sharded:
                feed.note_draws()
        return self._descend(Request(args, kwargs, forward, compiler, self._saved_tensor_hooks()), devices)

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], alone: Callable[[], Any]) -> Any:
        """`alone` makes the call on one device, which with `sharded=True` has only its own rows."""
        alone = partial(self.weights.within_root, alone) if self.weights else alone
        is_local = name not in self.options.methods or self.options.sharded or current.shard is not None
        if is_local or self.is_bypassed() or self._why_plain():
            return alone()
        self._note_use()
        module, size, devices = self.module(), self.options.micro_batch_size, self._devices(args, kwargs)
        if len(devices) == 1 and self.job is None and size is None:
            return alone()

        def spread(batch: Batch, form: str) -> Any:
            plan = self._plan(batch.rows, devices)
            cut, (args, kwargs) = Cut(f"{form} {form_of(module, plan, batch)}", plan, batch), batch.value()
            if cut.form in self.repairs.refuted.get(f"{name}()", ()):
                raise CannotCut("An earlier call has shown that it must.")
            try:
                return self._run_cut(Request(args, kwargs, self.module.plain_forward(), None, None), cut, devices)
            except CannotCut as error:
                if self.options.check == "error" and isinstance(error, SamplesMix):
                    raise MismatchError(str(error)) from None
                self.repairs.refuted.setdefault(f"{name}()", set()).add(cut.form)
                raise

        methods: Any = self.module.adapters[-1]
        return methods.call(module, name, args, kwargs, spread=spread, alone=alone, notices=self.notices)

    def _descend(self, request: Request, devices: Devices) -> Any:
        """Take the first step of the ladder that works."""
        refuted, tried, failures, plan = self.repairs.refuted.get(self._name, ()), set(), list[CannotCut](), None
        for cut in () if self._holds_named_layer else self._cuts(request, devices, failures):
            plan = plan or cut.plan
            if cut.form not in refuted and cut.form not in tried:
                try:
                    return self._run_cut(request, cut, devices)
                except CannotCut as error:
                    self._note_failure(error, failures)
                    tried.add(cut.form)
        failure = next((each for each in failures if isinstance(each, SamplesMix)), failures[0] if failures else None)
        if current.verdicts is not None and isinstance(failure, SamplesMix):
            raise Unverified(self.module(), failure)
        if tried and private.is_in_backward():  # Its dropout would not be that of the forward pass.
            self.repairs.refuted.setdefault(self._name, set()).update(tried)
            raise MismatchError(f"A checkpointed layer cannot be repaired in backward. Run this step again. {failure}")
        if failure is None and refuted and not (self.options.is_layer or self.repairs.is_announced):
            failure = CannotCut("The run that it resumes has found that it must.")
        if self.weights:
            raise refusals.whole_batch(self.module(), failure) from failure
        if failure is not None and current.verdicts is None:
            self.repairs.failures[self._name] = failure
        output = self._run_whole(request, devices, plan)
        if tried and current.verdicts is None:  # Only now is it clear that the cut was at fault, and not the input.
            self.repairs.refuted.setdefault(self._name, set()).update(tried)
        if not self.options.is_layer:
            self.repairs.announce(self.module(), self.notices)
        return output

    def _note_failure(self, error: CannotCut, failures: list[CannotCut]) -> None:
        """Raise it, unless the ladder may go on. A layer that merely cannot be cut is never the user's fault."""
        if self.options.check == "error" and (isinstance(error, SamplesMix) or not self.options.is_layer):
            raise error if current.verdicts is None else Unverified(self.module(), error)
        if self.weights and error.__cause__:  # No run on the whole batch will raise it again.
            error.add_note("".join(traceback.format_exception(error.__cause__)))
        error.__traceback__ = error.__cause__ = error.__context__ = None  # They hold activations.
        failures.append(error)

    def _cuts(self, request: Request, devices: Devices, failures: list[CannotCut]) -> Iterator[Cut]:
        module, (args, kwargs), options = self.module(), request[:2], self.options
        if options.sharded and self.job is not None:
            yield Cut(f"{form_of(module, own_rows.plan(), None)} {len(args)} {sorted(kwargs)}", own_rows.plan(), None)
            return
        if options.is_layer and not (guess.data_in((args, kwargs)) and devices[0] == self.root._device((args, kwargs))):
            return
        outer_rows = self.repairs.plan.rows if options.is_layer and self.repairs.plan else None
        for guessed in guess.ways_to_cut(module, self.split, args, kwargs, outer_rows) if options.may_guess else [None]:
            try:
                batch = (guessed or self.split(args, kwargs)).without_subclasses()
            except CannotCut as error:
                self._note_failure(error, failures)
                continue
            plan = self._plan(batch.rows, devices)
            if plan.count == 1 and options.is_layer:
                return
            yield Cut(form_of(module, plan, batch), plan, batch, guessed is not None)

    def _plan(self, rows: int, devices: Devices) -> ShardPlan:
        replicas = self.job.size if self.job else len(devices)
        return ShardPlan(rows, replicas, self._micro_batch_size(rows), singly=self.weights is not None)

    def _micro_batch_size(self, rows: int) -> int | None:
        """A layer has as many micro-batches as its module would, though its rows may be tokens or patches."""
        size, outer = self.options.micro_batch_size, self.repairs.plan
        if size and self.options.is_layer and outer and outer.rows:
            self._layer_sizes[rows] = max(1, -(-rows // outer.count))
        return self._layer_sizes.get(rows, size)  # Activation checkpointing calls the layer again, from backward.

    def _run_cut(self, request: Request, cut: Cut, devices: Devices) -> Any:
        try:
            with own_turn(on_cpu=devices[0].type == "cpu"):
                output = self._driver_for(devices)(request, cut)
        except Disagreement as error:
            if current.verdicts is None or isinstance(error, CannotCut):
                raise
            raise Unverified(self.module(), error) from None
        except (RuntimeError, ValueError, IndexError) as error:
            if not (self.options.may_guess or isinstance(error, TorchrelayError | torch.OutOfMemoryError)):
                self.split.annotate(error)
            raise
        rows, replicas = cut.plan.rows, cut.plan.replicas
        self._has_spread |= cut.plan.count > 1
        if replicas > 1 and rows and not self._has_spread:
            self.notices.once(
                f"The parallelized {type(self.module()).__name__} does all its work on one of its {replicas} replicas, "
                f"because a batch of {rows} on the split dimension makes only one shard. Pass more rows"
                + (
                    ", or a smaller micro_batch_size."
                    if rows > 1
                    else "; sequences packed into one row cannot be split."
                ),
                key="one replica",
            )
        return output

    def _run_whole(self, request: Request, devices: Devices, plan: ShardPlan | None) -> Any:
        """Run the module's own `forward` here, on the whole batch. The layers that it calls have their own engines."""
        if self.options.is_layer:
            return self.run_plain(*request[:3])
        driver: Any = self._driver_for(devices) if self.job else None
        if self.job and self.options.sharded:
            args, kwargs = driver.whole_arguments(request)
            request = request._replace(args=args, kwargs=kwargs)
        size = self.options.micro_batch_size
        plan = plan or ShardPlan(self._rows(*request[:2]), len(devices), size)
        keeps_bits = size is not None and devices[0].type == "cpu"  # The count of threads changes the order of sums.
        with ExitStack() as stack:
            stack.enter_context(self.repairs.opened(self.module(), plan, _attach_layer))
            stack.enter_context(Patch([SYNC_BATCH_NORM] if self.job else []))
            stack.enter_context(limited_threads(1 if keeps_bits else None))
            output = self.run_plain(*request[:3])
        if keeps_bits:
            limit_threads_in_backward(output)
        if self.job:
            driver.after_whole_call(request, output)
        return output

    def _driver_for(self, devices: Devices) -> Driver:
        if self._driver is None or self._driver.devices != devices:
            has_workers = len(devices) > 1
            require(devices[0], has_replicas=has_workers or self.job is not None)
            refusals.pipeline_stage()
            take = partial(_inventory, options=self.options, weights=self.weights, send=has_workers)
            tracker = ModuleTracker(self.module, take)
            if devices[0].type == "cpu":
                _os.keep_freed_memory()
            common = tracker, self.options, self.notices, devices
            if self.weights:
                self._driver = ShardedDriver(*common, self.job or lone_job(), self.split, self.weights)
            elif self.job:
                self._driver = JobDriver(*common, self.job, self.split)
            else:
                self._driver = (PoolDriver if has_workers else LocalDriver)(*common)
        return self._driver

    def _devices(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Devices:
        device, options, root = self._device((args, kwargs)), self.options, self.root
        if self._is_single or self.job is not None or (root is not self and device != root._device((args, kwargs))):
            return (device,)
        if options.micro_batch_size and options.devices == "auto" and device.type == "cpu":
            if root is self and self._cores_used < _os.core_count():
                shards = ShardPlan(self._rows(args, kwargs), 1, options.micro_batch_size).count
                self._cores_used = max(self._cores_used, min(shards, _os.core_count()))
            devices = (device,) * root._cores_used
        else:
            devices = options.devices_for(device)
        if len(devices) > 1 and (interceptor := _interceptor()):
            warn(
                f"A parallelized module runs on one device while {interceptor} is active, since the other replicas "
                "would not run it. Hooks that are registered on the layers themselves do run on every replica."
            )
            return (device,)
        return devices

    def _rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        try:
            return self.split(args, kwargs).rows
        except CannotCut:
            return guess.likely_rows((args, kwargs)) or 0

    def _device(self, arguments: Any = None) -> torch.device:
        if self.weights:  # Its shards may be offloaded, or still on the meta device.
            return self.weights.device
        for tensor in chain(self.module().parameters(), self.module().buffers()):
            return tensor.device
        return next((t.device for t in trees.extract(arguments)[1] if not t.is_cpu), torch.device("cpu"))

    def _why_plain(self) -> str | None:
        """What in this call cannot be cut into shards, if anything. One device gives the same numbers."""
        if self._lazy:
            layers: list[Any] = [layer for layer in self.module().modules() if isinstance(layer, LazyModuleMixin)]
            self._lazy = any(layer.has_uninitialized_params() for layer in layers)
        if self._lazy:
            reason = "it has lazy layers to set up"
        elif private.is_transforming() or torch.compiler.is_exporting():
            reason = "it is being traced, exported or transformed"
        elif private.caches_parametrizations():
            reason = "parametrize.cached() is in force"
        elif torch.utils.data.get_worker_info():
            reason = "this is a data loader's worker"
        else:
            return None
        if self.options.sharded and self.job is not None:
            raise TorchrelayError(
                f"A module with sharded=True cannot run on one device, as it must because {reason}: this rank has only "
                "some of the rows. Make this call inside `with torchrelay.local(module):`."
            )
        return reason

    def _saved_tensor_hooks(self) -> private.SavedTensorHooks | None:
        hooks = private.saved_tensor_hooks()
        if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
            return hooks
        if self.options.micro_batch_size is None or self.options.recompute is False:
            self.notices.once(
                "torch.utils.checkpoint around a parallelized module saves none of the module's activations. Pass "
                "micro_batch_size to parallelize and call it on the whole batch, or put the checkpoint inside it."
            )
        return None

    def _note_use(self) -> None:
        if self._unused is not None:
            self._unused[1].remove()
            self._unused = None


class Unverified(Exception):
    """Ends a call under `verify`. Its arguments are a parallelized module, and the error that its call has met."""


def _inventory(module: torch.nn.Module, options: Options, weights: ShardedWeights | None, *, send: bool) -> Inventory:
    refusals.later_sharding(module, weights.units if weights else [])
    inventory = take_inventory(module, options.combine, send=send)
    if weights:
        inventory.gathered, inventory.swapped = [weight.gathered for weight in weights.all], weights.swapped()
    if options.micro_batch_size:
        # Weights that are mapped from a file are not aligned as a worker's are, and matrix products round by that.
        storages = (tensor.untyped_storage() for tensor in inventory.tensors)
        arena.share(list({private.storage_id(s): s for s in storages if s.data_ptr() % ALIGNMENT}.values()))
    return inventory


def _interceptor() -> str | None:
    """What steps into every layer or operation of this process, if anything does, and so may change their results."""
    if private.has_global_module_hooks():
        return "a global module hook"
    return next((type(mode).__name__ for mode in private.active_modes()), None)


def _warn_if_trained(module: torch.nn.Module) -> tuple[Any, Any] | None:
    """Hook a parameter's `AccumulateGrad`, which unlike the parameter's own hooks no copy or pickle carries along."""
    name, given = type(module).__name__, False

    def notice(_: tuple[Tensor, ...]) -> None:
        nonlocal given
        if not given and current.shard is None:
            given = True
            warn(
                f"The parallelized {name} is being trained on one device, because its forward has never been called: "
                "something calls its layers directly. Parallelize the layers that are called."
            )

    for parameter in module.parameters():
        if parameter.requires_grad and parameter.is_leaf and is_dense(parameter):
            with torch.inference_mode(False), torch.enable_grad():
                node = get_gradient_edge(parameter).node
            return node, node.register_prehook(notice)
    return None
