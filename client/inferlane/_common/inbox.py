"""Outcomes that have arrived, until the caller reads them."""

from collections import deque
from collections.abc import Iterable
from itertools import repeat

from inferlane._received import ReceivedOutcome
from inferlane.result import Result
from inferlane_schemas.wire.common import Failure

# About what the Python objects around one run's outcome take.
_OVERHEAD_BYTES = 512


def results_of(received: ReceivedOutcome) -> Iterable[Result]:
    outcome = received.outcome
    return map(Result, repeat(received), range(outcome.seq, outcome.seq + outcome.count))


class Inbox:
    def __init__(self) -> None:
        # How many results have been read and are unread, and the bytes of the unread ones.
        self.read = self.unread = self.bytes = 0
        # Nothing more will come; `failure` says why, unless the stream simply ended.
        self.ended = False
        self.failure: Failure | None = None
        self._outcomes: deque[ReceivedOutcome] = deque()
        self._index = 0

    def put(self, received: ReceivedOutcome) -> None:
        self._outcomes.append(received)
        self.unread += received.outcome.count
        self.bytes += received.size + _OVERHEAD_BYTES

    def ready(self) -> bool:
        return self.unread > 0 or self.ended

    def pop(self) -> Result:
        received = self._outcomes[0]
        outcome = received.outcome
        result = Result(received, outcome.seq + self._index)
        self.unread -= 1
        self.read += 1
        self._index += 1
        if self._index == outcome.count:
            self._outcomes.popleft()
            self._index = 0
            self.bytes -= received.size + _OVERHEAD_BYTES
        return result

    def pop_outcome(self) -> ReceivedOutcome:
        """A whole run at once. Not to be mixed with `pop`."""
        received = self._outcomes.popleft()
        self.unread -= received.outcome.count
        self.read += received.outcome.count
        self.bytes -= received.size + _OVERHEAD_BYTES
        return received
