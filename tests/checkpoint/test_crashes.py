"""Savers that are killed or run out of room."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import torchrelay as tr

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def doomed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doomed")
    command = [sys.executable, Path(__file__).with_name("doomed_saver.py"), folder]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (folder / "results.json").exists(), process.stderr
    return SimpleNamespace(folder=folder, process=process, **json.loads((folder / "results.json").read_text()))


def test_the_last_checkpoint_loads_after_each_of_50_kills(doomed):
    *kills, after = doomed.kills
    assert len(kills) == 50
    assert all(seen["killed"] and seen["right"] for seen in kills)
    steps = [seen["step"] for seen in kills]
    assert steps == sorted(steps)
    assert steps[-1] > 10
    assert max(seen["temporaries"] for seen in kills) == 1  # some were caught writing, and none piled up
    assert after["files"] == 1


def test_a_full_disk_leaves_the_last_checkpoint(doomed):
    assert "Make space" in doomed.full.pop("error")
    assert doomed.full == {"step": 1, "right": True, "temporaries": 0, "files": 1}


def test_exit_waits_for_a_background_save_and_reports_its_failure(doomed):
    assert tr.Checkpoints(doomed.folder / "last").resume()["step"] == 1
    assert doomed.process.returncode == 1
    assert "the last checkpoint was not saved" in doomed.process.stderr
    assert "step-00000003.safetensors could not be written" in doomed.process.stderr
