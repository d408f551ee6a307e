"""Starts torchrun on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TRAINING = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]  # for `forked`


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def agent(ranks, *arguments, port=None, nodes=1, options=(), forked=None, **environment):
    """One torchrun agent. Agents with the same `port` are the nodes of one job.

    With `forked`, a list of modules, the agent imports those and forks its ranks, which spares each several seconds.
    Such ranks run no exit handlers, so a test of how a job ends needs the usual ones.
    """
    launcher = ["-m", "torch.distributed.run"]
    if forked is not None:
        imports = ", ".join(["torch.distributed.run", *forked])
        launcher = ["-c", f"import {imports}; torch.distributed.run.main()", "--start-method=fork", "--run-path"]
        launcher.append("--signals-to-handle=SIGHUP")  # The ranks inherit the agent's handlers.
        if arguments[0] == "-m":
            arguments = f"{arguments[1].replace('.', '/')}.py", *arguments[2:]
    command = [
        *(sys.executable, *launcher, f"--nnodes={nodes}", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port or free_port()}", "--local-addr=127.0.0.1"),
        *options,
        *map(str, arguments),
    ]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **environment,
    }
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
            print(process.communicate()[0])


def finish(process):
    output = process.communicate(timeout=580)[0]
    assert process.returncode == 0, output
    return output
