"""Serves an HTTP request that repeats its connection's last one in everything but its tensors' bytes.

Callers send the same head and the same JSON again and again. Parsing, routing and checking those costs
several times what a small model does. So after aiohttp has served a small binary request, its connection
keeps a `Pattern`, and a request that begins with the same bytes goes straight to the forwarder.

Only a result like the last one is written here. For an error, or outputs of another shape or version, the
request is given to aiohttp after all, and its handler responds with the outcome that is already there.

All this is safe only while aiohttp's parser holds no part of a request. So `Repeats` counts the bytes that it
passes on. Once those are not exactly one request, as after pipelining, it leaves the connection to aiohttp.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from aiohttp import hdrs, web

from inferlane import InferenceError
from inferlane_gateway.forwarding.forwarder import Outcome, PendingRequest
from inferlane_gateway.memory.budget import CallerUsage
from inferlane_gateway.protocols.oip.bodies import Layout, RequestBody
from inferlane_gateway.protocols.oip.service import Outputs, Service
from inferlane_schemas.wire.model_info import ModelInfo

# The most bytes of a request, and of a response. No reservation covers a request until all of it has come.
MAX_REQUEST_BYTES = 32 << 10
MAX_RESPONSE_BYTES = 16 << 10
_MAX_HEAD_BYTES = 4 << 10
# A request that takes longer to arrive goes to aiohttp, whose handler reserves room for it and times it.
_ARRIVAL_S = 0.1


@dataclass(slots=True)
class Pattern:
    """A request and its response, less their tensors' bytes."""

    service: Service
    info: ModelInfo
    # The request's head and JSON, its whole length, and what they say.
    start: bytes
    size: int
    decoded: RequestBody
    inputs: list[Layout]
    # The response's head and JSON, which hold for these outputs from the model that `info` describes.
    response_start: bytes
    outputs: list[Layout]

    def submit(self, request: bytes, caller: CallerUsage) -> PendingRequest | None:
        """Send a request that begins with `start`. None if it is refused; aiohttp's handler then says why."""
        service, feed, offset = self.service, {}, len(self.start)
        if service.known_info(self.info.name) is not self.info:
            return None
        for name, dtype, shape in self.inputs:
            feed[name] = array = np.ndarray(shape, dtype, request, offset)
            offset += array.nbytes
        try:
            reservation = service.budget.admit(self.size, caller)
        except InferenceError:
            return None
        return service.start(self.info.name, feed, self.decoded.outputs, self.decoded.parameters, reservation)

    def response_to(self, outcome: Outcome) -> bytes | None:
        """The whole response, if the outcome is like the last."""
        outputs: Outputs = outcome.outputs
        if outcome.version != self.info.version or not (
            self.decoded.outputs or len(outputs) == len(self.outputs)
        ):
            return None
        response = self.response_start
        for name, dtype, shape in self.outputs:
            array = outputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            response += array.tobytes()
        return response


class _Connection(Protocol):
    caller: CallerUsage
    is_writing_paused: bool
    write: Callable[[bytes], None]

    def begin_request(self) -> None: ...

    def end_request(self) -> None: ...


class Repeats:
    """Takes all that one connection receives, and passes on to aiohttp whatever is no repeat."""

    def __init__(self, connection: _Connection, to_aiohttp: Callable[[bytes], None]) -> None:
        self.pattern: Pattern | None = None
        self._connection = connection
        self._to_aiohttp = to_aiohttp
        # What aiohttp has been given since it was last between requests: how much, and the beginning.
        self._passed, self._passed_start = 0, b""
        self._has_lost_count = False
        # The bytes that aiohttp has not been given, and the request at their front if that is under way.
        self._held = b""
        self._running: PendingRequest | None = None
        self._arriving: asyncio.TimerHandle | None = None

    def receive(self, data: bytes) -> None:
        if self._passed or not (pattern := self.pattern):
            self._pass_on(data)
            return
        held = self._held = self._held + data
        if self._running:
            return
        if len(held) < pattern.size and pattern.start.startswith(held[: len(pattern.start)]):
            self._arriving = self._arriving or asyncio.get_running_loop().call_later(
                _ARRIVAL_S, self._give_up
            )
            return
        self._stop_timing()
        connection = self._connection
        if len(held) == pattern.size and held.startswith(pattern.start) and not connection.is_writing_paused:
            self._running = pattern.submit(held, connection.caller)
        if self._running:
            connection.begin_request()
            self._running.add_done_callback(self._respond)
        else:
            self._give_up()

    def _stop_timing(self) -> None:
        if self._arriving:
            self._arriving.cancel()
            self._arriving = None

    def _give_up(self) -> None:
        held, self._held, self.pattern, self._arriving = self._held, b"", None, None
        self._pass_on(held)

    def _pass_on(self, data: bytes) -> None:
        self._passed += len(data)
        self._passed_start += data[: _MAX_HEAD_BYTES - len(self._passed_start)]
        self._to_aiohttp(data)

    def _respond(self, ended: asyncio.Future[Outcome]) -> None:
        if ended is not self._running or not (pattern := self.pattern):
            return
        held, self._held = self._held, b""
        self._connection.end_request()
        if response := pattern.response_to(ended.result()):
            self.drop()
            self._connection.write(response)
            held = held[pattern.size :]
        if held:
            self._pass_on(held)

    def drop(self) -> None:
        """Withdraw the repeat that is under way, or let go of the one that has ended."""
        self._stop_timing()
        if running := self.take_ended():
            running.cancel()
            running.reservation.release()

    # For aiohttp's handlers

    def take_ended(self) -> PendingRequest | None:
        """The request that the handler has just been given, if that has had its outcome already."""
        running, self._running = self._running, None
        return running

    def head_of(self, request: web.Request) -> bytes | None:
        """The request's head, if aiohttp has been given this whole request and nothing else."""
        if self._has_lost_count or hdrs.TRANSFER_ENCODING in request.headers:
            return None
        line = f"{request.method} {request.raw_path} HTTP/1.1".encode(errors="replace")
        head = b"\r\n".join([line, *map(b": ".join, request.raw_headers), b"", b""])
        is_whole = self._passed == len(head) + (request.content_length or 0)
        return head if is_whole and self._passed_start.startswith(head) else None

    def on_handled(self, request: web.Request) -> None:
        if self.head_of(request):
            self._passed, self._passed_start = 0, b""
        else:
            self._has_lost_count = True
        self.drop()
