"""A worker's shared memory for one broker: others' that it reads jobs from, and its own for results.

It maps only what the broker holds open. Its own is for the large outputs of a pipeline's nodes, which the
next nodes then read in place.
"""

from msgspec.structs import replace

from inferlane_schemas.errors import ProtocolError
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import STATE, SegmentRef, Share
from inferlane_schemas.wire.sizes import is_joinable, tensor_bytes
from inferlane_schemas.wire.worker import Answer, Job, Released
from inferlane_transport.arena import MIN_SLOT_BYTES, Arena
from inferlane_transport.segments import Attach, Create, Segment

# An unused segment is unmapped after this long, so that a departed client's memory is freed.
_IDLE_S = 2.0
# An arena begins with room for this many results like the first, and doubles when it is full, up to a limit.
# An earlier one lasts until its leases end. Sizes are powers of two, so those together are below the limit
# too.
_FIRST_RESULTS = 4
_MAX_ARENA_BYTES = 128 << 20


class Mappings:
    """The segments mapped for one broker, each with the time of its last use."""

    def __init__(self, attach: Attach) -> None:
        self._attach = attach
        self._mapped: dict[SegmentRef, tuple[Segment, float]] = {}

    def map(self, ref: SegmentRef, now: float) -> Segment | None:
        segment = self._mapped[ref][0] if ref in self._mapped else self._attach(ref)
        if segment:
            self._mapped[ref] = (segment, now)
        return segment

    def fill_in(self, job: Job, parts: Parts, now: float) -> Parts:
        """The job's parts, with views of shared memory in place of the empty ones."""
        for index, place in enumerate(job.places or ()):
            if place:
                segment = self.map(place.segment, now)
                if not (view := segment and segment.read(place.offset, tensor_bytes(job.tensors[index]))):
                    raise ProtocolError("a job's shared memory cannot be read")
                parts[index] = view
        return parts

    def unmap_idle(self, now: float) -> None:
        self._mapped = {ref: entry for ref, entry in self._mapped.items() if now - entry[1] < _IDLE_S}


class Lender:
    """Puts large outputs in an arena, and lends their slots to the broker. The rest use the socket."""

    def __init__(self, create: Create) -> None:
        self.arena = Arena(0, create)
        # The offer of a new arena, until it is sent. It must follow the answers that use the last one.
        self.offer: Share | None = None
        self._may_grow = True

    def lend(self, answer: Answer, parts: Parts) -> tuple[Answer, Parts]:
        """The answer and its parts as they are sent."""
        slots, offsets, rest, lacking = [], list[int | None]([None] * len(parts)), list(parts), 0
        for index, part in enumerate(parts):
            # A stream's state must outlive this worker, so it is never lent.
            may_stay = (spec := answer.tensors[index]).role != STATE and is_joinable((spec,))
            if MIN_SLOT_BYTES <= len(part) <= _MAX_ARENA_BYTES // 2 and may_stay:
                if slot := self.arena.accepted and self.arena.take(len(part)):
                    slot.view[:] = part
                    slots.append(slot)
                    offsets[index], rest[index] = slot.offset, b""
                else:
                    lacking += len(part)
        if slots:
            answer = replace(answer, offsets=offsets, lease=self.arena.lend(slots))
            for slot in slots:
                self.arena.give_back(slot)
        is_in_use = self.arena.accepted or not self.arena.size
        if lacking and is_in_use and self._may_grow and self.arena.size < _MAX_ARENA_BYTES:
            size = max(2 * self.arena.size, 1 << (_FIRST_RESULTS * lacking - 1).bit_length())
            larger = Arena(min(_MAX_ARENA_BYTES, size), self.arena.create)
            if offer := larger.offer():
                self.arena, self.offer = larger, offer
            else:
                self._may_grow = False
        return answer, rest

    def on_released(self, message: Released) -> None:
        if message.reusable:
            self.arena.on_released(message.lease)
        elif message.lease in self.arena.leases:
            self.arena = self.arena.renewed()
            self.offer = self.arena.offer()
