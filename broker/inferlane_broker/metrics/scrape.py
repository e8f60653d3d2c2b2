"""Builds one scrape's metric families, a little at a time.

The broker's loop gives up the GIL at every send and receive, and a busy thread would then keep it for 5 ms
each time. So a scrape works in short slices and sleeps between them, also while its samples become text.
"""

import time
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate
from typing import Protocol, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from inferlane_broker.counters import Histogram

_PREFIX = "inferlane_"
_SLICE_S = 0.0002
_REST_S = 0.0006
_Item = TypeVar("_Item")
_Value_contra = TypeVar("_Value_contra", contravariant=True)


class Add(Protocol[_Value_contra]):
    def __call__(self, value: _Value_contra, *labels: str) -> None: ...


@cache
def _bucket_labels(bounds: tuple[float, ...]) -> list[str]:
    return [*map(floatToGoString, bounds), "+Inf"]


class Scrape:
    """Each of `counter`, `gauge` and `histogram` declares a family, and returns what adds a series to it."""

    def __init__(self) -> None:
        self._families: list[Metric] = []
        self._rest_at = time.monotonic() + _SLICE_S

    def counter(self, name: str, text: str, *labels: str) -> Add[float]:
        return self._plain(CounterMetricFamily(_PREFIX + name, text, labels=labels))

    def gauge(self, name: str, text: str, *labels: str) -> Add[float]:
        return self._plain(GaugeMetricFamily(_PREFIX + name, text, labels=labels))

    def _plain(self, family: CounterMetricFamily | GaugeMetricFamily) -> Add[float]:
        def add(value: float, *labels: str) -> None:
            family.add_metric(labels, value)
            self._give_way()

        self._families.append(family)
        return add

    def histogram(self, name: str, text: str, *labels: str) -> Add[Histogram]:
        family = HistogramMetricFamily(_PREFIX + name, text, labels=labels)

        def add(value: Histogram, *labels: str) -> None:
            counts, total = value.counts.copy(), value.total
            buckets = zip(_bucket_labels(value.bounds), accumulate(counts), strict=True)
            family.add_metric(labels, list(buckets), total)
            self._give_way()

        self._families.append(family)
        return add

    def paced(self, items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            self._give_way()
            yield item

    def families(self) -> Iterator[Metric]:
        while self._families:
            family = self._families.pop(0)
            family.samples = _PacedSamples(family.samples, self)
            yield family

    def _give_way(self) -> None:
        if time.monotonic() >= self._rest_at:
            time.sleep(_REST_S)
            self._rest_at = time.monotonic() + _SLICE_S


class _PacedSamples(list[Sample]):
    def __init__(self, samples: list[Sample], scrape: Scrape) -> None:
        super().__init__(samples)
        self._scrape = scrape

    def __iter__(self) -> Iterator[Sample]:
        return self._scrape.paced(super().__iter__())
