"""How the ranks of a job meet: each posts one message, and receives everyone's."""

import os
import pickle
import socket
import struct
import weakref
from collections import deque
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import distributed

from torchrelay import _os
from torchrelay.parallel.comm.channel import Channel, ChannelClosedError, receive_all
from torchrelay.parallel.context import OWN_GROUP

dist: Any = distributed  # Its stubs lack most of what is used here.

_LENGTH = struct.Struct("<Q")
_WIDEST_ROUND = 32 << 10


class GlooMessages:
    """Across any number of machines, in a process group of their own."""

    def __init__(self, timeout: timedelta) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timeout, group_desc=OWN_GROUP)
        self._world, self._size = dist.group.WORLD, dist.get_world_size()
        self._local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", self._size))
        self._widths = deque([1024], maxlen=16)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def exchange(self, own: bytes) -> list[bytes]:
        framed = _LENGTH.pack(len(own)) + own
        width = max(self._widths)  # Wide enough for recent messages, so that one collective usually does.
        frames = self._all_gather(framed[:width], width)
        ends = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
        self._widths.append(min(max(ends) + 64, _WIDEST_ROUND))
        if max(ends) > width:
            rests = self._all_gather(framed[width:], max(ends) - width)
            frames = [frame + rest for frame, rest in zip(frames, rests, strict=True)]
        return [frame[_LENGTH.size : end] for frame, end in zip(frames, ends, strict=True)]

    def close(self) -> None:
        if dist.group.WORLD is self._world:
            dist.destroy_process_group(self._group)
        del self._group  # Only this closes its connections.

    def _all_gather(self, data: bytes, width: int) -> list[bytes]:
        received = bytearray(self._size * width)
        sent = torch.frombuffer(bytearray(data.ljust(width, b"\0") * self._size), dtype=torch.uint8)
        # Directly from each rank to each: gloo's all-gather goes round a ring, which takes a hop for every rank.
        work = self._group.alltoall_base(torch.frombuffer(received, dtype=torch.uint8), sent, [], [])
        _os.spin_until(work.is_completed, self._local_ranks)
        work.wait()
        return [bytes(received[start : start + width]) for start in range(0, len(received), width)]


class LoopbackMessages:
    """On one machine, by way of rank 0. gloo hands each message to two threads, and each must first be given a core."""

    def __init__(self, introducer: GlooMessages, timeout: timedelta) -> None:
        self._rank, self._size, self._timeout = dist.get_rank(), dist.get_world_size(), timeout
        connections = [_dial(introducer)] if self._rank else _answer(introducer, self._size)
        for connection in connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._channels = [Channel(connection, self._note_wait) for connection in connections]
        os.register_at_fork(after_in_child=partial(_close_in_child, weakref.ref(self)))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def exchange(self, own: bytes) -> list[bytes]:
        try:
            if self._rank:
                self._channels[0].send(own)
                return pickle.loads(receive_all(self._channels, self._size)[0])
            messages = [own, *map(bytes, receive_all(self._channels, self._size))]
            everyones = pickle.dumps(messages)
            for channel in self._channels:
                channel.send(everyones)
            return messages
        except ChannelClosedError:
            raise dist.DistNetworkError("A rank has closed its connection") from None

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _note_wait(self, seconds: float) -> None:
        if seconds >= self._timeout.total_seconds():
            raise dist.DistNetworkError(f"No message has come for {seconds:.0f} s")


def open_messages(timeout: timedelta) -> GlooMessages | LoopbackMessages:
    gloo = GlooMessages(timeout)
    nodes, local_ranks = os.environ.get("GROUP_WORLD_SIZE"), os.environ.get("LOCAL_WORLD_SIZE")  # as torchrun says
    if (nodes, local_ranks, os.name) != ("1", str(dist.get_world_size()), "posix"):
        return gloo
    loopback = LoopbackMessages(gloo, timeout)
    loopback.exchange(b"")  # Every rank has now done with gloo.
    gloo.close()
    return loopback


def _close_in_child(reference: weakref.ref[LoopbackMessages]) -> None:
    """A forked child, such as a loader's worker, must not hide this rank's death."""
    if (messages := reference()) is not None:
        messages.close()


def _answer(introducer: GlooMessages, size: int) -> list[socket.socket]:
    """Rank 0's connections to the other ranks. Any other process that connects is turned away."""
    with socket.create_server(("127.0.0.1", 0), backlog=2 * size) as listener:
        _introduce(introducer, listener.getsockname())
        expected = _introduce(introducer, None)[1:]  # All have now connected, so nothing below waits.
        accepted: dict[Any, socket.socket] = {}
        while len(accepted) < len(expected):
            connection, address = listener.accept()
            if address in expected:
                accepted[address] = connection
            else:
                connection.close()
    return [accepted[address] for address in expected]


def _dial(introducer: GlooMessages) -> socket.socket:
    connection = socket.create_connection(_introduce(introducer, None)[0])
    _introduce(introducer, connection.getsockname())
    return connection


def _introduce(introducer: GlooMessages, address: tuple[str, int] | None) -> list[Any]:
    return [pickle.loads(message) for message in introducer.exchange(pickle.dumps(address))]
