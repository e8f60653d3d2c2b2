"""Chooses when the broker looks for cyclic garbage among its long-lived objects.

Python does that whenever their number has grown by a quarter, which is just when a long queue or a large
fan-out makes it slow: half a second for a million objects. So the broker waits for a moment when it has few.
"""

import gc
import sys

_EVERY_S = 10.0
# More than a few hundred requests in flight take, so that those are not searched at every turn.
_YOUNG_OBJECTS = 4000
# About 20 ms of collecting.
_FEW_MORE_BLOCKS = 200_000
# A broker that is never that small must still collect.
_AT_LEAST_EVERY_S = 600.0


class GarbageCollector:
    def __init__(self) -> None:
        # Modules and classes never become garbage.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS, gc.get_threshold()[1], 1 << 30)
        self._blocks_at_start = sys.getallocatedblocks()
        self._try_at = self._overdue_at = 0.0

    def on_time(self, now: float) -> None:
        if now >= self._try_at:
            self._try_at = now + _EVERY_S
            if now >= self._overdue_at or sys.getallocatedblocks() < self._blocks_at_start + _FEW_MORE_BLOCKS:
                self._overdue_at = now + _AT_LEAST_EVERY_S
                gc.collect()
