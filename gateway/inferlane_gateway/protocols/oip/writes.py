"""Decides when a large response is handed to gRPC, which keeps it in memory until its caller has read it.

A write is waiting, then running, then ended; a running write is stuck after `_STUCK_S`. Writes start in order
while they fit the ordinary share of the budget, and their caller's share.

When stuck writes fill the ordinary share, most waiting callers have stopped reading too, and only a write
shows which. So a reserve is kept for probes. A probe goes to the most recently active caller, if it was
active after the last stuck write began. The next probe starts when that one ends or is stuck. If stuck writes
fill the reserve too, the connection of the oldest is closed. Running writes never exceed the ordinary share
and the reserve together, not counting the largest write.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from inferlane_gateway.memory.budget import CallerUsage
from inferlane_gateway.memory.unread import READER_TIMEOUT_S

# Shares of the budget. The first two leave out the largest write, so that a write of any size can start.
_ORDINARY = 3 / 16
_WITH_RESERVE = 3 / 8
_CALLER = 1 / 16
# A write is stuck after the first of these times. After the second, its connection may be closed.
_STUCK_S = 1.0
_HANG_UP_S = 30.0
_POLL_S = 0.25


@dataclass(slots=True, eq=False)
class Write:
    caller: CallerUsage
    cost: int
    # When the caller sent this request, or last read an earlier response.
    last_active: float
    start: Callable[[], object]
    hang_up: Callable[[], None]
    began: float = math.inf


class WriteScheduler:
    """The waiting and running writes. It does no I/O and reads no clock."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        # Both are oldest first.
        self.waiting: dict[Write, None] = {}
        self._running: dict[Write, None] = {}
        self._bytes = 0
        self._caller_bytes: dict[CallerUsage, int] = {}
        self._probe: Write | None = None

    def add(self, write: Write, now: float) -> None:
        if not self.waiting and self._caller_has_room(write) and self._fits(write, _ORDINARY, 0):
            self._begin(write, now)
        else:
            self.waiting[write] = None

    def end(self, write: Write) -> None:
        self.waiting.pop(write, None)
        if write is self._probe:
            self._probe = None
        if write in self._running:
            del self._running[write]
            self._bytes -= write.cost
            if left := self._caller_bytes.pop(write.caller) - write.cost:
                self._caller_bytes[write.caller] = left

    def review(self, now: float) -> None:
        largest = max((write.cost for write in self._running), default=0)
        for write in list(self.waiting):
            if self._caller_has_room(write) and self._fits(write, _ORDINARY, largest):
                self._begin(write, now)
                largest = max(largest, write.cost)
        if self._probe and now - self._probe.began < _STUCK_S:
            return
        stuck = [write for write in self._running if now - write.began >= _STUCK_S]
        if not (stuck and (candidate := self._likeliest_reader(stuck[-1].began, now))):
            return
        if self._fits(candidate, _WITH_RESERVE, largest):
            self._probe = candidate
            self._begin(candidate, now)
        elif now - stuck[0].began >= _HANG_UP_S:
            stuck[0].hang_up()

    def _likeliest_reader(self, since: float, now: float) -> Write | None:
        """The write to probe with. Inactive callers qualify after a timeout, so that none waits for ever."""
        waiting = filter(self._caller_has_room, self.waiting)
        candidates = (w for w in waiting if w.last_active > since or now - w.last_active >= READER_TIMEOUT_S)
        return max(candidates, key=lambda write: write.last_active, default=None)

    def _caller_has_room(self, write: Write) -> bool:
        held = self._caller_bytes.get(write.caller, 0)
        return not held or held + write.cost <= self._budget_bytes * _CALLER

    def _fits(self, write: Write, share: float, largest: int) -> bool:
        return self._bytes + write.cost - max(largest, write.cost) <= self._budget_bytes * share

    def _begin(self, write: Write, now: float) -> None:
        self.waiting.pop(write, None)
        self._running[write], write.began = None, now
        self._bytes += write.cost
        self._caller_bytes[write.caller] = self._caller_bytes.get(write.caller, 0) + write.cost
        write.start()


class Writer:
    """Runs `WriteScheduler` on the event loop."""

    def __init__(self, budget_bytes: int) -> None:
        self._writes = WriteScheduler(budget_bytes)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, write: Write) -> None:
        self._writes.add(write, self._loop.time())
        self._review_in(0)

    def end(self, write: Write) -> None:
        self._writes.end(write)
        self._review_in(0)

    def _review_in(self, delay_s: float) -> None:
        if self._writes.waiting:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(delay_s, self._review)

    def _review(self) -> None:
        self._writes.review(self._loop.time())
        self._review_in(_POLL_S)
