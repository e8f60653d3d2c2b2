"""The registry of named streams: which stream writes under each name, and when a name is forgotten."""

from functools import partial
from typing import NamedTuple

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.clients.stream import Stream
from inferlane_broker.outcomes.subscriptions import NamedStream, Subscription
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.wire.client import Allow, Outcome
from inferlane_schemas.wire.common import AWAY_S
from inferlane_schemas.wire.status import StreamStatus


class _Echo(NamedTuple):
    """A consumer's request for an echo: the number to send back, and the writer's next seq at that time."""

    number: int
    writer: Stream | None
    seq: int


class NamedStreams:
    def __init__(self, config: BrokerConfig, admission: Admission, outbox: Outbox) -> None:
        self.by_name: dict[str, NamedStream] = {}
        self.writers: dict[str, Stream] = {}
        self.echoes: dict[Subscription, _Echo] = {}
        self._config = config
        self._admission = admission
        self._outbox = outbox
        self._logs = Usage()
        # Writers whose producers have disconnected, and since when.
        self._orphans: dict[Stream, float] = {}

    def named(self, name: str, now: float) -> NamedStream:
        if name not in self.by_name:
            config = self._config
            if len(self.by_name) >= 2 * config.max_streams:
                self.expire(now, keep=config.max_streams // 2, patience_s=0.0)
            unblock = partial(self._unblock, name)
            self.by_name[name] = NamedStream(
                name, self._outbox, self._admission, config, self._logs, unblock, now
            )
        return self.by_name[name]

    def _unblock(self, name: str, now: float) -> None:
        if writer := self.writers.get(name):
            writer.delivery.release(now)

    # Writers

    def give_name(self, stream: Stream, now: float) -> None:
        named = self.named(stream.opening.name, now)
        named.stats.opened(stream.opening.model, now)
        stream.delivery.publish_to(named)
        self.writers[named.name] = stream

    def orphan(self, writer: Stream, now: float) -> None:
        """Keep a writer whose producer has disconnected, so that its consumers get its pending outcomes."""
        self._orphans[writer] = now

    def abandon(self, stream: Stream, now: float, end_seq: int | None = None) -> None:
        stream.abandon(now, end_seq)
        self._orphans.pop(stream, None)
        if self.writers.get(stream.opening.name) is stream:
            del self.writers[stream.opening.name]

    # Consumers

    def allow(self, subscription: Subscription, credit: Allow, now: float) -> None:
        subscription.named.allow(subscription, credit, now)
        if credit.echo:
            echo = self.echoes.get(subscription)
            if not (echo and echo.number == credit.echo):
                writer = self.writers.get(subscription.named.name)
                self.echoes[subscription] = _Echo(credit.echo, writer, writer.next_seq if writer else 0)
            self._send_echo(subscription, now)

    def suspend(self, subscription: Subscription) -> None:
        self.echoes.pop(subscription, None)
        subscription.suspend()

    def unsubscribe(self, subscription: Subscription, now: float) -> None:
        self.suspend(subscription)
        subscription.named.unsubscribe(subscription, now)

    def send_echoes(self, now: float) -> None:
        for subscription in list(self.echoes):
            self._send_echo(subscription, now)

    def _send_echo(self, s: Subscription, now: float) -> None:
        """Tell a consumer that it has every outcome from before it asked, so that it may change brokers.

        The echo also waits for the requests that were pending then, unless their stream is stuck.
        """
        number, writer, seq = self.echoes[s]
        if s.named.has_sent_all(s):
            if writer and writer.delivery.named and writer.delivery.order.next_seq < seq:
                still_s = min(writer.delivery.lag_s(now), now - s.named.published_at)
                if still_s < self._config.client_timeout_s / 2:
                    return
            writer = self.writers.get(s.named.name)
            epoch = writer.opening.epoch if writer and not writer.delivery.ended else ""
            self._outbox.outcome(s.peer, Outcome(s.stream, 0, 0, epoch=epoch, echo=number), [])
        elif s.has_credit:
            return
        del self.echoes[s]

    # Time and room

    def expire(self, now: float, keep: int, patience_s: float) -> None:
        """Drop orphaned writers that are done, and unused names past the `keep` most recent.

        A producer that comes back within `patience_s` goes on with its windows, so they stay open till then.
        """
        for writer, since in list(self._orphans.items()):
            if now - since >= patience_s:
                writer.stop_waiting(now)
            if not writer.usage.bytes:
                self.abandon(writer, now)
        unused = [n for name, n in self.by_name.items() if not n.subscriptions and name not in self.writers]
        for rank, named in enumerate(sorted(unused, key=lambda named: -named.touched)):
            if rank >= keep or now - named.touched > AWAY_S:
                self._logs.bytes -= self.by_name.pop(named.name).bytes

    def share_replay(self, max_bytes: int) -> None:
        """Keep all replay logs together within `max_bytes`, by cutting the largest."""
        if self._logs.bytes > max_bytes:
            by_size = sorted(self.by_name.values(), key=lambda named: named.bytes)
            for done, named in enumerate(by_size):
                named.trim(max(0, max_bytes) // (len(by_size) - done))
                max_bytes -= named.bytes

    # Status

    def status(self, now: float) -> list[StreamStatus]:
        return [self.stream_status(named, now) for _, named in sorted(self.by_name.items())]

    def stream_status(self, named: NamedStream, now: float) -> StreamStatus:
        writer, stats = self.writers.get(named.name), named.stats
        laggards = named.laggards()
        held_up = writer.delivery.order.requests if writer else 0
        lags = (named.published - s.passed + (held_up if s.lossless else 0) for s in laggards)
        return StreamStatus(
            name=named.name,
            model=stats.model,
            published=named.published,
            pending=writer.usage.requests if writer else 0,
            consumers=len(named.subscriptions),
            errors=stats.errors.total(),
            queued=writer.flow.queued if writer else 0,
            lag_s=writer.delivery.lag_s(now) if writer else 0.0,
            idle_s=None if stats.finished or stats.model is None else max(0.0, now - stats.last_input),
            consumer_lag=max(lags, default=0),
            blocked=any(s.lossless for s in laggards),
            failing=stats.failing if writer else None,
            ended_s=None if stats.ended_at is None else max(0.0, now - stats.ended_at),
        )

    def validate(self) -> int:
        """Returns the bytes that are charged for the logs."""
        assert self._logs.bytes == sum(named.bytes for named in self.by_name.values()), "logs are miscounted"
        return sum(named.validate() for named in self.by_name.values())
