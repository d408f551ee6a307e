"""Messages and file descriptors between the caller and one worker, over a socket pair."""

import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence

_LENGTH = struct.Struct("<Q")


class ChannelClosedError(Exception):
    """The process at the other end is gone."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            self._socket.sendall(_LENGTH.pack(len(message)) + message)
            for descriptor in descriptors:
                socket.send_fds(self._socket, [b"."], [descriptor])
        except OSError as error:
            raise ChannelClosedError from error

    def receive(self) -> bytes:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def receive_descriptor(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise ChannelClosedError
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            except OSError as error:
                raise ChannelClosedError from error
            if not part:
                raise ChannelClosedError
            data += part
        return data


def as_ready(channels: Sequence[Channel], patience: float) -> Iterator[int]:
    """Yield each channel's index once it can be read.

    For the first `patience` seconds this spins, because waking a sleeping core costs more than a short wait does.
    """
    pending = {channel.fileno(): index for index, channel in enumerate(channels)}
    poller = select.poll()
    for descriptor in pending:
        poller.register(descriptor, select.POLLIN)
    deadline = time.monotonic() + patience
    while pending:
        events = poller.poll(0 if time.monotonic() < deadline else None)
        if not events:
            os.sched_yield()
        for descriptor, _ in events:
            poller.unregister(descriptor)
            yield pending.pop(descriptor)
