"""Whether the broker has room for a run.

Half of the room goes to whoever comes. Past that, a stream is held to an equal share of the other half, so
that a flooding producer stops while a quiet one still gets in.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Usage:
    requests: int = 0
    bytes: int = 0


class Admission:
    def __init__(self, max_requests: int, max_bytes: int, max_stream_requests: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self._max_stream_requests = max_stream_requests
        self.total = Usage()
        self._busy_streams = 0

    def has_room(self, stream: Usage, requests: int, size: int) -> bool:
        total = self.total
        if not total.requests:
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

    def charge(self, stream: Usage, requests: int, size: int) -> None:
        """Add to what a stream holds; negative amounts give room back."""
        self._busy_streams += bool(stream.requests + requests) - bool(stream.requests)
        stream.requests += requests
        stream.bytes += size
        self.total.requests += requests
        self.total.bytes += size
