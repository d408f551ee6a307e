"""What the optimizers that train on a store have in common."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchrelay._errors import MismatchError, UsageError
from torchrelay._torch import private
from torchrelay._torch.optimizers import parameters_of
from torchrelay.sync.store import ModelSync


class Wrapper(Optimizer):
    """Stands in for an optimizer before schedulers, gradient scalers and hooks, which all reach the one inside."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, store: ModelSync) -> None:
        # Optimizer.__init__ would give this object groups and state of its own.
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Wrapper) or not isinstance(store, ModelSync):
            given = ", ".join(type(argument).__name__ for argument in (optimizer, model, store))
            raise UsageError(
                f"{type(self).__name__} was given ({given}). Give a plain torch optimizer, its model and a ModelSync."
            )
        self._optimizer, self._model, self._store = optimizer, model, store
        if not store.version:
            store.initialize(model)
        binding = store._attach().binding(model)
        self._parameters(binding.named(model))
        binding.is_trained = True

    def __getattr__(self, name: str) -> Any:
        # Not every name: a GradScaler that saw a fused optimizer's flag would leave the unscaling to this object.
        if name in ("param_groups", "state", "defaults") or private.is_optimizer_hook_table(name):
            return getattr(self._optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError(f"A {type(self).__name__} cannot be pickled. Make one in each worker, or save its state_dict.")

    def __torchrelay_stand_in__(self) -> tuple[object, nn.Module]:
        """Tells `save` and `load` that the store, as an item, names the model's parameters."""
        return self._store, self._model

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as the wrapped optimizer does."""
        self._optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more of the model's parameters."""
        self._optimizer.add_param_group(param_group)

    def _pull_if_behind(self) -> None:
        master = self._store._attach()
        self._store.pull(self._model, newer_than=master.binding(self._model).version)

    def _gradient_predates_load(self) -> bool:
        """Whether the store has loaded other weights since the gradient was taken. If so, the model now has them."""
        master = self._store._attach()
        binding = master.binding(self._model)
        if master.was_loaded_between(binding.version, master.version):
            binding.is_trained = True  # A forked child has a new binding.
            self._store.pull(self._model)
        return binding.gradients_cleared and all(parameter.grad is None for parameter in parameters_of(self))

    def _parameters(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """The optimizer's parameters by bare name, given all the model's tensors."""
        names = {id(tensor): name for name, tensor in sorted(named.items(), reverse=True)}
        found = {}
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise MismatchError(
                        f"The optimizer's group {number} has a parameter of shape {tuple(parameter.shape)} that is not "
                        "in the model, so it cannot be shared. Make the optimizer from the model as it is now."
                    )
                found[names[id(parameter)]] = parameter
        return found
