"""1 GB of float32 weights and Adam state, loaded from the page cache. The peers verify no checksum. Memory includes the
state itself.

The state is shaped like a transformer's. The peers are `torch.save` followed by `fsync`, and `torch.load` followed by
both `load_state_dict` calls. Loads go into an optimizer that has not stepped yet, as in a resumed script. Memory is the
state's own size, which is the limit, plus the most that the process held beside it during the call over what it held
before.
"""

import ctypes
import os
import re
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed

ROUNDS = 7


def build(wrap=lambda model: model):
    """83 million parameters, which make 1 GB with Adam's two moments."""
    layers = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(8)]
    model = wrap(nn.Sequential(nn.Embedding(35_000, 768), *layers))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def compare(case, peer_name, contenders, prepare, size, held):
    """Rows for time and memory. `prepare` runs, untimed, before each call, and leaves `held` of the `size` bytes."""
    peaks = {name: [] for name in contenders}

    def measured(name):
        def call():
            prepare(name)
            ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed and is reused would not show
            Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark afresh
            before = resident("VmRSS")
            seconds = timed(contenders[name])()
            peaks[name].append(held + resident("VmHWM") - before)
            return seconds

        return call

    seconds = in_turn({name: measured(name) for name in contenders}, ROUNDS)
    yield Row(case, seconds["ours"], peer_name, seconds["peer"])
    yield Row(f"{case}, memory", peaks["ours"][1:], peer_name, peaks["peer"][1:], unit="B", limit=[size] * ROUNDS)


def rows():
    model, optimizer = build()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def torch_save():
            with open(folder / "peer", "wb") as file:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())

        def remove(name):
            (folder / name).unlink(missing_ok=True)
            os.sync()

        savers = {"ours": lambda: tr.save(folder / "ours", model=model, optimizer=optimizer), "peer": torch_save}
        yield from compare("save 1 GB", "torch.save + fsync", savers, remove, 3 * weights, 3 * weights)

        def torch_load():
            state = torch.load(folder / "peer")
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        loaders = {"ours": lambda: tr.load(folder / "ours", model=model, optimizer=optimizer), "peer": torch_load}
        peer = "torch.load + load_state_dict"
        yield from compare("load 1 GB", peer, loaders, lambda _: optimizer.state.clear(), 3 * weights, weights)
