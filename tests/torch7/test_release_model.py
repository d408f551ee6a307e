"""The command line of OpenNMT's tool."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.torch7.helpers import linear, saved
from torchrelay import torch7
from torchrelay.cli import main


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(tmp_path, {"models": {"encoder": {"modules": [linear(2, 2)]}}, "info": {"epoch": 1}})


def run(line):
    return CliRunner().invoke(main, ["release_model", *line.split()])


@pytest.mark.parametrize(("name", "output"), [("model.t7", "model_release.t7"), ("m.net", "m.net_release.t7")])
def test_the_default_name_and_the_log(model, name, output):
    model.rename(name)
    result = run(f"-model {name} -gpuid 1,2 3 -fallback_to_cpu -fp16 true -no_nccl 0 -log_tag job7")
    assert result.exit_code == 0 and list(torch7.load(output)) == ["models"]
    assert all(re.match(r"job7 \[\S+ \S+ INFO\] \S", line) for line in result.stdout.splitlines())
    assert result.stdout.endswith("... done.\n")


@pytest.mark.parametrize(("flag", "status"), [("", 1), ("-force false", 1), ("-force", 0), ("-force true", 0)])
def test_an_output_is_replaced_only_by_force(flag, status):
    Path("out").write_text("old")
    result = run(f"{flag} -model model.t7 -output_model out")
    assert result.exit_code == status and (Path("out").read_bytes() == b"old") == bool(status)
    assert ("use -force to overwrite" in result.stderr) == bool(status)


@pytest.mark.parametrize("flags", ["-disable_logs", "-log_level WARNING", "-log_file log.txt"])
def test_quiet_runs(flags):
    result = run(f"-model model.t7 {flags}")
    assert (result.exit_code, result.stdout) == (0, "")


def test_a_text_log_grows_and_a_json_log_is_replaced():
    for name in ("log.txt", "log.json") * 2:
        run(f"-model model.t7 -force -log_file {name}")
    assert Path("log.txt").read_text().count("... done.") == 2
    *entries, last = json.loads(Path("log.json").read_text())
    assert last == [] and [(level, text) for level, _, text in entries].count(("INFO", "... done.")) == 1
    assert run("-model model.t7 -log_file log.json").exit_code == 1 and json.loads(Path("log.json").read_text()) == [[]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_overrides_the_command_line(encoding):
    Path("c.cfg").write_bytes(
        "# \U0001f600\r\n\r\nmodel='model.t7' #\r\nforce = TRUE # y\r\n output_model = é lr=1.t7 \r\nlog_tag =".encode(
            encoding
        )
    )
    assert run("-config c.cfg -output_model other.t7").exit_code == 0
    assert Path("é lr=1.t7").exists() and not Path("other.t7").exists()


def test_a_saved_config_repeats_the_run():
    run("-model model.t7 -output_model out.t7 -gpuid 1 2 -force -save_config c.cfg")
    assert {"force = true", "gpuid = 1 2", "config = "} <= set(Path("c.cfg").read_text().splitlines())
    Path("out.t7").unlink()
    assert run("-config c.cfg").exit_code == 0 and Path("out.t7").exists()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "-model is required"),
        ("model.t7", 2, "belongs to no option"),
        ("-model absent.t7", 1, "does not exist"),
        ("-model model.t7 -model model.t7", 2, "twice"),
        ("-model model.t7 -force yes", 2, "true, false"),
        ("-model model.t7 -log_level LOUD", 2, "DEBUG, INFO"),
        ("-model model.t7 -colour", 2, "no option '-colour'"),
        ("-model model.t7 -config model.t7", 2, "is not text"),
        ("-model model.t7 -save_config model.t7", 2, "overwrite"),
        ("-model model.t7 -output_model model.t7 -force", 1, "source"),
    ],
)
def test_mistakes_change_nothing(model, line, status, message):
    before = model.read_bytes()
    result = run(line)
    assert result.exit_code == status and message in result.stderr
    assert list(model.parent.iterdir()) == [model] and model.read_bytes() == before


@pytest.mark.parametrize("flag", ["-h", "-help", "--help"])
def test_help(flag):
    result = run(flag)
    assert result.exit_code == 0 and "-output_model" in result.stdout


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["log.txt", "log.json"])
def test_a_log_on_a_full_disk_is_an_error_of_one_line(name):
    Path(name).symlink_to("/dev/full")
    result = run(f"-model model.t7 -log_file {name}")
    assert result.exit_code == 1 and result.stderr.startswith(f"Error: The log {name} cannot be written: No space")
