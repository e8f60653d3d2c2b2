"""Refuses clients while descriptors are short, and ends single connections, for which ZeroMQ has no call.

`hang_up` shuts a descriptor down, and ZeroMQ closes it. The number may have been reused by then, so only a
connection to the given endpoint is touched. At worst, some other peer has to reconnect.
"""

import logging
import resource
import socket
import sys
from contextlib import suppress

import zmq

from inferlane_schemas.wire.common import SegmentRef
from inferlane_transport import shared_memory, sockets
from inferlane_transport.addresses import Address
from inferlane_transport.descriptors import borrowed_socket
from inferlane_transport.segments import Segment

log = logging.getLogger("inferlane.broker")

# Clients never get the last of the descriptors. Workers, their supervision and the metrics need those.
_RESERVED_DESCRIPTORS = 256


def hang_up(fd: int, endpoint: str) -> None:
    address = endpoint.partition("://")[2]
    with suppress(OSError), borrowed_socket(fd) as connection:
        local = connection.getsockname()
        # A TCP socket's name is a tuple with its port in second place; any other's is a path.
        ours = str(local[1]) == Address.parse(address).port if isinstance(local, tuple) else local == address
        if ours and not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            connection.shutdown(socket.SHUT_RDWR)


class ConnectionLimit:
    """Turns new clients away while the process is short of descriptors."""

    def __init__(self, router: sockets.Socket) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = sys.maxsize if limit < 0 else limit - min(_RESERVED_DESCRIPTORS, limit // 4)
        self._router = router
        self._monitor = sockets.monitor(router, zmq.EVENT_ACCEPTED)
        self.fd = self._monitor.fileno()
        self.look()

    def look(self) -> None:
        """Check the newly accepted connections. Call it when `fd` is readable."""
        while sockets.readable(self._monitor):
            _, fd, endpoint = sockets.next_event(self._monitor)
            # A new descriptor gets the lowest free number, so its number says how many are in use.
            if fd >= self._most:
                log.warning(
                    "refused a client for lack of file descriptors; raise the hard limit (ulimit -Hn)"
                )
                hang_up(fd, endpoint)

    def attach(self, segment: SegmentRef) -> Segment | None:
        """Map a peer's shared memory, unless that would take reserved descriptors."""
        with suppress(OSError), socket.socket() as probe:
            if probe.fileno() < self._most:
                return shared_memory.attach(segment)
        return None

    def close(self) -> None:
        self._router.disable_monitor()
        self._monitor.close(0)
