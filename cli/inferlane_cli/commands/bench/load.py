"""Generates load: closed-loop to find the capacity, and open-loop on a schedule to measure latency."""

import math
import threading
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from time import perf_counter
from typing import Any

import numpy as np

from inferlane_cli.commands.bench.target import Target
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import UNAVAILABLE

UNSENT = "unsent"
_FEWEST_REQUESTS = 10
_MOST_PENDING = 65_536


@dataclass(frozen=True)
class Measurement:
    """What one rate's load showed. Times are in seconds."""

    # For each request, from when it was due until its result; infinite if it got none.
    latencies: Array
    # For each request that was sent, how long after it was due.
    lags: Array
    # Counts by error code. UNSENT counts the requests that the generator never reached.
    failures: dict[str, int]
    elapsed: float


def capacity(target: Target, feeds: Sequence[Any], seconds: float) -> float:
    """Results a second while the service is saturated."""
    started = perf_counter()
    target.client.infer(target.model, feeds[0])
    window = max(2 * target.workers(), min(256, math.ceil(0.5 / (perf_counter() - started))))
    # The first pass warms up the batch sizes, and shows how many requests keep the service busy.
    rate = _saturate(target, feeds, seconds / 2, window)
    return _saturate(target, feeds, seconds, max(window, min(4096, int(rate * min(seconds, 1) / 4))))


def _saturate(target: Target, feeds: Sequence[Any], seconds: float, window: int) -> float:
    def until_the_end() -> Any:
        for feed in cycle(feeds):
            yield feed
            if perf_counter() - started > seconds:
                return

    answered, started = 0, perf_counter()
    for result in target.client.map(target.model, until_the_end(), max_pending=window):
        if error := result.error:
            raise error
        answered += 1
    return answered / (perf_counter() - started)


def schedule(rate: float, seconds: float) -> Array:
    """When each request is due: Poisson arrivals, stretched to have exactly this mean rate."""
    count = max(_FEWEST_REQUESTS, round(rate * seconds))
    due = np.random.default_rng(0).exponential(size=count).cumsum()
    return np.asarray(due * (count / rate / due[-1]))


def offer(target: Target, feeds: Sequence[Any], due: Array, deadline_ms: float | None) -> Measurement:
    """Send each request when it is due. Any delay in sending counts as its latency."""
    stream = target.client.stream(target.model, max_pending=_MOST_PENDING, deadline_ms=deadline_ms)
    lags, ended = array("d"), array("d")
    failures: Counter[str] = Counter()
    faults: list[Exception] = []
    times = array("d", due.tobytes())
    origin = perf_counter() + 0.005

    def send_all() -> None:
        # A generator that falls this far behind stops, since the rate is clearly too high.
        most_lag = max(1.0, times[-1])
        try:
            with stream:
                for moment, feed in zip(times, cycle(feeds)):
                    while (lag := perf_counter() - origin - moment) < 0:
                        time.sleep(-lag)
                    if lag > most_lag:
                        return
                    stream.send(feed)
                    lags.append(lag)
        except Exception as fault:
            faults.append(fault)

    sender = threading.Thread(target=send_all, daemon=True)
    sender.start()
    for result in stream.results():
        if not (error := result.error):
            ended.append(perf_counter())
        elif error.code == UNAVAILABLE:
            raise error
        else:
            ended.append(math.inf)
            failures[error.code] += 1
    elapsed = max(perf_counter() - origin, times[-1])
    sender.join()
    if faults:
        raise faults[0]
    latencies = np.full(len(due), math.inf)
    latencies[: len(ended)] = np.asarray(ended) - origin - due[: len(ended)]
    failures[UNSENT] = len(due) - len(ended)
    return Measurement(latencies, np.asarray(lags), dict(+failures), elapsed)
