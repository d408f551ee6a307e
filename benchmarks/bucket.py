"""The `checkpoint` benchmark's 1 GB on MinIO over loopback, and through a relay that adds 30 ms to each request.

`minio` must be on the path. The peers are `torch.save` and `torch.load` on a file of s3fs with its default settings.
The relay is a third process, and its rows are compared with our own time straight to the server.
"""

import contextlib
import multiprocessing
import os
import socket
import tempfile
import threading
import time

import fsspec
import torch

import torchrelay as tr
from benchmarks.checkpoint import build
from benchmarks.harness import Row, in_turn, timed
from tests.stores import servers

ROUNDS = 3
DELAY = 0.03


def relay(listener, port):
    """Passes connections on to `port`. Whatever a client sends after an answer waits for `DELAY`."""

    def pump(source, sink, answered, is_client):
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while count := source.recv_into(buffer):
                if not is_client:
                    answered.set()
                elif answered.is_set():
                    answered.clear()
                    time.sleep(DELAY)
                sink.sendall(buffer[:count])
            sink.shutdown(socket.SHUT_WR)

    while True:
        ends, answered = [listener.accept()[0], socket.create_connection(("127.0.0.1", port))], threading.Event()
        answered.set()
        for source, sink in ends, ends[::-1]:
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(source, sink, answered, source is ends[0]), daemon=True).start()


@contextlib.contextmanager
def minio():
    """Yields the server's port and the relay's. The server has the bucket s3://bench."""
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.s3_server("minio", folder) as port,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        process = multiprocessing.get_context("fork").Process(target=relay, args=(listener, port), daemon=True)
        process.start()
        try:
            connect(port)
            fsspec.filesystem("s3").mkdir("bench")
            yield port, listener.getsockname()[1]
        finally:
            process.kill()


def connect(port):
    os.environ.update(servers.environment(port))
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def compare(case, peer_name, ours, peer, ports, prepare=lambda: None):
    """A row against the peer, and one for the delay. Each contender's client is made before the clock starts."""

    def at(port, call):
        def measure():
            connect(port)
            for options in {}, {"use_listings_cache": False}:
                fsspec.filesystem("s3", **options).info("bench")
            prepare()
            return timed(call)()

        return measure

    seconds = in_turn({"ours": at(ports[0], ours), "peer": at(ports[0], peer), "far": at(ports[1], ours)}, ROUNDS)
    return [
        Row(case, seconds["ours"], peer_name, seconds["peer"]),
        Row(f"{case}, 30 ms away", seconds["far"], "ours, with no delay", seconds["ours"]),
    ]


def rows():
    def torch_save():
        with fsspec.open("s3://bench/peer", "wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)

    def torch_load():
        with fsspec.open("s3://bench/peer") as file:
            state = torch.load(file)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def ours(call):
        return lambda: call("s3://bench/ours", model=model, optimizer=optimizer)

    with minio() as ports:
        model, optimizer = build()
        saves = compare("save 1 GB", "torch.save", ours(tr.save), torch_save, ports)
        loads = compare("load 1 GB", "torch.load", ours(tr.load), torch_load, ports, lambda: optimizer.state.clear())
    return [saves[0], loads[0], saves[1], loads[1]]
