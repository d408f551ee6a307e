"""Lets a Trainer that resumes in mid-epoch draw the samples, masks and augmentations that it would have drawn.

The stock Trainer saves the generators as they are after a step. By then they have shuffled the epoch, and have loaded
the next batch too, since Accelerate reads one ahead.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

import torchrelay as tr
from torchrelay.integrations._shared import generator_states


class ReplayedBatches(BatchSampler):
    """Notes the global generators' states where the loader draws from them, and after `resume` puts them back there."""

    def __init__(self, batches: BatchSampler, *, loads_here: bool) -> None:
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)
        self.noted: dict[str, Any] = {}
        self.has_caught_up = False
        self._loads_here = loads_here  # Workers have generators of their own.
        self._saved: dict[str, Any] = {}
        self._catch_up: Callable[[], None] = lambda: None

    def resume(self, noted: dict[str, Any], catch_up: Callable[[], None]) -> None:
        """`catch_up` gives the generators the states that they had at the save."""
        self._saved, self._catch_up = noted, catch_up

    def __iter__(self) -> Iterator[list[int]]:
        saved, self._saved = self._saved, {}
        if saved:
            tr.RandomState().load_state_dict(saved["before_epoch"])
        self.noted = {"before_epoch": generator_states()}
        for index, batch in enumerate(super().__iter__()):
            if self._loads_here and index >= saved.get("index", 0):
                if index == saved.get("index"):
                    tr.RandomState().load_state_dict(saved["before_batch"])
                elif index - 1 == saved.get("index"):
                    self._catch_up()
                    self.has_caught_up = True
                self.noted |= {"index": index, "before_batch": generator_states()}
            yield batch
