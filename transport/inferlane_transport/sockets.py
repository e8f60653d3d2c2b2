"""ZeroMQ sockets as every process uses them.

ZeroMQ's own heartbeats stay off: they abort a process whose receive queue is full, and its I/O thread
answers them for a process that has hung. Routing ids are left to the broker's socket, which makes a new one
for each connection; so a connection that may have lost messages is never mistaken for the one before it.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import cast

import zmq
from zmq.backend import Socket as RawSocket

from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_transport.addresses import check_endpoint

Socket = zmq.Socket[bytes]
LINGER_MS = 2000
# A wrong broker key shows only as a handshake that breaks off, and so does a broker dying at that moment.
BROKEN_HANDSHAKES = 3
READABLE = int(zmq.POLLIN)
WRITABLE = int(zmq.POLLOUT)

# Plain integers and the backend's own send: enum arithmetic and the wrapper cost more than the call itself.
_NOBLOCK = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_send: Callable[[Socket, Buffer, int, bool], object] = RawSocket.send  # type: ignore[assignment]
# Sending without a copy wakes a helper thread, which pays only for large parts.
_SEND_COPY_BELOW = 256 << 10
# Small parts share the socket's read buffer, and would keep all of it alive.
_RECEIVE_COPY_BELOW = 16 << 10

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# A closed monitor's address stays taken for a moment, so none is used twice.
_monitor_numbers = count()


def send(socket: Socket, parts: Parts) -> None:
    """Queue a whole message, or raise zmq.ZMQError having queued none of it."""
    for part in parts[:-1]:
        _send(socket, part, _MORE, len(part) < _SEND_COPY_BELOW)
    _send(socket, parts[-1], _NOBLOCK, len(parts[-1]) < _SEND_COPY_BELOW)


def events(socket: Socket) -> int:
    return cast(int, socket.get(_EVENTS))


def readable(socket: Socket) -> bool:
    return bool(events(socket) & READABLE)


def receive(socket: Socket) -> Parts:
    """The next message of a readable socket."""
    parts: Parts = []
    while True:
        part = socket.recv(_NOBLOCK, False)
        parts.append(part.bytes if len(part) < _RECEIVE_COPY_BELOW else part.buffer)
        if not part.more:
            return parts


def monitor(socket: Socket, wanted: int) -> Socket:
    """A socket that receives the `wanted` events of another's connections."""
    socket.monitor(address := f"inproc://monitor-{next(_monitor_numbers)}", wanted)
    events: Socket = socket.context.socket(zmq.PAIR)
    # A full monitor would block ZeroMQ's I/O thread.
    events.rcvhwm = 0
    events.connect(address)
    return events


def next_event(monitor: Socket) -> tuple[int, int, str]:
    """A readable monitor's next event, its value (for most, the connection's descriptor) and its endpoint."""
    # pyzmq's parser for this imports asyncio, which would slow every start.
    data, endpoint = monitor.recv_multipart()
    event, value = int.from_bytes(data[:2], sys.byteorder), int.from_bytes(data[2:], sys.byteorder)
    return event, value, endpoint.decode(errors="replace")


def poll_ms(seconds: float) -> int:
    """A poll timeout: fractions would be cut off into a busy loop, and negatives wait for ever."""
    return max(0, math.ceil(min(seconds, 3600) * 1000))


@dataclass(frozen=True, repr=False)
class Credentials:
    """CURVE keys, as Z85 text: this peer's pair and the broker's public key."""

    public: bytes
    secret: bytes
    broker: bytes


class Dialer:
    """One connection to a broker. When it breaks, the owner closes it and dials a new one."""

    def __init__(
        self, context: zmq.Context[Socket], endpoint: str, credentials: Credentials | None, send_queue: int
    ) -> None:
        check_endpoint(endpoint)
        self.socket = context.socket(zmq.DEALER)
        self.socket.sndhwm = send_queue
        self.socket.ipv6 = "[" in endpoint
        if credentials:
            self.socket.curve_publickey = credentials.public
            self.socket.curve_secretkey = credentials.secret
            self.socket.curve_serverkey = credentials.broker
        try:
            self.monitor = monitor(
                self.socket, zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | _REFUSALS
            )
        except zmq.ZMQError:
            self.socket.close(0)
            raise
        # Both descriptors are edge-triggered: wait on them only after `readable` and `trouble` found nothing.
        self.fds = (self.socket.fileno(), self.monitor.fileno())
        try:
            self.socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"cannot connect to {quoted(endpoint)}: {error.strerror}") from None

    def send(self, parts: Parts) -> None:
        """For a socket with room. It can still refuse, after a failed handshake; `trouble` then says so."""
        with suppress(zmq.Again):
            send(self.socket, parts)

    def trouble(self) -> str | None:
        """Whether the broker `refused` our key, the `handshake` broke off, or the connection `closed`."""
        if not readable(self.monitor):
            return None
        event, _, _ = next_event(self.monitor)
        if event & _REFUSALS:
            return "refused"
        return "closed" if event == zmq.EVENT_DISCONNECTED else "handshake"

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(linger_ms)
