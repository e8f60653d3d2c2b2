"""Admission control: shares the broker's room, in requests and bytes, between streams.

Bytes are charged from a request's admission until its result has left the process: first for its inputs, then
for its expected result, and last for the real one.

Any stream's requests may take the first half of the room. Past that, each stream is held to an equal share of
the second half, so that a flooding producer is paused while a quiet one still gets in.

A stream's results may take a quarter of the free room, up to `modest_bytes`. They get more only from the
first half of the room. Results and small requests may also use `spare_bytes` beyond the limit, so that a full
broker can still finish what it holds, and still answers a quiet caller.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Protocol

_MAX_SPARE_BYTES = 64 << 20
# Bounds the work of one turn when many streams are paused.
_RESUMES_PER_TURN = 64


@dataclass(slots=True)
class Usage:
    requests: int = 0
    bytes: int = 0
    # `results` is part of `bytes`. Of results, `reserved` are only expected, and `unread` wait for a reader.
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
        self.modest_bytes = self.spare_bytes // 4
        self.total = Usage()
        self.draining = False
        # Paused streams in order of arrival, each with the requests and bytes that it needs room for.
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
            self.free_bytes > 0
            and applicant.usage.requests < self._max_stream_requests
            and applicant.is_awaited()
        )

    def is_overrun(self, stream: Usage, excused_bytes: int) -> bool:
        """Whether a stream is past its share even without `excused_bytes`, or at its limit of requests."""
        over_share = (stream.bytes - excused_bytes) * 2 * (self._busy_streams + 1) > self.max_bytes
        return over_share or stream.requests >= self._max_stream_requests

    def has_room(self, stream: Usage, requests: int, size: int) -> bool:
        total = self.total
        if not total.requests and total.bytes <= self.max_bytes // 2:
            return True
        if total.requests + requests > self.max_requests:
            return False
        if not stream.requests:
            return total.bytes + size <= self.max_bytes or size <= self.free_bytes // 4
        if total.bytes + size > self.max_bytes:
            return False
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

    @property
    def backlog_bytes(self) -> int:
        """The limit on unsent bytes for one reader. It falls as the broker fills, since many may stop."""
        return max(
            self.spare_bytes // 256, min(self.spare_bytes // 2, (self.free_bytes - self.max_bytes // 2) // 16)
        )

    def result_room(self, stream: Usage, behind: bool) -> int:
        """How many more bytes of results a stream may have. It gets few if its reader is `behind`."""
        free = self.free_bytes + stream.results
        room = min(free // 4, self.modest_bytes)
        return (room if behind else max(room, (free - self.max_bytes // 2) // 2)) - stream.results

    def can_spare(self, size: int, max_unread_bytes: int) -> bool:
        """Whether there is room for one result that a stream needs before it can give any room back.

        With nothing running and little unread, no room would ever come free, so the answer is then yes.
        """
        if size <= max(self.free_bytes // 4, self.free_bytes - self.spare_bytes):
            return True
        return not self.total.reserved and self.total.unread <= max_unread_bytes

    # Charging. Negative amounts give room back.

    def charge(self, stream: Usage, requests: int, size: int) -> None:
        total, before = self.total, stream.requests
        if requests and not (before and before + requests):
            self._busy_streams += -1 if before else 1
        stream.requests = before + requests
        stream.bytes += size
        total.requests += requests
        total.bytes += size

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
        """Charge for results that have left their stream but are still in this process."""
        self.charge_results(usage, size)
        self.mark_unread(usage, usage.results)

    def validate(self, streams: list[Usage], held_bytes: int) -> None:
        """`held_bytes` is what the broker's components really hold, by their own count."""
        total = self.total
        assert total.bytes == held_bytes, f"{total.bytes} admitted bytes, but {held_bytes} are held"
        assert total.requests == sum(stream.requests for stream in streams), "requests are miscounted"
        assert self._busy_streams == sum(bool(stream.requests) for stream in streams)
        assert 0 <= total.reserved <= total.results <= total.bytes and total.unread >= 0, total
