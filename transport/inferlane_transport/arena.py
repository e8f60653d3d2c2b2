"""A client's or worker's shared memory: slots for large tensors, on one connection.

A slot is held by its request, and by each lease under which it was sent. The broker ends a lease when nobody
can still read the slot, which may be long after the request has ended. If that can never be known, because
the connection broke or a worker was lost, the whole arena is left to its readers and a new one made.
"""

from __future__ import annotations

import weakref
from bisect import bisect
from collections import Counter
from itertools import count
from typing import NamedTuple

from inferlane_schemas.wire.common import Share
from inferlane_transport.segments import HEADER_BYTES, Create, Segment, unavailable

# Smaller tensors go faster in a run with their neighbours.
MIN_SLOT_BYTES = 128 << 10
_ALIGNMENT = 4096
# No two arenas use the same number, so that a late message about an old arena matches no lease.
_lease_numbers = count()
# An arena's pages are reserved at once, and a thousand clients would take 64 GB. So a process makes no
# further arena while it has this much. Tensors that find no slot go through the socket.
_PROCESS_BYTES = 1 << 30
# The size of each segment that this process has made, or is making.
_reserved: dict[object, int] = {}


class Slot(NamedTuple):
    arena: Arena
    offset: int
    view: memoryview


class Arena:
    """One segment, reserved when first needed, and the allocator of its slots."""

    def __init__(self, size: int = 0, create: Create = unavailable) -> None:
        self.size = size
        self.create = create
        # Whether the broker has mapped the segment.
        self.accepted = False
        self._segment: Segment | None = None
        self._tried = not size
        # Free stretches as (start, end), in order.
        self._free = [(HEADER_BYTES, HEADER_BYTES + size)]
        # How many hold each slot that is in use, by its offset.
        self._holders: dict[int, int] = {}
        self.leases: dict[int, list[Slot]] = {}

    def offer(self) -> Share | None:
        """Reserve the memory, the first time only, and return the message that offers it."""
        if self._tried:
            return None
        # Counted first, since other threads' clients go on while the pages are being reserved.
        _reserved[key := object()] = self.size
        try:
            if sum(_reserved.values()) - self.size < _PROCESS_BYTES:
                self._tried, self._segment = True, self.create(self.size)
        finally:
            if self._segment:
                weakref.finalize(self._segment, _reserved.pop, key)
            else:
                del _reserved[key]
        return Share(self._segment.ref) if self._segment else None

    def on_reply(self, accepted: bool) -> None:
        self.accepted = accepted and self._segment is not None
        if not accepted:
            self._segment = None

    def release(self) -> None:
        """Give out no more slots. The memory is freed with the last slot."""
        self._segment, self._tried = None, True

    def renewed(self) -> Arena:
        """An arena to take this one's place, which is left to its readers."""
        self.release()
        return Arena(self.size, self.create)

    def take(self, size: int) -> Slot | None:
        """The lowest slot that fits, as that is likeliest to be in the cache. Needs no reply to the offer."""
        if not self._segment:
            return None
        for index, (start, end) in enumerate(self._free):
            if (stop := start + _rounded(size)) <= end:
                self._free[index : index + 1] = [(stop, end)] if stop < end else []
                self._holders[start] = 1
                return Slot(self, start, self._segment.view[start : start + size])
        return None

    def lend(self, slots: list[Slot]) -> int:
        """Hold the slots for the broker, and return the number of the lease."""
        for slot in slots:
            self._holders[slot.offset] += 1
        self.leases[lease := next(_lease_numbers)] = list(slots)
        return lease

    def on_released(self, lease: int) -> None:
        for slot in self.leases.pop(lease, ()):
            self.give_back(slot)

    def give_back(self, slot: Slot) -> None:
        self._holders[slot.offset] -= 1
        if self._holders[slot.offset]:
            return
        del self._holders[slot.offset]
        start, end = slot.offset, slot.offset + _rounded(len(slot.view))
        first = last = bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]

    def validate(self, kept: list[Slot]) -> None:
        """`kept` are the slots that requests hold."""
        slots = [*kept, *(slot for slots in self.leases.values() for slot in slots)]
        assert Counter(slot.offset for slot in slots) == self._holders, "a slot's holders are miscounted"
        used = sum({slot.offset: _rounded(len(slot.view)) for slot in slots}.values())
        assert used + sum(end - start for start, end in self._free) == self.size, "shared memory has leaked"


def _rounded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
