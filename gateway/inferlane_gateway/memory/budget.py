"""Counts the memory that the gateway holds for its callers, against `max_pending_mb`.

Each request has one `Reservation`, which passes through these phases:

1. Admitted (`admit`, `grow`): the request's bytes count. A request that does not fit is refused.
2. Sent (`expect_result`): its forecast result counts too. Until that fits, the request waits unsent.
3. Unread (`set_unread`, `keep`): the real response replaces both, whether or not it fits.
4. Writing (`set_buffers`): the buffers that carry the response to the socket count.
5. Released (`release`): nothing counts. Any phase may end here.

Neither requests nor expected results may fill the budget alone, so an admitted request can always be sent.
Unread responses move to the spool, so they hold up other callers only once they take gigabytes.
The states that the client keeps for open streams count too, and leave less room for requests and results.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, Self
from weakref import WeakValueDictionary

from inferlane import InferenceError
from inferlane_gateway.memory.spool import Bytes, Spool, StoredResponse
from inferlane_gateway.memory.unread import UnreadResponses
from inferlane_schemas.errors import OVERLOADED, TOO_LARGE, UNAVAILABLE

# Every request costs this much beyond its bytes, so that the budget also bounds the number of requests.
# The overhead covers a result of up to the same cost, so a request with such a result never waits for room.
OVERHEAD_BYTES = 16 << 10
# The spool's size as a multiple of the budget. A model's requests wait once its unread responses take a
# quarter of the spool. The rest is for results that turn out larger than forecast.
SPOOL_FACTOR = 32
STOPPING = "the gateway is stopping"

# Shares of the budget. The first limits all requests together, and separately all expected results.
_REQUESTS_OR_RESULTS = 3 / 4
_CALLER_REQUESTS = 3 / 8
# For all callers on one connection, as gRPC has them.
_CONNECTION_REQUESTS = 1 / 2
_MODEL_RESULTS = 1 / 2
# For one caller's results from one model, expected or unread.
_CALLER_RESULTS = 1 / 4
_UNREAD_IN_MEMORY = 1 / 8
# For all streams' states. It is what requests leave over, so that an admitted request can still be sent.
_STATES = 1 - _REQUESTS_OR_RESULTS
# The most that one result counts, so that a result larger than the budget does not stop all others.
_ONE_RESULT = 1 / 2


class ResultFit(Enum):
    YES = auto()
    CALLER_FULL = auto()
    BUDGET_FULL = auto()


class CallerUsage:
    """The bytes counted against one connection, or against one of several callers on a `connection`."""

    __slots__ = ("__weakref__", "connection", "requests", "results")

    def __init__(self, connection: "CallerUsage | None" = None) -> None:
        self.connection = connection
        self.requests = 0
        # By model, so that a stuck model does not hold up the caller's requests to others.
        self.results: Counter[str] = Counter()


def _add(counts: Counter[str], model: str, change: int) -> None:
    """Models come and go, so a count of zero has no entry."""
    counts[model] += change
    if not counts[model]:
        del counts[model]


class MemoryBudget:
    """The totals of all reservations. `on_freed` is called with the size of each decrease."""

    def __init__(
        self, max_request_bytes: int, total_bytes: int, on_freed: Callable[[int], None] = lambda size: None
    ) -> None:
        self.max_request_bytes = max_request_bytes
        self.total_bytes = total_bytes
        self.closing = False
        self.spool = Spool()
        self.unread = UnreadResponses(self.spool)
        self.max_result_cost = int(total_bytes * _ONE_RESULT)
        self._on_freed = on_freed
        self._either_limit = int(total_bytes * _REQUESTS_OR_RESULTS)
        self._requests = self._expected = self._writing = self._states = 0
        self._stream_states: dict[Hashable, int] = {}
        self._model_expected: Counter[str] = Counter()
        self._model_unread: Counter[str] = Counter()
        self._callers: WeakValueDictionary[Hashable, CallerUsage] = WeakValueDictionary()

    @property
    def used(self) -> int:
        """By requests and their responses. States are left out, as they last between requests."""
        return self._requests + self._expected + self._writing + self.unread.memory_bytes

    def caller(self, connection: Hashable) -> CallerUsage:
        """This connection's usage, which is kept for as long as anything refers to it."""
        if not (caller := self._callers.get(connection)):
            caller = self._callers[connection] = CallerUsage()
        return caller

    # Requests

    def check_size(self, size: int, what: str = "the request") -> None:
        if size > self.max_request_bytes:
            raise InferenceError(
                TOO_LARGE,
                f"{what} has more than {self.max_request_bytes} bytes; send fewer rows at a time, "
                "or raise max_request_mb under [gateway]",
            )

    def admit(self, size: int = 0, caller: CallerUsage | None = None) -> "Reservation":
        if self.closing:
            raise InferenceError(UNAVAILABLE, STOPPING)
        reservation = Reservation(self, caller or CallerUsage())
        reservation.grow(size + OVERHEAD_BYTES)
        return reservation

    def fits(self, size: int) -> bool:
        """Whether a new request of this size would be admitted."""
        return self._admits(size + OVERHEAD_BYTES, 0)

    def has_share(self, caller: CallerUsage, size: int = 0) -> bool:
        """Whether a caller is within its share. If not, its protocol stops reading from it or refuses it."""
        if caller.connection and caller.connection.requests > self.total_bytes * _CONNECTION_REQUESTS:
            return False
        return not caller.requests or caller.requests + size <= self.total_bytes * _CALLER_REQUESTS

    def _admits(self, size: int, held: int) -> bool:
        """Whether a request that holds `held` bytes may take `size` more."""
        requests = self._requests + size
        # Results can exceed their share, so requests may always take the part outside that share.
        if requests <= self.total_bytes - self._either_limit or (
            requests <= self._either_limit and self.used + self._states + size <= self.total_bytes
        ):
            return True
        # max_request_mb may exceed the budget, so one oversized request is admitted at a time.
        return self._requests - held <= self.total_bytes - self._either_limit < held + size

    def count_request(self, caller: CallerUsage, change: int, held: int) -> None:
        if change > 0 and not self._admits(change, held):
            raise InferenceError(
                OVERLOADED,
                f"the gateway holds {self.used} bytes of requests and results; send later, "
                "or raise max_pending_mb under [gateway]",
            )
        caller.requests += change
        if connection := caller.connection:
            connection.requests += change
        self._requests += change
        if change < 0:
            self._on_freed(-change)

    # Results

    @property
    def unknown_size_cost(self) -> int:
        """The least to reserve for a result of unknown size. This bounds how many can be in flight."""
        has_spool = self.spool.capacity >= self.total_bytes * SPOOL_FACTOR // 4
        return max(2 * OVERHEAD_BYTES, self.total_bytes // (512 if has_spool else 64))

    def fit_of_result(self, caller: CallerUsage, model: str, cost: int) -> ResultFit:
        if cost <= OVERHEAD_BYTES:
            return ResultFit.YES
        total = self.total_bytes
        if (held := caller.results[model]) and held + cost > total * _CALLER_RESULTS:
            return ResultFit.CALLER_FULL
        if self._is_blocked_by_readers(model):
            return ResultFit.BUDGET_FULL
        # A model's first result needs only some room, or one larger than the budget would never be sent.
        more = cost if self._model_expected[model] else 0
        held = min(self._requests, self._either_limit) + self._writing + self._states
        fits = (
            self._model_expected[model] + more <= total * _MODEL_RESULTS
            and self._expected + more <= self._either_limit - self._states
            and held + self._expected + more <= total
        )
        return ResultFit.YES if fits else ResultFit.BUDGET_FULL

    def _is_blocked_by_readers(self, model: str) -> bool:
        unread_limit = max(self.spool.capacity, self.total_bytes) // 4
        writing_limit = self.total_bytes - min(self._requests, self._either_limit)
        return self._model_unread[model] > unread_limit or self._writing > writing_limit

    def drop_stale(self, model: str, now: float) -> None:
        """While slow readers block this model's requests, drop the responses whose readers timed out."""
        while self._is_blocked_by_readers(model) and self.unread.drop_stale(now):
            pass

    def count_result(self, caller: CallerUsage, model: str, more_expected: int, more_unread: int) -> None:
        self._expected += more_expected
        _add(self._model_expected, model, more_expected)
        _add(self._model_unread, model, more_unread)
        _add(caller.results, model, more_expected + more_unread)
        if (freed := -min(more_expected, more_unread)) > 0:
            self._on_freed(freed)

    def count_writing(self, change: int) -> None:
        self._writing += change
        if change < 0:
            self._on_freed(-change)

    def keep(self, parts: Sequence[Bytes], on_drop: Callable[[], None]) -> StoredResponse:
        body = self.unread.add(parts, on_drop)
        # Expected results do not count here: most stay below their forecast, and all pass this check later.
        allowed = self.total_bytes - min(self._requests + self._writing + self._states, self._either_limit)
        self.unread.shrink(int(self.total_bytes * _UNREAD_IN_MEMORY), allowed)
        return body

    # States

    def count_state(self, stream: Hashable, size: int) -> bool:
        """Count a stream's state at its new size. False if it has grown beyond the states' share."""
        change = size - self._stream_states.pop(stream, 0)
        if size:
            self._stream_states[stream] = size
        self._states += change
        if change < 0:
            self._on_freed(-change)
        return change <= 0 or self._states <= self.total_bytes * _STATES


class Reservation:
    """The bytes that one request counts against the budget. It reports every change to the budget."""

    __slots__ = ("_body", "_budget", "_work", "caller", "expected", "model", "request", "unread", "writing")

    def __init__(self, budget: MemoryBudget, caller: CallerUsage) -> None:
        self.caller = caller
        self.model = ""
        self.request = self.expected = self.unread = self.writing = 0
        self._budget = budget
        self._work: asyncio.Future[Any] | None = None
        self._body: StoredResponse | None = None

    def grow(self, size: int) -> None:
        """Count more of the request's bytes. Raises `overloaded` if they do not fit."""
        if size > 0:
            self._budget.count_request(self.caller, size, self.request)
            self.request += size

    def shrink(self) -> None:
        """Stop counting the request's bytes, which have been freed. Its overhead still counts."""
        if self.request > OVERHEAD_BYTES:
            self._budget.count_request(self.caller, OVERHEAD_BYTES - self.request, self.request)
            self.request = OVERHEAD_BYTES

    def expect_result(self, model: str, cost: int) -> None:
        self.model = model
        self._set_result(expected=cost)

    def set_unread(self, size: int) -> None:
        """Count a response of this size in place of the request and its expected result."""
        if self.request:
            self.shrink()
            self._set_result(unread=size)

    def _set_result(self, expected: int = 0, unread: int = 0) -> None:
        expected = min(expected, self._budget.max_result_cost) if expected > OVERHEAD_BYTES else 0
        unread = unread if unread > OVERHEAD_BYTES else 0
        if expected != self.expected or unread != self.unread:
            self._budget.count_result(self.caller, self.model, expected - self.expected, unread - self.unread)
            self.expected, self.unread = expected, unread

    def keep(self, parts: Sequence[Bytes], on_drop: Callable[[], None] | None = None) -> StoredResponse:
        """Store the response until it is read. Keep no reference to `parts`, so that they can be freed."""

        def dropped() -> None:
            self.set_unread(0)
            if on_drop:
                on_drop()

        if (size := sum(map(len, parts))) <= OVERHEAD_BYTES // 2:
            self.set_unread(0)
            return StoredResponse(parts, self._budget.spool)
        self.set_unread(size)
        self._body = self._budget.keep(parts, dropped)
        return self._body

    def set_buffers(self, size: int) -> None:
        """Count write buffers, which cannot move to the spool. They replace any response stored so far."""
        if self._body:
            self._budget.unread.remove(self._body)
            self._body = None
        size = min(size, self._budget.max_result_cost)
        self._budget.count_writing(size - self.writing)
        self.writing = size

    def hold_until(self, work: asyncio.Future[Any]) -> None:
        """Delay `release` until `work` is done, for a request that continues after its caller has gone."""
        self._work = work

    def release(self, *_: object) -> None:
        if work := self._work:
            if not work.done():
                work.add_done_callback(self.release)
                return
            self._work = None
        if self.expected or self.unread:
            self._set_result()
        if self._body or self.writing:
            self.set_buffers(0)
        self._budget.count_request(self.caller, -self.request, self.request)
        self.request = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
