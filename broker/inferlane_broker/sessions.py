"""Connected clients, their streams and subscriptions, and who may write under which name."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from inferlane_broker.publishing import Subscription, Topic
from inferlane_broker.stream import Services, Stream
from inferlane_schemas.config import BrokerConfig
from inferlane_schemas.errors import (
    DROPPED,
    INVALID_INPUT,
    TOO_LARGE,
    UNAUTHORIZED,
    InferenceError,
    quoted,
)
from inferlane_schemas.layout import check_name
from inferlane_schemas.messages import Allow, Failure, Heartbeat, Open, Outcome, Refused, Subscribe
from inferlane_schemas.segments import Segment
from inferlane_schemas.status import StreamStatus

# A name with no producer and no consumer keeps its replay buffer this long.
TOPIC_EXPIRY_S = 300.0
# What a dead producer sent last may still be read this long after its successor came.
_LAST_WORDS_S = 0.3
_PROBE_EVERY_S = 0.05
_GONE = Failure(DROPPED, "its producer went away before it was answered")


@dataclass(eq=False, slots=True)
class Session:
    peer: bytes
    client: str
    heard: float
    # Further silence that is allowed, while a large message is on its way.
    grace_s: float = 0.0
    probed: float = -math.inf
    segment: Segment | None = None
    streams: dict[int, Stream] = field(default_factory=dict)
    subscriptions: dict[int, Subscription] = field(default_factory=dict)


class _Echo(NamedTuple):
    """The number that a consumer wants back, and how far the stream's writer had got when it asked."""

    number: int
    writer: Stream | None
    seq: int


class Sessions:
    def __init__(self, services: Services, config: BrokerConfig) -> None:
        self.by_peer: dict[bytes, Session] = {}
        self.topics: dict[str, Topic] = {}
        self.writers: dict[str, Stream] = {}
        # Streams that wait for a name whose writer may be dead, and since when.
        self.claims: dict[Stream, float] = {}
        self.echoes: dict[Subscription, _Echo] = {}
        self._services = services
        self._config = config
        self._by_client: dict[str, Session] = {}
        self._open = 0

    def greet(self, peer: bytes, client: str, now: float) -> None:
        for earlier in (self.by_peer.get(peer), self._by_client.get(client)):
            if earlier and earlier.peer in self.by_peer:
                self.detach(earlier, now)
        self.by_peer[peer] = self._by_client[client] = Session(peer, client, now)

    def detach(self, session: Session, now: float) -> None:
        """Forget a connection. What it sent under a name still runs, for the consumers' sake."""
        del self.by_peer[session.peer], self._by_client[session.client]
        for number in [*session.streams, *session.subscriptions]:
            self.close(session, number, now, finish_named=True)
        self.settle_claims(now)

    def _check_new(self, session: Session, number: int, name: str) -> None:
        limits = self._services.limits
        check_name("stream", name, limits)
        if number in session.streams or number in session.subscriptions:
            raise InferenceError(INVALID_INPUT, f"stream number {number} is in use on this connection")
        if len(session.streams) + len(session.subscriptions) >= limits.streams:
            raise InferenceError(
                TOO_LARGE, f"a client may have {limits.streams} streams and subscriptions open"
            )
        if self._open >= self._config.max_streams:
            raise InferenceError(
                TOO_LARGE,
                f"the broker has {self._open} streams open, its limit; raise max_streams or end some",
            )

    def open(self, session: Session, opening: Open, now: float) -> None:
        self._check_new(session, opening.stream, opening.name)
        check_name("model", opening.model, self._services.limits)
        if opening.name and not (opening.epoch and opening.ordered):
            raise InferenceError(INVALID_INPUT, "a named stream must be ordered and have an epoch")
        if opening.overflow == "drop_oldest" and not opening.max_pending:
            raise InferenceError(INVALID_INPUT, "a stream that drops its oldest requests needs max_pending")
        stream = session.streams[opening.stream] = Stream(
            self._services, session.peer, session.client, opening
        )
        self._open += 1
        if opening.name and not self._take_name(stream, now):
            stream.pause(opening.seq, None)
            self.claims[stream] = now
            self._probe(self.writers[opening.name], now)

    def _take_name(self, stream: Stream, now: float) -> bool:
        name = stream.opening.name
        if writer := self.writers.get(name):
            if writer.peer and not writer.ended and (writer.client != stream.client or writer.ending):
                return False
            if writer.client == stream.client and writer.opening.epoch == stream.opening.epoch:
                # The same producer, reconnected: it sends all of this again.
                writer.topic = None
            if writer.peer and not writer.ended:
                failure = Failure(DROPPED, f"this client opened stream {quoted(name)} again")
                self.refuse(self.by_peer[writer.peer], writer.opening.stream, failure, now)
            else:
                self._abandon(writer, now)
        stream.topic = self._topic(name, now)
        stream.topic.stats.opened(stream.opening.model, now)
        self.writers[name] = stream
        return True

    def settle_claims(self, now: float) -> None:
        """Give a name to its claimant once the writer is gone; refuse once the writer shows life."""
        for stream, since in list(self.claims.items()):
            if self._take_name(stream, now):
                del self.claims[stream]
                stream.resume()
                continue
            writer = self.writers[stream.opening.name]
            assert writer.peer and stream.peer
            if not writer.ending and self.by_peer[writer.peer].heard > since + _LAST_WORDS_S:
                message = (
                    f"another client is sending stream {quoted(stream.opening.name)}; "
                    "stop that producer, or choose another name"
                )
                self.refuse(
                    self.by_peer[stream.peer], stream.opening.stream, Failure(UNAUTHORIZED, message), now
                )
            else:
                self._probe(writer, now)

    def _probe(self, writer: Stream, now: float) -> None:
        """Sending is how a closed connection is found. Seldom, so that claims cannot flood the writer."""
        if writer.peer and now - (session := self.by_peer[writer.peer]).probed >= _PROBE_EVERY_S:
            session.probed = now
            self._services.outbox.to_client(writer.peer, Heartbeat())

    def refuse(self, session: Session, number: int, failure: Failure, now: float) -> None:
        self.close(session, number, now)
        self._services.outbox.to_client(session.peer, Refused(failure, number))

    def close(self, session: Session, number: int, now: float, finish_named: bool = False) -> None:
        if stream := session.streams.pop(number, None):
            self._open -= 1
            stream.peer = None
            self.claims.pop(stream, None)
            self._services.paused.pop(stream, None)
            if not (finish_named and stream.topic):
                self._abandon(stream, now)
        elif subscription := session.subscriptions.pop(number, None):
            self._open -= 1
            del subscription.topic.subscriptions[subscription]
            self.echoes.pop(subscription, None)
            subscription.topic.touched = now
            self._unblock(subscription.topic, now)

    def _abandon(self, stream: Stream, now: float) -> None:
        stream.fail_all(_GONE, now)
        stream.flush(now)
        stream.release(now, force=True)
        stream.topic = None
        if self.writers.get(stream.opening.name) is stream:
            del self.writers[stream.opening.name]

    def subscribe(self, session: Session, request: Subscribe, now: float) -> None:
        self._check_new(session, request.stream, request.name)
        session.subscriptions[request.stream] = self._topic(request.name, now).subscribe(
            session.peer, request, now
        )
        self._open += 1

    def allow(self, subscription: Subscription, credit: Allow, now: float) -> None:
        subscription.topic.allow(subscription, credit)
        self._unblock(subscription.topic, now)
        if credit.echo:
            echo = self.echoes.get(subscription)
            if not (echo and echo.number == credit.echo):
                writer = self.writers.get(subscription.topic.name)
                self.echoes[subscription] = _Echo(credit.echo, writer, writer.next_seq if writer else 0)
            self._send_echo(subscription, now)

    def send_echoes(self, now: float) -> None:
        for subscription in list(self.echoes):
            self._send_echo(subscription, now)

    def _send_echo(self, s: Subscription, now: float) -> None:
        """Tell a consumer that it has all that was here when it asked, so that it may go on elsewhere.

        Requests that were under way count, unless they have stopped moving.
        """
        number, writer, seq = self.echoes[s]
        if s.topic.has_sent_all(s):
            if writer and writer.topic and writer.order.next_seq < seq:
                still_s = min(writer.lag_s(now), now - s.topic.published_at)
                if still_s < self._config.client_timeout_s / 2:
                    return
            self._services.outbox.outcome(s.peer, Outcome(s.stream, 0, 0, echo=number), [])
        del self.echoes[s]

    def _unblock(self, topic: Topic, now: float) -> None:
        if writer := self.writers.get(topic.name):
            writer.release(now)

    def _topic(self, name: str, now: float) -> Topic:
        if name not in self.topics:
            if len(self.topics) >= 2 * self._config.max_streams:
                self._forget_topics(keep=self._config.max_streams // 2, now=now)
            config = self._config
            self.topics[name] = Topic(
                name, self._services.outbox, config.replay_results, config.replay_mb << 20, now
            )
        return self.topics[name]

    def _forget_topics(self, keep: int, now: float) -> None:
        for writer in list(self.writers.values()):
            if writer.peer is None:
                writer.flush(now)
                if not writer.usage.bytes:
                    self._abandon(writer, now)
        unused = [t for t in self.topics.values() if not t.subscriptions and t.name not in self.writers]
        for rank, topic in enumerate(sorted(unused, key=lambda t: -t.touched)):
            if rank >= keep or now - topic.touched > TOPIC_EXPIRY_S:
                del self.topics[topic.name]

    def expire(self, now: float) -> None:
        for session in list(self.by_peer.values()):
            if now - session.heard > self._config.client_timeout_s + session.grace_s:
                self.detach(session, now)
        self._forget_topics(keep=self._config.max_streams, now=now)

    def share_replay(self, max_bytes: int) -> None:
        """Keep all replay buffers together within `max_bytes`, by cutting the largest."""
        if sum(topic.bytes for topic in self.topics.values()) > max_bytes:
            by_size = sorted(self.topics.values(), key=lambda topic: topic.bytes)
            for done, topic in enumerate(by_size):
                topic.trim(max(0, max_bytes) // (len(by_size) - done))
                max_bytes -= topic.bytes

    def status(self, now: float) -> list[StreamStatus]:
        return [self.stream_status(topic, now) for _, topic in sorted(self.topics.items())]

    def stream_status(self, topic: Topic, now: float) -> StreamStatus:
        """Safe from any thread."""
        writer, stats = self.writers.get(topic.name), topic.stats
        ended_at = stats.ended_at
        laggards, held_up = topic.laggards(), writer.order.requests if writer else 0
        lags = (topic.published - s.passed + (held_up if s.lossless else 0) for s in laggards)
        return StreamStatus(
            name=topic.name,
            model=stats.model,
            published=topic.published,
            pending=writer.usage.requests if writer else 0,
            consumers=len(topic.subscriptions),
            errors=stats.errors.total(),
            queued=writer.queued if writer else 0,
            lag_s=writer.lag_s(now) if writer else 0.0,
            idle_s=None if stats.finished or stats.model is None else max(0.0, now - stats.last_input),
            consumer_lag=max(lags, default=0),
            blocked=any(s.lossless for s in laggards),
            failing=stats.failing if writer else None,
            ended_s=None if ended_at is None else max(0.0, now - ended_at),
        )
