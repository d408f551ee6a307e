"""Exit statuses, streams, help and progress."""

import json
import math
import os
import pty
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import torchrelay as tr
from tests.formats.support import adam_state, command, network, saved, tied_network
from torchrelay.cli import main


@pytest.fixture
def source(tmp_path):
    state = {f"module.{name}": tensor for name, tensor in tied_network().state_dict().items()}
    return saved({"model": state, "optimizer": adam_state(tied_network()), "epoch": 12}, tmp_path / "last.pt")


def test_exit_statuses_and_streams(source):
    done = command("release", source)
    assert (done.exit_code, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("kept", "renamed  2 names lost 'module.'", "dropped  optimizer", "->"))
    refused = command("release", source)
    assert (refused.exit_code, refused.stdout, len(refused.stderr.splitlines())) == (1, "", 1)
    assert command("inspect", source.with_name("absent")).exit_code == 1
    wrong = [["--dtype", "int8"], ["--max-shard-size", "big"], ["-o", "m.gguf"], ["--unknown"]]
    assert [command("release", source, *arguments).exit_code for arguments in wrong] == [2] * len(wrong)
    assert command("diff", source, source, "--rtol", "-1").exit_code == 2
    assert json.loads(command("inspect", source, "--json").stdout)["scalars"]["epoch"] == 12


def test_help_version_and_completion():
    assert tr.__version__ in command("--version").stdout
    for name in ([], ["release"], ["average"], ["inspect"], ["diff"]):
        assert "Examples:" in command(*name, "--help").stdout
    words = {"_TORCHRELAY_COMPLETE": "bash_complete", "COMP_WORDS": "torchrelay release --se", "COMP_CWORD": "2"}
    assert CliRunner().invoke(main, prog_name="torchrelay", env=words).stdout == "plain,--select\n"


def test_names_stay_text(tmp_path):
    name = "[red]\x1b]0;title\x07\x9b2J\r\nforged\u202e"
    state = {f"{name}.weight": (tied := torch.tensor([[math.nan]])), f"module.{name}": tied}
    source = saved({name: state, f"{name}2": name, "other": network().state_dict()}, tmp_path / "m.pt")
    runs = [["inspect", source, "--check"], ["release", source], ["release", source, "--select", name]]
    for arguments in [*runs, ["diff", source, source, "--select", name, "--select-b", "other"]]:
        output = command(*arguments).output
        assert "[red]\\x1b]0;title" in output
        assert all(line.isprintable() and not line.startswith("forged") for line in output.split("\n"))


@pytest.mark.slow
def test_progress_bar_on_a_terminal_without_torch(source):
    code = "import sys; sys.modules['torch'] = None; import runpy; runpy.run_module('torchrelay', run_name='__main__')"
    screen, terminal = pty.openpty()
    for arguments in (["release"], ["inspect", "--check"], ["diff", source], ["average", source, "--dtype", "float16"]):
        line = [sys.executable, "-c", code, *arguments, source]
        subprocess.run(
            line, check=True, stdout=subprocess.DEVNULL, stderr=terminal, env={**os.environ, "TERM": "xterm"}
        )
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert all(verb in shown for verb in (b"Releasing", b"Checking", b"Comparing"))
