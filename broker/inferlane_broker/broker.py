"""The broker without its sockets: messages and the time go in, and messages come out.

`Broker` passes each message to the component that owns the state, and `step` ends each turn of the loop.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial

from inferlane_broker.capacity.admission import Admission
from inferlane_broker.capacity.leases import Lease
from inferlane_broker.capacity.outbox import Outbox, Send
from inferlane_broker.clients.connections import ClientConnection, ClientConnections
from inferlane_broker.clients.named_streams import NamedStreams
from inferlane_broker.clients.resting import Resting
from inferlane_broker.clients.stream import Stream
from inferlane_broker.counters import RequestCounts
from inferlane_broker.pipelines.pending_edit import PendingEdit
from inferlane_broker.pipelines.registry import PipelineRegistry
from inferlane_broker.scheduling.backpressure import Backpressure
from inferlane_broker.scheduling.catalog import Catalog, InService
from inferlane_broker.scheduling.dispatch import Dispatcher
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.state.store import StateRoom
from inferlane_broker.workers.fleet import Fleet
from inferlane_schemas.config.tables import BrokerConfig, Config
from inferlane_schemas.errors import INVALID_INPUT, UNAVAILABLE, InferenceError, ProtocolError
from inferlane_schemas.wire import client as wire
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Goodbye, Heartbeat, Reset, Share, Shared, Standing, Welcome
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.status import CONFIGURATION, Status
from inferlane_transport.segments import Attach, unavailable

# The tick while requests are pending. Each sends busy workers a heartbeat, which detects a closed connection.
BUSY_TICK_S = 0.1
# A model may lack workers this long before clients are told to prefer other brokers.
_UNSERVED_AFTER_S = 2.0
_RESHAPED = Failure(
    UNAVAILABLE, "the model's windows, join or kind changed in the configuration; open the stream again"
)


class Broker:
    def __init__(
        self,
        config: BrokerConfig,
        models: Iterable[str],
        now: float,
        graphs: Config | None = None,
        name: str = "",
    ) -> None:
        """`graphs` is the configuration with the pipelines and joins. No two brokers share a `name`."""
        self.name = name
        self.config = config
        models = list(models)
        self.catalog = Catalog(now, settled=bool(models))
        self.counts = RequestCounts()
        self._limits = limits = config.limits()
        self.admission = Admission(config.max_queue_requests, config.max_queue_bytes, limits.stream_requests)
        self._outbox = Outbox(self.admission)
        self.tracker = Tracker(self.catalog, Backpressure(self.admission))
        self.dispatcher = Dispatcher(self.tracker, self._outbox, name)
        self.pipelines = PipelineRegistry(config, self.tracker, self.admission)
        self.fleet = Fleet(
            config,
            self.tracker,
            self.dispatcher,
            self.pipelines,
            self._outbox,
            self._edit_fits,
            lambda ref: self.attach(ref),
        )
        self.named_streams = NamedStreams(config, self.admission, self._outbox)
        shared = (limits, self.admission, self.tracker, self._outbox, self.counts, self.pipelines)
        self.resting = Resting(self.catalog.entries)
        new_stream = partial(Stream, *shared, StateRoom(self.admission, config), self.resting)
        self.connections = ClientConnections(config, self.named_streams, self._outbox, new_stream)
        self._cancelling: dict[Stream, None] = {}
        self.malformed = 0
        self._reload_errors: Mapping[str, str] = {}
        # The server sets this to the function that maps a peer's shared memory.
        self.attach: Attach = unavailable
        self._from_client = codec.from_client(limits)
        self._client_beat_s = config.client_timeout_s / 10
        self._idle_tick_s = min(self.fleet.beat_s, self._client_beat_s)
        self._busy_tick_s = min(BUSY_TICK_S, self._idle_tick_s)
        self._started = self._ticked = self._swept = now
        self._drain_until = math.inf
        self._standing = Standing()
        self._served_at: dict[str, float] = {}
        # A new configuration that waits for workers to fit it, and the reason.
        self._edit: PendingEdit | None = None
        self._obstacle: str | None = None
        self._configure(models, PendingEdit(graphs or Config()), now)

    # Configuration

    def configure(self, config: Config, now: float) -> None:
        """Replace the models and pipelines as soon as the workers allow. Raises SetupError."""
        self._edit = PendingEdit(config)
        self._try_edit(now)

    @property
    def waiting_edit(self) -> str | None:
        """Why the last configuration is not in effect yet, if it is not."""
        return self._obstacle and f"the edit waits for workers that fit it: {self._obstacle}"

    def switch(self, config: Config, versions: Mapping[str, InService], now: float) -> None:
        """Take a configuration and its versions in one step. `serve` has checked that they fit."""
        self._configure(config.models, PendingEdit(config), now, versions)

    def _try_edit(self, now: float) -> None:
        if edit := self._edit:
            self._obstacle = edit.obstacle(self.catalog, {})
            if not self._obstacle:
                self._edit = None
                self._configure(edit.config.models, edit, now)

    def _edit_fits(self, instead: Mapping[str, ModelInfo]) -> bool:
        return self._edit is not None and not self._edit.obstacle(self.catalog, instead)

    def _configure(
        self,
        models: Iterable[str],
        edit: PendingEdit,
        now: float,
        versions: Mapping[str, InService] | None = None,
    ) -> None:
        config, graphs, contracts = edit.config, edit.graphs, edit.contracts
        reshaped = self.pipelines.reshaped_by(config, graphs)
        self.connections.close_streams_of(reshaped, _RESHAPED, now)
        for name in reshaped:
            self.fleet.fail_calls_to(name, _RESHAPED, now)
        self.catalog.configure([*models, *graphs], contracts, now)
        changed = self.pipelines.configure(config, graphs, now)
        together = self.pipelines.restart_if_mixed(changed | self.catalog.changed_by(versions or {}), now)
        if versions:
            self.catalog.put_in_service(versions, at_once=together)
        self.fleet.offers.review(self.catalog.entries.values(), now)
        if reshaped:
            news = Heartbeat(joins=self.pipelines.joined, windows=self.pipelines.windowed)
            for peer in self.connections.by_peer:
                self._outbox.to_client(peer, news)
        self._remove_models(now)

    def _remove_models(self, now: float) -> None:
        catalog, held = self.catalog, self.dispatcher.names_in_workers()
        self.fleet.offers.chains.forget_unused(held)
        for name in catalog.remove_due(held, now):
            failure = catalog.refusal(name, now)
            assert failure
            for stream in self.connections.streams():
                if stream.opening.model == name:
                    stream.fail_all(failure, now)
            self.fleet.fail_calls_to(name, failure, now)
            self._served_at.pop(name, None)
        catalog.forget_unknown()

    # Clients

    def on_client(self, peer: bytes, parts: Parts, now: float) -> None:
        if self.resting.rest_s:
            self.resting.after_rest(peer, now)
        try:
            message, payload = self._from_client.decode(parts)
        except ProtocolError as error:
            self.malformed += 1
            self._outbox.to_client(peer, wire.Refused(Failure(INVALID_INPUT, str(error))))
            return
        connection = self.connections.by_peer.get(peer)
        if connection and type(message) is wire.Requests:
            connection.heard, connection.grace_s = now, 0.0
            self._on_requests(connection, message, payload, now)
            return
        if isinstance(message, wire.Hello | wire.Subscribe | wire.Ask):
            self.resting.stay_awake(now)
        if isinstance(message, wire.Hello):
            self.connections.greet(peer, message.client, now)
            self._outbox.greet(peer, message)
            self._outbox.to_client(peer, self._welcome(now))
        elif connection:
            connection.heard = now
            connection.grace_s = message.grace_s if isinstance(message, Heartbeat) else 0.0
            self._on_control(connection, message, payload, now)
        else:
            if isinstance(message, wire.Close | Goodbye):
                number = message.stream if isinstance(message, wire.Close) else None
                self.connections.release_held_for(peer, number, now)
            if not isinstance(message, Goodbye):
                self._outbox.to_client(peer, Reset())

    def _welcome(self, now: float) -> Welcome:
        return Welcome(
            self._client_beat_s * 1000,
            self.config.client_timeout_s * 500,
            self._limits,
            broker=self.name,
            standing=self._standing,
            joins=self.pipelines.joined,
            windows=self.pipelines.windowed,
            uptime_ms=(now - self._started) * 1000,
            packed=True,
        )

    def _on_requests(
        self, connection: ClientConnection, message: wire.Requests, payload: Parts, now: float
    ) -> None:
        position = 0
        for run in message.runs:
            parts = payload[position : (position := position + len(run.tensors))]
            lease = None
            if run.lease is not None:
                lease = Lease(connection.segment, partial(self._outbox.end_lease, connection.peer, run.lease))
            try:
                if not (stream := connection.streams.get(run.stream)):
                    raise ProtocolError("it is not open; send `open` before its first run")
                stream.on_run(run, parts, connection.segment, lease, now)
            except ProtocolError as error:
                self.malformed += 1
                failure = Failure(INVALID_INPUT, f"stream {run.stream}: {error}")
                self.connections.refuse(connection, run.stream, failure, now)
            if lease:
                lease.let_go()

    def _on_control(
        self, connection: ClientConnection, message: wire.FromClient, payload: Parts, now: float
    ) -> None:
        match message:
            case wire.Open() | wire.Subscribe() | wire.Restore():
                try:
                    if isinstance(message, wire.Open):
                        self.connections.open(connection, message, payload, now)
                    elif isinstance(message, wire.Subscribe):
                        self.connections.subscribe(connection, message, now)
                    elif stream := connection.streams.get(message.stream):
                        stream.on_restore(message, payload, now)
                except InferenceError as error:
                    failure = Failure(error.code, error.message)
                    self.connections.refuse(connection, message.stream, failure, now)
            case wire.Allow() if subscription := connection.subscriptions.get(message.stream):
                self.named_streams.allow(subscription, message, now)
            case wire.Allow() if stream := connection.streams.get(message.stream):
                stream.on_allow(message, now)
            case wire.Resume() if stream := connection.streams.get(message.stream):
                if stream not in self.connections.claims:
                    stream.on_resumed()
            case wire.Cancel() if stream := connection.streams.get(message.stream):
                stream.cancel_soon(message.seq, message.count, message.expired)
                self._cancelling[stream] = None
            case wire.Flush() if stream := connection.streams.get(message.stream):
                stream.on_flush(now)
            case Share():
                connection.segment = self.attach(message.segment)
                self._outbox.to_client(connection.peer, Shared(connection.segment is not None))
            case wire.Close():
                self.connections.close(connection, message, now)
            case wire.Ask():
                self._outbox.to_client(connection.peer, self.status(message, now))
            case Heartbeat():
                self.connections.release_held(connection.client, now)
            case Goodbye():
                self.connections.detach(connection, now, may_return=False)

    def on_sent(self, peer: bytes, receipt: int, now: float) -> None:
        """A message with a receipt has left the process, or never will."""
        self._outbox.on_sent(peer, receipt, now)

    # Workers

    def on_worker(self, peer: bytes, parts: Parts, now: float) -> None:
        if self.resting.rest_s:
            # An answer must not overtake a deadline that has passed during the rest.
            self.tracker.expire(now)
        try:
            if self.fleet.on_message(peer, parts, now):
                self._try_edit(now)
                self._review_standing(now)
        except ProtocolError:
            self.malformed += 1

    def expect(self, names: Collection[str]) -> None:
        """Let requests for these models and functions wait, because `serve` is starting their workers.

        Safe from any thread.
        """
        self.catalog.expect(names)

    def on_failed_start(self) -> None:
        """Count a worker that died while loading, and so never connected. Call it on the loop's thread."""
        self.dispatcher.stats.count_restart()

    def _review_standing(self, now: float) -> None:
        for name in self.catalog.known - self.catalog.functions:
            if self.catalog.entries[name].served:
                self._served_at[name] = now
        served = sorted(name for name, at in self._served_at.items() if now - at < _UNSERVED_AFTER_S)
        standing = Standing(self.admission.draining, tuple(served))
        if standing != self._standing:
            self._standing = standing
            for peer in self.connections.by_peer:
                self._outbox.to_client(peer, Heartbeat(standing=standing))

    def on_unreachable(self, send: Send, now: float) -> None:
        """A message could not be queued: the peer is gone, or has long stopped reading."""
        if not send.to_worker:
            if connection := self.connections.by_peer.get(send.peer):
                self.connections.detach(connection, now)
        elif worker := self.dispatcher.workers.get(send.peer):
            self.fleet.lose(worker, "its connection closed", now)

    # Time

    def step(self, now: float) -> list[Send]:
        """End a turn of the loop: act on its messages and on the time, and return what to send."""
        while self._cancelling:
            self._cancelling.popitem()[0].apply_cancellations(now)
        if now >= self.tracker.next_deadline():
            self.tracker.expire(now)
        if now >= self._ticked + self._busy_tick_s and now >= self._next_tick():
            self._tick(now)
        self.pipelines.on_time(now)
        if self.catalog.sites_changed:
            sites = self.catalog.take_sites()
            for stream in self.connections.streams():
                stream.follow_sites(sites.get(stream.opening.model, ()), now)
        self.dispatcher.dispatch(now)
        if self.admission.paused:
            self.admission.resume_paused()
        return self._outbox.take()

    def next_wake(self) -> float:
        """Deadlines that pass during a rest end their requests together, after it."""
        return min(
            max(self.tracker.next_deadline(), self.resting.until),
            self._next_tick(),
            self.pipelines.next_wake(),
            self.dispatcher.next_wake(),
        )

    def _next_tick(self) -> float:
        busy = (
            self.counts.pending
            or self.connections.claims
            or self.named_streams.echoes
            or self.admission.draining
        )
        return self._ticked + (self._busy_tick_s if busy else self._idle_tick_s)

    def _tick(self, now: float) -> None:
        # If the broker itself was stalled, a peer's silence is no sign that the peer is dead.
        stalled = now - self._ticked > 3 * self.fleet.beat_s
        self._ticked = now
        self.fleet.tick(stalled, now)
        self._try_edit(now)
        self.connections.settle_claims(now)
        self.named_streams.send_echoes(now)
        self._review_standing(now)
        # Replay logs get half of the free bytes, so that the queues can grow until the next tick.
        self.named_streams.share_replay((self.admission.max_bytes - self.admission.total.bytes) // 2)
        self.tracker.give_up_unserved(self.config.unavailable_after_s, now)
        self._remove_models(now)
        if now - self._swept >= self._client_beat_s * 0.9:
            self._sweep_clients(stalled, now)

    def _sweep_clients(self, stalled: bool, now: float) -> None:
        self._swept = now
        unknown = self.catalog.unknown()
        for connection in self.connections.by_peer.values():
            if stalled:
                connection.heard = now
            self._outbox.to_client(connection.peer, Heartbeat())
            for stream in connection.streams.values() if unknown else ():
                if stream.opening.model in unknown and (refusal := stream.refusal(now)):
                    stream.fail_all(refusal, now)
        self.connections.expire(now)

    # Stopping and status

    def drain(self, now: float) -> None:
        """Take no more requests. Clients keep them, and send them to the next broker."""
        self.admission.drain()
        self._drain_until = min(self._drain_until, now + self.config.drain_timeout_s)

    def drained(self, now: float) -> bool:
        if not self.admission.draining:
            return False
        # What waits in a window or a join cannot finish without more input, and goes to the next broker.
        has_work = self.dispatcher.has_work() or self.pipelines.slices.unfinished
        unfinished = has_work or any(named.laggards() for named in self.named_streams.by_name.values())
        return not unfinished or now >= self._drain_until

    @property
    def ready(self) -> bool:
        return self.catalog.is_ready() and not self.admission.draining

    def status(self, ask: wire.Ask, now: float) -> Status:
        return Status(
            id=ask.id,
            ready=self.ready,
            uptime_s=now - self._started,
            clients=len(self.connections.by_peer),
            received=self.counts.received,
            pending=self.counts.pending,
            models=self.catalog.status(),
            workers=[w.status(now) for w in self.dispatcher.workers.values() if not w.leaving],
            streams=self.named_streams.status(now) if ask.streams else [],
            reload_errors=self.reload_errors(),
        )

    def show_reload_errors(self, errors: Mapping[str, str]) -> None:
        """Record why changes to the configuration or models are not in effect. Safe from any thread."""
        self._reload_errors = errors

    def reload_errors(self) -> dict[str, str]:
        waiting = {CONFIGURATION: why} if (why := self.waiting_edit) else {}
        return {**self.fleet.reload_errors(), **waiting, **self._reload_errors}

    def validate(self) -> None:
        """Check each component's counts against what it really holds. Raises AssertionError."""
        streams, counts = self.connections.streams(), self.counts
        pending, size = 0, self.dispatcher.validate() + self.pipelines.validate() + self._outbox.validate()
        for stream in streams:
            requests, held = stream.validate()
            pending += requests
            size += held
        size += self.named_streams.validate()
        self.connections.validate()
        self.admission.validate([stream.usage for stream in streams], size)
        ended = sum(stats.outcomes.total() for stats in self.catalog.stats.values())
        ended += self.catalog.forgotten_outcomes
        assert counts.pending == pending == counts.received - ended - counts.withdrawn, (
            "requests are miscounted"
        )
