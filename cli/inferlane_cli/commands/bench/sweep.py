"""Chooses the rates to try, and summarises each measurement."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from inferlane_cli.commands.bench.load import Measurement
from inferlane_schemas.arrays.tensors import Array

ON_TIME = 0.99
_SHARES_OF_CAPACITY = (0.1, 0.25, 0.5, 0.7, 0.85, 1.0, 1.2)
_BISECTIONS = 3


@dataclass(frozen=True)
class Step:
    """One rate's figures, as `--json` prints them. A percentile is None if it falls among the unanswered."""

    rate: float
    requests: int
    answered_rate: float
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    # The share answered within the deadline, if there is one.
    on_time: float | None
    mean_batch_rows: float | None
    send_lag_p99_ms: float | None
    failures: dict[str, int]


def summarize(
    rate: float, measurement: Measurement, deadline_ms: float | None, mean_batch_rows: float | None
) -> Step:
    latencies = measurement.latencies
    return Step(
        rate=rate,
        requests=len(latencies),
        answered_rate=int(np.isfinite(latencies).sum()) / measurement.elapsed,
        p50_ms=_percentile_ms(latencies, 50),
        p90_ms=_percentile_ms(latencies, 90),
        p99_ms=_percentile_ms(latencies, 99),
        on_time=None if deadline_ms is None else float(np.mean(latencies * 1000 <= deadline_ms)),
        mean_batch_rows=mean_batch_rows,
        send_lag_p99_ms=_percentile_ms(measurement.lags, 99),
        failures=measurement.failures,
    )


def _percentile_ms(seconds: Array, percent: int) -> float | None:
    value = float(np.sort(seconds)[math.ceil(len(seconds) * percent / 100) - 1]) if len(seconds) else math.inf
    return value * 1000 if value < math.inf else None


def sweep(measure: Callable[[float], Step], capacity: float) -> Iterator[Step]:
    """Rise to beyond capacity, then bisect for the highest rate that meets the deadline."""
    steps = []
    for share in _SHARES_OF_CAPACITY:
        steps.append(measure(share * capacity))
        yield steps[-1]
    for _ in range(_BISECTIONS):
        if (low := highest_rate(steps, capacity)) is None or low == capacity:
            return
        steps.append(measure((low + min(step.rate for step in steps if step.rate > low)) / 2))
        yield steps[-1]


def highest_rate(steps: Sequence[Step], capacity: float) -> float | None:
    """Rates above capacity never count: the queue would grow for ever, even if a short test went well."""
    rates = (step.rate for step in steps if (step.on_time or 0) >= ON_TIME and step.rate <= capacity)
    return max(rates, default=None)
