"""A named stream as consumers see it: a bounded replay log of outcomes, and a cursor for each subscription.

`publish` appends an outcome. A cursor advances while its consumer has credit and its socket has room. `trim`
drops the oldest entries. A consumer whose cursor it passes is sent a gap marker, so that the consumer can
name every outcome that it missed. A lossless consumer is never passed: while it is behind, the stream is
`blocked` and the producer's outcomes wait.

Outcomes that were sent can be lost with a connection. So for a lossless consumer that confirms what it
receives, the log also keeps the unconfirmed entries, even while that consumer is disconnected.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.counters import StreamStats
from inferlane_broker.outcomes.ordering import PendingOutcome, pending_outcome
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.wire.client import Allow, Outcome, Subscribe, Subscribed
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.sizes import credit_bytes, cut_parts
from inferlane_transport.lineage import LineageCheck

_MAX_MISSED_EPOCHS = 256


@dataclass(eq=False, slots=True)
class Subscription:
    peer: bytes
    stream: int
    named: NamedStream
    lossless: bool
    confirms: bool
    # The index of the next log entry to send.
    cursor: int
    # Outcomes of this epoch before this seq are not wanted. No epoch means the first that comes.
    start: tuple[str, int]
    # How many of the stream's published outcomes lie before the cursor.
    passed: int
    # The log's end when the subscription began.
    began: int
    credit: int = 0
    credit_bytes: int = 0
    missed: dict[str, Outcome] = field(default_factory=dict)
    # For each outcome that was sent and is not confirmed, a log index at or before that outcome.
    unconfirmed: deque[int] = field(default_factory=deque)
    confirmed: int = 0

    @property
    def floor(self) -> int:
        """The first entry of the log that the consumer may still need."""
        return self.unconfirmed[0] if self.unconfirmed else self.cursor

    @property
    def has_credit(self) -> bool:
        return self.credit > 0 and self.credit_bytes > 0

    def on_room(self, now: float) -> None:
        self.named.catch_up(self, now)

    @property
    def replaying(self) -> bool:
        """Whether the entry that the cursor passed last is older than the subscription."""
        return self.cursor <= self.began

    def suspend(self) -> None:
        """Send the consumer nothing more."""
        self.credit = 0

    def miss(self, epoch: str, seq: int, end: bool) -> None:
        """Queue a gap marker: the consumer will not get the epoch's outcomes before `seq`."""
        self.missed[epoch] = Outcome(self.stream, seq, 0, epoch=epoch, end=end, replayed=self.replaying)
        if len(self.missed) > _MAX_MISSED_EPOCHS:
            del self.missed[next(iter(self.missed))]


def _from(item: PendingOutcome, seq: int) -> PendingOutcome | None:
    """What is left of an outcome from `seq` on."""
    outcome = item.outcome
    drop = seq - outcome.seq
    if drop <= 0:
        return item
    if drop >= outcome.count:
        return item if outcome.end else None
    rest = replace(outcome, seq=seq, count=outcome.count - drop, meta=outcome.meta and outcome.meta[drop:])
    return pending_outcome(rest, cut_parts(item.parts, outcome.count, drop, outcome.count))


@dataclass(eq=False, repr=False)
class NamedStream:
    name: str
    _outbox: Outbox
    _admission: Admission
    _config: BrokerConfig
    # Counts the bytes in all streams' logs.
    _all_logs: Usage
    # Called when the producer may be able to publish again.
    _on_unblocked: Callable[[float], None]
    touched: float

    def __post_init__(self) -> None:
        self.subscriptions: dict[Subscription, None] = {}
        self._lossless: dict[Subscription, None] = {}
        self.epoch = ""
        self.next_seq = 0
        self.ended = False
        self.published = 0
        self.stats = StreamStats(self.touched)
        self.bytes = 0
        self.published_at = self.touched
        self._max_results = self._config.replay_results
        self._max_bytes = self._config.replay_mb << 20
        self._log: dict[int, PendingOutcome] = {}
        # Only the entries that lossless consumers need are charged. The rest are trimmed to make room.
        self._needed = Usage()
        # The bytes that were published before each entry of the log, and in all.
        self._offsets: dict[int, int] = {}
        self._offset = 0
        self._results = 0
        self._first = 0
        self._end = 0
        self._lineage = LineageCheck()

    @property
    def blocked(self) -> bool:
        return bool(self._lossless) and any(s.cursor < self._end for s in self._lossless)

    def laggards(self) -> list[Subscription]:
        """The consumers that have not been sent all there is."""
        return [s for s in self.subscriptions if s.cursor < self._end]

    def publish(self, item: PendingOutcome, now: float) -> None:
        """Append an outcome. A producer that reconnects repeats some, and those are left out."""
        if item.outcome.epoch == self.epoch:
            if self.ended or not (rest := _from(item, self.next_seq)):
                return
            item = rest
        else:
            self._lineage = LineageCheck()
        if (outcome := self._lineage.follow(item.outcome)) is not item.outcome:
            item = pending_outcome(outcome, item.parts)
        self.epoch, self.next_seq, self.ended = outcome.epoch, outcome.seq + outcome.count, outcome.end
        self.touched = self.published_at = now
        self.published += outcome.count
        self.stats.published(outcome)
        self._log[self._end], self._offsets[self._end] = item, self._offset
        self._offset += item.size
        self._end += 1
        self._results += outcome.count
        self.bytes += item.size
        self._all_logs.bytes += item.size
        for subscription in self.subscriptions:
            self._feed(subscription)
        self.trim(self._max_bytes)

    def _floor(self) -> int:
        return min(s.floor for s in self._lossless) if self._lossless else self._end

    def trim(self, max_bytes: int) -> None:
        floor = self._floor()
        if (needed := self._offset - self._offsets.get(floor, self._offset)) != self._needed.bytes:
            self._admission.charge_unread(self._needed, needed - self._needed.bytes)
        while self._first < floor and (self.bytes > max_bytes or self._results > self._max_results):
            passed = [s for s in self.subscriptions if s.cursor == self._first]
            del self._offsets[self._first]
            outcome = (item := self._log.pop(self._first)).outcome
            self._first += 1
            self._results -= outcome.count
            self.bytes -= item.size
            self._all_logs.bytes -= item.size
            for s in passed:
                s.cursor = self._first
                s.passed += outcome.count
                s.miss(outcome.epoch, outcome.seq + outcome.count, outcome.end)

    def subscribe(
        self,
        peer: bytes,
        request: Subscribe,
        earlier: Subscription | None,
        admitted: tuple[str, int] | None,
        now: float,
    ) -> Subscription:
        """`earlier` is the same subscription on the consumer's last connection, if its place was held."""
        idle_ms = (now - self.published_at) * 1000 if self.epoch else 0.0
        if request.seq is None:
            cursor, start = self._end, (self.epoch, self.next_seq)
            reply = Subscribed(request.stream, self.epoch, self.next_seq, self.ended, idle_ms)
        else:
            start = (request.epoch or self.epoch, request.seq)
            found = (i for i, item in self._log.items() if item.outcome.epoch == start[0])
            cursor = next(found, self._end if start[0] == self.epoch else self._first)
            reply = Subscribed(request.stream, *start, idle_ms=idle_ms)
            if earlier:
                cursor, start = earlier.floor, (request.epoch, request.seq)
        passed = self.published - sum(self._log[i].outcome.count for i in range(cursor, self._end))
        began = earlier.began if earlier and request.seq is not None else self._end
        confirms = request.lossless and request.confirms
        subscription = Subscription(
            peer, request.stream, self, request.lossless, confirms, cursor, start, passed, began
        )
        if request.seq is not None and cursor == self._end and self.epoch:
            subscription.miss(self.epoch, self.next_seq, self.ended)
        self.subscriptions[subscription] = None
        if request.lossless:
            self._lossless[subscription] = None
        reply.admitted = admitted
        self._outbox.to_client(peer, reply)
        self.trim(self._max_bytes)
        return subscription

    def unsubscribe(self, s: Subscription, now: float) -> None:
        del self.subscriptions[s]
        self._lossless.pop(s, None)
        self.touched = now
        self.trim(self._max_bytes)
        self._on_unblocked(now)

    def allow(self, s: Subscription, credit: Allow, now: float) -> None:
        s.credit += credit.count
        s.credit_bytes += credit.bytes
        while s.unconfirmed and s.confirmed < credit.received:
            s.unconfirmed.popleft()
            s.confirmed += 1
        self.catch_up(s, now)

    def catch_up(self, s: Subscription, now: float) -> None:
        self._feed(s)
        if s.lossless:
            self.trim(self._max_bytes)
            self._on_unblocked(now)

    def has_sent_all(self, s: Subscription) -> bool:
        return s.cursor == self._end and not s.missed

    def _feed(self, s: Subscription) -> None:
        while s.has_credit and not self.has_sent_all(s) and self._has_room(s):
            place = s.cursor
            if s.missed:
                self._send(s, s.missed.pop(next(iter(s.missed))), [], place)
                continue
            whole = self._log[place]
            epoch = whole.outcome.epoch
            s.cursor += 1
            s.passed += whole.outcome.count
            s.start = (s.start[0] or epoch, s.start[1])
            if item := _from(whole, s.start[1]) if epoch == s.start[0] else whole:
                self._send(s, replace(item.outcome, stream=s.stream, replayed=s.replaying), item.parts, place)

    def _has_room(self, s: Subscription) -> bool:
        if s.unconfirmed:
            unconfirmed = self._offsets.get(s.cursor, self._offset) - self._offsets.get(s.floor, self._offset)
            if unconfirmed > self._admission.backlog_bytes:
                return False
        return self._outbox.has_room(s.peer, s.on_room)

    def _send(self, s: Subscription, outcome: Outcome, parts: Parts, place: int) -> None:
        size = credit_bytes(outcome, parts)
        # What has yet to be confirmed is charged in the log, and must not be charged twice.
        self._outbox.outcome(s.peer, outcome, parts, 0 if s.confirms else size)
        s.credit -= outcome.count or 1
        s.credit_bytes -= size
        if s.confirms:
            s.unconfirmed.append(place)

    def validate(self) -> int:
        """Returns the bytes that are charged for the log."""
        floor = self._floor()
        assert self._first <= floor, "the log has lost what a lossless consumer needs"
        assert self._results <= self._max_results or self._first == floor, "a replay log overflows"
        return sum(self._log[index].size for index in range(floor, self._end))
