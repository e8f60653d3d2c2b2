"""How many bytes of outcomes the broker may still send on one stream.

The credit is topped up as the caller reads. So the outcomes in ZeroMQ and in the client stay within one
limit together, and the broker stops serving a stream that nobody reads.
"""

MAX_UNREAD_BYTES = 512 << 20


class OutcomeCredit:
    def __init__(self) -> None:
        self._bytes = 0

    def start(self, unread_bytes: int) -> int:
        """The credit for a new connection."""
        self._bytes = max(0, MAX_UNREAD_BYTES - unread_bytes)
        return self._bytes

    def spend(self, size: int) -> None:
        self._bytes -= size

    def top_up(self, unread_bytes: int) -> int:
        """The credit to add: 0 unless the amount is worth a message, or the broker has no credit left."""
        if self._bytes >= MAX_UNREAD_BYTES // 2:
            return 0
        more = MAX_UNREAD_BYTES - self._bytes - unread_bytes
        if more < MAX_UNREAD_BYTES // 16 and not self._bytes <= 0 < self._bytes + more:
            return 0
        self._bytes += more
        return more


class Deferred:
    """The bytes of results that wait for the thread which completes futures. Each count has one writer."""

    def __init__(self) -> None:
        self._added = self._taken = 0

    @property
    def bytes(self) -> int:
        return self._added - self._taken

    def add(self, size: int) -> None:
        self._added += size

    def take(self, size: int) -> None:
        self._taken += size
