"""Detects that the sender of a ZeroMQ request has closed its connection.

A ROUTER socket does not report this. Its monitor reports connections by descriptor, and each message carries
the descriptor that it came through. Descriptors are reused, but ZeroMQ reports a new connection before it
reads from it. So draining the monitor after each receive ensures that a connected sender never seems gone.
"""

import asyncio

import zmq

from inferlane_schemas.wire.codec import Parts
from inferlane_transport import sockets

_SOURCE = int(zmq.SRCFD)


class DisconnectMonitor:
    """Follows a ROUTER socket's connections. Create it before the socket is bound."""

    def __init__(self, router: sockets.Socket) -> None:
        self._router = router
        self._loop = asyncio.get_running_loop()
        self._monitor = sockets.monitor(router, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        # By descriptor, a future that is done once its newest connection has closed.
        self._closings: dict[int, asyncio.Future[None]] = {}
        self._loop.add_reader(self._monitor.fileno(), self._drain)
        self._drain()

    def receive(self) -> tuple[Parts, asyncio.Future[None] | None]:
        """The readable socket's next message, and a future that is done once its sender has gone."""
        peer = self._router.recv(zmq.NOBLOCK, copy=False)
        parts = [peer.bytes, *sockets.receive(self._router)]
        self._drain()
        return parts, self._closings.get(int(peer.get(_SOURCE)))

    def _drain(self) -> None:
        while sockets.readable(self._monitor):
            event, descriptor, _ = sockets.next_event(self._monitor)
            if (closing := self._closings.get(descriptor)) and not closing.done():
                closing.set_result(None)
            if event == zmq.EVENT_ACCEPTED:
                self._closings[descriptor] = self._loop.create_future()

    def close(self) -> None:
        self._loop.remove_reader(self._monitor.fileno())
        self._router.disable_monitor()
        self._monitor.close(0)
