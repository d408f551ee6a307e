"""What every rank of a job runs: the programs of cases.py, and the checks below. `python -m ... FOLDER`."""

import contextlib
import copy
import io
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional_collectives
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchrelay as tr
from tests.parallel import cases, mixing, same_bits
from tests.parallel.models import Lambda, mlp, normed, observer, quiet, refused, repaired, state, step
from torchrelay.parallel.comm.distributed import Distributed

RANK = int(os.environ.get("RANK", "0"))
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


class Logged(TensorDataset):
    def __init__(self, rows):
        super().__init__(torch.randn(rows, 4), torch.randint(3, (rows,)))
        self.loaded = []

    def __getitem__(self, index):
        self.loaded.append(index)
        return *super().__getitem__(index), f"sample {index}"


@check
def sharded_without_shard():  # first, before any batch has come from shard
    with refused("no batch has come from"):
        tr.parallelize(mlp(), sharded=True)(torch.randn(4, 4))
    with refused("use that first"):
        tr.gather(torch.zeros(2))


@check
def different_batches():
    model = tr.parallelize(normed())
    x = torch.randn(6, 4)
    with refused("Rank 1 passed a different batch than rank 0. Give every rank the same whole batch"):
        model(x + (RANK == 1) * torch.eye(6, 4) * 1e-4)
    with refused("passed a different batch"):
        model(x[: 4 + RANK])
    with refused("computed a different loss"):
        F.cross_entropy(model(x), torch.full((6,), RANK)).backward()
    step(model, x * (1 + RANK * 1e-15))  # Rounding, as from another kind of processor, is no difference.


@check
def ranks_start_from_the_weights_of_rank_0():
    models = []
    for seed in (0, RANK):
        torch.manual_seed(seed)
        models.append(normed())
        models[-1].constant = torch.randn(3)
    torch.testing.assert_close(state(tr.parallelize(models[1])), state(models[0]), rtol=0, atol=0)
    assert torch.equal(models[1].constant, models[0].constant)
    with refused("built another model"):
        tr.parallelize(mlp(4, 3 + RANK))


@check
def drifted_weights():
    model, x = tr.parallelize(mlp()), torch.randn(6, 4)
    model(x)
    model[2].bias.data += RANK * 1e-9
    with refused("drifted apart from those of rank 0, in '2.bias'"):
        for _ in range(100):
            model(x)


@check
def attributes_that_differ_between_ranks():
    model, x = tr.parallelize(Lambda(lambda self, x: x * self.scale, scale=1.0)), torch.randn(6, 4)
    for _ in range(3):
        model(x)
    if RANK == 0:
        model.scale = 0.5
    with refused("an attribute that one rank has set"):
        model(x)


@check
def a_change_that_ranks_without_rows_must_make_too():
    def forward(self, x):
        self.calls.append(1)
        return x / len(self.calls)

    model = tr.parallelize(Lambda(forward, calls=[]))
    assert [model(torch.ones(rows)).tolist() for rows in (4, 1, 4)] == [[1] * 4, [1 / 2], [1 / 3] * 4]


@check
def generators_that_drift_apart():
    model = tr.parallelize(nn.Dropout(), micro_batch_size=2)
    torch.rand(RANK)
    with refused("torch generators have drifted apart"):
        model(torch.ones(8, 4))


@check
def habits_from_distributed_data_parallel():
    model = tr.parallelize(mlp())
    output = model(torch.randn(6, 4)).detach()
    with refused("adds up a tensor of shape () that is the same on every rank"):
        dist.all_reduce(output.sum())
    size, world = dist.get_world_size(), dist.group.WORLD
    for gather in (
        lambda: dist.all_gather([torch.empty_like(output) for _ in range(size)], output),
        lambda: dist.all_gather_into_tensor(output.new_empty(6 * size, 3), output),
        lambda: functional_collectives.all_gather_tensor(output, 0, world),
        lambda: dist.all_gather_object([None] * size, {"scores": [output]}),
    ):
        with refused("gathers a tensor of shape (6, 3)"):
            gather()
    for add in dist.all_reduce_coalesced, lambda tensor: functional_collectives.all_reduce(tensor, "sum", world):
        with refused("adds up a tensor of shape (6, 3)"):
            add(output)
    inside = Lambda(lambda self, x: functional_collectives.all_reduce(x, "sum", world) + 0)
    with refused("forward calls a torch.distributed collective"):
        tr.parallelize(inside, micro_batch_size=1)(output)
    dist.all_gather_object(settings := [None] * size, {"lr": 0.1, "betas": [0.9, 0.99]})
    dist.all_gather_object([None] * size, [output, model.state_dict()])
    dist.all_gather_object([None] * size, nn.utils.parameters_to_vector(model.parameters()).detach())
    dist.all_gather_object(owns := [None] * size, output + RANK)
    assert settings == settings[:1] * size and torch.equal(owns[1], output + 1)
    dist.all_reduce(own := torch.tensor(RANK + 2.0))
    dist.all_reduce(largest := output.max(), dist.ReduceOp.MAX)
    with tr.local(model):
        dist.all_reduce(meant := torch.tensor(2.0))
    assert (own, largest, meant) == (9, output.max(), 6)


@check
def a_learning_rate_that_one_rank_changes():
    model = tr.parallelize(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + (RANK == 0))
    model(torch.randn(6, 4)).sum().backward()
    optimizer.step()
    with refused("have drifted apart"):
        model(torch.randn(6, 4))


@check
def repairs():
    for name in mixing.CASES:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            mixing.check(name, lambda: [printed.getvalue(), printed.seek(0), printed.truncate()][0], devices="auto")


@check
def repairs_on_sharded_rows():
    for name in ("codebook", "contrastive_loss", "padded_loss_and_penalty", "padding_before_batch_norm"):
        mixing.check(name, sharded=True)
        mixing.check(name, sharded=True, micro_batch_size=2)


@check
def stock_layers():
    for name in mixing.STOCK_CALLS:
        mixing.check_stock(name, 7)


@check
def different_modes():
    model, x = tr.parallelize(mlp()), torch.randn(6, 4)
    model(x)
    model.eval()(x)
    with refused("disagree on train and eval"):
        model.train(RANK == 0)(x)


@check
def an_exception_on_one_rank():
    def forward(self, x):
        if x.isnan().any():
            raise KeyError("poison")
        return self.net(x)

    model = tr.parallelize(Lambda(forward, net=normed()))
    with pytest.raises(KeyError, match="poison"):
        model(torch.randn(6, 4).index_fill(0, torch.tensor(5), torch.nan))
    assert tr.verify(model, torch.randn(6, 4)).ok


@check
def a_module_that_will_not_pickle():
    model = mlp()
    reference, x = copy.deepcopy(model), torch.randn(6, 4)
    model.stream = (line for line in ())
    torch.testing.assert_close(step(tr.parallelize(model), x), step(reference, x))


@check
def buffers_follow_rank_0():
    model = tr.parallelize(observer(), check="warn")
    with pytest.warns(UserWarning, match="'peak' depends on the rows"):
        for _ in range(3):
            model(torch.randn(6, 2, 3))
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, model.peak.tolist())
    assert everyones == everyones[:1] * len(everyones)


def train(make_loader, *, job, inside=False):
    """Two shuffled epochs of 7 + 7 + 2 samples, so that the last batch leaves a third rank without any."""
    torch.manual_seed(0)
    data, net, names = Logged(16), normed(), []
    model = Lambda(lambda self, x, y: F.cross_entropy(self.net(x), y), net=net) if inside else net
    loader = make_loader(data)
    if job:
        tr.parallelize(model, sharded=True, combine="mean" if inside else 0)
        loader = tr.shard(loader)
    gather = tr.gather if job else lambda value: value
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for x, y, own_names in loader:
            optimizer.zero_grad()
            (model(x, y) if inside else F.cross_entropy(model(x), gather(y))).backward()
            optimizer.step()
            names += gather(own_names)
    return state(model), names, data.loaded, len(loader)


class Subclassed(DataLoader):
    pass


@check
def sharded_training_equals_one_process():
    for kind, options, inside in (
        (DataLoader, {}, False),
        (DataLoader, {}, True),
        (Subclassed, {}, False),
        (DataLoader, {"num_workers": 1}, False),
    ):

        def make_loader(data, kind=kind, options=options):
            return kind(data, batch_size=7, shuffle=True, **options)

        expected, found = train(make_loader, job=False, inside=inside), train(make_loader, job=True, inside=inside)
        torch.testing.assert_close(found[0], expected[0], rtol=1e-10, atol=1e-10)
        assert (found[1], found[3]) == (expected[1], 3)
        if kind is DataLoader and not options:
            assert len(found[2]) == (14 if RANK == 0 else 10)


@check
def random_augmentation_differs_by_rank_and_spares_the_shuffle():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return index, torch.rand(1 + index)[0]

    loader = tr.shard(DataLoader(Noisy(torch.zeros(8)), batch_size=4, shuffle=True))
    for _ in range(2):
        indices, noise = (torch.cat(column) for column in zip(*map(tr.gather, loader), strict=True))
        assert sorted(indices.tolist()) == list(range(8)) and len(noise.unique()) == 8


@check
def misuse_of_shard():
    data = Logged(12)
    whole, sharded = tr.parallelize(mlp()), tr.parallelize(mlp(), sharded=True)
    x, _, _ = next(iter(tr.shard(DataLoader(data, batch_size=6))))
    with refused("pass sharded=True"):
        whole(x)
    with refused("would repeat on the others"):
        sharded(x + torch.randn_like(x))
    x, _, _ = next(iter(tr.shard(DataLoader(data, batch_size=6))))
    with refused("Every rank passed the same rows"):
        sharded(data.tensors[0])
    with refused("Move the trainable layers"):
        sharded(nn.Linear(4, 4)(x))
    with refused("carries no gradient"):
        tr.gather(sharded(x))
    x, _, _ = next(iter(tr.shard(DataLoader(data, batch_size=6, sampler=range(RANK, 12)))))
    with refused("samples would be repeated or dropped"):
        sharded(x)


@check
def only_gradients_and_scalars_cross_with_the_loss_inside():
    model = Lambda(lambda self, x: {"logits": (y := self.net(x)), "loss": y.square().mean()}, net=mlp(4, 500))
    tr.parallelize(model, sharded=True, check=False, combine={"loss": "mean", "logits": None})
    sizes, pack = [], Distributed.pack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Distributed, "pack", lambda self, ts: sizes.extend(t.numel() for t in ts if t is not None) or pack(self, ts)
        )
        for (x,) in tr.shard(DataLoader(TensorDataset(torch.randn(24, 4)), batch_size=12)):
            model(x)["loss"].backward()
    assert sizes == [1, 1]


@check
def the_same_bits_as_one_process():
    torch.set_default_dtype(torch.float32)
    try:
        for name in same_bits.RUNS:
            expected = torch.load(Path(sys.argv[1], f"{name}.pt"))
            same_bits.assert_same_bits(same_bits.train(name, "auto"), expected)
            same_bits.assert_same_bits(same_bits.train(name, "auto", sharded=True), expected)
    finally:
        torch.set_default_dtype(torch.float64)


@check
def micro_batches_dealt_for_another_size():
    model = tr.parallelize(mlp(), sharded=True, micro_batch_size=2)
    x, _, _ = next(iter(tr.shard(DataLoader(Logged(12), batch_size=12))))
    with refused("shard(loader, model)"):
        model(x)


@check
def the_check_and_verify_on_sharded_rows():
    for size in (None, 2):
        right = tr.parallelize(normed(), sharded=True, micro_batch_size=size, recompute=False if size else None)
        wrong = nn.Sequential(mlp(), Lambda(lambda self, x: x - x.mean(0)))
        tr.parallelize(wrong, sharded=True, micro_batch_size=size)
        x, _, _ = next(iter(tr.shard(DataLoader(Logged(13), batch_size=13), right)))
        assert tr.verify(right, x).ok and tr.verify(wrong, x).layer == "1"
        with repaired("layer '1'"):
            wrong(x)
        with quiet():
            right(x)


@check
def a_ghost_batch_norm_on_sharded_rows():
    model = Lambda(lambda self, x: torch.cat([self.norm(ghost) for ghost in x.split(8)]), norm=nn.BatchNorm1d(4))
    expected = copy.deepcopy(model)(whole := torch.randn(96, 4))
    (x,) = tr.shard([whole])
    with repaired():
        torch.testing.assert_close(tr.parallelize(model, sharded=True)(x), expected)


@check
def statistics_refreshed_from_a_sharded_loader():
    model, loader = normed(), DataLoader(TensorDataset(torch.randn(14, 4)), batch_size=7)
    torch.optim.swa_utils.update_bn(loader, expected := copy.deepcopy(model))
    averaged = torch.optim.swa_utils.AveragedModel(tr.parallelize(model, sharded=True))
    with refused("Pass it the loader itself"):
        torch.optim.swa_utils.update_bn(tr.shard(loader), copy.deepcopy(averaged))
    torch.optim.swa_utils.update_bn(loader, averaged)
    torch.optim.swa_utils.update_bn(tr.shard(loader), model)
    torch.testing.assert_close(state(averaged.module, model), state(expected, expected))


@check
def a_gathered_mean_is_weighted_by_rows():
    for rows in tr.shard(DataLoader(torch.arange(7.0), batch_size=7)):
        torch.testing.assert_close(tr.gather(rows.mean(), combine="mean"), torch.tensor(3.0))


@check
def the_users_own_all_reduce():
    def forward(self, x):
        dist.all_reduce(total := x.sum(0))
        return x + total

    model, x = tr.parallelize(Lambda(forward)), torch.randn(6, 4)
    with quiet():
        torch.testing.assert_close(model(x), x + x.sum(0))
    with refused("Use torchrelay.all_sum"):
        model(x[:1])


@check
def different_scales_for_a_loss_that_ran_backward_at_once():
    model = Lambda(lambda self, x: self.net(x).sum(), net=mlp())
    tr.parallelize(model, combine="sum", micro_batch_size=2)
    with refused("computed a different loss"):
        (model(torch.randn(8, 4)) * (1 + RANK)).backward()


@check
def meetings_of_a_step():
    """One message for each pass, and one for each batch norm each way, which on the CPU carries its statistics."""
    model, x = tr.parallelize(nn.Sequential(normed(4, 4), normed()), check=False), torch.randn(6, 4)
    step(model, x)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("alltoall_base", "allreduce", "_allgather_base", "broadcast"):
            stock = getattr(dist.ProcessGroup, name)
            patch.setattr(dist.ProcessGroup, name, lambda *a, name=name, f=stock: calls.append(name) or f(*a))
        step(model, x)
    assert sorted(calls) == ["allreduce", *["alltoall_base"] * (2 + 2 * 2)]


def main(folder):
    torch.set_default_dtype(torch.float64)
    run({name: lambda name=name: cases.check(name, "auto") for name in cases.CASES} | CHECKS, folder)


def run(programs, folder):
    failures = {}
    for name, program in programs.items():
        torch.manual_seed(0)
        try:
            program()
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            print(name, failures[name], flush=True)
    Path(folder, f"{RANK}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
