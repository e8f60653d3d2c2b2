"""Counts that the metrics and `status` are made from. Updated once for a run, never for each request."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from inferlane_schemas.errors import DROPPED
from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.worker import BatchReport

OK = "ok"
# The label for every name that no worker has offered, so that callers cannot create labels.
UNKNOWN = "(unknown)"
SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
REASONS = ("full", "ready", "waited", "deadline", "retry")
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
# This many workers that have gone keep their counts, in case they come back.
_DEPARTED_WORKERS = 64
# A stream is shown as failing after this many errors in a row.
_FAILING_AFTER = 3


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def copy(self) -> "Histogram":
        twin = Histogram(self.bounds)
        twin.counts, twin.total = self.counts.copy(), self.total
        return twin


@dataclass(slots=True)
class RequestCounts:
    received: int = 0
    pending: int = 0
    # Requests whose sender left, so that their outcome went to nobody.
    withdrawn: int = 0

    def admitted(self, count: int) -> None:
        self.received += count
        self.pending += count

    def ended(self, count: int, withdrawn: bool) -> None:
        self.pending -= count
        if withdrawn:
            self.withdrawn += count


class ModelStats:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.duration = Histogram(SECONDS)
        self.queued = Histogram(SECONDS)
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


@dataclass(slots=True)
class StreamStats:
    """One named stream's counts, over all of its producers."""

    last_input: float
    # None until the stream has had a producer.
    model: str | None = None
    # The producer has ended the stream or moved it to another broker, so silence is no fault.
    finished: bool = False
    ended_at: float | None = None
    ok: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    failing: str | None = None
    _errors_in_a_row: int = 0

    def opened(self, model: str, now: float) -> None:
        self.model, self.last_input, self.finished, self.ended_at = model, now, False, None

    def ended(self, now: float) -> None:
        self.finished, self.ended_at = True, now

    def moved(self) -> None:
        self.finished = True

    def published(self, outcome: Outcome) -> None:
        if outcome.error:
            self.errors[outcome.error.code] += outcome.count
            if outcome.error.code != DROPPED:
                self._errors_in_a_row += outcome.count
                self.failing = outcome.error.code if self._errors_in_a_row >= _FAILING_AFTER else None
        else:
            self.ok += outcome.count
            self.failing, self._errors_in_a_row = None, 0


@dataclass(slots=True)
class WorkerStats:
    busy_s: float = 0.0


class FleetStats:
    """Workers' counts by name, so that a replacement carries on from those of the worker before it."""

    def __init__(self) -> None:
        self.by_name: dict[str, WorkerStats] = {}
        self.restarts = 0

    def count_restart(self) -> None:
        self.restarts += 1

    def joined(self, name: str, connected: Collection[str]) -> WorkerStats:
        self.by_name[name] = stats = self.by_name.pop(name, None) or WorkerStats()
        gone = [other for other in self.by_name if other != name and other not in connected]
        for other in gone[:-_DEPARTED_WORKERS]:
            del self.by_name[other]
        return stats
