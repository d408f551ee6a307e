"""`diff --state`."""

import json
import os
from collections import deque

import pytest
import torch
from click.testing import CliRunner

import torchrelay as tr
from tests.checkpoint.helpers import Net, train, trained
from tests.checkpoint.test_format import VERSION_1, VERSION_1_DATA, VERSION_2
from tests.checkpoint.test_objects import Config
from torchrelay.cli import main


def names(report):
    return [each.name for each in report.differences]


def test_every_item_is_compared(tmp_path):
    (model, optimizer), a, b = trained(), tmp_path / "a", tmp_path / "b"
    same = {"data": VERSION_1_DATA, "recent": deque([torch.ones(1)]), "sparse": torch.eye(2).to_sparse()}
    tr.save(a, model=model, optimizer=optimizer, config=Config(), old=1, **same)
    optimizer.param_groups[0]["lr"] *= 2
    optimizer.state[model.head.bias]["exp_avg"][0] += 0.25
    tr.save(b, model=model, optimizer=optimizer, config=Config(0.1001), new=1, **same)
    assert tr.diff(a, b).ok
    report = tr.diff(a, b, state=True)
    assert names(report) == ["optimizer.state.model.head.bias.exp_avg", "optimizer.param_groups.0.lr", "config.lr"]
    assert (report.differences[0].differing, report.differences[0].max_absolute) == (1, pytest.approx(0.25))
    assert (report.only_in_a, report.only_in_b, report.step) == (["old"], ["new"], None)
    assert "0.01 against 0.02" in str(report)
    assert names(tr.diff(a, b, state=True, atol=0.02)) == names(report)[:1]
    assert names(tr.diff(a, b, select="optimizer")) == names(report)[:2]
    assert tr.diff(a, b, state=True, select="data").ok and tr.diff(VERSION_1, b, state=True, select="data").ok
    with pytest.raises(tr.TorchrelayError, match="holds 'optim'"):
        tr.diff(a, b, state=True, select="optim")


def test_other_programs_files(tmp_path):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        torch.save(
            {"optimizer": trained(seed)[1].state_dict(), "config": Config(), "log": "x" * 10**6}, tmp_path / name
        )
    assert tr.diff(tmp_path / "a", tmp_path / "b", state=True).ok
    assert "optimizer.state.0.exp_avg" in names(tr.diff(tmp_path / "a", tmp_path / "c", state=True))


def test_a_ranks_own_state_is_compared(path):
    tr.save(path, rank=0)
    assert names(tr.diff(VERSION_2, path, state=True, select="rank")) == ["rank (rank 1)"]


def test_two_runs_part_at_a_step_and_equal_steps_cost_their_headers(tmp_path, monkeypatch):
    for name, steps in ("a", [1, 2, 3, 4]), ("b", [0, 1, 2, 3, 4]), ("c", [1, 2]), ("d", [9]):
        model, run = Net(), tr.Checkpoints(tmp_path / name, keep=None)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in steps:
            train(model, optimizer, [step] * bool(step))
            model.head.bias.data[0] += (name, step) == ("b", 3)
            run.save(step, model=model, optimizer=optimizer, large=torch.ones(100_000))
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    report = tr.diff(tmp_path / "a", tmp_path / "b", state=True)
    assert (report.step, report.steps, names(report)) == (3, [1, 2, 3], ["model.head.bias"])
    assert 0 < sum(counts) < 100_000
    assert "first differ at step 3" in str(report) and "They match at step 2" in str(report)
    assert "match at steps 1 and 2" in str(tr.diff(tmp_path / "a", tmp_path / "c", state=True))
    with pytest.raises(tr.MismatchError, match="no step in common"):
        tr.diff(tmp_path / "a", tmp_path / "d", state=True)
    result = CliRunner().invoke(main, ["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--state", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["step"]) == (1, 3)
