"""The limit on what the gateway holds for its callers."""

import asyncio
from types import TracebackType
from typing import Any, Self

from inferlane import InferenceError
from inferlane_schemas.errors import OVERLOADED, TOO_LARGE, UNAVAILABLE

# What a request costs beyond its bytes, so that the one limit bounds their number too.
_OVERHEAD_BYTES = 16 << 10


class Room:
    def __init__(self, request_bytes: int, total_bytes: int) -> None:
        self.request_bytes = request_bytes
        self.used = 0
        self.closing = False
        self._total_bytes = max(total_bytes, request_bytes + _OVERHEAD_BYTES)

    def check_size(self, size: int, what: str = "the request") -> None:
        if size > self.request_bytes:
            raise InferenceError(
                TOO_LARGE,
                f"{what} has more than {self.request_bytes} bytes; send fewer rows at a time, "
                "or raise max_request_mb under [gateway]",
            )

    def fits(self, size: int) -> bool:
        return self.used + size + _OVERHEAD_BYTES <= self._total_bytes

    def claim(self, size: int = 0) -> "Claim":
        if self.closing:
            raise InferenceError(UNAVAILABLE, "the gateway is stopping")
        claim = Claim(self)
        claim.grow(size + _OVERHEAD_BYTES)
        return claim

    def take(self, size: int) -> None:
        if self.used + size > self._total_bytes:
            raise InferenceError(
                OVERLOADED,
                f"the gateway holds {self.used} bytes of requests; send later, "
                "or raise max_pending_mb under [gateway]",
            )
        self.used += size


class Claim:
    """One request's share of the room."""

    __slots__ = ("_room", "_size", "_work")

    def __init__(self, room: Room) -> None:
        self._room = room
        self._size = 0
        self._work: asyncio.Future[Any] | None = None

    def grow(self, size: int) -> None:
        self._room.take(size)
        self._size += size

    def shrink(self) -> None:
        """For a request whose bytes are gone, and whose outcome is still to come."""
        freed = max(0, self._size - _OVERHEAD_BYTES)
        self._room.used -= freed
        self._size -= freed

    def keep_for(self, work: asyncio.Future[Any]) -> None:
        """For a request that goes on when its caller has gone: `release` waits for it."""
        self._work = work

    def release(self, *_: object) -> None:
        if work := self._work:
            if not work.done():
                work.add_done_callback(self.release)
                return
            # Marks it as seen, or asyncio would log it.
            work.exception()
        self._room.used -= self._size
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.release()
