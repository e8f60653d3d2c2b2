"""What a client knows of one broker, and what it has yet to send there."""

from inferlane_schemas.wire.client import Hello
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure, Heartbeat, Message, Welcome
from inferlane_transport.arena import Arena, Slot


class BrokerState:
    """One broker, across all connections to it. Nothing is sent while `welcome` is None."""

    def __init__(self, client_id: str = "", address: str = "", arena: Arena | None = None) -> None:
        self.id = client_id
        self.address = address
        self.arena = arena or Arena()
        self.welcome: Welcome | None = None
        self.started_at = 0.0
        # When the last message came, and the further silence to allow while a large message arrives.
        self.heard = self.grace_s = 0.0
        # Why this client cannot use the broker, such as a wrong key, while that is so.
        self.barred: Failure | None = None
        # The broker may hold a lossless subscription's place for this client, and so hold up its producer.
        self.is_awaited = False
        # What waits to be sent: control messages first, then the runs of the streams with these numbers.
        self.control: list[Message] = []
        self.with_unsent: dict[int, None] = {}

    def hello(self) -> Parts:
        return encode(Hello(self.id, folded=True, packed=True))

    def say(self, *messages: Message) -> None:
        if self.welcome:
            self.control += messages

    def on_welcome(self, welcome: Welcome, now: float) -> None:
        self.welcome, self.barred, self.started_at = welcome, None, now - welcome.uptime_ms / 1000

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.grace_s = heartbeat.grace_s
        if self.welcome and heartbeat.joins is not None and heartbeat.windows is not None:
            self.welcome.joins, self.welcome.windows = heartbeat.joins, heartbeat.windows
        if self.welcome and heartbeat.standing is not None:
            self.welcome.standing = heartbeat.standing

    def on_disconnected(self, barred: Failure | None) -> None:
        self.welcome, self.barred = None, barred
        self.control.clear()
        self.renew_arena()

    def renew_arena(self) -> None:
        self.arena = self.arena.renewed()

    def take_slot(self, size: int) -> Slot | None:
        if self.welcome and size <= self.arena.size and (offer := self.arena.offer()):
            self.control.append(offer)
        return self.arena.take(size)
