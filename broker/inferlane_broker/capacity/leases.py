"""The broker's hold on the shared memory of one request, or of one node's result.

A request can end, by its deadline or a cancellation, while a worker still reads its tensors. So the outcome
does not free the memory. Each task and each job that points into the memory holds the lease, and the client
or worker that owns it is told when the last of them lets go.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inferlane_schemas.errors import INVALID_INPUT, InferenceError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Signature
from inferlane_schemas.wire.sizes import ITEM_BYTES, is_joinable, tensor_bytes
from inferlane_schemas.wire.worker import Place
from inferlane_transport.segments import Segment


class Lease:
    def __init__(self, segment: Segment | None, on_end: Callable[[bool], None]) -> None:
        """The creator is the first holder. `on_end` is told whether the memory may be used again."""
        self.segment = segment
        self.holders = 1
        self._on_end = on_end
        self._reusable = True

    def hold(self) -> None:
        self.holders += 1

    def let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._on_end(self._reusable)

    def forfeit(self) -> None:
        """Let go for a lost worker, which may be alive and read the memory at any later time."""
        self._reusable = False
        self.let_go()


class Leased(NamedTuple):
    """A tensor that lies at `offset` in a lease's segment."""

    lease: Lease
    offset: int

    @property
    def place(self) -> Place | None:
        return Place(self.lease.segment.ref, self.offset) if self.lease.segment else None


# For each part of a task or result: where it lies, if that is in shared memory.
Places = Sequence[Leased | None]


def leased_at(lease: Lease, offsets: Sequence[int | None]) -> Places:
    return [None if offset is None else Leased(lease, offset) for offset in offsets]


def hold_all(places: Places) -> list[Lease]:
    """Hold each lease among the places once, and return those."""
    leases: dict[Lease, None] = {}
    for place in places:
        if place and place.lease not in leases:
            leases[place.lease] = None
            place.lease.hold()
    return list(leases)


def read_shared(tensors: Signature, offsets: Sequence[int | None], parts: Parts, segment: Segment) -> None:
    """Put views of the segment in place of the parts that lie there. Raises InferenceError."""
    for index, (spec, offset) in enumerate(zip(tensors, offsets, strict=True)):
        if offset is not None:
            size = tensor_bytes(spec) if spec.dtype in ITEM_BYTES and is_joinable((spec,)) else 0
            if not (size > 0 and (view := segment.read(offset, size))):
                raise InferenceError(
                    INVALID_INPUT, f"tensor {quoted(spec.name)} cannot lie at offset {offset}"
                )
            parts[index] = view
