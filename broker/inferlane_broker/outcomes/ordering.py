"""Where a result waits for its turn: the buffer that puts a stream's outcomes in the order of its requests.

Workers answer in any order. An outcome stays here until all before it have left, and `Delivery` takes it.
"""

from collections import deque

from msgspec import Struct

from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.codec import Parts

# An estimate for the Python objects around one run, so that the limit in bytes also bounds small runs.
RUN_OVERHEAD_BYTES = 1024


class PendingOutcome(Struct, gc=False):
    """An outcome that the broker holds, and the bytes that it is charged as."""

    outcome: Outcome
    parts: Parts
    size: int


def pending_outcome(outcome: Outcome, parts: Parts) -> PendingOutcome:
    size = sum(map(len, parts)) + meta_bytes(outcome.meta) + RUN_OVERHEAD_BYTES
    return PendingOutcome(outcome, parts, size + len(outcome.error.message) if outcome.error else size)


def meta_bytes(meta: list[bytes | None] | None) -> int:
    size = 0
    for item in meta or ():
        size += len(item) + 48 if item else 8
    return size


class ReorderBuffer:
    def __init__(self, first_seq: int) -> None:
        self.next_seq = first_seq
        self.requests = 0
        self._early: dict[int, PendingOutcome] = {}

    def put(self, item: PendingOutcome) -> None:
        self._early[item.outcome.seq] = item
        self.requests += item.outcome.count

    def ready(self) -> bool:
        """Whether the outcome that is next in order has come."""
        return self.next_seq in self._early

    def pop(self) -> PendingOutcome:
        item = self._early.pop(self.next_seq)
        self.next_seq += item.outcome.count
        self.requests -= item.outcome.count
        return item

    def lets_by(self, outcome: Outcome) -> bool:
        """Whether this outcome is next and none waits. If so, it counts as having passed."""
        if self._early or outcome.seq != self.next_seq:
            return False
        self.next_seq += outcome.count
        return True

    def held_bytes(self) -> int:
        return sum(item.size for item in self._early.values())


class ArrivalBuffer(ReorderBuffer):
    """For a stream without order, where the outcome that came first is next."""

    def __init__(self, first_seq: int) -> None:
        super().__init__(first_seq)
        self._arrived: deque[PendingOutcome] = deque()

    def put(self, item: PendingOutcome) -> None:
        self._arrived.append(item)
        self.requests += item.outcome.count

    def ready(self) -> bool:
        return bool(self._arrived)

    def pop(self) -> PendingOutcome:
        self.requests -= self._arrived[0].outcome.count
        return self._arrived.popleft()

    def lets_by(self, outcome: Outcome) -> bool:
        return not self._arrived

    def held_bytes(self) -> int:
        return sum(item.size for item in self._arrived)
