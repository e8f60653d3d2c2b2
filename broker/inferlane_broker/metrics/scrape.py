"""Serves `/metrics`: an HTTP thread asks the broker's loop for a snapshot, and turns that into text.

The loop takes the snapshot a slice at a time, between its turns. Scrapes that wait together share one. If the
loop is stuck or has stopped, a scrape fails, since old values would hide that.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import cast
from wsgiref.types import WSGIApplication

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, make_wsgi_app
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from inferlane_broker.metrics.export import BrokerCollector, Family, MetricsSnapshot

# Shorter slices and longer rests delay requests less, and make a scrape take longer.
_SLICE_S, _REST_S = 0.0002, 0.0006
# A loop with long turns gives a snapshot this share of its time, so that the snapshot still ends soon.
_BUSY_SHARE, _LONGEST_SLICE_S = 0.25, 0.005
# Well within Prometheus's default scrape timeout of 10 s.
_WAIT_S = 3.0


class Scrapes(Collector):
    """`work` and `close` are for the loop's thread, and the rest is for HTTP threads."""

    def __init__(self, source: BrokerCollector, wake_loop: Callable[[], None]) -> None:
        self.wanted = self._closed = False
        self._source = source
        self._wake_loop = wake_loop
        self._latest: list[Family] = []
        # Set when the snapshot under way is complete, and when the one after it is.
        self._done, self._next_done = threading.Event(), threading.Event()
        self._under_way: tuple[MetricsSnapshot, Iterator[None]] | None = None
        self._paused_at = 0.0
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(namespace="inferlane_broker", registry=registry)
        self.app: WSGIApplication = make_wsgi_app(registry)

    def work(self) -> bool:
        """Take one slice of a snapshot. Call it each turn while `wanted`, or while it returns True."""
        now = time.monotonic()
        if not self._under_way:
            # In this order, so that a scrape that waits for the new event leaves `wanted` set.
            self.wanted = False
            self._done, self._next_done = self._next_done, threading.Event()
            snapshot = MetricsSnapshot()
            self._under_way, self._paused_at = (snapshot, self._source.fill(snapshot)), now
        snapshot, steps = self._under_way
        until = now + min(max(_SLICE_S, (now - self._paused_at) * _BUSY_SHARE), _LONGEST_SLICE_S)
        for _ in steps:
            if (now := time.monotonic()) >= until:
                self._paused_at = now
                return True
        self._latest, self._under_way = snapshot.families, None
        self._done.set()
        return self.wanted

    def close(self) -> None:
        self._closed = True
        self._done.set()
        self._next_done.set()

    def refresh(self) -> bool:
        """Wait for a snapshot that begins after now. Returns False if none comes."""
        done, self.wanted = self._next_done, True
        self._wake_loop()
        return done.wait(_WAIT_S) and not self._closed

    def collect(self) -> Iterator[Metric]:
        return metrics_of(self._latest)


def metrics_of(families: list[Family]) -> Iterator[Metric]:
    throttle = _Throttle()
    for family in families:
        metric = Metric(family.name, family.text, family.type)
        metric.samples = cast(list[Sample], _Samples(family, throttle))
        yield metric


class _Throttle:
    """The loop gives up the GIL at every send and receive. A thread that never rested would keep it 5 ms."""

    _rest_at = 0.0

    def rest_if_due(self) -> None:
        if time.monotonic() >= self._rest_at:
            time.sleep(_REST_S)
            self._rest_at = time.monotonic() + _SLICE_S


@dataclass
class _Samples:
    """Made as the encoder reads them, so that it rests too. The OpenMetrics encoder reads them twice."""

    family: Family
    throttle: _Throttle

    def __iter__(self) -> Iterator[Sample]:
        for sample in _samples_of(self.family):
            self.throttle.rest_if_due()
            yield sample


def _samples_of(family: Family) -> Iterator[Sample]:
    name = family.name
    for key, value in family.series.items():
        labels = dict(zip(family.labels, key, strict=True))
        if family.type == "histogram":
            bounds = map(floatToGoString, (*value.bounds, "+Inf"))
            for bound, count in zip(bounds, accumulate(value.counts), strict=True):
                yield Sample(f"{name}_bucket", {**labels, "le": bound}, count)
            yield Sample(f"{name}_count", labels, sum(value.counts))
            yield Sample(f"{name}_sum", labels, value.total)
        else:
            yield Sample(f"{name}_total" if family.type == "counter" else name, labels, value)
