"""One subscription: merges what all brokers send for a named stream into one order.

The consumer subscribes on every broker, so it need not know where the producer is or when it moves. The
subscription becomes active once every broker in reach has replied. Each outcome then waits in its broker's
`Cursor` for its turn. One that would leave a gap waits until every other broker has sent an echo, which
confirms that it has nothing earlier. `gaps.py` then delivers the outcome and reports the gap.

The subscription ends with the stream, unless it follows the name. But the stream's end can be lost with its
broker. So after such a loss it asks the other brokers for a producer, and gives up if none comes for a while.

The invariant is that each seq of an epoch comes out once and in order: as its outcome, or as missed.
"""

import math

from inferlane._common.broker_state import BrokerState
from inferlane._common.inbox import Inbox
from inferlane._consumer.cursor import Cursor, Held
from inferlane._consumer.gaps import Position
from inferlane_schemas.errors import UNAVAILABLE, quoted
from inferlane_schemas.wire.client import Close, Outcome, Subscribe, Subscribed
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import AWAY_S, Failure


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
        self._position = Position(name, self.inbox, epoch, seq, lossless)
        self._first_epoch = epoch
        self._cursors: dict[BrokerState, Cursor] = {}
        # The name that each broker last gave. A new name means that it was replaced.
        self._brokers: dict[BrokerState, str] = {}
        # Brokers that are out of reach count too.
        self._has_several_brokers = False
        # The highest echo asked for so far, and the one that asks whether there is a producer.
        self._echoes = self._inquiry = 0
        # What a broker published before this time belongs to an earlier epoch, and is not wanted.
        self._since = -math.inf
        # Whether a broker that may have had the stream is gone for good; since when some broker has been out
        # of reach; and since when those in reach have had no producer.
        self._lost_broker = False
        self._cut_off_since = self._no_producer_since = math.inf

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
        epoch, seq = self._position.epoch, self._position.next_seq
        if cursor.epoch and cursor.epoch != epoch:
            epoch, seq = cursor.epoch, cursor.seq
        cursor.restart(self._first_epoch)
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
        if self._position.next_seq is None:
            # The subscription starts from the present, which is when the last broker replies.
            cursor.pop()
            cursor.reply = Subscribed(self.number, cursor.epoch, cursor.seq, outcome.end)
            cursor.published_at = now

    def activate(self, brokers: int, now: float) -> None:
        """Once every broker in reach has replied, start from the one that published last."""
        live = {broker: cursor for broker, cursor in self._cursors.items() if cursor.live}
        replies = {cursor: cursor.reply for cursor in live.values() if cursor.reply}
        if not replies or len(replies) < len(live):
            return
        lead = max(replies, key=lambda cursor: (cursor.published_at, replies[cursor].epoch))
        replays = self._position.next_seq is not None
        self.active, self._cursors, self._has_several_brokers = True, live, brokers > 1
        self._since = lead.published_at if replays else now
        self._position.start(replies[lead].epoch, replies.values())
        self._first_epoch = self._position.epoch
        # The rest of a replayed epoch may have been on a broker that has since been replaced.
        replaced = any(broker.started_at > lead.published_at for broker in live)
        self._lost_broker = replays and bool(self._first_epoch) and replaced
        for cursor, reply in replies.items():
            cursor.stale = cursor is not lead and cursor.published_at > -math.inf
            if cursor is not lead and reply.admitted and reply.admitted[0] < self._first_epoch:
                # An earlier producer's last requests may still be running there.
                self._position.pass_over(*reply.admitted)

    # A lost end

    def give_up(self, all_in_reach: bool, patience_s: float, now: float) -> Failure | None:
        """Call this regularly. Returns the error to end with, if the stream's end seems to be lost."""
        self._cut_off_since = math.inf if all_in_reach else min(self._cut_off_since, now)
        in_doubt = self._lost_broker if all_in_reach else now - self._cut_off_since >= AWAY_S
        if self._follow or self._position.end_seen or not (in_doubt and self._position.epoch):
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
                    f"whether there were results from seq {self._position.next_seq} on is unknown"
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
        """Deliver every held outcome whose turn has come."""
        while self.active and not self.inbox.ended and (cursor := self._next_cursor()):
            held = cursor.pop()
            if not self._is_old(cursor, held) and self._position.deliver(held.outcome, held.parts):
                self.inbox.ended = not self._follow
        for broker, cursor in list(self._cursors.items()):
            if not (cursor.live or cursor.held or cursor.epoch):
                del self._cursors[broker]
        self.send_credit()

    def _next_cursor(self) -> Cursor | None:
        """The cursor whose first outcome can be taken now. Asks for echoes if it would leave a gap."""
        waiting = [cursor for cursor in self._cursors.values() if cursor.held]
        for cursor in waiting:
            if self._position.is_next(cursor.held[0].outcome) or self._is_old(cursor, cursor.held[0]):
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
        return outcome.epoch != self._position.epoch, outcome.epoch, outcome.seq

    def _is_old(self, cursor: Cursor, held: Held) -> bool:
        """True if this outcome's epoch was already delivered or predates the subscription."""
        outcome = held.outcome
        if outcome.epoch == self._position.epoch:
            return False
        if outcome.epoch in self._position.past:
            next_seq, ended = self._position.past[outcome.epoch]
            # A later epoch that was left for an earlier one's tail must still deliver its end.
            ends_later_epoch = outcome.end and outcome.epoch > self._position.epoch
            return ended or (outcome.seq + outcome.count <= next_seq and not ends_later_epoch)
        # A single broker's log gives the order of epochs. With several brokers, epochs sort by time.
        is_among_several = self._has_several_brokers or len(self._cursors) > 1
        precedes = is_among_several and outcome.epoch < self._first_epoch
        if held.early and precedes:
            # The rest of that epoch may come only now, for lack of credit, and is just as old.
            self._position.ignore(outcome.epoch)
        return held.early and bool(cursor.stale or precedes)
