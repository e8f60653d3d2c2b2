"""A descriptor that another thread, or a signal handler, can make readable to end a poll."""

import socket
from contextlib import suppress


class Wakeup:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.fd = self._reader.fileno()
        self.writer_fd = self._writer.fileno()

    def set(self) -> None:
        # If the buffer is full, the descriptor is already readable. If it is closed, nobody is waiting.
        with suppress(OSError):
            self._writer.send(b"\0")

    def clear(self) -> None:
        with suppress(OSError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
