"""Counts that the metrics and `status` are made from. Updated once for a run, never for each request."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from inferlane_schemas.messages import BatchReport

OK = "ok"
# The label for every name that no worker has offered, so that callers cannot create labels.
UNKNOWN = "(unknown)"
SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
REASONS = ("full", "ready", "waited", "deadline", "retry")
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class ModelStats:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.duration = Histogram(SECONDS)
        self.batch_rows = Histogram(ROWS)
        self.largest_batch = self.filler_rows = 0
        self.reasons: Counter[str] = Counter()
        self.wait, self.prepare, self.run = Histogram(SECONDS), Histogram(SECONDS), Histogram(SECONDS)
        self.redeliveries = 0

    def ended(self, outcome: str, count: int, duration_s: float) -> None:
        self.outcomes[outcome] += count
        self.duration.observe(duration_s, count)

    def ran(self, report: BatchReport) -> None:
        self.batch_rows.observe(report.rows)
        self.wait.observe(report.wait_s)
        self.prepare.observe(report.prepare_s)
        self.run.observe(report.run_s)
        self.filler_rows += report.filler_rows
        if report.reason in REASONS:
            self.reasons[report.reason] += 1
        if report.rows > self.largest_batch:
            self.largest_batch = report.rows
