"""Named streams as consumers see them: a bounded log of outcomes, read against each consumer's credit.

A consumer that falls behind the log is sent a marker with the position it lost up to, so it can name every
outcome that it missed. A lossless consumer is never passed: while it is behind, the producer waits.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from msgspec.structs import replace

from inferlane_broker.ordering import Finished, finished
from inferlane_broker.outbox import Outbox
from inferlane_broker.stats import StreamStats
from inferlane_schemas.layout import cut_frames
from inferlane_schemas.messages import Allow, Outcome, Subscribe, Subscribed

_MAX_MISSED_EPOCHS = 256


@dataclass(eq=False, slots=True)
class Subscription:
    peer: bytes
    stream: int
    topic: Topic
    lossless: bool
    cursor: int
    # Outcomes of this epoch before this seq are not wanted. No epoch means the first that comes.
    start: tuple[str, int]
    # Of the topic's published outcomes, how many lie before the cursor.
    passed: int
    # Where the log ended when it began.
    began: int
    credit: int = 0
    credit_bytes: int = 0
    missed: dict[str, Outcome] = field(default_factory=dict)

    @property
    def replaying(self) -> bool:
        """Whether what the cursor passed last is older than the subscription."""
        return self.cursor <= self.began

    def miss(self, epoch: str, seq: int, end: bool) -> None:
        self.missed[epoch] = Outcome(self.stream, seq, 0, epoch=epoch, end=end, replayed=self.replaying)
        if len(self.missed) > _MAX_MISSED_EPOCHS:
            del self.missed[next(iter(self.missed))]


def _from(item: Finished, seq: int) -> Finished | None:
    """What is left of an outcome from `seq` on."""
    outcome = item.outcome
    drop = seq - outcome.seq
    if drop <= 0:
        return item
    if drop >= outcome.count:
        return item if outcome.end else None
    rest = replace(outcome, seq=seq, count=outcome.count - drop, meta=outcome.meta and outcome.meta[drop:])
    return finished(rest, cut_frames(item.frames, outcome.count, drop, outcome.count))


class Topic:
    def __init__(self, name: str, outbox: Outbox, max_results: int, max_bytes: int, now: float) -> None:
        self.name = name
        self.subscriptions: dict[Subscription, None] = {}
        self.epoch = ""
        self.next_seq = 0
        self.ended = False
        self.published = 0
        self.stats = StreamStats(now)
        self.bytes = 0
        self.touched = self.published_at = now
        self._outbox = outbox
        self._max_results = max_results
        self._max_bytes = max_bytes
        self._log: dict[int, Finished] = {}
        self._results = 0
        self._first = 0
        self._end = 0

    @property
    def blocked(self) -> bool:
        return any(s.lossless and s.cursor < self._end for s in self.subscriptions)

    @property
    def behind(self) -> bool:
        return any(s.cursor < self._end for s in self.subscriptions)

    def laggards(self) -> list[Subscription]:
        """The consumers that have not been sent all there is. Safe from any thread."""
        return [s for s in self.subscriptions.copy() if s.cursor < self._end]

    def publish(self, item: Finished, now: float) -> None:
        """Append an outcome. A producer that reconnects repeats some, and those are left out."""
        if item.outcome.epoch == self.epoch:
            if self.ended or not (rest := _from(item, self.next_seq)):
                return
            item = rest
        outcome = item.outcome
        self.epoch, self.next_seq, self.ended = outcome.epoch, outcome.seq + outcome.count, outcome.end
        self.touched = self.published_at = now
        self.published += outcome.count
        self.stats.published(outcome)
        self._log[self._end] = item
        self._end += 1
        self._results += outcome.count
        self.bytes += item.size
        for subscription in self.subscriptions:
            self.feed(subscription)
        self.trim(self._max_bytes)

    def trim(self, max_bytes: int) -> None:
        while self._log and (self.bytes > max_bytes or self._results > self._max_results):
            passed = [s for s in self.subscriptions if s.cursor == self._first]
            if any(s.lossless for s in passed):
                return
            outcome, _, size = self._log.pop(self._first)
            self._first += 1
            self._results -= outcome.count
            self.bytes -= size
            for s in passed:
                s.cursor = self._first
                s.passed += outcome.count
                s.miss(outcome.epoch, outcome.seq + outcome.count, outcome.end)

    def subscribe(self, peer: bytes, request: Subscribe, now: float) -> Subscription:
        idle_ms = (now - self.published_at) * 1000 if self.epoch else 0.0
        if request.seq is None:
            cursor, start = self._end, (self.epoch, self.next_seq)
            reply = Subscribed(request.stream, self.epoch, self.next_seq, self.ended, idle_ms)
        else:
            start = (request.epoch or self.epoch, request.seq)
            found = (i for i, item in self._log.items() if item.outcome.epoch == start[0])
            cursor = next(found, self._end if start[0] == self.epoch else self._first)
            reply = Subscribed(request.stream, *start, idle_ms=idle_ms)
        passed = self.published - sum(self._log[i].outcome.count for i in range(cursor, self._end))
        subscription = Subscription(
            peer, request.stream, self, request.lossless, cursor, start, passed, self._end
        )
        if request.seq is not None and cursor == self._end and self.epoch:
            subscription.miss(self.epoch, self.next_seq, self.ended)
        self.subscriptions[subscription] = None
        self._outbox.to_client(peer, reply)
        return subscription

    def allow(self, s: Subscription, credit: Allow) -> None:
        s.credit += credit.count
        s.credit_bytes += credit.bytes
        self.feed(s)

    def has_sent_all(self, s: Subscription) -> bool:
        return s.cursor == self._end and not s.missed

    def feed(self, s: Subscription) -> None:
        while s.credit > 0 and s.credit_bytes > 0:
            if s.missed:
                self._outbox.outcome(s.peer, s.missed.pop(next(iter(s.missed))), [])
                s.credit -= 1
                continue
            if s.cursor == self._end:
                return
            whole = self._log[s.cursor]
            epoch = whole.outcome.epoch
            s.cursor += 1
            s.passed += whole.outcome.count
            s.start = (s.start[0] or epoch, s.start[1])
            if item := _from(whole, s.start[1]) if epoch == s.start[0] else whole:
                outcome = replace(item.outcome, stream=s.stream, replayed=s.replaying)
                self._outbox.outcome(s.peer, outcome, item.frames)
                s.credit -= item.outcome.count or 1
                s.credit_bytes -= sum(map(len, item.frames)) + sum(
                    map(len, filter(None, item.outcome.meta or ()))
                )
