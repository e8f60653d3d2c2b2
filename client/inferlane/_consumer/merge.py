"""A consumer's place in a named stream. Every seq comes out once: as its outcome, or as missed.

It subscribes on every broker, so it need not know where the producer is or when it moves. An outcome that
would leave a gap is held until the other brokers have confirmed that they have nothing to put before it.

A stream's end can be lost with its broker. So after such a loss the consumer asks the other brokers whether
the stream has a producer, and gives up if none has for a while.
"""

import math

from inferlane._common.broker_state import BrokerState
from inferlane._common.inbox import Inbox
from inferlane._consumer.cursor import Cursor, Held
from inferlane.result import ReceivedOutcome, rest_of
from inferlane_schemas.errors import DROPPED, UNAVAILABLE, quoted
from inferlane_schemas.wire.client import Close, Outcome, Subscribe, Subscribed
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import AWAY_S, Failure

_EPOCHS_REMEMBERED = 256


class SubscriptionState:
    def __init__(
        self, number: int, name: str, epoch: str, seq: int | None, lossless: bool, follow: bool
    ) -> None:
        self.number = number
        self.name = name
        self.inbox = Inbox()
        self.active = False
        self._lossless = lossless
        self._follow = follow
        self._epoch = self._first_epoch = epoch
        self._next_seq = seq
        self._end_seen = False
        # Where other epochs stood when they were left: the next seq, and whether they had ended.
        self._past: dict[str, tuple[int, bool]] = {}
        self._cursors: dict[BrokerState, Cursor] = {}
        self._brokers: dict[BrokerState, str] = {}
        # Those that are out of reach count too.
        self._has_several_brokers = False
        self._echoes = 0
        # What a broker published before this time is another run's, and of no interest.
        self._since = -math.inf
        # Whether a broker that may have had the stream is gone for good; since when some broker has been out
        # of reach; and since when those in reach have had no producer.
        self._lost_broker = False
        self._cut_off_since = self._no_producer_since = math.inf
        self._inquiry = 0

    # Brokers

    def attach(self, broker: BrokerState, broker_name: str) -> None:
        """Start, or after a reconnection resume, the subscription on one broker."""
        cursor = self._cursors.get(broker)
        if not (cursor and self.active and cursor.broker_name == broker_name):
            if cursor and self.active and cursor.held:
                # Another broker has the address now. What its predecessor sent is still good.
                self._cursors[BrokerState()], cursor.epoch = cursor, ""
            cursor = self._cursors[broker] = Cursor(broker_name, self.inbox, self._lossless)
        if self._brokers.setdefault(broker, broker_name) != broker_name:
            self._brokers[broker], self._lost_broker = broker_name, self.active
        own = cursor.epoch and cursor.epoch != self._epoch
        epoch, seq = (cursor.epoch, cursor.seq) if own else (self._epoch, self._next_seq)
        if cursor.stale:
            cursor.new_after = max(cursor.epoch, self._first_epoch)
        cursor.restart()
        broker.say(Subscribe(self.number, self.name, epoch, seq, self._lossless, self._lossless))
        broker.is_awaited |= self._lossless
        self.send_credit()

    def detach(self, broker: BrokerState, for_good: bool = False) -> None:
        if for_good and self._brokers.pop(broker, ""):
            self._lost_broker = True
        if cursor := self._cursors.get(broker):
            cursor.live = False
            if for_good:
                cursor.epoch = ""

    def close(self, why: Failure | None) -> None:
        self.inbox.ended, self.inbox.failure = True, why
        for broker, cursor in self._cursors.items():
            if cursor.live:
                broker.say(Close(self.number))
        self._cursors.clear()

    def send_credit(self) -> None:
        for broker, cursor in self._cursors.items():
            if credit := cursor.credit(self.number):
                broker.say(credit)

    def on_subscribed(self, broker: BrokerState, message: Subscribed, now: float) -> None:
        cursor = self._cursors[broker]
        cursor.on_subscribed(message, now)
        if self.active and cursor.stale is None:
            cursor.stale = -math.inf < cursor.published_at < self._since

    def on_outcome(self, broker: BrokerState, outcome: Outcome, parts: Parts, now: float) -> None:
        cursor = self._cursors[broker]
        if outcome.echo:
            cursor.on_echo(outcome)
            return
        cursor.hold(outcome, parts, self._echoes + 1, early=not self.active)
        if self._next_seq is None:
            # It starts from the present, and the present is when the last broker replies.
            cursor.pop()
            cursor.reply, cursor.published_at = (
                Subscribed(self.number, cursor.epoch, cursor.seq, outcome.end),
                now,
            )

    def activate(self, brokers: int, now: float) -> None:
        """Once every broker in reach has replied, start from the one that published last."""
        replies = {cursor: cursor.reply for cursor in self._cursors.values() if cursor.live and cursor.reply}
        if (
            self.active
            or not replies
            or any(cursor.live and not cursor.reply for cursor in self._cursors.values())
        ):
            return
        self._cursors = {broker: cursor for broker, cursor in self._cursors.items() if cursor.live}
        lead = max(replies, key=lambda cursor: (cursor.published_at, replies[cursor].epoch))
        self._has_several_brokers = brokers > 1
        self.active, self._since = True, lead.published_at
        self._epoch = self._first_epoch = self._epoch or replies[lead].epoch
        # It replays a run whose rest may have been on a broker that has since been replaced.
        replays = self._next_seq is not None and bool(self._epoch)
        self._lost_broker = replays and any(each.started_at > lead.published_at for each in self._cursors)
        for cursor in replies:
            cursor.stale = cursor is not lead and cursor.published_at > -math.inf
        if self._next_seq is None:
            self._since = now
            for reply in sorted(replies.values(), key=lambda reply: (reply.seq, reply.ended)):
                self._past[reply.epoch] = (reply.seq, reply.ended)
            self._next_seq, self._end_seen = self._past.pop(self._epoch)

    # A lost end

    def give_up(self, all_in_reach: bool, patience_s: float, now: float) -> Failure | None:
        """Why it should end although no end has come, if it should. Call it regularly."""
        self._cut_off_since = math.inf if all_in_reach else min(self._cut_off_since, now)
        in_doubt = self._lost_broker if all_in_reach else now - self._cut_off_since >= AWAY_S
        if self._follow or self._end_seen or not (in_doubt and self._epoch):
            self._no_producer_since, self._inquiry = math.inf, 0
            return None
        cursors = [cursor for cursor in self._cursors.values() if cursor.live]
        if self._inquiry and all(cursor.echoed >= self._inquiry and not cursor.held for cursor in cursors):
            self._inquiry = 0
            if any(cursor.has_producer for cursor in cursors):
                self._lost_broker, self._cut_off_since, self._no_producer_since = False, math.inf, math.inf
                return None
            self._no_producer_since = min(self._no_producer_since, now)
            if now - self._no_producer_since >= patience_s:
                message = (
                    f"stream {quoted(self.name)}: a broker was lost, and the producer has not come back; "
                    f"whether there were results from seq {self._next_seq} on is unknown"
                )
                return Failure(UNAVAILABLE, message)
        if not self._inquiry:
            self._inquiry = self._echoes = self._echoes + 1
        for cursor in cursors:
            cursor.wanted = max(cursor.wanted, self._inquiry)
        self.send_credit()
        return None

    # Order

    def advance(self) -> None:
        """Pass on all that has its turn."""
        while self.active and not self.inbox.ended and (cursor := self._next_cursor()):
            held = cursor.pop()
            if not self._is_old(cursor, held):
                self._take(held.outcome, held.parts)
        for broker, cursor in list(self._cursors.items()):
            if not (cursor.live or cursor.held or cursor.epoch):
                del self._cursors[broker]
        self.send_credit()

    def _next_cursor(self) -> Cursor | None:
        waiting = [cursor for cursor in self._cursors.values() if cursor.held]
        for cursor in waiting:
            outcome = cursor.held[0].outcome
            if outcome.epoch == self._epoch and outcome.seq <= (self._next_seq or 0):
                return cursor
            if self._is_old(cursor, cursor.held[0]) or self._is_late_tail(outcome):
                return cursor
        if not waiting:
            return None
        first = min(waiting, key=self._rank)
        echo = first.held[0].echo
        unsure = [
            cursor
            for cursor in self._cursors.values()
            if cursor.live and not cursor.held and cursor.echoed < echo
        ]
        for cursor in unsure:
            if cursor.wanted < echo:
                cursor.wanted = self._echoes = max(self._echoes, echo)
        return None if unsure else first

    def _rank(self, cursor: Cursor) -> tuple[bool, str, int]:
        outcome = cursor.held[0].outcome
        return outcome.epoch != self._epoch, outcome.epoch, outcome.seq

    def _is_late_tail(self, outcome: Outcome) -> bool:
        """Whether it continues an earlier run that was left. Nothing can come before it."""
        past = self._past.get(outcome.epoch)
        return past is not None and outcome.epoch < self._epoch and outcome.seq <= past[0]

    def _is_old(self, cursor: Cursor, held: Held) -> bool:
        """Whether it belongs to another run of the producer, and one that has had its turn."""
        outcome = held.outcome
        if outcome.epoch == self._epoch:
            return False
        if outcome.epoch in self._past:
            next_seq, ended = self._past[outcome.epoch]
            # A later run that was left for an earlier one's tail still has its end to bring.
            ends_later_run = outcome.end and outcome.epoch > self._epoch
            return ended or (outcome.seq + outcome.count <= next_seq and not ends_later_run)
        # A single broker's log gives the order of runs; among several, their epochs do.
        is_among_several = self._has_several_brokers or len(self._cursors) > 1
        precedes = is_among_several and outcome.epoch < self._first_epoch
        if held.early and precedes:
            # The rest of that run may come only now, for lack of credit, and is just as old.
            self._past[outcome.epoch] = (0, True)
        return held.early and bool(cursor.stale or precedes)

    def _take(self, outcome: Outcome, parts: Parts) -> None:
        if self._epoch and outcome.epoch != self._epoch:
            self._past[self._epoch] = (self._next_seq or 0, self._end_seen)
            self._next_seq, self._end_seen = self._past.pop(outcome.epoch, (0, False))
            if len(self._past) > _EPOCHS_REMEMBERED:
                del self._past[next(iter(self._past))]
        self._epoch, expected, end = outcome.epoch, self._next_seq or 0, outcome.seq + outcome.count
        if outcome.seq > expected:
            self._miss(expected, outcome.seq)
        if outcome.seq < expected < end:
            outcome, parts = rest_of(outcome, parts, expected)
        if outcome.count and end > expected:
            self.inbox.put(ReceivedOutcome(self.name, outcome, parts))
        self._next_seq = max(expected, end)
        if outcome.end and not self._end_seen:
            self._end_seen = True
            self.inbox.ended = not self._follow

    def _miss(self, first: int, end: int) -> None:
        cause = "they were lost with a broker, or never reached one"
        if not self._lossless:
            cause = f"it fell behind (read faster, raise replay_results, or pass lossless=True), or {cause}"
        failure = Failure(DROPPED, f"this consumer missed seq {first} to {end - 1}: {cause}")
        gap = Outcome(0, first, end - first, (), failure, epoch=self._epoch)
        self.inbox.put(ReceivedOutcome(self.name, gap, [], missed=True))
