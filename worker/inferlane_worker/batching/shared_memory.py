"""The shared memory that a worker reads jobs from. It maps only what a broker holds open."""

from inferlane_schemas.errors import ProtocolError
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import SegmentRef
from inferlane_schemas.wire.sizes import tensor_bytes
from inferlane_schemas.wire.worker import Job
from inferlane_transport.segments import Attach, Segment

# An unused segment is unmapped after this long, so that a departed client's memory is freed.
_IDLE_S = 2.0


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
        if not (job.segment and job.offsets):
            return parts
        segment = self.map(job.segment, now)
        for index, offset in enumerate(job.offsets):
            if offset is not None:
                if not (view := segment and segment.read(offset, tensor_bytes(job.tensors[index]))):
                    raise ProtocolError("a job's shared memory cannot be read")
                parts[index] = view
        return parts

    def unmap_idle(self, now: float) -> None:
        self._mapped = {ref: entry for ref, entry in self._mapped.items() if now - entry[1] < _IDLE_S}
