"""How many bytes of outcomes the broker may still send on one stream.

It is topped up as the caller reads. So what waits in ZeroMQ and what waits for the caller stay within one
limit together, and the broker stops running a stream that nobody reads.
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
        """What the caller has made room for, if that is worth a message or the broker has none left."""
        if self._bytes >= MAX_UNREAD_BYTES // 2:
            return 0
        more = MAX_UNREAD_BYTES - self._bytes - unread_bytes
        if more < MAX_UNREAD_BYTES // 16 and not self._bytes <= 0 < self._bytes + more:
            return 0
        self._bytes += more
        return more


def is_too_much(unread_bytes: int) -> bool:
    return unread_bytes >= MAX_UNREAD_BYTES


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
