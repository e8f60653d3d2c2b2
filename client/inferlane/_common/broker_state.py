"""What a client knows of one broker, and what it has yet to send there."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inferlane._common.shared_memory import Arena, Slot
from inferlane_schemas.wire.client import Hello
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure, Message, Welcome

if TYPE_CHECKING:
    from inferlane._producer.stream import ProducerStream


class BrokerState:
    """It outlives its connections. Without a `welcome`, nothing is sent."""

    def __init__(self, client_id: str = "", address: str = "", arena: Arena | None = None) -> None:
        self.id = client_id
        self.address = address
        self.arena = arena or Arena()
        self.welcome: Welcome | None = None
        self.broker_started = 0.0
        # When the broker last spoke, and the further silence to allow while a large message arrives.
        self.heard = self.grace_s = 0.0
        # Why the broker will not have this client, while that is so.
        self.barred: Failure | None = None
        # The broker may hold a lossless subscription's place for this client, and so hold up its producer.
        self.is_awaited = False
        self.control: list[Message] = []
        self.with_unsent: dict[ProducerStream, None] = {}

    def hello(self) -> Parts:
        return encode(Hello(self.id, folded=True))

    def say(self, *messages: Message) -> None:
        if self.welcome:
            self.control += messages

    def reset(self, barred: Failure | None) -> None:
        self.welcome, self.barred = None, barred
        self.control.clear()
        self.renew_arena()

    def renew_arena(self) -> None:
        self.arena.release()
        self.arena = Arena(self.arena.size, self.arena.create)

    def take_slot(self, size: int) -> Slot | None:
        if self.welcome and size <= self.arena.size and (offer := self.arena.offer()):
            self.control.append(offer)
        return self.arena.take(size)
