"""Connected clients, their streams and subscriptions, and who may write under which name."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.clients.named_streams import NamedStreams
from inferlane_broker.clients.stream import Stream
from inferlane_broker.outcomes.subscriptions import Subscription
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.errors import DROPPED, INVALID_INPUT, TOO_LARGE, UNAUTHORIZED, InferenceError, quoted
from inferlane_schemas.wire.client import Close, Open, Refused, Subscribe
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import AWAY_S, Failure, Heartbeat
from inferlane_schemas.wire.sizes import check_name
from inferlane_transport.segments import Segment

# A dead producer's last messages may still arrive this long after its successor has claimed the name.
_IN_FLIGHT_S = 0.3
_PROBE_EVERY_S = 0.05


@dataclass(eq=False, slots=True)
class ClientConnection:
    peer: bytes
    client: str
    heard: float
    # Extra silence that is allowed while a large message is on its way.
    grace_s: float = 0.0
    probed: float = -math.inf
    segment: Segment | None = None
    streams: dict[int, Stream] = field(default_factory=dict)
    subscriptions: dict[int, Subscription] = field(default_factory=dict)


class _Held(NamedTuple):
    """A lossless subscription whose consumer has disconnected. Its position is kept for `AWAY_S`."""

    subscription: Subscription
    since: float


@dataclass(eq=False, repr=False)
class ClientConnections:
    """Opens and closes streams and subscriptions. A name has one writer, and other streams must claim it."""

    _config: BrokerConfig
    _named_streams: NamedStreams
    _outbox: Outbox
    _new_stream: Callable[[Open, Parts, bytes, str, float], Stream]

    def __post_init__(self) -> None:
        self.by_peer: dict[bytes, ClientConnection] = {}
        # Streams that wait for a name whose writer may be dead, and since when.
        self.claims: dict[Stream, float] = {}
        # By client id, then by subscription number.
        self.held: dict[str, dict[int, _Held]] = {}
        self.open_count = 0
        self._limits = self._config.limits()
        self._by_client: dict[str, ClientConnection] = {}

    def greet(self, peer: bytes, client: str, now: float) -> None:
        for earlier in (self.by_peer.get(peer), self._by_client.get(client)):
            if earlier and earlier.peer in self.by_peer:
                self.detach(earlier, now)
        self.by_peer[peer] = self._by_client[client] = ClientConnection(peer, client, now)

    def detach(self, connection: ClientConnection, now: float, may_return: bool = True) -> None:
        """Forget a connection. The requests of its named streams still run, for their consumers."""
        del self.by_peer[connection.peer], self._by_client[connection.client]
        for subscription in connection.subscriptions.values():
            self._named_streams.suspend(subscription)
        for number in list(connection.streams):
            stream = self._remove_stream(connection, number, may_return, now)
            if stream.delivery.named:
                self._named_streams.orphan(stream, now)
                if not may_return:
                    stream.flush(now)
            else:
                self._named_streams.abandon(stream, now)
        for number, subscription in connection.subscriptions.items():
            if subscription.confirms:
                self.held.setdefault(connection.client, {})[number] = _Held(subscription, now)
            else:
                self._unsubscribe(subscription, now)
        if not may_return:
            self.release_held(connection.client, now)
        self._outbox.forget(connection.peer)
        self.settle_claims(now)

    def _check_new(
        self, connection: ClientConnection, number: int, name: str, replaces: bool = False
    ) -> None:
        check_name("stream", name, self._limits)
        if number in connection.streams or number in connection.subscriptions:
            raise InferenceError(INVALID_INPUT, f"stream number {number} is in use on this connection")
        if len(connection.streams) + len(connection.subscriptions) >= self._limits.streams:
            raise InferenceError(
                TOO_LARGE, f"a client may have {self._limits.streams} streams and subscriptions open"
            )
        if self.open_count - replaces >= self._config.max_streams:
            raise InferenceError(
                TOO_LARGE,
                f"the broker has {self.open_count} streams open, its limit; raise max_streams or end some",
            )

    # Streams

    def open(self, connection: ClientConnection, opening: Open, parts: Parts, now: float) -> None:
        self._check_new(connection, opening.stream, opening.name)
        check_name("model", opening.model, self._limits)
        if opening.name and not (opening.epoch and opening.ordered):
            raise InferenceError(INVALID_INPUT, "a named stream must be ordered and have an epoch")
        if opening.has_state and not (opening.ordered and opening.keeps_state):
            raise InferenceError(INVALID_INPUT, "only an ordered stream with keeps_state can have state")
        if opening.overflow == "drop_oldest" and not opening.max_pending:
            raise InferenceError(INVALID_INPUT, "a stream that drops its oldest requests needs max_pending")
        stream = self._new_stream(opening, parts, connection.peer, connection.client, now)
        connection.streams[opening.stream] = stream
        self.open_count += 1
        if opening.name and not self._take_name(stream, now):
            stream.pause(opening.seq)
            self.claims[stream] = now
            self._probe(self._named_streams.writers[opening.name], now)

    def _take_name(self, stream: Stream, now: float) -> bool:
        name = stream.opening.name
        if writer := self._named_streams.writers.get(name):
            peer = None if writer.delivery.ended else writer.delivery.peer
            if peer and (writer.client != stream.client or writer.ending):
                return False
            if writer.client == stream.client and writer.opening.epoch == stream.opening.epoch:
                # The same producer, reconnected: it sends its unanswered requests again.
                writer.delivery.publish_to(None)
            if peer:
                failure = Failure(DROPPED, f"this client opened stream {quoted(name)} again")
                self.refuse(self.by_peer[peer], writer.opening.stream, failure, now)
            else:
                self._named_streams.abandon(writer, now)
        self._named_streams.give_name(stream, now)
        return True

    def settle_claims(self, now: float) -> None:
        """Give each claimed name away once its writer is gone, or refuse once the writer is heard from."""
        for stream, since in list(self.claims.items()):
            if self._take_name(stream, now):
                del self.claims[stream]
                stream.resume()
                continue
            writer = self._named_streams.writers[stream.opening.name]
            assert writer.delivery.peer and stream.delivery.peer
            if not writer.ending and self.by_peer[writer.delivery.peer].heard > since + _IN_FLIGHT_S:
                message = (
                    f"another client is sending stream {quoted(stream.opening.name)}; "
                    "stop that producer, or choose another name"
                )
                connection = self.by_peer[stream.delivery.peer]
                self.refuse(connection, stream.opening.stream, Failure(UNAUTHORIZED, message), now)
            else:
                self._probe(writer, now)

    def _probe(self, writer: Stream, now: float) -> None:
        """Send a heartbeat, to detect a closed connection. The rate is limited against floods of claims."""
        peer = writer.delivery.peer
        if peer and now - (connection := self.by_peer[peer]).probed >= _PROBE_EVERY_S:
            connection.probed = now
            self._outbox.to_client(peer, Heartbeat())

    def _remove_stream(
        self, connection: ClientConnection, number: int, may_return: bool, now: float
    ) -> Stream:
        stream = connection.streams.pop(number)
        self.open_count -= 1
        self.claims.pop(stream, None)
        stream.lose_producer(may_return, now)
        return stream

    def refuse(self, connection: ClientConnection, number: int, failure: Failure, now: float) -> None:
        self.close(connection, Close(number), now)
        self._outbox.to_client(connection.peer, Refused(failure, number))

    def close_streams_of(self, models: Collection[str], failure: Failure, now: float) -> None:
        for connection in list(self.by_peer.values()):
            for number, stream in list(connection.streams.items()):
                if stream.opening.model in models:
                    self.refuse(connection, number, failure, now)
        for writer in list(self._named_streams.writers.values()):
            if writer.opening.model in models:
                self._named_streams.abandon(writer, now)

    def close(self, connection: ClientConnection, closing: Close, now: float) -> None:
        if stream := connection.streams.get(closing.stream):
            if closing.moved and (named := stream.delivery.named):
                named.stats.moved()
                stream.delivery.publish_to(None)
            self._remove_stream(connection, closing.stream, closing.moved, now)
            self._named_streams.abandon(stream, now, closing.end_seq)
        elif subscription := connection.subscriptions.pop(closing.stream, None):
            self._unsubscribe(subscription, now)

    # Subscriptions

    def subscribe(self, connection: ClientConnection, request: Subscribe, now: float) -> None:
        held = self.held.get(connection.client, {}).get(request.stream)
        self._check_new(connection, request.stream, request.name, replaces=held is not None)
        named = self._named_streams.named(request.name, now)
        earlier = held.subscription if held and held.subscription.named is named else None
        writer = self._named_streams.writers.get(request.name)
        admitted = (writer.opening.epoch, writer.next_seq) if writer else None
        connection.subscriptions[request.stream] = named.subscribe(
            connection.peer, request, earlier, admitted, now
        )
        self.open_count += 1
        if held:
            self._release(connection.client, request.stream, now)

    def _unsubscribe(self, subscription: Subscription, now: float) -> None:
        self.open_count -= 1
        self._named_streams.unsubscribe(subscription, now)

    def _release(self, client: str, number: int, now: float) -> None:
        held = self.held[client].pop(number)
        if not self.held[client]:
            del self.held[client]
        self._unsubscribe(held.subscription, now)

    def release_held(self, client: str, now: float) -> None:
        """Drop a client's held subscriptions. It has left for good, or renewed those that it wants."""
        for number in list(self.held.get(client, ())):
            self._release(client, number, now)

    def release_held_for(self, peer: bytes, number: int | None, now: float) -> None:
        """Drop one held subscription, or all, that a timed-out client closes on its old connection."""
        for client, held in list(self.held.items()):
            for each, (subscription, _) in list(held.items()):
                if subscription.peer == peer and number in (None, each):
                    self._release(client, each, now)

    # Time and checks

    def expire(self, now: float) -> None:
        for connection in list(self.by_peer.values()):
            if now - connection.heard > self._config.client_timeout_s + connection.grace_s:
                self.detach(connection, now)
        for client, held in list(self.held.items()):
            for number in [number for number, (_, since) in held.items() if now - since > AWAY_S]:
                self._release(client, number, now)
        self._named_streams.expire(now, self._config.max_streams, self._config.client_timeout_s)

    def streams(self) -> list[Stream]:
        """Those that are open, and those that finish for their consumers. The order is reproducible."""
        opened = [stream for connection in self.by_peer.values() for stream in connection.streams.values()]
        return list(dict.fromkeys([*self._named_streams.writers.values(), *opened]))

    def validate(self) -> None:
        count = sum(len(each.streams) + len(each.subscriptions) for each in self.by_peer.values())
        assert self.open_count == count + sum(map(len, self.held.values())), "open streams are miscounted"
