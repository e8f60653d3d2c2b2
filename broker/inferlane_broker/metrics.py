"""The broker's counts as Prometheus metrics.

Collection runs on an HTTP thread beside the broker's loop, and takes no lock: it only reads, and copies each
container in one step before it walks it.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from wsgiref.types import WSGIApplication

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from inferlane_broker.core import Broker
from inferlane_broker.stats import OK, REASONS, Histogram
from inferlane_schemas.errors import CODES


def _add(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    buckets = zip(bounds, accumulate(histogram.counts.copy()), strict=True)
    family.add_metric(labels, list(buckets), histogram.total)


def metrics_app(broker: Broker) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(BrokerCollector(broker))
    ProcessCollector(namespace="inferlane_broker", registry=registry)
    return make_wsgi_app(registry)


class BrokerCollector(Collector):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._batches()
        yield from self._queues()
        yield from self._workers()
        yield from self._nodes()

    def _nodes(self) -> Iterator[Metric]:
        labels = ["model", "node"]
        runs = CounterMetricFamily(
            "inferlane_node_requests", "A pipeline node's runs, by outcome.", labels=[*labels, "outcome"]
        )
        duration = HistogramMetricFamily(
            "inferlane_node_duration_seconds", "Time from a node's inputs to its outputs.", labels=labels
        )
        for name, pipeline in self._broker.pipelines.by_name.items():
            for node, stats in pipeline.stats.items():
                for outcome, count in {OK: 0, **stats.outcomes}.items():
                    runs.add_metric([name, node, outcome], count)
                _add(duration, [name, node], stats.duration)
        yield from (runs, duration)

    def _requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "inferlane_requests", "Requests that ended, by outcome.", labels=["model", "outcome"]
        )
        duration = HistogramMetricFamily(
            "inferlane_request_duration_seconds", "Time from admission to outcome.", labels=["model"]
        )
        rows = HistogramMetricFamily(
            "inferlane_batch_rows", "Rows in each batch, without filler.", labels=["model"]
        )
        redeliveries = CounterMetricFamily(
            "inferlane_redeliveries", "Requests taken back from a lost worker.", labels=["model"]
        )
        for name, stats in list(self._broker.catalog.stats.items()):
            for outcome in (OK, *CODES):
                requests.add_metric([name, outcome], stats.outcomes[outcome])
            _add(duration, [name], stats.duration)
            _add(rows, [name], stats.batch_rows)
            redeliveries.add_metric([name], stats.redeliveries)
        yield from (requests, duration, rows, redeliveries)
        services = self._broker.services
        yield CounterMetricFamily("inferlane_received_requests", "Requests admitted.", services.received)
        yield GaugeMetricFamily(
            "inferlane_pending_requests", "Requests admitted and not ended.", services.pending
        )
        yield CounterMetricFamily(
            "inferlane_malformed_messages", "Messages that broke the protocol.", self._broker.malformed
        )

    def _batches(self) -> Iterator[Metric]:
        batches = CounterMetricFamily(
            "inferlane_batches", "Batches, by why they left.", labels=["model", "reason"]
        )
        filler = CounterMetricFamily(
            "inferlane_filler_rows", "Rows of zeros added to batches.", labels=["model"]
        )
        wait, prepare, run = (
            HistogramMetricFamily(
                f"inferlane_batch_{part}_seconds", f"A batch's time {what}.", labels=["model"]
            )
            for part, what in (
                ("wait", "in a worker's queue"),
                ("prepare", "being assembled"),
                ("run", "in the model"),
            )
        )
        for name, stats in list(self._broker.catalog.stats.items()):
            for reason in REASONS:
                batches.add_metric([name, reason], stats.reasons[reason])
            filler.add_metric([name], stats.filler_rows)
            for family, histogram in ((wait, stats.wait), (prepare, stats.prepare), (run, stats.run)):
                _add(family, [name], histogram)
        yield from (batches, filler, wait, prepare, run)

    def _queues(self) -> Iterator[Metric]:
        requests = GaugeMetricFamily(
            "inferlane_queue_requests", "Requests waiting for a worker.", labels=["model"]
        )
        catalog = self._broker.catalog
        for name in list(catalog.known):
            requests.add_metric([name], catalog.entries[name].queue.requests)
        yield requests

    def _workers(self) -> Iterator[Metric]:
        workers = GaugeMetricFamily(
            "inferlane_workers", "Workers that serve a model.", labels=["model", "device"]
        )
        info = GaugeMetricFamily(
            "inferlane_model_workers",
            "Workers by the provider really in use and the model's version.",
            labels=["model", "provider", "version"],
        )
        catalog = self._broker.catalog
        for name in list(catalog.known):
            model = catalog.entries[name]
            slots = model.slots.copy()
            devices = Counter(slot.worker.registration.device for slot in slots)
            for device in list(model.devices):
                workers.add_metric([name, device], devices[device])
            for labels, count in Counter((slot.info.provider, slot.info.version) for slot in slots).items():
                info.add_metric([name, *labels], count)
        yield from (workers, info)
