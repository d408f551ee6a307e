"""What needs no worker process also needs nothing that Windows lacks."""

import subprocess
import sys

import pytest

SCRIPT = """
import mmap, os, select, signal, socket, sys, torch, torch._dynamo

for module, prefixes in {
    os: ("fork", "register_at_fork", "pread", "pwrite", "sched_", "memfd_", "posix_f", "O_NONBLOCK", "O_DIRECTORY"),
    select: ("poll", "POLL", "epoll"),
    signal: ("SIGUSR", "SIGKILL", "SIG_BLOCK", "pthread_", "siginterrupt"),
    socket: ("AF_UNIX", "send_fds", "recv_fds"),
    mmap: ("MAP_", "PROT_", "MADV_"),
}.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
sys.modules.update(fcntl=None, resource=None)

import torchrelay as tr

model = tr.parallelize(torch.nn.Linear(4, 2), 1, micro_batch_size=2)
model(torch.ones(5, 4)).sum().backward()
assert model.bias.grad.tolist() == [5, 5]
tr.Checkpoints("run").save(1, model=model)
tr.release("run", "model.safetensors")
tr.load("model.safetensors", model=(loaded := torch.nn.Linear(4, 2)))
assert torch.equal(loaded.weight, model.weight)
"""


@pytest.mark.slow
def test_one_device_and_files_without_posix_calls(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
