"""Waits on file descriptors, with a short busy-wait when a message is likely to come soon.

Waking a sleeping processor, and refilling its caches, can cost more than a small model's execution, above all
in a virtual machine. So after a few brief waits a process first polls for a moment, yielding to any thread
that has work. After a long wait it sleeps at once, so an idle or slow service spends nothing.
"""

import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from inferlane_transport.sockets import poll_ms

# On a single CPU, polling only holds up the ZeroMQ thread that would bring the message.
_HAS_ONE_CPU = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1
_BRIEF_S = 0.0 if _HAS_ONE_CPU or os.environ.get("INFERLANE_BUSY_WAIT") == "0" else 0.001

# Among messages that come at random, one brief wait says nothing about the next.
_BRIEF_IN_A_ROW = 4


class Waiter:
    """One thread's poller, which counts how many of its last waits were brief."""

    def __init__(self) -> None:
        self._fds: Sequence[int] = ()
        self._poller = select.poll()
        self._brief = 0

    def wait(self, fds: Sequence[int], seconds: float, eager: bool) -> list[int]:
        """Those of `fds` that are readable, or none after `seconds`. Without `eager` it always sleeps."""
        if fds != self._fds:
            self._fds, self._poller = fds, select.poll()
            for fd in fds:
                self._poller.register(fd, select.POLLIN)
        if seconds <= 0:
            return [fd for fd, _ in self._poller.poll(0)]
        started, ready = time.monotonic(), None
        if eager and self._brief >= _BRIEF_IN_A_ROW:
            until = started + min(seconds, _BRIEF_S)
            while not (ready := self._poller.poll(0)) and time.monotonic() < until:
                os.sched_yield()
        ready = ready or self._poller.poll(poll_ms(started + seconds - time.monotonic()))
        self._brief = self._brief + 1 if time.monotonic() - started < 2 * _BRIEF_S else 0
        return [fd for fd, _ in ready]


class Wakeup:
    """A descriptor that another thread, or a signal handler, can make readable to end a poll."""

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
