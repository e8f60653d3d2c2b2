"""ZeroMQ sockets as every process uses them.

ZeroMQ's own heartbeats stay off: they abort a process whose receive queue is full, and ZeroMQ's I/O thread
answers them for a process that has hung. Peers set no routing id, so the broker's socket makes a new one for
each connection. A new connection is thus never mistaken for an old one, which may have lost messages.
"""

import math
import sys
from collections.abc import Callable
from itertools import count
from typing import Any

import zmq
from zmq.backend import Socket as RawSocket

from inferlane_schemas.wire.codec import Buffer, Parts

Socket = zmq.Socket[bytes]
LINGER_MS = 2000
READABLE = int(zmq.POLLIN)
WRITABLE = int(zmq.POLLOUT)

# Plain integers and the backend's own send: enum arithmetic and the wrapper cost more than the call itself.
_NOBLOCK = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_send: Callable[[Socket, Buffer, int, bool], object] = RawSocket.send  # type: ignore[assignment]
_receive: Callable[[Socket, int, bool], Any] = RawSocket.recv
_get: Callable[[Socket, int], Any] = RawSocket.get
# Sending without a copy wakes a helper thread, which pays only for large parts.
_SEND_COPY_BELOW = 256 << 10
# Small parts share the socket's read buffer, and would keep all of it alive.
_RECEIVE_COPY_BELOW = 16 << 10

# A closed monitor's address stays taken for a moment, so none is used twice.
_monitor_numbers = count()


def send(socket: Socket, parts: Parts, peer: bytes | None = None) -> None:
    """Queue a whole message, or raise zmq.ZMQError having queued none of it. A ROUTER needs the `peer`."""
    if peer is not None:
        _send(socket, peer, _MORE, True)
    last = parts[-1]
    if len(parts) > 1:
        for part in parts[:-1]:
            _send(socket, part, _MORE, len(part) < _SEND_COPY_BELOW)
    _send(socket, last, _NOBLOCK, len(last) < _SEND_COPY_BELOW)


def events(socket: Socket) -> int:
    """Asking takes two system calls, which is more than receiving a message that is there."""
    found: int = _get(socket, _EVENTS)
    return found


def readable(socket: Socket) -> bool:
    return bool(_get(socket, _EVENTS) & READABLE)


def next_peer(router: Socket) -> bytes | None:
    """Who sent a ROUTER's next message, if it has one. `receive` must follow."""
    try:
        peer: bytes = _receive(router, _NOBLOCK, True)
    except zmq.Again:
        return None
    return peer


def contents(part: zmq.Frame) -> Buffer:
    return part.bytes if len(part) < _RECEIVE_COPY_BELOW else part.buffer


def receive(socket: Socket) -> Parts:
    """The next message of a readable socket."""
    part = _receive(socket, _NOBLOCK, False)
    parts = [contents(part)]
    while part.more:
        parts.append(contents(part := _receive(socket, _NOBLOCK, False)))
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
