"""The broker's counts as Prometheus metrics.

Collection runs on an HTTP thread beside the broker's loop, and takes no lock: it only reads, and copies each
container in one step before it walks it.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from wsgiref.types import WSGIApplication

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from inferlane_broker.broker import Broker
from inferlane_broker.counters import OK, REASONS, UNKNOWN
from inferlane_broker.metrics.scrape import Scrape
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_schemas.errors import CODES, printable
from inferlane_schemas.wire.status import CONFIGURATION, StreamStatus

# The label that the named streams beyond `max_metric_streams` share.
OTHER = "(other)"


def metrics_app(broker: Broker) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(BrokerCollector(broker, time.monotonic))
    ProcessCollector(namespace="inferlane_broker", registry=registry)
    return make_wsgi_app(registry)


class BrokerCollector(Collector):
    def __init__(self, broker: Broker, clock: Callable[[], float]) -> None:
        self._broker = broker
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        scrape = Scrape()
        for part in (self._requests, self._queues, self._batches, self._models, self._workers):
            part(scrape)
        self._streams(scrape)
        self._nodes(scrape)
        return scrape.families()

    def _known(self) -> list[ModelState]:
        catalog = self._broker.catalog
        return [model for name, model in sorted(catalog.entries.copy().items()) if name in catalog.known]

    def _label(self, model: str) -> str:
        return model if model in self._broker.catalog.known else UNKNOWN

    def _requests(self, scrape: Scrape) -> None:
        counts = self._broker.counts
        scrape.counter("received_requests", "Requests admitted.")(counts.received)
        scrape.gauge("pending_requests", "Requests admitted and not ended.")(counts.pending)
        scrape.counter("withdrawn_requests", "Requests whose outcome went to nobody.")(counts.withdrawn)
        scrape.counter("malformed_messages", "Messages that broke the protocol.")(self._broker.malformed)
        requests = scrape.counter("requests", "Requests that ended, by outcome.", "model", "outcome")
        duration = scrape.histogram("request_duration_seconds", "Time from admission to outcome.", "model")
        queued = scrape.histogram("queue_wait_seconds", "A request's time until a worker took it.", "model")
        redeliveries = scrape.counter("redeliveries", "Requests taken back from a lost worker.", "model")
        for name, stats in self._broker.catalog.stats.copy().items():
            for outcome in (OK, *CODES):
                requests(stats.outcomes[outcome], name, outcome)
            duration(stats.duration, name)
            queued(stats.queued, name)
            redeliveries(stats.redeliveries, name)

    def _queues(self, scrape: Scrape) -> None:
        requests = scrape.gauge("queue_requests", "Requests waiting for a worker.", "model")
        size = scrape.gauge("queue_bytes", "The size of the requests waiting for a worker.", "model")
        age = scrape.gauge("queue_oldest_age_seconds", "The longest present wait for a worker.", "model")
        reorder = scrape.gauge("reorder_requests", "Outcomes that wait for their turn in a stream.", "model")
        waiting: Counter[str] = Counter()
        for stream in scrape.paced(self._broker.connections.streams()):
            waiting[stream.opening.model] += stream.delivery.order.requests
        for model in self._known():
            requests(model.queue.requests, model.name)
            size(model.queue.bytes, model.name)
            age(self._oldest_age(model, scrape), model.name)
            reorder(waiting[model.name], model.name)

    def _oldest_age(self, model: ModelState, scrape: Scrape) -> float:
        """Queues are not in order of arrival, and keeping them so as well would cost every request."""
        now = self._clock()
        return now - min([now, *(task.arrived for task in scrape.paced(model.waiting()))])

    def _batches(self, scrape: Scrape) -> None:
        batches = scrape.counter("batches", "Batches, by why they left.", "model", "reason")
        rows = scrape.histogram("batch_rows", "Rows in each batch, without filler.", "model")
        filler = scrape.counter("filler_rows", "Rows added to fill batches.", "model")
        wait = scrape.histogram("batch_wait_seconds", "A batch's time in a worker's queue.", "model")
        prepare = scrape.histogram("batch_prepare_seconds", "A batch's time being assembled.", "model")
        run = scrape.histogram("batch_run_seconds", "A batch's time in the model.", "model")
        for name, stats in self._broker.catalog.stats.copy().items():
            for reason in REASONS:
                batches(stats.reasons[reason], name, reason)
            rows(stats.batch_rows, name)
            filler(stats.filler_rows, name)
            wait(stats.wait, name)
            prepare(stats.prepare, name)
            run(stats.run, name)

    def _models(self, scrape: Scrape) -> None:
        ready = scrape.gauge("model_ready", "1 if it, or each of its nodes, has a worker.", "model")
        workers = scrape.gauge("workers", "Workers that serve a model.", "model", "device")
        text = "Workers by the provider really in use and the model's version."
        kinds = scrape.gauge("model_workers", text, "model", "provider", "version")
        text = "1 if the last change to a model, or to the configuration, is not in effect."
        failed, errors = scrape.gauge("reload_failed", text, "model"), self._broker.reload_errors()
        for name in sorted({CONFIGURATION, *errors, *self._broker.catalog.known.copy()}):
            failed(name in errors, printable(name))
        for model in self._known():
            ready(model.served, model.name)
            replicas = model.replicas.copy()
            devices = Counter(replica.worker.registration.device for replica in replicas)
            for device in model.devices.copy():
                workers(devices[device], model.name, device)
            for labels, count in Counter(
                (replica.info.provider, replica.info.version) for replica in replicas
            ).items():
                kinds(count, model.name, *labels)

    def _workers(self, scrape: Scrape) -> None:
        dispatcher, now = self._broker.dispatcher, self._clock()
        scrape.counter("worker_restarts", "Times that a worker died, hung or was cut off.")(
            dispatcher.stats.restarts
        )
        busy = scrape.counter("worker_busy_seconds", "Time spent preparing and running batches.", "worker")
        memory = scrape.gauge("worker_memory_bytes", "A worker's resident memory.", "worker")
        stalled = scrape.gauge("worker_stalled_seconds", "Time with work and without an answer.", "worker")
        for name, totals in dispatcher.stats.by_name.copy().items():
            busy(totals.busy_s, name)
        # A worker that reconnects is here twice for a moment.
        for name, worker in {w.registration.name: w for w in dispatcher.workers.copy().values()}.items():
            memory(worker.memory_bytes, name)
            stalled(worker.stalled_s(now), name)

    def _streams(self, scrape: Scrape) -> None:
        labels = ("stream", "model")
        requests = scrape.counter("stream_requests", "Outcomes published.", *labels, "outcome")
        lag = scrape.gauge("stream_lag_seconds", "The age of the oldest request not yet published.", *labels)
        queued = scrape.gauge("stream_queue_requests", "Requests waiting for a worker.", *labels)
        idle = scrape.gauge("stream_idle_seconds", "Time since the last input, until it ends.", *labels)
        ended = scrape.gauge("stream_ended_seconds", "Time since its producer ended it.", *labels)
        behind = scrape.gauge("stream_consumer_lag_results", "Results a consumer has yet to take.", *labels)
        registry = self._broker.named_streams
        # Live streams come first, and the older of them, so that a stream keeps its series.
        named_streams = [named for named in registry.by_name.copy().values() if named.stats.model is not None]
        named_streams.sort(key=lambda named: named.stats.finished)
        groups: dict[tuple[str, str], list[StreamStatus]] = {}
        # Escaping control characters can make two names one.
        counts: Counter[tuple[str, str, str]] = Counter()
        for rank, named in enumerate(scrape.paced(named_streams)):
            name = printable(named.name) if rank < self._broker.config.max_metric_streams else OTHER
            model, errors = self._label(named.stats.model or ""), named.stats.errors.copy()
            groups.setdefault((name, model), []).append(registry.stream_status(named, self._clock()))
            if name != OTHER:
                for outcome, count in {OK: named.stats.ok, **errors}.items():
                    counts[name, model, outcome] += count
        for series, count in counts.items():
            requests(count, *series)
        for key, group in groups.items():
            lag(max(stream.lag_s for stream in group), *key)
            queued(max(stream.queued for stream in group), *key)
            behind(max(stream.consumer_lag for stream in group), *key)
            if silences := [stream.idle_s for stream in group if stream.idle_s is not None]:
                idle(max(silences), *key)
            if key[0] != OTHER and (ended_s := group[0].ended_s) is not None:
                ended(ended_s, *key)

    def _nodes(self, scrape: Scrape) -> None:
        labels = ("model", "node")
        runs = scrape.counter("node_requests", "A pipeline node's runs, by outcome.", *labels, "outcome")
        text = "Time from a node's inputs to its outputs."
        duration = scrape.histogram("node_duration_seconds", text, *labels)
        for name, pipeline in self._broker.pipelines.by_name.items():
            for node, stats in pipeline.stats.items():
                for outcome, count in {OK: 0, **stats.outcomes}.items():
                    runs(count, name, node, outcome)
                duration(stats.duration, name, node)
