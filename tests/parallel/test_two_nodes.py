"""An elastic job across two network namespaces that a veth pair joins."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

import torchrelay as tr
from benchmarks.namespaces import ADDRESSES, LINK
from tests.parallel import elastic
from tests.support.jobs import ROOT


def kill_node(agent):
    with suppress(psutil.NoSuchProcess):
        for process in [*agent.children(recursive=True), agent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
def test_a_job_comes_back_smaller_with_the_bits_of_an_unbroken_run(machines, tmp_path):
    def start(node):
        settings = f"is_host={node == 0},last_call_timeout=15,keep_alive_interval=1,close_timeout=5"
        command = [
            *(*machines[node], sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes=1:2", "--max-restarts=3", "--monitor-interval=0.1", f"--local-addr={ADDRESSES[node]}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-conf={settings}"),
            *("-m", "tests.parallel.elastic", tmp_path / "run"),
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
        return psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)

    with (tmp_path / "log").open("w") as log:
        agents = [start(0), start(1)]
        try:
            while not (tmp_path / "run" / "waiting").exists():
                assert agents[0].poll() is None
                time.sleep(0.1)
            kill_node(agents[1])
            assert agents[0].wait(240) == 0
        finally:
            for agent in agents:
                kill_node(agent)
            print(output := (tmp_path / "log").read_text())
    assert output.count("2 ranks from step 0") == 2 and "1 ranks from step 3" in output

    torch.set_default_dtype(torch.float32)
    elastic.train(tmp_path / "unbroken")
    found, expected = (tr.Checkpoints(tmp_path / name).paths[-1] for name in ("run", "unbroken"))
    assert found.name == expected.name
    torch.testing.assert_close(load_file(found), load_file(expected), rtol=0, atol=0)
