"""The requests that are sent and not yet shown, with the frames that `--draw` still needs."""

import threading
from collections import deque
from typing import NamedTuple

from inferlane_schemas.arrays.frame import Frame, parts

MAX_REQUESTS = 256
# About 40 frames of 1080p or 10 of 4K, which keeps a worker's batches full.
MAX_BYTES = 128 << 20


class Kept(NamedTuple):
    frame: Frame
    time_s: float


class Sent(NamedTuple):
    """What is needed of a request once its result is there."""

    kept: Kept | None
    # It is one frame, or one row of a file.
    single: bool = False
    ends_segment: bool = False


class Pending:
    """Backpressure for the sending thread. Results come in order, so the oldest entry is the next one's."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Sent, int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def add(self, sent: Sent) -> None:
        """Wait for room. A frame that is larger than the limit goes alone."""
        size = sum(plane.nbytes for plane in parts(sent.kept.frame)[0].planes) if sent.kept else 0
        with self._changed:
            while self._entries and (len(self._entries) >= MAX_REQUESTS or self._bytes + size > MAX_BYTES):
                self._changed.wait()
            self._entries.append((sent, size))
            self._bytes += size

    def take(self) -> Sent:
        with self._changed:
            sent, size = self._entries.popleft()
            self._bytes -= size
            self._changed.notify()
        return sent
