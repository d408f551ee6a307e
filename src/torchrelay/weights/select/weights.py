"""What every step of a release takes and gives."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, Unread
from torchrelay.formats.folders.companions import config_folder, read_config
from torchrelay.weights.select.candidates import Candidate

TOP_LEVEL = "."  # the key that selects a whole tree
BARE_KEY = "torchrelay.bare"  # in the metadata of a release whose names only look wrapped


@dataclass(frozen=True)
class Weights:
    """The weights of one model. Each step records here what it did, and the report only reads that."""

    key: str  # where they were found; empty for the top level
    tensors: dict[str, LazyTensor]  # by final name, every name of a tied tensor included
    stored_names: dict[str, str] = field(default_factory=dict)  # by final name, what the source calls it
    parts: list[Candidate] = field(default_factory=list)  # what they were taken from
    sources: list[Contents] = field(default_factory=list)  # the last one describes the model
    versions: dict[str, object] = field(default_factory=dict)  # a state_dict's `_metadata`, by stored module name
    metadata: dict[str, str] = field(default_factory=dict)
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)  # rewritten ones, by path in an output folder
    # For each tensor that a merge has changed and not yet rounded: its values before, if any, and its type.
    origins: dict[str, tuple[LazyTensor | None, DType]] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)  # sizes, by dotted key
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The source's config.json, if it has one. It is read only by the steps that depend on it."""
        return read_config(config_folder(self.sources[-1].path))

    @functools.cached_property
    def ties(self) -> list[list[str]]:
        return tied_names(self.tensors)

    def check_unchanged(self) -> None:
        for source in self.sources:
            source.check_unchanged()

    def layer_versions(self) -> dict[str, object]:
        """`versions` by the modules' final names, which follow from their tensors'. A wrapper's own is left out."""
        found: dict[str, object] = {}
        modules = {(old.rpartition(".")[0], new.rpartition(".")[0]): None for new, old in self.stored_names.items()}
        for old, new in modules if self.versions else ():
            while True:
                if old in self.versions:
                    found.setdefault(new, self.versions[old])
                if not old:
                    break
                old, _, segment = old.rpartition(".")
                if new.rpartition(".")[2] == segment:
                    new = new.rpartition(".")[0]
        return found


def tied_names(state: Mapping[str, LazyTensor | Unread]) -> list[list[str]]:
    """Groups of names for one tensor."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, LazyTensor):
            groups.setdefault(tensor.identity, []).append(name)
    return [names for names in groups.values() if len(names) > 1]
