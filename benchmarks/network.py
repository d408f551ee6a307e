"""A step with `micro_batch_size` and `sharded=True` against DDP with `no_sync`, on two network namespaces whose link
`tc` holds to its rate. The MLP's gradients are 25 MB, and the encoder's 14 MB.

Each namespace has one rank with one thread, on gloo. Both sides have the same micro-batches, and the loss inside the
module.
"""

import sys

from benchmarks.harness import Row, in_turn
from benchmarks.namespaces import UnavailableError, two_machines
from benchmarks.trainer import trainer

ROUNDS = 7
MODELS = {"MLP": "MLP, 6M parameters, batch 256", "encoder": "4-layer transformer encoder, batch 32 x 64"}


def rows():
    try:
        for gigabits in (1, 10):
            with two_machines(gigabits) as machines:
                yield from _rows(machines, f"{gigabits} Gb/s")
    except UnavailableError as error:
        print(f"Skipping the network benchmark: {error}")
        sys.exit()


def _rows(machines, link):
    with trainer("sharded", 2, machines=machines) as ours, trainer("ddp", 2, machines=machines) as ddp:
        for title, name in MODELS.items():
            for count in (1, 4, 16):
                options = {"micro_batches": 2 * count, "loss_inside": True}
                costs = in_turn({"ours": ours(name, **options), "ddp": ddp(name, **options)}, ROUNDS)
                case = f"{link}: {title}, {count} micro-batch{'es' * (count > 1)} a rank"
                yield Row(case, costs["ours"], "DDP", costs["ddp"], group=link)
