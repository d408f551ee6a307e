"""Keeps released module paths importable, since pickles record the path of each class that they hold."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# From a released path to the module that has its classes now. A parent package that is gone needs an entry too.
MOVED = {
    "torchrelay.checkpoint.random_state": "torchrelay.checkpoint",
    "torchrelay.checkpoint.rotation": "torchrelay.checkpoint",
    "torchrelay.formats.storage": "torchrelay.formats.core.storage",
    "torchrelay.formats.torch7": "torchrelay.formats.t7",
    "torchrelay.formats.torch7.values": "torchrelay.formats.t7.values",
    "torchrelay.ops": "torchrelay.softmax",
    "torchrelay.ops.softmax": "torchrelay.softmax.spatial",
    "torchrelay.ops.tuning": "torchrelay.tuning",
    "torchrelay.ops.tuning.choices": "torchrelay.tuning.choices",
    "torchrelay.ops.tuning.report": "torchrelay.tuning.report",
    "torchrelay.parallel.combine": "torchrelay.parallel",
    "torchrelay.weights.checking": "torchrelay.weights.report.checking",
    "torchrelay.weights.parts": "torchrelay.weights.report.parts",
}


class _Forwarder:
    """A finder and a loader. It does without their base classes, which are slow to import."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(MOVED[module.__name__])
        vars(module).update((name, value) for name, value in vars(home).items() if not name.startswith("__"))


def forward_moved_modules() -> None:
    """Last on the path, the finder is asked only about imports that would otherwise fail."""
    sys.meta_path.append(_Forwarder())
