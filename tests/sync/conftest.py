import multiprocessing
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import torchrelay as tr
from tests.sync.support import PATIENCE, serve

# Each child is forked from a server that has done the slow imports and no parallel work.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "torchrelay.sync"])


class Child:
    """`function(*arguments)` in another process. Each `yield` of a generator sends a value and waits for `resume`."""

    def __init__(self, function, *arguments):
        self.pipe, other_end = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=serve, args=(other_end, function, arguments))
        self.process.start()
        other_end.close()

    def result(self):
        assert self.pipe.poll(PATIENCE), "the child hangs"
        return self.pipe.recv()

    def resume(self):
        self.pipe.send(None)

    def was_killed(self):
        self.process.join(PATIENCE)
        assert self.process.exitcode in (0, -signal.SIGKILL)
        return self.process.exitcode != 0

    def kill(self):
        self.process.kill()
        self.process.join()


def pytest_itemcollected(item):
    if "start" in item.fixturenames:  # The fork server takes seconds to start.
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def start():
    children = []

    def start(function, *arguments):
        children.append(Child(function, *arguments))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.pipe.close()


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def leftovers(name):
    return lambda: [entry for entry in os.listdir("/dev/shm") if name in entry]


@pytest.fixture
def attach(name, threads):
    handles = []

    def attach(suffix="", **options):
        handles.append(tr.ModelSync(name + suffix, **options))
        return handles[-1]

    yield attach
    for handle in handles:
        handle.close()


@pytest.fixture
def store(attach):
    return attach()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool
