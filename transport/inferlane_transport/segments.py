"""Shared memory as the broker, worker and client classes that do no I/O see it.

Their I/O loops pass in `create` and `attach` from `shared_memory`. The simulation passes its own.
"""

from collections.abc import Callable

from inferlane_schemas.wire.common import SegmentRef

# A segment opens with the digest of its secret. Payloads start after that, on a page of their own.
HEADER_BYTES = 4096


class Segment:
    """A mapped block of shared memory, and the reference by which another process can map it."""

    def __init__(self, ref: SegmentRef, view: memoryview) -> None:
        self.ref = ref
        self.view = view

    def read(self, offset: int, size: int) -> memoryview | None:
        """None if these bytes are not all among the payloads."""
        return self.view[offset : offset + size] if HEADER_BYTES <= offset <= len(self.view) - size else None


Create = Callable[[int], Segment | None]
Attach = Callable[[SegmentRef], Segment | None]


def unavailable(_: object) -> None:
    """The `Create` and `Attach` to use where there is no shared memory."""
