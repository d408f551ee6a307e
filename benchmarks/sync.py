"""A model of 100 tensors, against one in `share_memory()` under a `multiprocessing.Lock`.

The models are stacks of 50 float32 linear layers, of 1 MB and of 100 MB in all. The peer's push is
`shared.load_state_dict(weights)` and its pull the reverse, with both state dicts built beforehand. The limit is one
contiguous copy of as many bytes between two existing buffers, by NumPy or by PyTorch, whichever is faster in that
round. An unchanged pull is `pull(model, newer_than=version)`; the peer has no version, and copies. No other worker is
attached.
"""

import multiprocessing
import os

import numpy as np
import torch
from torch import nn

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed

PEER = "load_state_dict under a lock"


def network(megabytes):
    width = round((megabytes * 1e6 / 4 / 50) ** 0.5 - 0.5)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(50)))


def measure(megabytes, calls):
    model, shared, lock = network(megabytes), network(megabytes).share_memory(), multiprocessing.Lock()
    source = np.ones(sum(parameter.numel() for parameter in model.parameters()), np.float32)
    target = np.ones_like(source)
    source_tensor, target_tensor = torch.from_numpy(source), torch.from_numpy(target)
    weights, shared_weights = model.state_dict(), shared.state_dict()

    def load(module, state_dict):
        with lock:
            module.load_state_dict(state_dict)

    with tr.ModelSync(f"benchmark-{os.getpid()}") as store:
        store.initialize(model)

        def unchanged():
            version = store.version
            return timed(lambda: store.pull(model, newer_than=version), 10_000)()

        costs = in_turn(
            {
                "push": timed(lambda: store.push(model), calls),
                "pull": timed(lambda: store.pull(model), calls),
                "unchanged pull": unchanged,
                "peer push": timed(lambda: load(shared, weights), calls),
                "peer pull": timed(lambda: load(model, shared_weights), calls),
                "numpy": timed(lambda: np.copyto(target, source), calls),
                "torch": timed(lambda: target_tensor.copy_(source_tensor), calls),
            },
            rounds=31,
        )
    limit = list(map(min, costs["numpy"], costs["torch"]))
    for action in ("push", "pull"):
        yield Row(f"{action}, {megabytes} MB", costs[action], PEER, costs[f"peer {action}"], limit=limit)
    yield Row(f"unchanged pull, {megabytes} MB", costs["unchanged pull"], PEER, costs["peer pull"])


def rows():
    yield from measure(1, calls=50)
    yield from measure(100, calls=6)
