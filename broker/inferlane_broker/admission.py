"""The broker's room, and who gets it.

Bytes are charged from a request's admission until its result has left the process: first for its inputs, then
for the result that it is expected to give, and last for the real one.

For requests, half of the room goes to whoever comes. Past that, a stream is held to an equal share of the
other half, so that a flooding producer stops while a quiet one still gets in.

For results, a stream may take a quarter of what is free. Results also have a little room beyond the limit, so
that a broker that is full of requests can still run them.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Protocol

_MAX_SPARE_BYTES = 64 << 20
_RESUMES_PER_TURN = 64


@dataclass(slots=True)
class Usage:
    requests: int = 0
    bytes: int = 0
    # Of `bytes`: those of results, real or expected; and of these, the expected ones and the unread ones.
    results: int = 0
    reserved: int = 0
    unread: int = 0


class Applicant(Protocol):
    """A stream that was paused for lack of room."""

    usage: Usage

    def is_awaited(self) -> bool: ...

    def resume(self) -> None: ...


class Admission:
    def __init__(self, max_requests: int, max_bytes: int, max_stream_requests: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.spare_bytes = min(_MAX_SPARE_BYTES, max_bytes // 8)
        self.total = Usage()
        self.draining = False
        # In order of arrival, each with the requests and bytes that it wants room for.
        self.paused: dict[Applicant, tuple[int, int]] = {}
        self._max_stream_requests = max_stream_requests
        self._busy_streams = 0

    # Requests

    def admits(self, applicant: Applicant, requests: int, size: int) -> bool:
        if self.draining:
            return False
        if self.has_room(applicant.usage, requests, size):
            return True
        # Requests in a window or a join give their room back only when more come, so those must get in.
        return (
            (self.free_bytes > 0 or not (self.total.requests or self.total.unread))
            and applicant.usage.requests < self._max_stream_requests
            and applicant.is_awaited()
        )

    def is_overrun(self, stream: Usage) -> bool:
        """Whether a stream has all the room that it can ever get."""
        return stream.requests >= self._max_stream_requests or stream.bytes > self.max_bytes // 2

    def has_room(self, stream: Usage, requests: int, size: int) -> bool:
        total = self.total
        if not total.requests and total.bytes <= self.max_bytes // 2:
            return True
        if total.requests + requests > self.max_requests or total.bytes + size > self.max_bytes:
            return False
        if not stream.requests:
            return True
        shares = 2 * (self._busy_streams + 1)
        return (
            stream.requests + requests <= self._max_stream_requests
            and (
                2 * (total.requests + requests) <= self.max_requests
                or (stream.requests + requests) * shares <= self.max_requests
            )
            and (
                2 * (total.bytes + size) <= self.max_bytes or (stream.bytes + size) * shares <= self.max_bytes
            )
        )

    def pause(self, applicant: Applicant, requests: int, size: int) -> None:
        self.paused[applicant] = (requests, size)

    def forget(self, applicant: Applicant) -> None:
        self.paused.pop(applicant, None)

    def resume_paused(self) -> None:
        promised_requests = promised_bytes = 0
        for applicant, (requests, size) in list(islice(self.paused.items(), _RESUMES_PER_TURN)):
            del self.paused[applicant]
            if self.admits(applicant, requests + promised_requests, size + promised_bytes):
                promised_requests += requests
                promised_bytes += size
                applicant.resume()
            else:
                self.paused[applicant] = (requests, size)

    def drain(self) -> None:
        self.draining = True

    # Results

    @property
    def free_bytes(self) -> int:
        return self.max_bytes + self.spare_bytes - self.total.bytes

    def result_room(self, stream: Usage, behind: bool) -> int:
        """The bytes of further results that a stream may have. One whose reader is behind gets few."""
        room = (self.free_bytes + stream.results) // 4 - stream.results
        return min(room, self.spare_bytes // 4 - stream.results) if behind else room

    def can_spare(self, size: int) -> bool:
        """Whether there is room for one result that a stream needs before it can give any room back.

        With nothing running and little unread, no room would ever come free, so the answer is then yes.
        """
        total = self.total
        return size <= self.free_bytes or (not total.reserved and total.unread <= self.spare_bytes)

    # Accounts. Negative amounts give room back.

    def charge(self, stream: Usage, requests: int, size: int) -> None:
        self._busy_streams += bool(stream.requests + requests) - bool(stream.requests)
        stream.requests += requests
        stream.bytes += size
        self.total.requests += requests
        self.total.bytes += size

    def charge_results(self, stream: Usage, size: int) -> None:
        total = self.total
        stream.bytes += size
        stream.results += size
        total.bytes += size
        total.results += size

    def reserve(self, stream: Usage, size: int) -> None:
        self.charge_results(stream, size)
        stream.reserved += size
        self.total.reserved += size

    def mark_unread(self, stream: Usage, size: int) -> None:
        """Say how many of the results that are charged to a stream wait only for their reader."""
        self.total.unread += size - stream.unread
        stream.unread = size

    def charge_unread(self, usage: Usage, size: int) -> None:
        """For results that no stream holds any more, and that are still in this process."""
        self.charge_results(usage, size)
        self.mark_unread(usage, usage.results)

    def validate(self, streams: list[Usage], held_bytes: int) -> None:
        """`held_bytes` is what the broker's parts really hold, as each has counted it."""
        total = self.total
        assert total.bytes == held_bytes, f"{total.bytes} admitted bytes, but {held_bytes} are held"
        assert total.requests == sum(stream.requests for stream in streams), "admitted requests are astray"
        assert self._busy_streams == sum(bool(stream.requests) for stream in streams)
        assert 0 <= total.reserved <= total.results <= total.bytes and total.unread >= 0, total
