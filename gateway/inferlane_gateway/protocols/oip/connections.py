"""Stands between a socket and aiohttp, to limit the memory that an HTTP connection holds.

While it handles one request, aiohttp reads dozens of pipelined requests ahead, bodies and all. No reservation
covers those yet, so reading pauses soon after the current request. It does not pause at once, since only
reading shows that a caller has disconnected.

Between two requests, one that fits the connection's `Pattern` is served without aiohttp: see `repeats.py`.
That is safe only while aiohttp's parser holds no part of a request. So the connection counts the bytes that
it passes on, and once those are not exactly one request, as after pipelining, it leaves all to aiohttp.
"""

import asyncio
import fcntl
import math
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from aiohttp import hdrs, web

from inferlane_gateway.forwarding.forwarder import Outcome, PendingRequest
from inferlane_gateway.memory.budget import CallerUsage
from inferlane_gateway.protocols.oip.repeats import Pattern

_READ_AHEAD_BYTES = 32 << 10
# A request whose head is longer has no pattern.
_HEAD_BYTES = 4 << 10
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
        self.pattern: Pattern | None = None
        # What aiohttp has been given since it was last between requests: how much, and the beginning.
        self._passed, self._passed_start = 0, b""
        # The bytes that aiohttp has not been given, and the request at their front if that is under way.
        self._held = b""
        self._repeat: PendingRequest | None = None
        self._is_writing_paused = False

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

    def head_of(self, request: web.Request) -> bytes | None:
        """The request's head, if aiohttp has been given this whole request and nothing else."""
        lines = [f"{request.method} {request.raw_path} HTTP/1.1".encode(errors="replace")]
        head = b"\r\n".join([*lines, *map(b": ".join, request.raw_headers), b"", b""])
        is_whole = self._passed == len(head) + (request.content_length or 0)
        is_chunked = hdrs.TRANSFER_ENCODING in request.headers
        return head if is_whole and not is_chunked and self._passed_start.startswith(head) else None

    def take_repeat(self) -> PendingRequest | None:
        """For the handler: the request that it has just been given, if that has had its outcome already."""
        repeat, self._repeat = self._repeat, None
        return repeat

    def end_request(self, request: web.Request) -> None:
        self._busy, self.idle_since = False, time.monotonic()
        if self.head_of(request):
            self._passed, self._passed_start = 0, b""
        else:
            # No head begins like this, so the count never starts again.
            self._passed_start = bytes(_HEAD_BYTES)
        self._drop_repeat()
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
        if self._passed or not self.pattern:
            self._pass_on(data)
        else:
            self._held += data
            if self._repeat:
                self._count_read_ahead(len(data))
            else:
                self._serve_held(self.pattern)

    def _pass_on(self, data: bytes) -> None:
        self._passed += len(data)
        self._passed_start += data[: _HEAD_BYTES - len(self._passed_start)]
        self._handler.data_received(data)
        if self._busy:
            self._count_read_ahead(len(data))

    def _count_read_ahead(self, size: int) -> None:
        self._read_ahead += size
        self._pause_or_resume()

    def _serve_held(self, pattern: Pattern) -> None:
        held = self._held
        if len(held) < pattern.size and pattern.start.startswith(held[: len(pattern.start)]):
            return
        if len(held) == pattern.size and held.startswith(pattern.start) and not self._is_writing_paused:
            self._repeat = pattern.submit(held, self.caller)
        if self._repeat:
            self.idle_since = math.inf
            self._repeat.add_done_callback(self._respond)
        else:
            self._held, self.pattern = b"", None
            self._pass_on(held)

    def _respond(self, repeat: asyncio.Future[Outcome]) -> None:
        if repeat is not self._repeat or not (pattern := self.pattern):
            return
        held, self._held, self.idle_since = self._held, b"", time.monotonic()
        if response := pattern.response_to(repeat.result()):
            self._drop_repeat()
            self.write(response)
            held = held[pattern.size :]
        if held:
            self._pass_on(held)
            self._caught_up()

    def _drop_repeat(self) -> None:
        if repeat := self.take_repeat():
            repeat.cancel()
            repeat.reservation.release()

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        self._drop_repeat()
        self._handler.connection_lost(error)

    def pause_writing(self) -> None:
        self._is_writing_paused = True
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._is_writing_paused = False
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
