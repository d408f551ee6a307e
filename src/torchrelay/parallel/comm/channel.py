"""Messages and file descriptors between two processes, over a socket."""

import os
import select
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torchrelay import _os

_LENGTH = struct.Struct("<Q")
_TICK_MILLISECONDS = 200


class ChannelClosedError(Exception):
    """The process at the other end is gone."""


class Channel:
    """While a wait lasts, `on_wait` is told again and again how many seconds it has taken. It may raise."""

    def __init__(self, connection: socket.socket, on_wait: Callable[[float], None] = lambda seconds: None) -> None:
        connection.setblocking(False)
        self.on_wait = on_wait
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        self._transfer(memoryview(_LENGTH.pack(len(message)) + message), self._socket.send, select.POLLOUT)
        for descriptor in descriptors:
            self._transfer(memoryview(b"."), partial(self._send_with, descriptor), select.POLLOUT)

    def receive(self) -> bytearray:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def receive_descriptor(self) -> int:
        self._wait(select.POLLIN)
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise ChannelClosedError
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def _send_with(self, descriptor: int, data: memoryview) -> int:
        return socket.send_fds(self._socket, [data], [descriptor])

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._transfer(memoryview(data), self._socket.recv_into, select.POLLIN)
        return data

    def _transfer(self, rest: memoryview, step: Callable[[memoryview], int], event: int) -> None:
        while rest:
            try:
                count = step(rest)
            except BlockingIOError:
                self._wait(event)
                continue
            except OSError as error:
                raise ChannelClosedError from error
            if not count:
                raise ChannelClosedError
            rest = rest[count:]

    def _wait(self, event: int) -> None:
        next(_as_ready([self], None, event))


def receive_all(channels: Sequence[Channel], processes: int) -> list[bytearray]:
    """The next message of each channel. `processes` says how many are busy on this machine."""
    heard = {index: channels[index].receive() for index in _as_ready(channels, processes, select.POLLIN)}
    return [heard[index] for index in range(len(heard))]


def _as_ready(channels: Sequence[Channel], processes: int | None, event: int) -> Iterator[int]:
    """Yield each channel's index once it has `event`. Given the number of busy `processes`, it may spin at first."""
    pending = {channel.fileno(): index for index, channel in enumerate(channels)}
    poller = select.poll()
    for descriptor in pending:
        poller.register(descriptor, event)
    ticks = 0
    while pending:
        if processes and not ticks:
            _os.spin_until(partial(poller.poll, 0), processes)
        if not (events := poller.poll(_TICK_MILLISECONDS)):
            ticks += 1  # Not the clock, which runs on while the whole job is suspended.
            for index in pending.values():
                channels[index].on_wait(ticks * _TICK_MILLISECONDS / 1000)
        for descriptor, _ in events:
            poller.unregister(descriptor)
            yield pending.pop(descriptor)
