"""Shared memory for processes that are all one."""

from inferlane_schemas.wire.common import SegmentRef
from inferlane_transport.segments import HEADER_BYTES, Segment


class Memory:
    def __init__(self):
        self._made = []

    def create(self, size):
        self._made.append(memoryview(bytearray(HEADER_BYTES + size)))
        return Segment(SegmentRef(1, len(self._made) - 1, ""), self._made[-1])

    def attach(self, ref):
        return Segment(ref, self._made[ref.fd].toreadonly())
