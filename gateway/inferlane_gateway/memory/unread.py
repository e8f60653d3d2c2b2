"""Decides where each unread answer is kept: the newest in memory, and the others in the spool.

Nobody can tell that a caller has stopped reading before its answer exists, nor how large some answers will
be. So answers leave memory when there are too many, and the gateway's memory depends on neither.
"""

import time
from collections.abc import Callable, Sequence

from inferlane_gateway import log
from inferlane_gateway.memory.spool import Bytes, Spool, StoredResponse

# A reader may stop for this long, as a lossless subscriber may, before it loses anything to those who wait.
READER_TIMEOUT_S = 300.0


class UnreadResponses:
    def __init__(self, spool: Spool) -> None:
        self.memory_bytes = 0
        self._spool = spool
        # Both are oldest first. Each body has the time at which it came, and what to call if it is dropped.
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
        """Move bodies to the spool until memory holds what is wanted, or else drop to what is allowed."""
        while not self._spill(wanted_bytes, allowed_bytes):
            # A single answer may be larger than the room and the spool, and is then served from memory.
            if self.memory_bytes - max(body.size for body in self._in_memory) <= allowed_bytes:
                return
            self._drop(next(iter(self._bodies)), "there is no space left for unread answers")

    def _spill(self, wanted_bytes: int, allowed_bytes: int) -> bool:
        """False if memory still holds more than is allowed. The newest body stays there if it may."""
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
        """Drop the oldest body, if its reader has had all the time that it is due."""
        for body, (added, _) in self._bodies.items():
            if stale := now - added >= READER_TIMEOUT_S:
                self._drop(
                    body, f"it was unread for {READER_TIMEOUT_S:g} s, and other callers wait for its room"
                )
            return stale
        return False

    def _drop(self, body: StoredResponse, why: str) -> None:
        log.warning("dropped an answer of %d bytes: %s", body.size, why)
        _, on_drop = self._bodies[body]
        self.remove(body)
        on_drop()
