"""Waiting for descriptors to become readable, also on systems that lack `select.poll`."""

import select
from collections.abc import Iterable
from typing import Any, Protocol

import zmq


class Poller(Protocol):
    def register(self, fd: int, events: int, /) -> None: ...

    def poll(self, timeout_ms: int, /) -> list[tuple[Any, int]]: ...


# ZeroMQ's poller has the same methods and runs everywhere, but takes longer to set up.
_new_poller: Any = getattr(select, "poll", zmq.Poller)
_READABLE = int(getattr(select, "POLLIN", zmq.POLLIN))


def reading_poller(fds: Iterable[int]) -> Poller:
    poller: Poller = _new_poller()
    for fd in fds:
        poller.register(fd, _READABLE)
    return poller
