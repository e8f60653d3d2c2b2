"""Receives and parses ZeroMQ requests of a JSON header and one part of bytes, for Frigate and imagezmq."""

import asyncio
import errno
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import zmq
import zmq.asyncio

from inferlane import InferenceError
from inferlane_gateway import log
from inferlane_gateway.access import Access, cannot_listen
from inferlane_gateway.memory.budget import MemoryBudget
from inferlane_gateway.protocols.zeromq.disconnects import DisconnectMonitor
from inferlane_gateway.protocols.zeromq.replies import IncomingRequest, ReplySender
from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.errors import INVALID_INPUT, UNAVAILABLE, SetupError, printable, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.sizes import describe
from inferlane_transport import sockets
from inferlane_transport.addresses import check_endpoint

T = TypeVar("T")
Handler = Callable[[IncomingRequest], Awaitable[list[bytes] | None]]

_MAX_HEADER_BYTES = 1 << 16
_MESSAGES_PER_TURN = 16


class ErrorLog:
    """Logs and numbers a protocol's errors. The log's handler limits those that repeat."""

    def __init__(self, protocol: str) -> None:
        self._protocol = protocol
        self._count = 0

    def note(self, fault: Exception) -> InferenceError:
        """Takes any exception, since a sender needs its reply whatever went wrong."""
        error = fault if isinstance(fault, InferenceError) else InferenceError(UNAVAILABLE, repr(fault))
        self._count += 1
        text, trace = printable(str(error)), None if error is fault else fault
        log.warning("%s error %d: %s", self._protocol, self._count, text, exc_info=trace)
        return error


def read_header(parts: Sequence[memoryview], kind: type[T]) -> T:
    if not parts or len(parts[0]) > _MAX_HEADER_BYTES:
        raise InferenceError(INVALID_INPUT, f"expected a JSON header of at most {_MAX_HEADER_BYTES} bytes")
    try:
        return msgspec.json.decode(parts[0], type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InferenceError(INVALID_INPUT, f"cannot read the header: {error}") from None


def read_payload(parts: Sequence[memoryview]) -> memoryview:
    if len(parts) != 2:
        raise InferenceError(INVALID_INPUT, f"expected a header and one part, got {len(parts)} part(s)")
    return parts[1]


def read_array(dtype: str, shape: Sequence[int], data: memoryview) -> Array:
    if dtype not in DTYPES:
        raise InferenceError(INVALID_INPUT, f"dtype cannot be {quoted(dtype)}; send uint8 or float32")
    if not 0 < len(shape) <= 8 or min(shape) < 1 or math.prod(shape) * DTYPES[dtype].itemsize != len(data):
        raise InferenceError(INVALID_INPUT, f"{len(data)} bytes are not {describe(dtype, shape[:9])[:200]}")
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)


def set_limits(receiver: sockets.Socket | zmq.asyncio.Socket, request_bytes: int) -> None:
    # Twice the limit, so that a request somewhat too large gets a reply and not a closed connection.
    receiver.maxmsgsize = 2 * request_bytes
    receiver.rcvhwm = 4
    receiver.linger = 500


@asynccontextmanager
async def serve_requests(
    access: Access, budget: MemoryBudget, endpoint: str, flag: str, handle: Handler, max_bytes: int = 0
) -> AsyncIterator[str]:
    """Serve REQ sockets, many at a time, while the block runs. Gives the endpoint with its real port.

    `handle` gives the parts of a reply, or None to send nothing. `max_bytes` replaces the limit on a request.
    """
    tasks: set[asyncio.Task[None]] = set()
    loop, receiving = asyncio.get_running_loop(), True

    async def reply(parts: Parts, gone: asyncio.Future[None] | None) -> None:
        # The envelope ends with an empty part, which only a DEALER may leave out.
        start = next((i + 1 for i, part in enumerate(parts[:3]) if not len(part)), 1)
        body = [memoryview(part) for part in parts[start:]]
        incoming = IncomingRequest(budget, bytes(parts[0]), parts[:start], body, gone)
        parts.clear()
        reply_parts = None
        try:
            reply_parts = await handle(incoming)
        finally:
            replies.send(incoming, reply_parts)

    def receive() -> None:
        """A plain socket with a callback adds much less latency than zmq.asyncio does."""
        for _ in range(_MESSAGES_PER_TURN):
            if not (receiving and sockets.readable(router)):
                return
            task = loop.create_task(reply(*disconnects.receive()))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        loop.call_soon(receive)

    router: sockets.Socket = zmq.Context.instance().socket(zmq.ROUTER)
    with router, closing(DisconnectMonitor(router)) as disconnects:
        set_limits(router, max_bytes or budget.max_request_bytes)
        # ZeroMQ's descriptor is edge-triggered, and a send can consume the signal for a new message.
        replies = ReplySender(router, after_send=receive)
        bound = _bind(router, endpoint, flag, access)
        loop.add_reader(router.fileno(), receive)
        loop.call_soon(receive)
        try:
            yield bound
        finally:
            receiving = False
            loop.remove_reader(router.fileno())
            if tasks:
                await asyncio.wait(tasks, timeout=0.5)
            for task in tasks:
                task.cancel()
            replies.close()
            if bound.startswith("ipc://"):
                Path(bound.removeprefix("ipc://")).unlink(missing_ok=True)


def _bind(router: sockets.Socket, endpoint: str, flag: str, access: Access) -> str:
    check_endpoint(endpoint)
    endpoint = endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:")
    if endpoint.startswith("ipc://"):
        _check_path_is_free(Path(endpoint.removeprefix("ipc://")), flag)
    else:
        access.check_open_endpoint(endpoint, flag)
    router.ipv6 = "[" in endpoint
    try:
        router.bind(endpoint)
    except zmq.ZMQError as error:
        raise cannot_listen(endpoint, error, flag) from None
    return router.get_string(zmq.LAST_ENDPOINT)


def _check_path_is_free(path: Path, flag: str) -> None:
    """ZeroMQ would replace whatever is there, a live server's socket included."""
    if path.exists() and not path.is_socket():
        raise SetupError(f"cannot listen on {path}: a file is there; choose another path with {flag}")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) in (0, errno.EAGAIN):
            raise cannot_listen(str(path), OSError(errno.EADDRINUSE, ""), flag)
