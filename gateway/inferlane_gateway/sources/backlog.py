"""The packets that wait for the decoder. When it falls behind, it skips ahead to a key frame."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

P = TypeVar("P")

# Skipping to a key frame that has just come leaves no gap, so a short lag is reason enough.
_SKIP_TO_KEY_S = 0.1
# At this lag or size, the waiting packets are dropped, and so are all others until the next key frame.
_MAX_LAG_S = 0.5
_MAX_BYTES = 32 << 20


class Waiting(NamedTuple, Generic[P]):
    packet: P
    size: int
    read_at: float
    # How many packets were dropped just before this one.
    skipped: int


class Backlog(Generic[P]):
    def __init__(self) -> None:
        self._waiting: deque[Waiting[P]] = deque()
        self._bytes = 0
        self._skipped = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, packet: P, size: int, is_key: bool, now: float) -> None:
        lag_s = now - self._waiting[0].read_at if self._waiting else 0.0
        if lag_s > (_SKIP_TO_KEY_S if is_key else _MAX_LAG_S) or self._bytes > _MAX_BYTES:
            self._skipped = sum(1 + each.skipped for each in self._waiting)
            self._waiting.clear()
            self._bytes = 0
        if self._skipped and not is_key:
            self._skipped += 1
            return
        self._waiting.append(Waiting(packet, size, now, self._skipped))
        self._bytes, self._skipped = self._bytes + size, 0

    def take(self) -> Waiting[P]:
        oldest = self._waiting.popleft()
        self._bytes -= oldest.size
        return oldest
