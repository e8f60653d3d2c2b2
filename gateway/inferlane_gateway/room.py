"""The accounts of what the gateway holds for its callers, in every protocol.

A request has one claim, from its admission until its answer has left the process. The claim covers the
request's own bytes first, then also the result that is expected, and at last only the result that came.

A request that does not fit is refused. A result that does not fit makes its request wait, unsent. Neither
kind may fill the room alone, so admitted requests can always run and stopped readers leave room for others.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from enum import Enum, auto
from types import TracebackType
from typing import Any, Self
from weakref import WeakValueDictionary

from inferlane import InferenceError
from inferlane_schemas.errors import OVERLOADED, TOO_LARGE, UNAVAILABLE

# What a request costs beyond its bytes, so that the one limit bounds their number too.
# It includes a result that costs no more than this, so such a request never waits for room.
OVERHEAD_BYTES = 16 << 10

# Shares of the room. The first is for all requests together, and also for all results together.
_EITHER_KIND = 3 / 4
_CALLER_REQUESTS = 3 / 8
_MODEL_RESULTS = 1 / 2
# For all callers on one connection, as gRPC has them.
_CONNECTION_REQUESTS = 1 / 2
_CONNECTION_RESULTS = 3 / 8
# A result that costs more than a caller's share is called large, and has rules of its own.
_CALLER_RESULTS = 1 / 4
# Once results take this much, only callers that hold none get more.
_FURTHER_RESULTS = 3 / 8
_LARGE_RESULTS = 7 / 8
# In a small room, two large results may be held within this many bytes, so that one reader cannot stop all.
_TWO_LARGE_BYTES = 96 << 20


class Fit(Enum):
    YES = auto()
    CALLER_FULL = auto()
    ROOM_FULL = auto()


class Caller:
    """The account of a connection, or of one caller among several on a `connection`."""

    __slots__ = ("__weakref__", "connection", "requests", "results")

    def __init__(self, connection: "Caller | None" = None) -> None:
        self.connection = connection
        self.requests = 0
        # By model, so that a stuck model does not hold up the caller's requests to others.
        self.results: defaultdict[str, int] = defaultdict(int)


class Room:
    def __init__(self, request_bytes: int, total_bytes: int) -> None:
        self.request_bytes = request_bytes
        self.total_bytes = total_bytes
        self.closing = False
        # Told how many bytes were given back.
        self.on_freed: Callable[[int], None] = lambda size: None
        self._either_kind = int(total_bytes * _EITHER_KIND)
        self._requests = 0
        # Results, expected or come. Large ones are counted apart from the rest.
        self._results = 0
        self._model_results: Counter[str] = Counter()
        self._large: dict[Claim, int] = {}
        self._callers: WeakValueDictionary[Hashable, Caller] = WeakValueDictionary()

    @property
    def used(self) -> int:
        return self._requests + self._results + sum(self._large.values())

    def caller(self, connection: Hashable) -> Caller:
        """The account of this connection, which lasts while anything refers to it."""
        if not (caller := self._callers.get(connection)):
            caller = self._callers[connection] = Caller()
        return caller

    def check_size(self, size: int, what: str = "the request") -> None:
        if size > self.request_bytes:
            raise InferenceError(
                TOO_LARGE,
                f"{what} has more than {self.request_bytes} bytes; send fewer rows at a time, "
                "or raise max_request_mb under [gateway]",
            )

    def claim(self, size: int = 0, caller: Caller | None = None) -> "Claim":
        """Admit a request, or raise."""
        if self.closing:
            raise InferenceError(UNAVAILABLE, "the gateway is stopping")
        claim = Claim(self, caller or Caller())
        claim.grow(size + OVERHEAD_BYTES)
        return claim

    def fits(self, size: int) -> bool:
        """Whether a new request of this size would be admitted."""
        return self._admits(size + OVERHEAD_BYTES, 0)

    def has_share(self, caller: Caller, size: int = 0) -> bool:
        """Whether a caller may add a request. One that may not is made to wait, where it can be."""
        if caller.connection and caller.connection.requests > self.total_bytes * _CONNECTION_REQUESTS:
            return False
        return not caller.requests or caller.requests + size <= self.total_bytes * _CALLER_REQUESTS

    def _admits(self, size: int, held: int) -> bool:
        """Whether a request that holds `held` bytes may take `size` more."""
        requests = self._requests + size
        # Results may exceed their share, and must not shut out every request then.
        if requests <= self.total_bytes - self._either_kind or (
            requests <= self._either_kind and self.used + size <= self.total_bytes
        ):
            return True
        # max_request_mb may be more than the room has. Such requests are admitted one at a time.
        return self._requests - held <= self.total_bytes - self._either_kind < held + size

    def fit_of_result(self, caller: Caller, model: str, cost: int) -> Fit:
        if cost <= OVERHEAD_BYTES:
            return Fit.YES
        total, large = self.total_bytes, sum(self._large.values())
        if (held := caller.results[model]) and (
            held + cost > total * _CALLER_RESULTS or self._results + large + cost > total * _FURTHER_RESULTS
        ):
            return Fit.CALLER_FULL
        if cost > total * _CALLER_RESULTS:
            # One may always go, or a result larger than the room would wait for ever.
            fits = (
                not large
                or self.used + cost <= total * _LARGE_RESULTS
                or (len(self._large) == 1 and large + cost <= _TWO_LARGE_BYTES)
            )
        elif self._connection_is_full(caller, model, cost):
            return Fit.CALLER_FULL
        else:
            results = self._results + cost
            fits = (
                self._model_results[model] + cost <= total * _MODEL_RESULTS
                and results <= self._either_kind
                and min(self._requests, self._either_kind) + min(large, self._either_kind) + results <= total
            )
        return Fit.YES if fits else Fit.ROOM_FULL

    def _connection_is_full(self, caller: Caller, model: str, cost: int) -> bool:
        """Never through one caller alone, so a stopped stream does not hold up others on its connection."""
        held, total = caller.connection.results[model] if caller.connection else 0, self.total_bytes
        return held > total * _CALLER_RESULTS and held + cost > total * _CONNECTION_RESULTS

    def _set_request(self, claim: "Claim", size: int) -> None:
        change = size - claim.request
        if change > 0 and not self._admits(change, claim.request):
            raise InferenceError(
                OVERLOADED,
                f"the gateway holds {self.used} bytes of requests and results; send later, "
                "or raise max_pending_mb under [gateway]",
            )
        claim.request = size
        claim.caller.requests += change
        if connection := claim.caller.connection:
            connection.requests += change
        self._requests += change
        if change < 0:
            self.on_freed(-change)

    def _set_result(self, claim: "Claim", cost: int) -> None:
        cost = cost if cost > OVERHEAD_BYTES else 0
        if not (change := cost - claim.result):
            return
        ordinary = 0 if self._large.pop(claim, 0) else -claim.result
        if cost > self.total_bytes * _CALLER_RESULTS:
            self._large[claim] = cost
        else:
            ordinary += cost
        claim.result = cost
        claim.caller.results[claim.model] += change
        if connection := claim.caller.connection:
            connection.results[claim.model] += ordinary
        self._results += ordinary
        self._model_results[claim.model] += ordinary
        if change < 0:
            self.on_freed(-change)


class Claim:
    """One request's share of the room. Only the room writes `request` and `result`, which are in bytes."""

    __slots__ = ("_room", "_work", "caller", "model", "request", "result")

    def __init__(self, room: Room, caller: Caller) -> None:
        self.caller = caller
        self.model = ""
        self.request = self.result = 0
        self._room = room
        self._work: asyncio.Future[Any] | None = None

    def grow(self, size: int) -> None:
        """For more of the request's bytes. Raises if they do not fit."""
        if size > 0:
            self._room._set_request(self, self.request + size)

    def shrink(self) -> None:
        """For a request whose bytes are gone."""
        if self.request > OVERHEAD_BYTES:
            self._room._set_request(self, OVERHEAD_BYTES)

    def reserve(self, model: str, cost: int) -> None:
        """For the result of a request that is being sent."""
        self.model = model
        if cost > OVERHEAD_BYTES:
            self._room._set_result(self, cost)

    def settle(self, cost: int) -> None:
        """For a request that has its answer. The answer is charged whether or not it fits."""
        if self.request:
            self.shrink()
            self._room._set_result(self, cost)

    def keep_for(self, work: asyncio.Future[Any]) -> None:
        """For a request that goes on when its caller has gone: `release` waits for it."""
        self._work = work

    def release(self, *_: object) -> None:
        if work := self._work:
            if not work.done():
                work.add_done_callback(self.release)
                return
            self._work = None
        if self.result:
            self._room._set_result(self, 0)
        self._room._set_request(self, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.release()
