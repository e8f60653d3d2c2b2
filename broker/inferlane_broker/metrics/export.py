"""Defines every metric, and copies its values out of the broker into a snapshot of plain data.

This runs on the loop's thread, in short steps with turns of the loop between them. The broker may change
at any `yield`, so each container is copied before it is walked.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from inferlane_broker.broker import Broker
from inferlane_broker.counters import OK, REASONS, UNKNOWN, Histogram
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_schemas.errors import CODES, printable
from inferlane_schemas.wire.status import CONFIGURATION

# The label that the named streams beyond `max_metric_streams` share.
OTHER = "(other)"
Labels = tuple[str, ...]


class Family(NamedTuple):
    """One metric. `series` has a number or a copy of a histogram for each set of label values."""

    type: str
    name: str
    text: str
    labels: Labels
    series: dict[Labels, Any]


class MetricsSnapshot:
    """Each method declares a family, and returns its series to be filled in."""

    def __init__(self) -> None:
        self.families: list[Family] = []

    def counter(self, name: str, text: str, *labels: str) -> dict[Labels, float]:
        return self._declare("counter", name, text, labels)

    def gauge(self, name: str, text: str, *labels: str) -> dict[Labels, float]:
        return self._declare("gauge", name, text, labels)

    def histogram(self, name: str, text: str, *labels: str) -> dict[Labels, Histogram]:
        return self._declare("histogram", name, text, labels)

    def _declare(self, kind: str, name: str, text: str, labels: Labels) -> dict[Labels, Any]:
        self.families.append(Family(kind, f"inferlane_{name}", text, labels, {}))
        return self.families[-1].series


class BrokerCollector:
    def __init__(self, broker: Broker, clock: Callable[[], float]) -> None:
        self._broker = broker
        self._catalog = broker.catalog
        self._clock = clock

    def fill(self, out: MetricsSnapshot) -> Iterator[None]:
        """Take a snapshot in steps. Each step covers one model, worker, stream, node or waiting task."""
        for part in (self._requests, self._queues, self._batches, self._models, self._workers, self._streams):
            yield from part(out)
        yield from self._nodes(out)

    def _known(self) -> list[ModelState]:
        return [self._catalog.entries[name] for name in sorted(self._catalog.known)]

    def _requests(self, out: MetricsSnapshot) -> Iterator[None]:
        counts = self._broker.counts
        out.counter("received_requests", "Requests admitted.")[()] = counts.received
        out.gauge("pending_requests", "Requests admitted and not ended.")[()] = counts.pending
        out.counter("withdrawn_requests", "Requests whose outcome went to nobody.")[()] = counts.withdrawn
        out.counter("malformed_messages", "Messages that broke the protocol.")[()] = self._broker.malformed
        requests = out.counter("requests", "Requests that ended, by outcome.", "model", "outcome")
        duration = out.histogram("request_duration_seconds", "Time from admission to outcome.", "model")
        queued = out.histogram("queue_wait_seconds", "A request's time until a worker took it.", "model")
        redeliveries = out.counter("redeliveries", "Requests taken back from a lost worker.", "model")
        for name, stats in list(self._catalog.stats.items()):
            for outcome in (OK, *CODES):
                requests[name, outcome] = stats.outcomes[outcome]
            duration[name,], queued[name,] = stats.duration.copy(), stats.queued.copy()
            redeliveries[name,] = stats.redeliveries
            yield

    def _queues(self, out: MetricsSnapshot) -> Iterator[None]:
        requests = out.gauge("queue_requests", "Requests waiting for a worker.", "model")
        size = out.gauge("queue_bytes", "The size of the requests waiting for a worker.", "model")
        age = out.gauge("queue_oldest_age_seconds", "The longest present wait for a worker.", "model")
        reorder = out.gauge("reorder_requests", "Outcomes that wait for their turn in a stream.", "model")
        waiting: Counter[str] = Counter()
        for stream in self._broker.connections.streams():
            waiting[stream.opening.model] += stream.delivery.order.requests
            yield
        for model in self._known():
            key, now, states = (model.name,), self._clock(), self._catalog.with_chains(model)
            requests[key] = sum(each.queue.requests for each in states)
            size[key], age[key] = sum(each.queue.bytes for each in states), 0.0
            reorder[key] = waiting[model.name]
            yield
            # Queues are not in order of arrival, and keeping that order too would cost every request.
            for task in (task for each in states for task in each.waiting()):
                age[key] = max(age[key], now - task.arrived)
                yield

    def _batches(self, out: MetricsSnapshot) -> Iterator[None]:
        batches = out.counter("batches", "Batches, by why they left.", "model", "reason")
        rows = out.histogram("batch_rows", "Rows in each batch, without filler.", "model")
        filler = out.counter("filler_rows", "Rows added to fill batches.", "model")
        wait = out.histogram("batch_wait_seconds", "A batch's time in a worker's queue.", "model")
        prepare = out.histogram("batch_prepare_seconds", "A batch's time being assembled.", "model")
        run = out.histogram("batch_run_seconds", "A batch's time in the model.", "model")
        for name, stats in list(self._catalog.stats.items()):
            for reason in REASONS:
                batches[name, reason] = stats.reasons[reason]
            filler[name,] = stats.filler_rows
            rows[name,], wait[name,] = stats.batch_rows.copy(), stats.wait.copy()
            prepare[name,], run[name,] = stats.prepare.copy(), stats.run.copy()
            yield

    def _models(self, out: MetricsSnapshot) -> Iterator[None]:
        ready = out.gauge("model_ready", "1 if it, or each of its nodes, has a worker.", "model")
        workers = out.gauge("workers", "Workers that serve a model.", "model", "device")
        text = "Workers by the provider really in use and the model's version."
        kinds = out.gauge("model_workers", text, "model", "provider", "version")
        text = "1 if the last change to a model, or to the configuration, is not in effect."
        failed, errors = out.gauge("reload_failed", text, "model"), self._broker.reload_errors()
        for name in sorted({CONFIGURATION, *errors, *self._catalog.known}):
            failed[printable(name),] = name in errors
        for model in self._known():
            ready[model.name,] = model.served
            devices = Counter(replica.worker.registration.device for replica in model.replicas)
            workers |= {(model.name, device): devices[device] for device in model.devices}
            kinds |= Counter((model.name, each.info.provider, each.info.version) for each in model.replicas)
            yield

    def _workers(self, out: MetricsSnapshot) -> Iterator[None]:
        stats = self._broker.dispatcher.stats
        out.counter("worker_restarts", "Times that a worker died, hung or was cut off.")[()] = stats.restarts
        busy = out.counter("worker_busy_seconds", "Time spent preparing and running batches.", "worker")
        memory = out.gauge("worker_memory_bytes", "A worker's resident memory.", "worker")
        stalled = out.gauge("worker_stalled_seconds", "Time with work and without an answer.", "worker")
        busy |= {(name,): totals.busy_s for name, totals in stats.by_name.items()}
        # A worker that reconnects is here twice for a moment. Its later connection counts.
        for worker in list(self._broker.dispatcher.workers.values()):
            key = (worker.registration.name,)
            memory[key], stalled[key] = worker.memory_bytes, worker.stalled_s(self._clock())
            yield

    def _streams(self, out: MetricsSnapshot) -> Iterator[None]:
        labels = ("stream", "model")
        requests = out.counter("stream_requests", "Outcomes published.", *labels, "outcome")
        lag = out.gauge("stream_lag_seconds", "The age of the oldest request not yet published.", *labels)
        queued = out.gauge("stream_queue_requests", "Requests waiting for a worker.", *labels)
        idle = out.gauge("stream_idle_seconds", "Time since the last input, until it ends.", *labels)
        ended = out.gauge("stream_ended_seconds", "Time since its producer ended it.", *labels)
        behind = out.gauge("stream_consumer_lag_results", "Results a consumer has yet to take.", *labels)
        registry = self._broker.named_streams
        named_streams = [named for named in registry.by_name.values() if named.stats.model is not None]
        # Live streams come first, and the older of them, so that a stream keeps its series.
        named_streams.sort(key=attrgetter("stats.finished"))
        for rank, named in enumerate(named_streams):
            status = registry.stream_status(named, self._clock())
            # Escaping control characters can also give two streams one label.
            name = printable(named.name) if rank < self._broker.config.max_metric_streams else OTHER
            key = (name, status.model if status.model in self._catalog.known else UNKNOWN)
            if name != OTHER:
                for outcome, count in {OK: named.stats.ok, **named.stats.errors}.items():
                    requests[*key, outcome] = requests.get((*key, outcome), 0) + count
                if key not in lag and status.ended_s is not None:
                    ended[key] = status.ended_s
            values = (status.lag_s, status.queued, status.consumer_lag, status.idle_s)
            for gauge, value in zip((lag, queued, behind, idle), values, strict=True):
                if value is not None:
                    gauge[key] = max(value, gauge.get(key, value))
            yield

    def _nodes(self, out: MetricsSnapshot) -> Iterator[None]:
        labels = ("model", "node")
        requests = out.counter("node_requests", "A pipeline node's runs, by outcome.", *labels, "outcome")
        text = "Time from a node's inputs to its outputs."
        duration = out.histogram("node_duration_seconds", text, *labels)
        for name, pipeline in list(self._broker.pipelines.by_name.items()):
            for node, stats in pipeline.stats.items():
                for outcome, count in {OK: 0, **stats.outcomes}.items():
                    requests[name, node, outcome] = count
                duration[name, node] = stats.duration.copy()
                yield
