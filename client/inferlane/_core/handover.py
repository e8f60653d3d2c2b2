"""Passes results from an inbox to the caller, so that an exception from a signal handler loses none.

An operation's return value is lost if a deferred handler raises as the operation ends. So `fill` leaves
results here, and `take` gives them out with no point between removal and return at which a handler can run.
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial

from inferlane._common.inbox import Inbox
from inferlane._core.operations import Steps
from inferlane.result import Result

# Taking several results at once spreads the cost of deferring handlers. They count as read from then on, so
# these limits are small beside those of an inbox.
_MAX_RESULTS = 32
_MAX_BYTES = 64 << 10


class Handover:
    def __init__(self, inbox: Inbox, read: Callable[[float | None], Steps[Result | None]]) -> None:
        """`read` is the operation that gives the inbox's next result, within a timeout."""
        self._inbox = inbox
        self._read = read
        self._results: deque[Result] = deque()

    def fill(self, timeout_s: float | None) -> Steps[bool]:
        """Wait for a result, and fetch those that have arrived with it. False once there are no more."""
        inbox, results = self._inbox, self._results
        with closing(self._read(timeout_s)) as reading:
            try:
                # Another reader may fetch results while this one waits.
                while not results:
                    ready, until = next(reading)
                    yield partial(self._is_ready, ready), until
                return True
            except StopIteration as done:
                result: Result | None = done.value
        if not result:
            return False
        floor = inbox.bytes - _MAX_BYTES
        while result:
            results.append(result)
            if not inbox.unread or len(results) >= _MAX_RESULTS or inbox.bytes < floor:
                break
            result = yield from self._read(timeout_s)
        return True

    def _is_ready(self, inbox_is_ready: Callable[[], object]) -> bool:
        return bool(self._results or inbox_is_ready())

    def take(self) -> Result | None:
        # CPython runs handlers, and switches threads, after a call such as `popleft` but not after `del`.
        if not self._results:
            return None
        result = self._results[0]
        del self._results[0]
        return result
