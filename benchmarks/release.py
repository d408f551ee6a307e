"""Releasing and inspecting checkpoints.

Every contender is a new process, timed with its start-up, and reads its source from the page cache. The peer is
`torch.load(mmap=True, weights_only=True)` followed by `safetensors.torch.save_file`, which does not sync its output;
ours verifies checksums and syncs. The limit is a plain copy and sync of as many bytes as the weights have, also in a
new Python process. An Adam checkpoint is a third weights and two thirds optimizer state. Memory is the process's peak
resident size. For shards the peer uses `load_file`, and for a distributed checkpoint it runs `dcp_to_torch_save` first.
`inspect` is set against `import torch` alone.
"""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.harness import Row, in_turn, run_python

GB = 10**9
PEER = "torch.load + save_file"

_COMMAND = """
import sys
from torchrelay.cli import main
main(sys.argv[1:])
"""
_PEER = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
source, output, dtype = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
if (source / ".metadata").exists():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    joined = source.with_suffix(".pt")
    dcp_to_torch_save(source, joined)
    state = torch.load(joined, mmap=True, weights_only=True)["model"]
    joined.unlink()
elif source.is_dir():
    state = {name: t for shard in sorted(source.iterdir()) for name, t in load_file(shard).items()}
else:
    state = torch.load(source, mmap=True, weights_only=True)["model"]
if dtype:
    state = {name: t.to(getattr(torch, dtype[0])) for name, t in state.items()}
save_file({name: t.contiguous() for name, t in state.items()}, output)
"""
_COPY = """
import os, sys
left, buffer = int(sys.argv[3]), memoryview(bytearray(1 << 20))
with open(sys.argv[1], "rb", buffering=0) as source, open(sys.argv[2], "wb", buffering=0) as out:
    while left > 0:
        left -= out.write(buffer[: source.readinto(buffer)])
    os.fsync(out.fileno())
"""


def _weights(size, count):
    """Tensors of `size` bytes in all. Random numbers are slow to draw, so one block of them repeats."""
    block = torch.randn(1000, 1000)
    rows = size // 4 // count // 1000
    return {f"layers.{index}.weight": block.repeat(-(-rows // 1000), 1)[:rows].clone() for index in range(count)}


def _adam(path, size):
    model = _weights(size // 3, 100)
    moments = {index: {"exp_avg": t.clone(), "exp_avg_sq": t.clone()} for index, t in enumerate(model.values())}
    torch.save({"model": model, "optimizer": {"state": moments, "param_groups": [{"lr": 1e-3}]}, "epoch": 9}, path)


def _one_tensor(path, size, *, transposed=False):
    side = int((size / 4) ** 0.5)
    tensor = torch.randn(side).repeat(side, 1)
    torch.save({"model": {"embed.weight": tensor.T if transposed else tensor}}, path)


def _shards(path, size):
    path.mkdir()
    for index in range(6):
        shard = {f"{index}.{name}": tensor for name, tensor in _weights(size // 6, 10).items()}
        save_file(shard, path / f"model-{index + 1:05d}-of-00006.safetensors")


def _distributed(path, size):
    dcp.save({"model": _weights(size, 100)}, checkpoint_id=path, no_dist=True)


def _many(path, count):
    torch.save({"model": {f"layers.{index}.bias": torch.ones(4) for index in range(count)}}, path)


def _run(code, source, output, *arguments):
    """Seconds and peak bytes. The output is gone afterwards, so that no run pays for the last one's writing."""
    try:
        return run_python(code, *source, output, *arguments)
    finally:
        output.unlink(missing_ok=True)
        os.sync()


def _case(folder, name, make, *, rounds, dtype=None, copied=0):
    source, output = folder / "source", folder / "output.safetensors"
    make(source)
    os.sync()
    contenders = {
        "ours": lambda: _run(_COMMAND, ["release", source, "-o"], output, *(["--dtype", dtype] if dtype else [])),
        "peer": lambda: _run(_PEER, [source], output, *([dtype] if dtype else [])),
    }
    if copied:
        contenders["copy"] = lambda: _run(_COPY, [source], output, copied)
    seconds, peaks = {}, {}
    for who, runs in in_turn(contenders, rounds).items():
        seconds[who], peaks[who] = zip(*runs, strict=True)
    yield Row(f"release, {name}", seconds["ours"], PEER, seconds["peer"], limit=seconds.get("copy"))
    yield Row(f"release, {name}: peak memory", peaks["ours"], PEER, peaks["peer"], unit="B")
    if copied:
        ours, peer = (lambda: run_python(_COMMAND, "inspect", source)[0]), (lambda: run_python("import torch")[0])
        times = in_turn({"ours": ours, "peer": peer}, rounds)
        yield Row(f"inspect, {name}", times["ours"], "import torch", times["peer"])
    shutil.rmtree(source) if source.is_dir() else source.unlink()


def cases():
    """Each case's name, the function that writes its source, and its settings."""
    yield "3 GB Adam checkpoint", functools.partial(_adam, size=3 * GB), {"rounds": 5, "copied": GB}
    for size in (6 * GB // 10, 6 * GB):
        for name, make, dtype in [
            ("Adam checkpoint", _adam, None),
            ("Adam checkpoint to bfloat16", _adam, "bfloat16"),
            ("in one tensor", _one_tensor, None),
            ("in one transposed tensor", functools.partial(_one_tensor, transposed=True), None),
            ("in safetensors shards", _shards, None),
            ("in a distributed checkpoint", _distributed, None),
        ]:
            rounds = 3 if size < GB else 1
            yield f"{size / GB:g} GB {name}", functools.partial(make, size=size), {"rounds": rounds, "dtype": dtype}
    for count in (10_000, 100_000):
        yield f"{count:,} tensors", functools.partial(_many, count=count), {"rounds": 1}


def rows():
    with tempfile.TemporaryDirectory() as folder:
        for name, make, settings in cases():
            yield from _case(Path(folder), name, make, **settings)
