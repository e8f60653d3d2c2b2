"""A subscription's state on one broker: its credit, and the outcomes that came before their turn."""

import math
from collections import deque
from typing import NamedTuple

from inferlane._common.inbox import Inbox
from inferlane_schemas.wire.client import Allow, Outcome, Subscribed
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.sizes import credit_bytes

# How many outcomes, and bytes, a broker may send ahead of what the caller has read.
MAX_AHEAD = 1024
MAX_AHEAD_BYTES = 32 << 20


class Held(NamedTuple):
    outcome: Outcome
    parts: Parts
    size: int
    # An echo with this number or a higher one was asked for after the outcome came.
    echo: int
    # It may have been published before the subscription was active.
    early: bool


class Cursor:
    def __init__(self, broker_name: str, inbox: Inbox, confirms: bool) -> None:
        self.broker_name = broker_name
        # Whether the broker is connected, and its reply to the subscription on this connection.
        self.live = False
        self.reply: Subscribed | None = None
        # When the broker last published before it replied, and whether that predates the subscription.
        self.published_at = -math.inf
        self.stale: bool | None = None
        # After a reconnection: epochs that sort higher began during the absence, so their replay is wanted.
        self.new_after: str | None = None
        # The position after the last outcome from this broker.
        self.epoch, self.seq = "", 0
        self.held: deque[Held] = deque()
        # The broker echoes a number once it has sent all that it had, or had under way, when asked.
        self.wanted = self.echoed = self._asked = 0
        # Whether the last echo said that the stream has a producer there.
        self.has_producer = False
        self._inbox = inbox
        # Outcomes that came on this connection, and how many of those the broker has been told of.
        self._confirms = confirms
        self._received = self._confirmed = 0
        # What the broker may still send and what `held` has, each in outcomes and in bytes.
        self._credit = self._credit_bytes = self._held = self._held_bytes = 0

    def restart(self, first_epoch: str) -> None:
        if self.stale:
            self.new_after = max(self.epoch, first_epoch)
        self.live, self.reply = True, None
        self._asked = self.echoed
        self._credit = self._credit_bytes = self._received = self._confirmed = 0

    def credit(self, number: int) -> Allow | None:
        """The message that tops up the credit, asks for an echo or confirms outcomes, if any is due."""
        count = MAX_AHEAD - self._inbox.unread - self._held - self._credit
        size = MAX_AHEAD_BYTES - self._inbox.bytes - self._held_bytes - self._credit_bytes
        low = count >= MAX_AHEAD // 2 or size >= MAX_AHEAD_BYTES // 2
        if not (self.live and (low or self._asked < self.wanted or self._confirmed < self._received)):
            return None
        count, size, self._asked = max(0, count), max(0, size), self.wanted
        self._credit += count
        self._credit_bytes += size
        self._confirmed = self._received
        return Allow(number, count, size, self.wanted if self.echoed < self.wanted else 0, self._confirmed)

    def on_echo(self, outcome: Outcome) -> None:
        self.echoed, self.has_producer = outcome.echo, bool(outcome.epoch)

    def on_subscribed(self, message: Subscribed, now: float) -> None:
        self.reply, self.epoch, self.seq = message, message.epoch, message.seq
        if message.idle_ms:
            self.published_at = now - message.idle_ms / 1000

    def hold(self, outcome: Outcome, parts: Parts, next_echo: int, early: bool) -> None:
        size = credit_bytes(outcome, parts)
        if outcome.replayed and (self.new_after is None or outcome.epoch <= self.new_after):
            early = True
        self.held.append(Held(outcome, parts, size, next_echo, early))
        self._received += self._confirms
        self._credit -= outcome.count or 1
        self._credit_bytes -= size
        self._held += outcome.count or 1
        self._held_bytes += size
        self.epoch, self.seq = outcome.epoch, outcome.seq + outcome.count

    def pop(self) -> Held:
        held = self.held.popleft()
        self._held -= held.outcome.count or 1
        self._held_bytes -= held.size
        return held
