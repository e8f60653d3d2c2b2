"""Sends one stream's outcomes from its reorder buffer to its producer and consumers, as fast as they read.

An outcome whose turn has come still waits if the producer has no credit left, if the producer's socket is
backed up, or if a lossless consumer is behind. It stays charged meanwhile, which is the backpressure.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.outcomes.ordering import ArrivalBuffer, ReorderBuffer, pending_outcome
from inferlane_broker.outcomes.subscriptions import NamedStream
from inferlane_schemas.wire.client import Lineage, Open, Outcome
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.sizes import credit_bytes

# Is given the seq after each outcome that leaves. Returns any new state for the producer, and the lineage.
SaveState = Callable[[int], tuple[bytes | None, Lineage | None]]


@dataclass(eq=False, repr=False)
class Delivery:
    _opening: Open
    peer: bytes | None
    usage: Usage
    _admission: Admission
    _outbox: Outbox
    # Adds what only the producer is told.
    _annotate: Callable[[Outcome], Outcome] | None
    # Called after outcomes have left.
    _on_release: Callable[[], None] | None

    def __post_init__(self) -> None:
        self.ordered = self._opening.ordered
        self.named: NamedStream | None = None
        self.order = (ReorderBuffer if self.ordered else ArrivalBuffer)(self._opening.seq)
        self.behind = self.ended = False
        self._results = self._opening.results
        self._credit = self._opening.credit_bytes
        self._save_state: SaveState | None = None
        # For a named stream's lag: the end seq and arrival time of each run that is not yet released.
        self._arrivals: deque[tuple[int, float]] = deque()

    def is_next(self, seq: int) -> bool:
        return not self.ordered or seq == self.order.next_seq

    def lag_s(self, now: float) -> float:
        """The age of a named stream's oldest request that is not yet released."""
        return max(0.0, now - self._arrivals[0][1]) if self._arrivals else 0.0

    def publish_to(self, named: NamedStream | None) -> None:
        self.named = named

    def save_state_with(self, save: SaveState) -> None:
        self._save_state = save

    def lose_producer(self, now: float) -> None:
        self.peer = None
        self.release(now)

    def expect(self, end_seq: int, now: float) -> None:
        if self.named:
            self.named.stats.last_input = now
            self._arrivals.append((end_seq, now))

    def allow(self, size: int, now: float) -> None:
        if self._credit is not None:
            self._credit += size
            self.release(now)

    def put(self, outcome: Outcome, parts: Parts, held_bytes: int, now: float) -> None:
        """Take the outcome of requests that are charged as `held_bytes`. Most can leave at once."""
        if self._can_send() and self.order.lets_by(outcome):
            self._admission.charge(self.usage, -outcome.count, -held_bytes)
            self._send(outcome, parts, now)
            if self._on_release:
                self._on_release()
        else:
            item = pending_outcome(outcome, parts)
            self._admission.charge(self.usage, 0, -held_bytes)
            self._admission.charge_results(self.usage, item.size)
            self.order.put(item)
            self.release(now)

    def release(self, now: float, force: bool = False) -> None:
        """Pass on the outcomes whose turn has come."""
        order, usage, admission = self.order, self.usage, self._admission
        while (ready := order.ready()) and (force or self._can_send()):
            item = order.pop()
            admission.charge(usage, -item.outcome.count, 0)
            admission.charge_results(usage, -item.size)
            self._send(item.outcome, item.parts, now)
        if ready or self.behind:
            self.behind = ready
            admission.mark_unread(usage, usage.results - usage.reserved if ready else 0)
        if self._on_release:
            self._on_release()

    def _can_send(self) -> bool:
        if self.named and self.named.blocked:
            return False
        if not self.peer:
            return True
        return (self._credit is None or self._credit > 0) and self._outbox.has_room(self.peer, self.release)

    def _send(self, outcome: Outcome, parts: Parts, now: float) -> None:
        self.ended = outcome.end
        state, lineage = self._save_state(outcome.seq + outcome.count) if self._save_state else (None, None)
        if self.peer:
            self._answer(self.peer, outcome, parts, state)
        if self.named:
            published = replace(outcome, lineage=lineage) if lineage else outcome
            self.named.publish(pending_outcome(published, parts), now)
            if self._arrivals and self._arrivals[0][0] <= self.order.next_seq:
                self._arrivals.popleft()

    def _answer(self, peer: bytes, outcome: Outcome, parts: Parts, state: bytes | None) -> None:
        if not self._results:
            outcome, parts = replace(outcome, tensors=(), meta=None), []
        if self._annotate:
            outcome = self._annotate(outcome)
        if state is not None and self._opening.keeps_state:
            outcome = replace(outcome, state=state)
        size = credit_bytes(outcome, parts)
        if self._credit is not None:
            self._credit -= size
        self._outbox.outcome(peer, outcome, parts, size)
