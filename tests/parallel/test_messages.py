"""The ranks' meetings, across machines (gloo) and on one (loopback)."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.jobs import agent, finish, free_port

pytestmark = pytest.mark.slow

CRASH = """
import datetime, os, sys, time, torch, torch.distributed as dist, torchrelay as tr
from torchrelay.parallel.torchrun.group import current_job

def die_and_leave_a_child():
    if os.fork() == 0:
        sys.stdin.read()
    os._exit(1)

if sys.argv[1] == "timeout":
    dist.init_process_group("gloo", timeout=datetime.timedelta(hours=5))
model, x = tr.parallelize(torch.nn.Linear(4, 4)), torch.ones(4, 4)
model(x)
print(type(current_job()._messages).__name__, round(current_job()._timeout.total_seconds() / 60), "minutes")
if sys.argv[1] == "timeout":
    tr.parallelize(model, timeout=2)
else:  # NCCL's waits for the other ranks.
    stock = dist.destroy_process_group
    dist.destroy_process_group = lambda group=None: stock(group) if group else time.sleep(600)
if os.environ["RANK"] == "1":
    faults = {"raise": lambda: 1 / 0, "exit": lambda: sys.exit(3), "timeout": lambda: time.sleep(600)}
    faults.get(sys.argv[1], die_and_leave_a_child)()
try:
    model(x)
except tr.WorkerError as error:
    print(error, flush=True)
    os._exit(0)
"""


@contextmanager
def ranks(size, nodes, *arguments):
    """Started by hand, since torchrun would end the others when one fails."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"WORLD_SIZE": size, "GROUP_WORLD_SIZE": nodes, "LOCAL_WORLD_SIZE": size // nodes}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", *arguments],
            env=os.environ | {name: str(value) for name, value in (job | {"RANK": rank}).items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.stdin.close()
            process.stdout.close()
            process.wait()


@pytest.mark.parametrize(
    ("size", "nodes", "fault"),
    [(2, 2, "raise"), (2, 2, "exit"), (2, 2, "timeout"), (2, 1, "exit"), (2, 1, "timeout"), (3, 1, "fork")],
)
def test_a_rank_that_fails_does_not_keep_the_others_waiting(size, nodes, fault):
    with ranks(size, nodes, CRASH, fault) as processes:
        outputs = {rank: process.communicate(timeout=200)[0] for rank, process in enumerate(processes) if rank != 1}
    for rank, output in outputs.items():
        assert output.startswith("LoopbackMessages" if nodes == 1 else "GlooMessages")
        assert f"Rank {rank} lost touch with another rank" in output
        if fault == "timeout":
            assert " 300 minutes" in output and "within 2 s" in output


EXCHANGES = """
import datetime, socket, torch.distributed as dist
from torchrelay.parallel.torchrun import messages

def create_server_with_a_stranger_first(*arguments, stock=socket.create_server, **options):
    global stranger
    listener = stock(*arguments, **options)
    stranger = socket.create_connection(listener.getsockname(), timeout=60)
    return listener

socket.create_server = create_server_with_a_stranger_first
dist.init_process_group("gloo")
rank, timeout = dist.get_rank(), datetime.timedelta(minutes=2)
for own in messages.open_messages(timeout), messages.GlooMessages(timeout):
    for length in 0, 1, 5000, 8 << 20, 3:
        everyones = [bytes([other]) * length * (other + 1) for other in range(3)]
        assert own.exchange(everyones[rank]) == everyones
assert rank or stranger.recv(1) == b""
dist.barrier()
"""


def test_messages_of_any_length_reach_every_rank_and_nobody_else(tmp_path):
    (script := tmp_path / "exchanges.py").write_text(EXCHANGES)
    with agent(3, script) as job:
        finish(job)
