"""Requests made through a stream or `map`: their outcomes reach the caller in order, each once.

Two positions move through the runs of `ProducerStream`. The broker's outcomes, which come in order, move the
first unanswered request. `_delivered` is the next seq that the inbox needs. It gets ahead when a run fails
in the client, since that error is delivered as soon as all earlier outcomes are.

The invariant is that the inbox has got every seq below `_delivered` exactly once. An outcome for such a seq,
as after a reconnection or a missed deadline, is discarded.
"""

import logging
import math
from collections import deque

from msgspec.structs import replace

from inferlane._common import credit
from inferlane._common.inbox import Inbox
from inferlane._producer.pending_run import PendingRun, Terms
from inferlane._producer.stream import OnRun, ProducerStream
from inferlane._received import ReceivedOutcome, rest_of
from inferlane_schemas.errors import DROPPED, INVALID_INPUT, OVERLOADED, UPSTREAM, quoted
from inferlane_schemas.wire.client import Allow, Open, Outcome
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Signature
from inferlane_schemas.wire.sizes import credit_bytes
from inferlane_transport.overflow import OVERTAKEN, drop_oldest

log = logging.getLogger("inferlane")

MAX_BYTES = 128 << 20
# Under drop_oldest, sending goes on until this many requests are unanswered, dropped or not.
MAX_MARKERS = 65_536
MAX_UNREAD = 1 << 20
_NOT_READ = Failure(OVERLOADED, "the client was closed while earlier results were unread, so it was not kept")


class OrderedStream(ProducerStream):
    def __init__(self, opening: Open, terms: Terms, deadline_ms: float | None, on_run: OnRun) -> None:
        super().__init__(opening, opening.max_pending, MAX_BYTES, on_run)
        # The defaults for its requests.
        self.terms, self.deadline_ms = terms, deadline_ms
        self.inbox = Inbox()
        self.drops_oldest = opening.overflow == "drop_oldest"
        self._delivered = 0
        # The runs that the broker has yet to answer, and the tail of those that the caller has yet to get.
        self._unanswered: deque[PendingRun] = deque()
        self._undelivered: deque[PendingRun] = deque()
        # Under drop_oldest: the runs that may yet be dropped.
        self._with_payload: deque[PendingRun] = deque()
        self._warned: set[str] = set()
        self._discards = False
        # For a join: the broker knows that the outcomes before this seq have come.
        self._confirmed = 0

    @property
    def full(self) -> bool:
        if self.drops_oldest:
            return self.pending >= MAX_MARKERS
        limited = self.pending >= self.max_pending or self.bytes >= self.max_bytes
        return limited and self._awaited != self.next_seq

    @property
    def first_unanswered(self) -> int:
        first = self._unanswered[0] if self._unanswered else None
        return first.seq + first.count - first.left if first else self.next_seq

    @property
    def too_much_unread(self) -> bool:
        return self.inbox.unread >= MAX_UNREAD or self.inbox.bytes >= credit.MAX_UNREAD_BYTES

    def may_read_ahead(self) -> bool:
        """Whether a `map` that sends and reads in separate tasks may take another feed."""
        inbox = self.inbox
        if self.closed or (self._awaited == self.next_seq and not inbox.unread):
            return True
        return self.pending + inbox.unread < self.max_pending and inbox.bytes < self.max_bytes

    def fit_to_arena(self) -> None:
        """Block the sender before shared memory runs out, as waiting for a slot is quicker than the socket.

        Windows and joins are exempt, since they may need further requests before they free any slot.
        """
        arena = self.broker.arena
        if self.opening.overflow == "block" and arena.accepted and not self.retained:
            self.max_bytes = max(1, arena.size - 2 * self.packer.size)

    def discard_results(self) -> None:
        """Nobody makes room for further results, so end their requests with an error in their place."""
        self._discards = True
        self.send_credit()

    def close_when_idle(self) -> None:
        self.keep_s = 0.0

    def end(self, now: float) -> None:
        if not self.closed:
            self.closed = Failure(INVALID_INPUT, "the stream has ended; open a new one")
            self.start((), Terms(end=True), math.inf, now)

    def close(self, why: Failure, refused: bool) -> None:
        super().close(why, refused)
        self.inbox.ended = True

    def _open(self) -> Open:
        # Snapshot and state are those of the last outcome, so what has been answered must not run again.
        if (
            (self.retained or self.stateful)
            and self._unanswered
            and (first := self._unanswered[0]).left < first.count
        ):
            self.bytes -= first.drop_answered()
            self.runs = {run.seq: run for run in self._unanswered}
        opening = super()._open()
        opening.credit_bytes = self._credit.start(self.inbox.bytes)
        return opening

    def send_credit(self) -> None:
        if not self.opened:
            return
        more = self._credit.top_up(0 if self._discards else self.inbox.bytes)
        if more or (self.joined and self._confirmed < self.first_unanswered):
            self._confirmed = self.first_unanswered
            self.broker.say(Allow(self.number, 0, more, received=self._confirmed))

    def check_readable(self) -> None:
        if not self.opening.results:
            raise RuntimeError("this stream was opened with results=False; subscribe to its name instead")

    def start(self, tensors: Signature, terms: Terms, deadline: float, now: float) -> PendingRun:
        run = super().start(tensors, terms, deadline, now)
        self._unanswered.append(run)
        self._undelivered.append(run)
        if self.drops_oldest and not run.terms.skip:
            self._with_payload.append(run)
        return run

    def drop_excess(self) -> None:
        """Keep the payloads of the newest requests only. The broker decides about those already sent."""
        kept = self._with_payload
        while kept and not (kept[0].left and kept[0].payload):
            kept.popleft()
        drop_oldest(kept, self._in_excess, self._drop)

    def _in_excess(self, run: PendingRun) -> bool:
        """A window needs all of its items, so the broker drops whole windows instead."""
        overtaken = self.next_seq - run.seq - run.count >= self.max_pending and not self.windowed
        return overtaken or self.bytes > self.max_bytes

    def _drop(self, run: PendingRun) -> None:
        self.fail(run, OVERTAKEN)
        self._drop_payload(run)

    def on_stateful(self) -> bool:
        """Returns whether the broker may run a step that has already failed here."""
        was_known, self.stateful = self.stateful, True
        return not was_known and any(run.sent and run.failure for run in self._unanswered)

    def on_outcome(self, outcome: Outcome, parts: Parts) -> None:
        if outcome.version:
            self.opening.served_before = True
        if not (outcome.count or outcome.end):
            if outcome.awaiting:
                self._awaited = outcome.seq
            elif self.retained:
                self.retained.on_snapshot(outcome)
            return
        end = outcome.seq + outcome.count
        self._credit.spend(credit_bytes(outcome, parts))
        if self._unanswered:
            run = self._unanswered[0]
            # After a reconnection a run is answered from its start again.
            fresh = end - (run.seq + run.count - run.left)
            if fresh > 0 or (outcome.end and run.terms.end):
                if self.retained:
                    self.retained.on_outcome(outcome, run)
                if outcome.state is not None:
                    self.state = outcome.state
                self.answered(run, fresh)
                if not run.left:
                    self._unanswered.popleft()
        # A result must not keep a state alive.
        self._deliver(outcome if outcome.state is None else replace(outcome, state=None), parts)

    def _deliver(self, outcome: Outcome, parts: Parts) -> None:
        seen = self._delivered - outcome.seq
        if outcome.end:
            self.inbox.ended = True
        if seen >= outcome.count:
            return
        if seen:
            outcome, parts = rest_of(outcome, parts, self._delivered)
        self._delivered += outcome.count
        waiting = self._undelivered
        while waiting and waiting[0].count and waiting[0].seq + waiting[0].count <= self._delivered:
            waiting.popleft()
        if self._discards and parts and self.too_much_unread:
            outcome, parts = replace(outcome, tensors=(), error=_NOT_READ), []
        if self.opening.results:
            self.inbox.put(ReceivedOutcome(self.opening.name or None, outcome, parts))
        elif (error := outcome.error) and error.code not in (DROPPED, UPSTREAM, *self._warned):
            # Nobody here reads results, and there may be no consumer either.
            self._warned.add(error.code)
            log.warning(
                "stream %s, seq %d: %s: %s", quoted(self.opening.name), outcome.seq, error.code, error.message
            )

    def deliver_failures(self, connected: bool) -> None:
        while self._undelivered and (run := self._undelivered[0]).failure:
            # A worker may have this run already, so only the broker can say that it was dropped.
            if run.failure is OVERTAKEN and run.sent:
                break
            error = run.terms.error if run.terms.skip else run.failure
            if run.terms.end:
                self._undelivered.popleft()
            epoch, end = self.opening.epoch, run.terms.end
            self._deliver(Outcome(0, run.seq, run.count, (), error, run.meta, "", epoch, end), [])
        while not connected and self._unanswered and (run := self._unanswered[0]).failure:
            if self.retained:
                self.retained.on_given_up(run)
            if run.terms.end_segment:
                self.state = b""
            self.answered(self._unanswered.popleft(), run.left)
        while self.unsent and self.unsent[0].seq not in self.runs:
            self.unsent.popleft()
