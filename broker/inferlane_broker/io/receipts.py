"""Finds out when ZeroMQ has written a message out, or has given up on it.

A part that is sent without a copy keeps its buffer alive for as long as ZeroMQ holds it. So the last part
of a message is sent through a memoryview of its own, and the receipt returns when that view is freed.
"""

import weakref
from collections import deque
from typing import cast

import zmq

from inferlane_schemas.wire.codec import Buffer
from inferlane_transport.polling import Wakeup


class Receipts:
    def __init__(self) -> None:
        # Pairs of peer and receipt. pyzmq's thread appends one, and then sets `wakeup`.
        self.returned: deque[tuple[bytes, int]] = deque()
        self.wakeup = Wakeup()

    def attach(self, last_part: Buffer, peer: bytes, receipt: int) -> Buffer:
        """What to send in place of a message's last part."""
        view = memoryview(last_part)
        weakref.finalize(view, self._on_freed, peer, receipt).atexit = False
        return cast(Buffer, zmq.Frame(view, copy=False))

    def _on_freed(self, peer: bytes, receipt: int) -> None:
        self.returned.append((peer, receipt))
        self.wakeup.set()
