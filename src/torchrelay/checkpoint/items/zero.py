"""`ZeroRedundancyOptimizer`, whose state is spread over the ranks until it is consolidated on one."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torchrelay._torch import private
from torchrelay.checkpoint.ranks import Call

TOPIC = "unconsolidated"


def is_zero(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ()))


@contextlib.contextmanager
def consolidated(items: Mapping[str, Any], call: Call) -> Iterator[Mapping[str, Any]]:
    """The items whose state this rank has. If the script has not consolidated an optimizer, all ranks do so now."""
    spread = [name for name, value in items.items() if is_zero(value)]
    wanting = [name for name in spread if not private.consolidated_states(items[name])]
    if spread and call.rank == 0:
        call.announce(TOPIC, wanting)
    elif spread:
        wanting = call.listen(TOPIC)
    if wanting:
        call.all_gather()  # says so if a rank is absent, where the collective would only hang
    try:
        for name in wanting:
            items[name].consolidate_state_dict()
        yield {name: value for name, value in items.items() if call.rank == 0 or name not in spread}
    finally:
        for name in wanting:  # or the next save would take these for current
            private.consolidated_states(items[name]).clear()
