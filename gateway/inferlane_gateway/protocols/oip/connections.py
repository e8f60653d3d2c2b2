"""Stands between a socket and aiohttp, to limit the memory that an HTTP connection holds.

While it handles one request, aiohttp reads dozens of pipelined requests ahead, bodies and all. No reservation
covers those yet, so reading pauses soon after the current request. It does not pause at once, since only
reading shows that a caller has disconnected.
"""

import asyncio
import fcntl
import math
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from aiohttp import web

from inferlane_gateway.memory.budget import CallerUsage
from inferlane_gateway.protocols.oip.repeats import Repeats

_READ_AHEAD_BYTES = 32 << 10
_WRITE_BUFFER_BYTES = 32 << 10
# aiohttp starts on the next request that it has read well within this time.
_NEXT_REQUEST_S = 0.002


class Connection(asyncio.Protocol):
    """The socket's protocol, and aiohttp's transport."""

    def __init__(self, handler: asyncio.Protocol) -> None:
        self.caller = CallerUsage()
        self.is_open = False
        self.closed = asyncio.Event()
        # Only a complete request head resets this, so a caller that trickles one in still counts as idle.
        self.idle_since = time.monotonic()
        self._handler = handler
        self._busy = False
        self._read_ahead = 0
        self._handler_paused = False
        self._timer: asyncio.TimerHandle | None = None
        self.is_writing_paused = False
        self.write: Callable[[bytes], None]
        self.repeats = Repeats(self, handler.data_received)

    def is_idle_for(self, seconds: float, now: float) -> bool:
        """A connection with unsent bytes is not idle, since closing it would lose responses."""
        if now - self.idle_since < seconds:
            return False
        if self.is_open and (self._transport.is_closing() or self._has_unsent_bytes()):
            self.idle_since = now
            return False
        return True

    def _has_unsent_bytes(self) -> bool:
        """The kernel takes megabytes for a stopped reader, and gives up on them soon after a close."""
        if self._transport.get_write_buffer_size():
            return True
        connection = self._transport.get_extra_info("socket")
        return any(fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4)))

    def begin_request(self) -> None:
        self._busy, self.idle_since = True, math.inf
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def end_request(self) -> None:
        self._busy, self.idle_since = False, time.monotonic()
        if self._read_ahead:
            self._timer = asyncio.get_running_loop().call_later(_NEXT_REQUEST_S, self._caught_up)

    @contextmanager
    def awaiting_body(self) -> Iterator[None]:
        self._busy, self.idle_since = False, time.monotonic()
        self._caught_up()
        try:
            yield
        finally:
            self._busy, self.idle_since = True, math.inf

    def _caught_up(self) -> None:
        self._read_ahead = 0
        self._pause_or_resume()

    def _pause_or_resume(self) -> None:
        if self._transport.is_closing():
            return
        if self._handler_paused or self._read_ahead > _READ_AHEAD_BYTES:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    # As the socket's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_open = True
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        # Every response uses these, so they skip `__getattr__`.
        self.write, self.is_closing = self._transport.write, transport.is_closing
        self._handler.connection_made(cast(asyncio.Transport, self))

    def data_received(self, data: bytes) -> None:
        if self._busy:
            self._read_ahead += len(data)
            self._pause_or_resume()
        self.repeats.receive(data)

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        self.repeats.drop()
        self._handler.connection_lost(error)

    def pause_writing(self) -> None:
        self.is_writing_paused = True
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self.is_writing_paused = False
        self._handler.resume_writing()

    # As aiohttp's transport

    def pause_reading(self) -> None:
        self._handler_paused = True
        self._pause_or_resume()

    def resume_reading(self) -> None:
        if self._handler_paused:
            self._handler_paused = False
            self._pause_or_resume()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_transport"), name)


def connection_of(request: web.Request) -> Connection:
    if request.transport is None:
        # The caller has gone, and aiohttp is about to cancel its handler.
        raise asyncio.CancelledError
    return cast(Connection, request.transport)
