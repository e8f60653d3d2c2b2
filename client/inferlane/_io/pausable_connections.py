"""A link that can leave outcomes with the broker until its owner is ready to take them.

Credit is given for each stream, so a client with thousands of streams could be sent a large outcome on every
one of them at once. ZeroMQ's own thread would read them all, however busy the event loop is.
"""

from weakref import WeakSet

from inferlane._io.connections import Connections
from inferlane_transport import sockets
from inferlane_transport.dialing import BrokerSocket


class PausableConnections(Connections):
    # The connections that have been narrowed, once that has been asked for.
    _narrowed: WeakSet[BrokerSocket] | None = None

    def narrow(self) -> None:
        """From now on, ZeroMQ queues one message from each broker. The rest wait in that broker."""
        if self._narrowed is None:
            self._narrowed = WeakSet()

    def pump(self, check: bool = False) -> None:
        if (narrowed := self._narrowed) is not None:
            for line in self._lines.values():
                # ZeroMQ's thread learns how much has been read only when a message is read. With the limit
                # lowered on an empty queue, it would take the queue for full, and never add to it again.
                if (each := line.dialer.current) and each not in narrowed and sockets.readable(each.socket):
                    each.socket.rcvhwm = 1
                    narrowed.add(each)
        super().pump(check)
