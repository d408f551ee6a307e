"""Releasing and inspecting checkpoints.

Every contender is a new process, timed with its start-up, and reads its source from the page cache. The peer is
`torch.load(mmap=True, weights_only=True)` followed by `safetensors.torch.save_file`, which does not sync its output;
ours verifies checksums and syncs. The limit is a plain copy and sync of as many bytes as the weights have, also in a
new Python process. An Adam checkpoint is a third weights and two thirds optimizer state. Memory is the process's peak
resident size. For shards the peer uses `load_file`, and for a distributed checkpoint it runs `dcp_to_torch_save` first.
`inspect` is set against `import torch` alone. The 3 GB rows have several rounds. The others are there to show how
memory and time grow, and each is one run.
"""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from benchmarks.harness import Row, in_turn, run_python

GB = 10**9
ROUNDS = 5
PEER = "torch.load + save_file"

_INSPECT = """
import sys
from torchrelay.cli import main
main(["inspect", sys.argv[1]])
"""
_OURS = """
import sys
from torchrelay.cli import main
source, output, select, dtype = sys.argv[1:]
main(["release", source, "-o", output, "--select", select, *(["--dtype", dtype] if dtype else [])])
"""
_PEER = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
source, output, select, dtype = Path(sys.argv[1]), *sys.argv[2:]
if (source / ".metadata").exists():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    joined = source.with_suffix(".pt")
    dcp_to_torch_save(source, joined)
    state = torch.load(joined, mmap=True, weights_only=True)[select]
    joined.unlink()
elif source.is_dir():
    state = {name: t for shard in sorted(source.iterdir()) for name, t in load_file(shard).items()}
else:
    state = torch.load(source, mmap=True, weights_only=True)[select]
if dtype:
    state = {name: t.to(getattr(torch, dtype)) for name, t in state.items()}
save_file({name: t.contiguous() for name, t in state.items()}, output)
"""
_RELEASES = {"ours": _OURS, "peer": _PEER}
_COPY = """
import os, sys
left, buffer = int(sys.argv[3]), memoryview(bytearray(1 << 20))
with open(sys.argv[1], "rb", buffering=0) as source, open(sys.argv[2], "wb", buffering=0) as out:
    while left > 0:
        left -= out.write(buffer[: source.readinto(buffer)])
    os.fsync(out.fileno())
"""


def _arrays(size, count):
    """`size` bytes in all. They are one array in memory, which is quick to make, and `count` in a file."""
    array = np.random.default_rng(0).standard_normal((size // 4 // count // 1000, 1000), np.float32)
    return {f"layers.{index}.weight": array for index in range(count)}


def _tensors(size, count):
    return {name: torch.from_numpy(array) for name, array in _arrays(size, count).items()}


def _adam(path, size):
    model, first, second = (_tensors(size // 3, 100) for _ in range(3))
    state = {index: {"exp_avg": first[name], "exp_avg_sq": second[name]} for index, name in enumerate(model)}
    torch.save({"model": model, "optimizer": {"state": state, "param_groups": [{"lr": 1e-3}]}, "epoch": 9}, path)


def _one_tensor(path, size):
    side = int((size / 4) ** 0.5)
    tensor = torch.randn(side).repeat(side, 1)
    torch.save({"model": {"embed.weight": tensor}, "transposed": {"embed.weight": tensor.T}}, path)


def _shards(path, size):
    path.mkdir()
    arrays = _arrays(size // 6, 50)
    for index in range(6):
        shard = {f"{index}.{name}": array for name, array in arrays.items()}
        save_file(shard, path / f"model-{index + 1:05d}-of-00006.safetensors")


def _distributed(path, size):
    dcp.save({"model": _tensors(size, 100)}, checkpoint_id=path, no_dist=True)


def _many(path, count):
    torch.save({"model": {f"layers.{index}.bias": torch.ones(4) for index in range(count)}}, path)


# Each kind of source, and the releases that are made from it: their names, and what they select and cast to.
_SOURCES = {
    _adam: {"Adam checkpoint": ("model", ""), "Adam checkpoint to bfloat16": ("model", "bfloat16")},
    _one_tensor: {"in one tensor": ("model", ""), "in one transposed tensor": ("transposed", "")},
    _shards: {"in safetensors shards": (".", "")},
    _distributed: {"in a distributed checkpoint": ("model", "")},
}


@contextlib.contextmanager
def _written(make, size):
    with tempfile.TemporaryDirectory() as folder:
        make(source := Path(folder, "source"), size)
        os.sync()
        yield source


def _run(code, source, *arguments):
    """Seconds and peak bytes. The output is gone afterwards, so that no run pays for the last one's writing."""
    output = source.with_name("output.safetensors")
    try:
        return run_python(code, source, output, *arguments)
    finally:
        output.unlink(missing_ok=True)
        os.sync()


def _rows(name, runs):
    """`runs` has each contender's seconds and peak bytes, round by round."""
    seconds, peaks = ({who: [run[part] for run in each] for who, each in runs.items()} for part in (0, 1))
    yield Row(f"release, {name}", seconds["ours"], PEER, seconds["peer"], limit=seconds.get("copy"))
    yield Row(f"release, {name}: peak memory", peaks["ours"], PEER, peaks["peer"], unit="B")


def _once(name, source, select="model", dtype=""):
    yield from _rows(name, {who: [_run(code, source, select, dtype)] for who, code in _RELEASES.items()})


def _headline(name, size):
    with _written(_adam, size) as source:
        contenders = {who: functools.partial(_run, code, source, "model", "") for who, code in _RELEASES.items()}
        contenders["copy"] = functools.partial(_run, _COPY, source, size // 3)
        yield from _rows(name, in_turn(contenders, ROUNDS))
        contenders = {"ours": lambda: run_python(_INSPECT, source)[0], "peer": lambda: run_python("import torch")[0]}
        seconds = in_turn(contenders, ROUNDS)
        yield Row(f"inspect, {name}", seconds["ours"], "import torch", seconds["peer"])


def rows():
    yield from _headline("3 GB Adam checkpoint", 3 * GB)
    for size, makers in ((6 * GB // 10, _SOURCES), (6 * GB, (_adam, _one_tensor, _shards))):
        for make in makers:
            with _written(make, size) as source:
                for name, options in _SOURCES[make].items():
                    yield from _once(f"{size / GB:g} GB {name}", source, *options)
    for count in (10_000, 100_000):
        with _written(_many, count) as source:
            yield from _once(f"{count:,} tensors", source)
