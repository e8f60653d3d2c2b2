"""Decides where each unread response is stored: the newest in memory, and the others in the spool.

The gateway cannot know in advance which callers will stop reading, nor how large some results will be.
Moving responses to disk once they take too much memory keeps the gateway within its budget either way.
"""

import time
from collections.abc import Callable, Sequence

from inferlane_gateway import log
from inferlane_gateway.memory.spool import Bytes, Spool, StoredResponse

# A reader may pause this long, as a lossless consumer may, before it loses responses to waiting callers.
READER_TIMEOUT_S = 300.0


class UnreadResponses:
    """Every stored response, and how many of their bytes are in memory."""

    def __init__(self, spool: Spool) -> None:
        self.memory_bytes = 0
        self._spool = spool
        # Both are oldest first. The values are when a response was added, and what to call if it is dropped.
        self._bodies: dict[StoredResponse, tuple[float, Callable[[], None]]] = {}
        self._in_memory: dict[StoredResponse, None] = {}

    def add(self, parts: Sequence[Bytes], on_drop: Callable[[], None]) -> StoredResponse:
        body = StoredResponse(parts, self._spool)
        self._bodies[body], self._in_memory[body] = (time.monotonic(), on_drop), None
        self.memory_bytes += body.size
        return body

    def remove(self, body: StoredResponse) -> None:
        self._bodies.pop(body, None)
        self._left_memory(body)
        body.discard()

    def _left_memory(self, body: StoredResponse) -> None:
        if body in self._in_memory:
            del self._in_memory[body]
            self.memory_bytes -= body.size

    def shrink(self, wanted_bytes: int, allowed_bytes: int) -> None:
        """Spool responses until memory holds `wanted_bytes`. Failing that, drop down to `allowed_bytes`."""
        while not self._spill(wanted_bytes, allowed_bytes):
            # One response may be larger than both the budget and the spool. It is served from memory.
            if self.memory_bytes - max(body.size for body in self._in_memory) <= allowed_bytes:
                return
            self._drop(next(iter(self._bodies)), "there is no space left for unread responses")

    def _spill(self, wanted_bytes: int, allowed_bytes: int) -> bool:
        """False if memory still holds too much. The newest response moves only if the limit requires it."""
        if self.memory_bytes > wanted_bytes and self._spool.capacity:
            *older, newest = self._in_memory
            for body in older:
                if self.memory_bytes <= wanted_bytes:
                    break
                if body.move_to_spool():
                    self._left_memory(body)
            if self.memory_bytes > allowed_bytes and newest.move_to_spool():
                self._left_memory(newest)
        return self.memory_bytes <= allowed_bytes

    def drop_stale(self, now: float) -> bool:
        """Drop the oldest response if its reader has timed out, and say whether it had."""
        for body, (added, _) in self._bodies.items():
            if stale := now - added >= READER_TIMEOUT_S:
                self._drop(body, f"it was unread for {READER_TIMEOUT_S:g} s, and other callers need its room")
            return stale
        return False

    def _drop(self, body: StoredResponse, why: str) -> None:
        log.warning("dropped a response of %d bytes: %s", body.size, why)
        _, on_drop = self._bodies[body]
        self.remove(body)
        on_drop()
