"""Passes results from an inbox to the caller, so that an exception from a signal handler loses none.

An operation's return value is lost if a deferred handler raises as the operation ends. So `fill` leaves
results here, and `take` gives them out with no point between removal and return at which a handler can run.
"""

from collections import deque
from contextlib import closing
from functools import partial

from inferlane._consumer.merge import SubscriptionState
from inferlane._core.operations import Operations, Steps
from inferlane._producer.ordered import OrderedStream
from inferlane.result import Result

# Taking several results at once spreads the cost of deferring handlers. They count as read from then on, so
# these limits are small beside those of an inbox.
_MAX_RESULTS = 32
_MAX_BYTES = 64 << 10


class ResultReader:
    def __init__(self, operations: Operations, source: OrderedStream | SubscriptionState) -> None:
        self._inbox, self._read = source.inbox, partial(operations.read, source)
        self._results: deque[Result] = deque()

    def fill(self, timeout_s: float | None) -> Steps[bool]:
        """Wait for a result, and fetch those that have arrived with it. False once there are no more."""
        inbox, results = self._inbox, self._results
        with closing(self._read(timeout_s)) as reading:
            try:
                # Another reader may fetch results while this one waits.
                while not results:
                    _, until = next(reading)
                    yield (lambda: results or inbox.ready()), until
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

    def take(self) -> Result | None:
        # CPython runs handlers, and switches threads, after a call such as `popleft` but not after `del`.
        if not self._results:
            return None
        result = self._results[0]
        del self._results[0]
        return result
