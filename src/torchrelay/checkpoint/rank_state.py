"""Which saved state is this rank's.

On as many ranks as saved it, each gets its own. On any other number, all start from rank 0's: generators that differed
get distinct streams, and whatever else differed is refused.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchrelay import _job
from torchrelay._errors import DamagedFileError
from torchrelay._names import bare_module_names
from torchrelay._text import counted
from torchrelay.checkpoint import dtensor
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, descendants
from torchrelay.formats.native import Checkpoint
from torchrelay.formats.native.pairs import ABSENT, is_same, item_pairs
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import Keys, spelled

_RANDOM_STATE = "torchrelay.checkpoint.items.rng.RandomState"
_NO_STATE = ("buffers", "non_persistent", "generators")  # details that may differ without a refusal


class RankState:
    """`items` are the saved items for this rank, and `is_own` says that this very rank saved them."""

    def __init__(self, contents: Contents, *, strict: bool) -> None:
        self.rank, self.size = _job.rank_and_size()
        self.items: dict[str, Item] = {}
        self.saved_size, self.is_own = 1, self.size == 1
        self.is_known = False  # whether the file shows how the ranks of a job differ
        self.is_cut_short = False  # whether rank 0 expected the others' parts, and they never came
        self._places: dict[str, dict[Keys, list[Any]]] = defaultdict(dict)  # that differ, with the ranks' values there
        if not isinstance(contents, Checkpoint):
            return
        job = contents.job
        self.items, self.saved_size = dict(contents.items), job.size
        self.is_known = job.size > 1 and job.is_complete
        self.is_own = job.size == self.size and job.is_complete
        self.is_cut_short = job.expects_parts and not job.is_complete
        if self.is_own:
            self.items |= job.own_items([self.rank]).get(self.rank, {})
        elif self.is_known:
            with contextlib.suppress(*(() if strict else (DamagedFileError,))):
                owned = job.own_items(range(1, job.size), plain=True)
                self._compare(job.shared_items(plain=True) if owned else {}, owned)

    def _compare(self, first: Mapping[str, Item], owned: Mapping[int, Mapping[str, Item]]) -> None:
        for items in owned.values():
            for name, item in items.items():
                for keys, ours, theirs in item_pairs(name, first.get(name), item):
                    if not is_same(ours, theirs):
                        self._places[name].setdefault(keys, [ours]).append(theirs)

    def note_apart(self, keys: Keys, source: object) -> None:
        """The file has one value at `keys`, and the ranks of this job have started with different ones."""
        self._places[keys[0]][keys] = [source]

    def keys_apart(self, name: str) -> set[Any]:
        """The keys of an item under which the ranks differ."""
        return {keys[1] for keys in self._places.get(name, ()) if keys[1:]}

    def seed_for(self, keys: Keys) -> int | None:
        """The seed of this rank's own stream, if the generator at `keys` needs one. Rank 0 goes on with the saved."""
        values = [each for place, each in self._places.get(keys[0], {}).items() if place[: len(keys)] == keys]
        if not (values and self.rank):
            return None
        return xxhash.xxh3_64_intdigest(json.dumps([self.rank, *map(_spelled, descendants(values))]).encode())

    def differing(self, targets: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """The items that no rank here can be given as it had them, each with the words for that."""
        for name, places in self._places.items():
            item = self.items.get(name)
            if item and item.details.get("class") == _RANDOM_STATE:
                continue
            is_free = _free_places(targets.get(name)) if item and item.kind == "module" else lambda _: False
            if found := [keys for keys in places if not is_free(keys)]:
                if self.is_known:
                    why = f"differed between the {self.saved_size} ranks that saved it"
                    yield name, f"{why}, at {spelled(found[0])}, so it cannot go to {counted(self.size, 'rank')}"
                else:
                    yield name, "differs between these ranks, and the file has only one process's"


def _free_places(module: object) -> Callable[[Keys], bool]:
    """A test for the places of a module that may take rank 0's value, because training does not depend on the rest."""
    names: list[str] = []
    if isinstance(module, nn.Module):
        is_sharded = dtensor.any_among([module])
        for prefix, layer in module.named_modules():
            # DDP copies rank 0's buffers at every step. A script may hand over the module inside it, though.
            is_copied = isinstance(layer, DistributedDataParallel) and getattr(layer, "broadcast_buffers", True)
            if is_copied or (getattr(layer, "track_running_stats", False) and not is_sharded):
                names += [name for name, _ in layer.named_buffers(prefix)]
    free = {bare for name in names for bare in bare_module_names(module, [name]).values()}

    def is_free(keys: Keys) -> bool:
        if keys[1:2] == ("details",) and keys[2:3] and keys[2] in _NO_STATE:
            return True
        return module is None or (len(keys) > 1 and keys[1] in free)

    return is_free


def _spelled(node: object) -> object:
    if isinstance(node, LazyTensor):
        return [each.checksum and each.checksum.expected for each in node.storages]
    return node if node is not ABSENT and isinstance(node, int | float | str) else None
