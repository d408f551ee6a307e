"""Runs on three ranks under torchrun. The oracle is the same loader, read whole by each rank."""

import dataclasses
import json
import os
import random
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import torchrelay as tr
from tests.data.datasets import Augmented, Buckets, Drawn, ResumableRows, Rows, noisy_collate

RANK = int(os.environ.get("RANK", 0))
CASES = {}
LOADERS = data.DataLoader, tr.DataLoader


def case(function):
    CASES[function.__name__] = function


def micro_batched(size=2):
    return tr.parallelize(nn.Linear(4, 1).double(), sharded=True, micro_batch_size=size)


def assert_gathers_whole(make, model=None, combine=0, **options):
    """For two epochs. Returns the sharded loader and its first batch."""
    found = []
    for sharded in (False, True):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        loader = tr.shard(make(), model, **options) if sharded else make()
        pairs = [(tr.gather(own, combine=combine) if sharded else own, own) for _ in range(2) for own in loader]
        found.append([whole for whole, _ in pairs])
    assert repr(found[1]) == repr(found[0])
    return loader, pairs[0][1]


@case
def our_loader_reads_only_its_rows_and_gets_the_same_draws():
    # Batches of 9, 9 and 2. A rank with no rows reads one sample, for the shapes. The first two are read twice.
    for model, reads, checked in ((None, [7, 7, 7], [6, 6, 6]), (micro_batched(), [10, 7, 5], [8, 6, 4])):
        loader, _ = assert_gathers_whole(lambda: tr.DataLoader(Augmented(20), 9, shuffle=True), model)
        assert len(loader.dataset.reads) == 2 * reads[RANK] + checked[RANK]
    assert_gathers_whole(lambda: tr.DataLoader(Augmented(), batch_sampler=Buckets(), num_workers=1), micro_batched(1))


@case
def a_drawn_seed_is_rank_0s_and_the_generators_stay():
    torch.manual_seed(RANK)
    loader = tr.DataLoader(range(9), 9, shuffle=True)
    before = torch.get_rng_state()
    assert sorted(tr.gather(next(iter(tr.shard(loader)))).tolist()) == list(range(9))
    assert torch.equal(torch.get_rng_state(), before)


@case
def steps_resume_through_either_object():
    def make():
        return tr.DataLoader(Augmented(), 7, shuffle=True, seed=3)

    model, first, second = micro_batched(), make(), make()
    found = [(step, tr.gather(x).tolist()) for step, x in tr.shard(first, model).steps(5)]
    resumed, run = tr.shard(second, model), tr.Checkpoints(Path(sys.argv[1], "run"))
    run.save(5, loader=first)
    run.resume(loader=resumed)
    found += [(step, tr.gather(x).tolist()) for step, x in resumed.steps(11)]
    assert found == [(step, x.tolist()) for step, x in make().steps(11)]
    assert resumed.state_dict() == second.state_dict() and second.step == 11


@case
def torchs_loader_with_a_dataset_that_draws():
    assert_gathers_whole(lambda: data.DataLoader(Augmented(), 7, shuffle=True))
    assert_gathers_whole(lambda: data.DataLoader(Augmented(), 7, shuffle=True, num_workers=1), collate="whole")
    with pytest.raises(tr.UsageError, match=r"Use torchrelay\.DataLoader"):
        list(tr.shard(data.DataLoader(Augmented(), 7, num_workers=1)))
    loader = tr.shard(data.DataLoader(Augmented(21), 21), collate="rank")
    assert torch.cat([tr.gather(x) for _ in range(2) for x in loader])[:, 1:].unique().numel() == 2 * 21 * 3
    assert len(loader.dataset.reads) == 14


@case
def torchs_loader_with_a_dataset_that_holds_a_generator():
    assert_gathers_whole(lambda: data.DataLoader(Drawn(np.random.default_rng(0).random), 7))


@case
def noise_before_the_module_is_refused_on_ranks_without_rows_too():
    model = micro_batched()
    x = next(iter(tr.shard(tr.DataLoader(Augmented(), 2), model)))
    with pytest.raises(tr.UsageError, match="Draw it in forward"):
        model(x + torch.randn_like(x))


def mixup(samples):
    assert len(samples) % 2 == 0
    x, share = torch.stack(samples), torch.rand(())
    return share * x + (1 - share) * x.flip(0)


@dataclasses.dataclass
class Padded:
    tokens: torch.Tensor
    lengths: list


SEQUENCES = [torch.arange(length) for length in (6, 2, 1, 4, 3, 5, 1, 2)]


@case
def collation_that_looks_across_the_batch():
    def padded(samples):
        return Padded(pad_sequence(samples, batch_first=True), list(map(len, samples)))

    for kind in LOADERS:
        for model in (None, micro_batched(1)):
            assert_gathers_whole(lambda kind=kind: kind(Augmented(), 10, collate_fn=mixup), model)
            assert_gathers_whole(lambda kind=kind: kind(SEQUENCES, 6, collate_fn=padded), model)
            # The first batch has as many steps as samples.
            _, own = assert_gathers_whole(lambda kind=kind: kind(SEQUENCES, 6, collate_fn=pad_sequence), model, 1)
            assert own.shape == (6, 2)


@case
def lists_of_samples_and_flat_targets():
    samples = [(torch.full((3, 1 + index), index), {"boxes": torch.ones(index % 3, 4)}) for index in range(8)]

    def as_lists(samples):
        return tuple(zip(*samples, strict=True))

    def flat(samples):
        owners = torch.cat([torch.full((len(target["boxes"]) + 1,), row) for row, (_, target) in enumerate(samples)])
        return torch.tensor([0 for _ in samples]), owners, torch.arange(2.0)

    for kind in LOADERS:
        for model in (None, micro_batched(1)):
            rules = ["items", "items"]
            assert_gathers_whole(lambda kind=kind: kind(samples, 6, collate_fn=as_lists), model, rules)
            assert_gathers_whole(lambda kind=kind: kind(samples, 6, collate_fn=flat), model, collate="whole")
        with pytest.raises(tr.UsageError, match=r"batch\[1\] has not one row for each sample"):
            list(tr.shard(kind(samples, 6, collate_fn=flat)))


class Opaque:
    def __init__(self, samples):
        self.x = torch.tensor(samples)


@case
def batches_that_cannot_be_cut():
    for kind in LOADERS:
        loader = kind(range(6), 6, collate_fn=Opaque)
        assert [tr.gather(batch.x).tolist() for batch in tr.shard(loader, collate="rank")] == [list(range(6))]
        with pytest.raises(tr.UsageError, match="pass collate='rank'"):
            list(tr.shard(loader))


@case
def collation_that_drops_samples():
    def drop(samples):
        return torch.tensor([sample for sample in samples if sample % 4])

    assert_gathers_whole(lambda: tr.DataLoader(range(14), 7, collate_fn=drop), micro_batched(1))


@case
def streams_and_loaders_of_whole_batches():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return ((torch.rand(2), str(index)) for index in range(8))

    for model in (None, micro_batched(1)):
        assert_gathers_whole(lambda: data.DataLoader(Stream(), 7), model)
        assert_gathers_whole(lambda: tr.DataLoader([torch.arange(7), torch.arange(2)], None, shuffle=True), model)


def stream(kind=ResumableRows, **options):
    return tr.DataLoader(kind(200), **{"batch_size": 7, "seed": 0, "shuffle_buffer": 14, "readers": 5} | options)


@case
def the_ranks_share_the_reading_of_a_stream():
    assert_gathers_whole(lambda: stream(num_workers=1, collate_fn=noisy_collate), micro_batched())
    assert_gathers_whole(lambda: stream(Rows, readers=1), collate="rank")
    Rows.reads = 0
    list(tr.shard(stream()))
    assert Rows.reads == [8 + 56, 24 + 72, 40][RANK] + 8  # The ranks compare the first 8 rows.


@case
def a_stream_has_one_state_on_all_ranks_and_in_one_process():
    model, alone, first, second = micro_batched(), stream(), stream(), stream()
    expected = [(step, x.tolist()) for step, x in stream().steps(35)]
    list(alone.steps(21))
    found = [(step, tr.gather(x).tolist()) for step, x in tr.shard(first, model).steps(21)]
    assert repr(first.state_dict()) == repr(alone.state_dict())
    run = tr.Checkpoints(Path(sys.argv[1], "stream"))
    run.save(21, loader=first)
    run.resume(loader=second)
    for step, x in tr.shard(second, model).steps(35):
        model(x[:, 1:])
        found.append((step, tr.gather(x).tolist()))
    assert found == expected


@case
def a_fault_in_one_ranks_stream_is_raised_on_all():
    class ByRank(Rows):
        def numbers(self):
            return range(RANK, 200, 3)

    class Once(data.IterableDataset):
        def __init__(self, length):
            self.rows = (row for row in range(length))

        def __iter__(self):
            return self.rows

    class Broken(ResumableRows):
        def row(self, number):
            return super().row(number + 0 / (number - 100))

    for kind, error, message in [
        (ByRank, tr.MismatchError, "begin with different rows"),
        (Once, tr.UsageError, "other rows when it is read again"),
        (Broken, ZeroDivisionError, "division by zero"),
    ]:
        with pytest.raises(error, match=message):
            list(tr.shard(stream(kind)))


@case
def gather_refuses_what_it_cannot_put_in_order():
    x = next(iter(tr.shard(tr.DataLoader(range(12), 12), micro_batched())))
    assert tr.gather(x.sum(), combine="sum") == 66
    with pytest.raises(tr.MismatchError, match="one row for each sample"):
        tr.gather(x[x % 2 == 0])


@case
def ranks_with_different_seeds_are_refused():
    model = micro_batched()
    x = next(iter(tr.shard(tr.DataLoader(Augmented(), 7, seed=RANK), model)))
    with pytest.raises(tr.MismatchError, match="different batches"):
        model(x)


if __name__ == "__main__":
    torch.set_printoptions(precision=17)
    failures = {}
    for name, function in CASES.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", tr.TorchrelayWarning)
                function()
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            print(name, failures[name], flush=True)
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(failures))
