"""Shared memory for processes that are all one."""

from inferlane_schemas.wire.common import SegmentRef
from inferlane_transport.shared_memory import HEADER_BYTES, Segment


class FakeSegment(Segment):
    def __init__(self, ref, view):
        self.ref, self.view = ref, view


class Memory:
    def __init__(self):
        self._made = []

    def create(self, size):
        self._made.append(memoryview(bytearray(HEADER_BYTES + size)))
        return FakeSegment(SegmentRef(1, len(self._made) - 1, ""), self._made[-1])

    def attach(self, ref):
        return FakeSegment(ref, self._made[ref.fd].toreadonly())
