"""What every rank of a job on GPUs runs: `python -m ... FOLDER`."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchrelay as tr
from tests import simcuda
from tests.parallel import cases, gpu_cases, job_cases
from tests.parallel.job_cases import RANK
from tests.parallel.models import Lambda, mlp, refused

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def exact(name, folder):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("cuda"):
            cases.check(name, "auto")
    finally:
        torch.set_default_dtype(torch.float32)


def same_bits(name, precision, folder):
    expected = torch.load(folder / f"{name} {precision}.pt")
    torch.testing.assert_close(gpu_cases.train(name, precision, "auto"), expected, rtol=0, atol=0)


CHECKS |= {name: partial(exact, name) for name, _ in gpu_cases.dealt(["job", *[None] * 24])}
CHECKS |= {f"same bits, {name}, {kind}": partial(same_bits, name, kind) for name, kind in gpu_cases.SAME_BITS}


@check
def costs(folder):
    for name in gpu_cases.COSTED if simcuda.IS_ACTIVE else ():
        waits, kernels = gpu_cases.costs(name, "auto", 2)
        assert waits <= 1 and kernels <= (3 if name == "batch norm" else 2), (name, waits, kernels)


@check
def a_difference_that_comes_late_is_still_refused(folder):
    """After the first steps, a GPU's comparisons wait for the next pass."""
    x, model = torch.randn(8, 4).cuda(), tr.parallelize(mlp()).cuda()
    for _ in range(3):
        model(x).sum().backward()
    model.zero_grad()
    with refused("passed a different batch"):
        model(x + RANK).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())

    model = Lambda(lambda self, x: self.net(x).sum(), net=mlp())
    tr.parallelize(model, combine="sum", micro_batch_size=2).cuda()
    with refused("computed a different loss"):
        for _ in range(2):
            (model(x) * (1 + RANK)).backward()


@check
def last_bits_in_layers_outside_the_module(folder):
    """The gradient of `index_select` is summed in any order, and bfloat16 makes a whole step of a last bit."""
    stem, body, head = nn.Linear(8, 8).cuda(), tr.parallelize(mlp(8, 8), check=False).cuda(), mlp(8, 64).cuda()
    layers, rows = nn.ModuleList([stem, body, head]), torch.randint(16, (256,)).cuda()
    optimizer = torch.optim.AdamW(layers.parameters(), 0.01)
    for _ in range(6):
        optimizer.zero_grad()
        features = body(stem(torch.randn(16, 8).cuda()))
        hidden = head[:2](features).index_select(0, rows)
        with torch.autocast("cuda", torch.bfloat16):
            scores = head[2](hidden)
        scores.float().logsumexp(1).mean().backward()
        optimizer.step()
    with torch.no_grad():
        body(torch.randn(16, 8).cuda())
    everyones = [None] * 2
    dist.all_gather_object(everyones, [parameter.cpu() for parameter in layers.parameters()])
    torch.testing.assert_close(*everyones, rtol=0, atol=0)
    with refused("computed a different loss"):
        (body(torch.randn(16, 8).cuda()) * (1 + RANK)).sum().backward()


@check
def a_pinned_loader_gives_each_rank_its_rows(folder):
    plain, x = mlp().cuda(), torch.randn(7, 4)
    model = tr.parallelize(mlp().cuda(), sharded=True, micro_batch_size=2)
    model.load_state_dict(plain.state_dict())
    for (rows,) in tr.shard(DataLoader(TensorDataset(x), batch_size=7, pin_memory=True), model):
        assert rows.is_pinned() and len(rows) < 7
        torch.testing.assert_close(model(rows.cuda(non_blocking=True)), plain(x.cuda()))


@check
def fsdp2_resumes_exactly(folder):
    from torch.distributed.fsdp import fully_shard

    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Sequential(mlp(), nn.Dropout()).cuda())
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": tr.RandomState()}

    def train(model, optimizer, rng):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(4, 4, device="cuda") + RANK).square().mean().backward()
            optimizer.step()
        return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}

    first = build(0)
    saved = train(**first)
    tr.save(folder / "fsdp.safetensors", **first)
    expected, second = train(**first), build(1)
    tr.load(folder / "fsdp.safetensors", **second)
    torch.testing.assert_close(train(**second), expected, rtol=0, atol=0)
    tr.load(folder / "fsdp.safetensors", model=(whole := nn.Sequential(mlp(), nn.Dropout()).cuda()))
    torch.testing.assert_close(dict(whole.state_dict()), saved, rtol=0, atol=0)


@check
def lightning_stays_on_the_gpus_that_it_is_given(folder):  # last, since it moves this rank to another GPU
    from tests.integrations import lit

    gpus, seen = list(range(torch.cuda.device_count()))[-2:], set()
    model, plain = lit.Classifier(), lit.Classifier()
    plain.load_state_dict(model.state_dict())
    model.net[0].register_forward_hook(lambda layer, args, output: seen.add(output.device.index))
    lit.trainer(lit.RelayStrategy(), accelerator="cuda", devices=gpus, max_steps=1).fit(model, lit.loader())
    assert seen == {gpus[RANK % len(gpus)]}
    x, y = next(iter(lit.loader()))
    nn.functional.cross_entropy(plain(x), y).backward()
    plain.configure_optimizers().step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def main(folder):
    if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only if they seem to be on two hosts.
        os.environ["NCCL_HOSTID"] = f"node-{RANK}"
        dist.init_process_group("nccl")
    tr.parallelize(mlp())  # It selects this rank's GPU.
    job_cases.run({name: partial(program, Path(folder)) for name, program in CHECKS.items()}, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
