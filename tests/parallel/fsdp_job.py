"""The scenarios of test_fsdp.py. Each runs on every rank of a job, and leaves a file if it has passed."""

import copy
import importlib
import itertools
import json
import os
import runpy
import signal
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchrelay as tr
from tests.parallel.fsdp_models import Language, loss_of_the_batch, steps_with_clipping, tokens, train, trainer
from tests.support import jobs


def shard(model, units=None, grid=None, device="cpu", **options):
    names = {"mesh_dim_names": ("replicas", "shards")} if grid else {}
    mesh = init_device_mesh(device, grid or (SIZE,), **names)
    for unit in (*(model.blocks if units is None else units), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def outcome(model, step):
    torch.manual_seed(1)
    model.zero_grad()
    (loss := step(model)).backward()
    return {"loss": loss.detach(), **gradients(model), **{k: v.clone() for k, v in model.named_buffers()}}


def assert_same_bits(plain, steps, sharding=shard, check=False, **options):
    """The oracle is the unsharded module. Returns the sharded one. The check would take most of the time."""
    options = {"micro_batch_size": 2} | options
    model = tr.parallelize(sharding(copy.deepcopy(plain)), **options, check=check)
    tr.parallelize(plain, **options, check=False)
    for step in steps:
        torch.testing.assert_close(outcome(model, step), outcome(plain, step), rtol=0, atol=0)
    return model


def inside(model, rows=9):
    return model(tokens(rows), tokens(rows, 1))


def outside(model, rows=9):
    return loss_of_the_batch(model(tokens(rows)), tokens(rows, 1))


# A run from 2 ranks to 3 to 1. The test ends it in a plain process.


def start_on_2():
    train(shard(Language()), ROOT / "run", 2)


def go_on_from_the_meta_device_with_own_rows():
    with torch.device("meta"):
        model = Language()
    train(shard(model), ROOT / "run", 4, sharded=True)


def go_on_alone():
    train(shard(Language(seed=5)), ROOT / "run", 6)


def zero_redundancy():
    model = tr.parallelize(Language(), micro_batch_size=2, check=False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    run, items = tr.Checkpoints(ROOT / "zero"), {"model": model, "optimizer": optimizer, "rng": tr.RandomState()}
    torch.manual_seed(0)
    run.resume(**items)
    steps_with_clipping(model, optimizer, 2)
    assert 0 < len(optimizer.optim.state) < len(gradients(model))
    run.save(SIZE, **items)


def run_example():
    runpy.run_path("examples/finetune_fsdp.py")["main"](ROOT / "gpt", ROOT / "example", 4)


def the_example_is_stopped():
    steps = itertools.count(1)

    def stop(*_):
        if next(steps) == 2 and RANK == 1:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop), pytest.raises(tr.Preempted):
        run_example()


def the_example_finishes():
    run_example()


def the_trainer_starts():
    made = trainer(ROOT, "trainer", save_steps=1, fsdp_config={"activation_checkpointing": True})
    made.train()
    assert made.args.fsdp and made.model.is_activation_checkpointing
    assert all(isinstance(parameter, DTensor) for parameter in made.model.transformer.h[0].parameters())
    made = trainer(ROOT, "lora", lora=True)
    made.train()
    made.save_model(ROOT / "lora" / "best")


def the_trainer_resumes():
    made = trainer(ROOT, "resumed")
    made.train(str(ROOT / "trainer" / "checkpoint-1"))
    model, prompts = made.model.eval(), tokens(3) % 9 + 1
    plain = type(model).__mro__[2].from_pretrained(ROOT / "trainer" / "checkpoint-4")
    expected = plain.generate(prompts, max_new_tokens=3, pad_token_id=0)
    for methods in ([], ["generate"]):
        tr.parallelize(model, micro_batch_size=2, methods=methods, check=False)
        assert torch.equal(model.generate(prompts, max_new_tokens=3, pad_token_id=0), expected)


def mixed_precision():
    """The test compares what each count has saved. Four ranks use HSDP."""
    found = {}
    for reduce_dtype, grid in ((torch.float32, (2, 2)), (None, (4, 1))):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
        model = shard(Language(), grid=grid if SIZE == 4 else None, mp_policy=policy)
        tr.parallelize(model, micro_batch_size=2, check=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in (inside, outside):
            outcome(model, step)
            optimizer.step()
        found[str(reduce_dtype)] = {name: whole(p.detach()) for name, p in model.named_parameters()}
    if RANK == 0:
        torch.save(found, ROOT / f"mixed {SIZE}.pt")


# Right values


def gradients_are_one_devices():
    plain = Language(dropout=0).double()
    for options in ({"check": False}, {"micro_batch_size": 3, "recompute": False, "check": False}):
        model = tr.parallelize(shard(copy.deepcopy(plain)), **options)
        for step in (inside, outside, partial(outside, rows=2)):
            torch.testing.assert_close(outcome(model, step), outcome(plain, step), rtol=0, atol=1e-10)
    assert model.blocks[0].unused.weight.grad is None
    assert tr.verify(model, tokens(7))
    with torch.inference_mode():
        torch.testing.assert_close(model.eval()(tokens(7)), plain(tokens(7)), rtol=0, atol=1e-10)
    with tr.local(model), torch.no_grad():
        torch.testing.assert_close(model(tokens(7)), plain(tokens(7)), rtol=0, atol=1e-10)
    torch.testing.assert_close(outcome(model, inside), outcome(plain, inside), rtol=0, atol=1e-10)
    torch.testing.assert_close(outcome(tr.unparallelize(model), inside), outcome(plain, inside), rtol=0, atol=1e-10)


def activation_checkpointing():
    for reentrant in (False, True):
        assert_same_bits(Language(reentrant=reentrant), [inside, outside])


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def frozen_layers_and_lora():
    plain = Language().requires_grad_(False)
    for block in plain.blocks[1:]:
        block.up = LowRank(block.up)

    def thawed(model):
        model.embed.requires_grad_()
        return inside(model)

    assert_same_bits(plain, [inside, outside, thawed])


def other_layouts():
    def by_columns(parameter):
        return Shard(1) if parameter.shape == (2, 2) or parameter.shape[1:] == (12,) else None

    def layered(model):
        return shard(model, [model[0], [model[2], model[4]]], shard_placement_fn=by_columns)

    def ignoring(model):
        units = [model.blocks[0].up, *model.blocks]
        return shard(model, units, (2, 2), ignored_params={model.head.bias}, reshard_after_forward=False)

    def twice(model):
        return inside(model) + outside(model, 3)

    plain = nn.Sequential(nn.Linear(5, 12), nn.ReLU(inplace=True), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3))
    x = torch.randn(9, 2, 5, generator=torch.Generator().manual_seed(0))  # The first layer returns a view.
    assert_same_bits(plain, [lambda model: model(x).square().sum()], layered)
    assert_same_bits(Language(), [inside, twice], ignoring)


class Experts(nn.Module):
    """A shard runs only the layers that its rows choose."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x, choices):
        for index, expert in enumerate(self.blocks):
            if (chosen := choices == index).any():
                x = torch.where(chosen[:, None], expert(x).tanh(), x)
        return x


class Position(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 4))

    def forward(self, length):
        return self.table[:length]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Position(), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)])

    def forward(self, x):
        return self.blocks[2](self.blocks[1](x * self.blocks[0](x.shape[1]))[0])


class Reporting(nn.Linear):
    def forward(self, x, report):
        output = super().forward(x)
        report((x * self.bias).sum(1, keepdim=True))
        return output


class Collecting(nn.Module):
    """Its result comes from what the blocks compute after their outputs, the last of which goes unused."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Reporting(4, 4) for _ in range(3))

    def forward(self, x):
        reports = []
        for block in self.blocks:
            x = block(x, reports.append)
        return sum(reports)


def backward_enters_a_unit_from_the_side():
    assert_same_bits(Collecting(), [lambda model: model(tokens(5)[:, :4].float()).sum()])


def ranks_take_different_paths():
    x, choices = tokens(11)[:, :4].float(), torch.tensor([0, 0, 3, 1, 2, 2, 3, 3, 0, 1, 2])
    model = assert_same_bits(Experts(), [lambda model: model(x, choices).square().sum()], check="error")
    assert model.blocks[4].weight.grad is None


def batch_norm_and_recurrent_layers():
    x = tokens(14)[:, :4].float()
    plain = nn.Sequential(nn.Linear(4, 7), nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 5)), nn.BatchNorm1d(5))
    steps = [lambda model, rows=rows: model(x[:rows]).exp().sum() for rows in (14, 14, 4)]
    assert_same_bits(plain, steps, lambda model: shard(model, model[:2]), "error", recompute=False)
    assert_same_bits(Recurrent(), [lambda model: model(x.view(7, 2, 4)).exp().sum()] * 2)


def clipping():
    mesh = init_device_mesh("cpu", (2, 2))
    values = [torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((301, 1003), (1, 5), (7,))]
    layouts = [(Shard(0), Shard(1)), None, (Shard(0), Shard(0))]
    plain, mixed = [], []
    for value, layout in zip(values, layouts, strict=True):
        for found, tensor in ((plain, value), (mixed, distribute_tensor(value, mesh, layout) if layout else value)):
            found.append(nn.Parameter(tensor))
            found[-1].grad = tensor.clone()
    assert torch.equal(tr.clip_grad_norm_(mixed, 1.0), tr.clip_grad_norm_(plain, 1.0))
    assert all(torch.equal(whole(ours.grad), theirs.grad) for ours, theirs in zip(mixed, plain, strict=True))


class Deep(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = x + nn.functional.dropout(block(x).tanh(), 0.1, self.training)
        return nn.functional.mse_loss(x, torch.zeros_like(x))


def on_gpus():
    """The peak covers two steps of two micro-batches a rank, the check among them."""
    x = torch.randn(16, 384).cuda()
    assert_same_bits(Deep(6, 2).cuda(), [lambda model: model(x[:, :6])], partial(shard, device="cuda"))
    offloaded = partial(shard, device="cuda", offload_policy=CPUOffloadPolicy(pin_memory=False))
    plain = Deep(6, 2).cuda().eval()
    model = tr.parallelize(offloaded(copy.deepcopy(plain)), check=False)
    for each in (model, plain):
        each(x[:, :6]).backward()
    assert model.blocks[0].bias.grad.is_cpu
    norms = [tr.clip_grad_norm_(each.parameters(), 1e-3) for each in (model, plain)]
    torch.testing.assert_close(*norms)
    model = tr.parallelize(shard(Deep(384, 16), device="cuda"), micro_batch_size=2)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        optimizer.zero_grad()
        model(x).backward()
        tr.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    share = torch.cuda.max_memory_allocated() / (16 * sum(parameter.numel() for parameter in model.parameters()))
    print(f"Rank {RANK} held {share:.3f} of a replica's weights, gradients and Adam state.")
    assert share <= 0.45


# Errors


def assert_still_works(model, plain):
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    torch.testing.assert_close(outcome(model, inside), outcome(plain, inside), rtol=0, atol=1e-10)


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if FAULT.get("forward") == RANK:
            raise KeyError("in forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if FAULT.get("backward") == RANK:
            raise KeyError("in backward")
        return gradient


FAULT = {}


def a_failure_on_one_rank_is_an_error_on_all():
    plain = Language(dropout=0).double()
    model = shard(copy.deepcopy(plain))
    model.blocks[1].up.register_forward_hook(lambda layer, args, output: Faulty.apply(output))
    tr.parallelize(model, micro_batch_size=2, check=False)
    for place, step in (("forward", inside), ("backward", inside), ("backward", outside)):
        FAULT[place] = SIZE - 1
        with pytest.raises(KeyError, match=f"in {place}"):
            outcome(model, step)
        FAULT.clear()
        assert not gradients(model)
        assert_still_works(model, plain)
    model.head.bias.requires_grad_(RANK > 0)
    with pytest.raises(tr.MismatchError, match="which of them are trainable"):
        inside(model)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


class Scaled(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale


def what_cannot_be_right_is_refused():
    def sharded(*layers, **options):
        return tr.parallelize(shard(nn.Sequential(*layers), layers[:1]), micro_batch_size=2, **options)

    x = tokens(8)[:, :4].float()
    with pytest.raises(tr.MismatchError, match=r"samples mix, first in layer '1' \(Centre\).*Under FSDP2"):
        sharded(nn.Linear(4, 4), Centre())(x)
    with pytest.raises(tr.UsageError, match="whole_batch names layers of a sharded module"):
        sharded(nn.Linear(4, 4), Centre(), whole_batch=Centre)
    with pytest.raises(tr.TorchrelayError, match="wrote to a parameter of a sharded"):
        sharded(Shrinking(4, 4))(x)
    with pytest.raises(tr.TorchrelayError, match="sparse=False"):
        sharded(nn.Embedding(23, 4, sparse=True))(tokens(8)).sum().backward()
    model = sharded(nn.Linear(4, 4), recompute=False)
    with pytest.raises(tr.UsageError, match="create_graph=True does not work under FSDP2"):
        torch.autograd.grad(model(x).sum(), model[0].weight, create_graph=True)
    model(x).sum().backward()
    loss = model(x).sum()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(tr.TorchrelayError, match="modified by an inplace operation"):
        loss.backward()
    with torch.device("meta"):
        empty = nn.Linear(4, 4)
    with pytest.raises(tr.UsageError, match="still on the meta device"):
        sharded(empty)(x)
    with pytest.raises(tr.UsageError, match="Call parallelize last"):
        shard(tr.parallelize(Language()))(tokens(4))
    with pytest.raises(tr.UsageError, match="parallelized already"):
        tr.parallelize(nn.Sequential(model))


def the_check_allows_for_mixed_precision():
    model = shard(Language(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert tr.parallelize(model, micro_batch_size=2, check="error")(tokens(4)).dtype == torch.bfloat16


def a_wrong_cut_is_repaired():
    plain, x, scale = Scaled(4, 3).double(), tokens(8)[:, :4].double(), torch.arange(3.0)
    model = tr.parallelize(shard(copy.deepcopy(plain), ()), micro_batch_size=2)
    found, expected = (outcome(each, lambda model: model(x, scale).square().sum()) for each in (model, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


def tensor_and_pipeline_parallelism_are_refused():
    from torch.distributed.pipelining import PipelineStage

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    model = parallelize_module(nn.Sequential(nn.Linear(4, 4)), mesh["inner"], {"0": ColwiseParallel()})
    for each in (lambda: model, lambda: fully_shard(model, mesh=mesh["outer"])):
        with pytest.raises(tr.UsageError, match="this is tensor parallelism"):
            tr.parallelize(each())
    with pytest.raises(tr.UsageError, match="2 of the job's 4 ranks, as under pipeline"):
        tr.parallelize(fully_shard(nn.Linear(4, 4), mesh=mesh["inner"]))
    stage = PipelineStage(tr.parallelize(nn.Linear(4, 4)), RANK, SIZE, torch.device("cpu"))
    with pytest.raises(tr.UsageError, match="stage of pipeline parallelism"):
        stage.forward_maybe_with_nosync(torch.ones(4, 4))


def run_rank(rank, size, port, names):
    global RANK, SIZE
    RANK, SIZE = rank, size
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_WORLD_SIZE": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    if "on_gpus" in names:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if "on_gpus" in names else "gloo", timeout=timedelta(seconds=120))
    warnings.simplefilter("error", tr.TorchrelayWarning)
    warnings.filterwarnings("ignore", ".*all its work on one")
    for name in names:
        torch.manual_seed(0)
        globals()[name]()
        dist.barrier()
        (ROOT / f"{name} on {SIZE}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":  # One job after another, whose ranks are forked after the slow imports.
    ROOT, (imports, scenarios) = Path(sys.argv[1]), json.loads(sys.argv[2])
    for module in (*jobs.TRAINING, "torchrelay.parallel", "torchrelay.checkpoint", *imports):
        importlib.import_module(module)
    for size, names in scenarios.items():
        arguments = int(size), str(jobs.free_port()), names
        torch.multiprocessing.start_processes(run_rank, arguments, int(size), start_method="fork")
