"""A link that can leave outcomes with the broker until its owner is ready to take them.

Credit is given for each stream, so a client with thousands of streams could be sent a large outcome on every
one of them at once. ZeroMQ's own thread would read them all, however busy the event loop is.
"""

from inferlane.link import Link


class NarrowLink(Link):
    _is_narrow = False

    def narrow(self) -> None:
        """From now on, ZeroMQ queues one message from each broker. The rest wait in that broker."""
        if not self._is_narrow:
            self._is_narrow = True
            self._changed()

    def _changed(self) -> None:
        super()._changed()
        for line in self._lines.values() if self._is_narrow else ():
            if line.dialer:
                line.dialer.socket.rcvhwm = 1
