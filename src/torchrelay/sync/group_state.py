"""State that an optimizer keeps in its parameter groups or its attributes, such as a step count.

Nothing marks it apart from the settings, which belong to each worker, except that a step changes it.
"""

import inspect
import uuid
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchrelay._errors import MismatchError
from torchrelay._torch import private
from torchrelay.sync.state_file import Tree, private_copy

_ATTRIBUTES = ""  # stands for the optimizer itself, among the groups' names


class GroupState:
    """One worker's knowledge of that state. A group goes by the first of its parameters' names."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._stepped: set[tuple[str, str]] = set()  # the groups and keys that steps have changed
        # What the last load put in the groups and may be state. Each worker takes it over once.
        self._load_id = ""
        self._loaded: Tree = {}

    def stepped_keys(self) -> list[str]:
        return sorted(key for _, key in self._stepped)

    def marks(self, parameters: dict[str, Tensor]) -> dict[tuple[str, str], object]:
        """Values that differ once an entry has changed."""
        marks = {}
        for name, table in self._tables(parameters).items():
            for key, value in table.items():
                if type(value) in (int, float, Tensor) if name == _ATTRIBUTES else key != "params":
                    marks[name, key] = _mark(value)
        return marks

    def note_step(self, parameters: dict[str, Tensor], before: dict[tuple[str, str], object]) -> None:
        self._stepped |= {at for at, mark in self.marks(parameters).items() if [before.get(at)] != [mark]}

    def note_load(self, parameters: dict[str, Tensor]) -> None:
        """No step may yet have shown which entries are state, so all are passed on but the evident settings."""
        settings = {"params", "param_names", *inspect.signature(type(self._optimizer).__init__).parameters}

        def may_be_state(key: str, value: object) -> bool:
            is_setting = key in settings or key.endswith(("lr", "momentum"))  # as schedulers name theirs
            return not is_setting and isinstance(value, Tensor | int | float)

        tables = self._tables(parameters)
        del tables[_ATTRIBUTES]
        self._load_id = uuid.uuid4().hex
        self._loaded = {
            name: {key: _cpu_copy(value) for key, value in table.items() if may_be_state(key, value)}
            for name, table in tables.items()
        }

    def to_tree(self, parameters: dict[str, Tensor]) -> Tree:
        tables, stepped = self._tables(parameters), Tree()
        for name, key in sorted(self._stepped):
            if key in tables.get(name, ()):
                stepped.setdefault(name, {})[key] = tables[name][key]
        return {"stepped": stepped, "load_id": self._load_id, "loaded": self._loaded}

    def is_current(self, tree: Tree) -> bool:
        """Whether a step can do without `from_tree` and `to_tree`."""
        return not (self._stepped or tree["stepped"]) and tree["load_id"] == self._load_id

    def from_tree(self, parameters: dict[str, Tensor], tree: Tree) -> None:
        tables = self._tables(parameters)
        if unknown := tree["stepped"].keys() - tables.keys():
            raise MismatchError(
                f"{type(self._optimizer).__name__} keeps {min(tree['stepped'][min(unknown)])!r} in its parameter "
                "groups, and another worker has other groups. Group the parameters alike in all workers."
            )
        if tree["load_id"] != self._load_id:
            self._load_id, self._loaded = tree["load_id"], _cpu_copy(tree["loaded"])
            _update(tables, tree["loaded"])
        _update(tables, tree["stepped"])
        self._stepped |= {(name, key) for name, entries in tree["stepped"].items() for key in entries}

    def _tables(self, parameters: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
        names = {id(parameter): name for name, parameter in parameters.items()}
        groups = {min(names[id(p)] for p in g["params"]): g for g in self._optimizer.param_groups if g["params"]}
        return groups | {_ATTRIBUTES: vars(self._optimizer)}


def _update(tables: dict[str, dict[str, Any]], shared: Tree) -> None:
    for name in shared.keys() & tables.keys():
        for key, value in shared[name].items():
            old = tables[name].get(key)
            tables[name][key] = private_copy(value, old.device) if isinstance(old, Tensor) else _cpu_copy(value)


def _cpu_copy(value: Any) -> Any:
    return private_copy(value, torch.device("cpu"))


def _mark(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.item() if value.is_cpu and value.numel() == 1 else (id(value), private.versions([value]))
    if isinstance(value, list | tuple | dict):
        return [_mark(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str | None) else id(value)
