"""Each side is a new process that reads from the page cache. The peer uses `torch.load(mmap=True)` and does not sync
its output, while ours verifies checksums and syncs. An Adam checkpoint is a third weights. "Less its imports" takes
nothing off our time.

The peer writes with `safetensors.torch.save_file`. For shards it uses `load_file`, and for a distributed checkpoint it
runs `dcp_to_torch_save` first. It averages with a running sum in float64, and merges with PEFT's `merge_and_unload` and
`save_pretrained`. The limit is a copy of as many bytes into reserved blocks, and a sync, also in a new Python process.
Memory is the process's peak resident size. The other layouts are one large tensor, a transposed one, safetensors
shards, a distributed checkpoint and 10,000 small tensors. Before each run, 2 GB of memory is touched and freed, so that
the order of the contenders does not matter.
"""

import compileall
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

import torchrelay
from benchmarks.harness import Row, in_turn, run_python

GB = 10**9
ROUNDS, FEW_ROUNDS = 7, 3
PEER = "torch.load + save_file"

_OURS = """
import sys
from torchrelay.cli import main
output, *arguments = sys.argv[1:]
main([*arguments, "-o", output])
"""
_INSPECT = """
import sys
from torchrelay.cli import main
main(["inspect", sys.argv[1]])
"""
# Each peer's script is its imports, and then its work.
_TORCH = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
"""
_RELEASE = (
    _TORCH,
    """
output, source, select, dtype = sys.argv[1], Path(sys.argv[2]), *sys.argv[3:]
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
""",
)
_AVERAGE = (
    _TORCH,
    """
output, *sources = sys.argv[1:]
total = {}
for source in sources:
    for name, t in torch.load(source, mmap=True, weights_only=True)["model"].items():
        total[name] = total[name].add_(t) if name in total else t.double()
save_file({name: t.div_(len(sources)).float() for name, t in total.items()}, output)
""",
)
_MERGE = (
    """
import sys
from peft import PeftModel
from transformers import LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar
disable_progress_bar()
""",
    """
output, adapter, base = sys.argv[1:]
PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter).merge_and_unload().save_pretrained(output)
""",
)
_TIMED = """
{imports}
import time
start = time.perf_counter()
{work}
open(sys.argv[1] + ".seconds", "w").write(str(time.perf_counter() - start))
"""
_COPY = """
import os, sys
left, buffer = int(sys.argv[3]), memoryview(bytearray(1 << 20))
with open(sys.argv[2], "rb", buffering=0) as source, open(sys.argv[1], "wb", buffering=0) as out:
    os.posix_fallocate(out.fileno(), 0, left)
    while left > 0:
        left -= out.write(buffer[: source.readinto(buffer)])
    os.fsync(out.fileno())
"""


class _Cost(NamedTuple):
    seconds: float
    peak: float  # bytes
    work: float | None  # a peer's seconds after its imports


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


def _five_checkpoints(path, size):
    path.mkdir()
    torch.save({"model": _tensors(size, 100)}, path / "0.pt")
    for index in range(1, 5):
        shutil.copyfile(path / "0.pt", path / f"{index}.pt")


def _base_and_adapter(path, size):
    """A Llama in bfloat16, with rank-16 LoRA on every linear layer of its blocks."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=32_000, hidden_size=2048, intermediate_size=5632, num_attention_heads=32)
    config.num_hidden_layers = max(1, round((size / 2 - 131e6) / 51.4e6))  # less the embeddings, by a block's size
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    values = torch.randn(32_000 * 2048).bfloat16() / 50
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.view(-1).copy_(values[: parameter.numel()])
    model.save_pretrained(path / "base")
    lora = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(path / "adapter")


@contextlib.contextmanager
def _written(make, size):
    with tempfile.TemporaryDirectory() as folder:
        make(source := Path(folder, "source"), size)
        os.sync()
        yield source


def _run(code, name, *arguments):
    """The output is gone afterwards, so that no run pays for the last one's writing."""
    # A virtual machine hands memory that has been free for seconds back to its host, and is slow to get it again.
    np.ones(2 * GB, np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = run_python(code, Path(folder, name), *arguments)
        work = Path(folder, f"{name}.seconds")
        cost = _Cost(seconds, peak, float(work.read_text()) if work.exists() else None)
    os.sync()
    return cost


def _ours(*arguments, output="out.safetensors"):
    return functools.partial(_run, _OURS, output, *arguments)


def _peer(script, *arguments, output="out.safetensors"):
    return functools.partial(_run, _TIMED.format(imports=script[0], work=script[1]), output, *arguments)


def _releases(source, select="model", dtype=""):
    flags = ["--select", select, *(["--dtype", dtype] if dtype else [])]
    return {"ours": _ours("release", source, *flags), "peer": _peer(_RELEASE, source, select, dtype)}


def _seconds(costs):
    return [cost.seconds for cost in costs]


def _rows(case, ours, peer, peer_name=PEER, *, limit=None, group=""):
    time, work, memory = (group and f"{group}, {what}" for what in ("time", "less imports", "memory"))
    yield Row(case, _seconds(ours), peer_name, _seconds(peer), limit=limit, group=time)
    yield Row(case, _seconds(ours), f"{peer_name}, less its imports", [cost.work for cost in peer], group=work)
    yield Row(f"{case}: peak memory", [c.peak for c in ours], peer_name, [c.peak for c in peer], "B", group=memory)


def headline(size=3 * GB):
    name = f"{size / GB:g} GB Adam checkpoint"
    with _written(_adam, size) as source:
        cast = {f"{who}, cast": contender for who, contender in _releases(source, dtype="bfloat16").items()}
        copy = functools.partial(_run, _COPY, "out", source, size // 3)
        runs = in_turn({**_releases(source), **cast, "copy": copy}, ROUNDS)
        yield from _rows(f"release, {name}", runs["ours"], runs["peer"], limit=_seconds(runs["copy"]))
        yield from _rows(f"release, {name} to bfloat16", runs["ours, cast"], runs["peer, cast"])
        contenders = {"ours": lambda: run_python(_INSPECT, source)[0], "peer": lambda: run_python("import torch")[0]}
        seconds = in_turn(contenders, ROUNDS)
        yield Row(f"inspect, {name}", seconds["ours"], "import torch", seconds["peer"])


def average(size=GB):
    with _written(_five_checkpoints, size) as folder:
        sources = sorted(folder.iterdir())
        runs = in_turn({"ours": _ours("average", *sources), "peer": _peer(_AVERAGE, *sources)}, FEW_ROUNDS)
        yield from _rows(f"average, five {size / GB:g} GB checkpoints", runs["ours"], runs["peer"], "a torch script")


def merge(size=2 * GB):
    with _written(_base_and_adapter, size) as folder:
        adapter, base = folder / "adapter", folder / "base"
        ours, peer = (
            _ours("release", adapter, "--merge-into", base, output="out"),
            _peer(_MERGE, adapter, base, output="out"),
        )
        runs = in_turn({"ours": ours, "peer": peer}, FEW_ROUNDS)
        yield from _rows(f"merge, LoRA into a {size / GB:g} GB model", runs["ours"], runs["peer"], "PEFT")


def layouts(size=6 * GB // 10):
    """Sources that are harder to stream, by what each selects."""
    for make, amount, cases in (
        (_one_tensor, size, {"{} in one tensor": "model", "{} in one transposed tensor": "transposed"}),
        (_shards, size, {"{} in safetensors shards": "."}),
        (_distributed, size, {"{} in a distributed checkpoint": "model"}),
        (_many, 10_000, {"10,000 small tensors": "model"}),
    ):
        with _written(make, amount) as source:
            for name, select in cases.items():
                runs = in_turn(_releases(source, select), FEW_ROUNDS)
                case = f"release, {name.format(f'{size / GB:g} GB')}"
                yield from _rows(case, runs["ours"], runs["peer"], group="other layouts")


def rows():
    compileall.compile_dir(Path(torchrelay.__file__).parent, quiet=1)  # as installing does, and did for the peers
    for group in (headline, average, merge, layouts):
        yield from group()
