"""How close a candidate's outputs are to the original's, and how much faster it gives them."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from inferlane_cli.commands.optimize.samples import Sample, with_rows
from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.config.tables import DEFAULT_MAX_ERROR
from inferlane_schemas.errors import quoted
from inferlane_worker.models.model import Model

_TURNS = 7
_TURN_S = 0.03
_BATCH_S = 0.03
_MOST_ROWS = 64

Outputs = dict[str, Array]


@dataclass(frozen=True)
class Closeness:
    # By output: the relative L2 error for floats, and the share of differing values for other types.
    errors: dict[str, float]
    # The share of rows whose top class is unchanged, in the output that `scores` names.
    agreement: float | None
    scores: str | None
    # Outputs that are the top class itself, and so change exactly when it does.
    labels: frozenset[str] = frozenset()

    @property
    def error(self) -> float:
        return max(self.errors.values())


@dataclass(frozen=True)
class Tolerance:
    max_error: float | None
    min_agreement: float | None

    def fault(self, closeness: Closeness) -> str | None:
        if self.min_agreement is not None and (closeness.agreement or 0) < self.min_agreement:
            return f"agreement is under {self.min_agreement:g}"
        limit, errors = self.max_error, closeness.errors
        if limit is None:
            limit = DEFAULT_MAX_ERROR
            if self.min_agreement is not None:
                judged = {closeness.scores, *closeness.labels}
                errors = {name: error for name, error in errors.items() if name not in judged}
        over = [name for name, error in errors.items() if error > limit]
        return f"the error of {quoted(over[0])} is over {limit:g}" if over else None


def outputs_of(model: Model, feed: Feed) -> Outputs:
    return {port.name: array for port, array in zip(model.outputs, model.run(feed), strict=True)}


def scores_of(first: Outputs) -> str | None:
    """The first output of floats, if its last axis could hold classes. One with four axes is an image."""
    name = next((name for name, array in first.items() if array.dtype.kind == "f"), None)
    return name if name is not None and 0 < first[name].ndim < 4 and first[name].shape[-1] > 1 else None


def compare(expected: Sequence[Outputs], got: Sequence[Outputs]) -> Closeness:
    pairs = {name: [(a[name], b[name]) for a, b in zip(expected, got, strict=True)] for name in expected[0]}
    errors = {name: _error(arrays) for name, arrays in pairs.items()}
    if (scores := scores_of(expected[0])) is None:
        return Closeness(errors, None, None)
    same = total = 0
    for a, b in pairs[scores]:
        total += a.size and a.size // a.shape[-1]
        if a.shape == b.shape and a.size:
            same += int(((a.argmax(-1) == b.argmax(-1)) & (np.isnan(a).any(-1) == np.isnan(b).any(-1))).sum())
    labels = frozenset(
        name
        for name in pairs
        if all(a[name].dtype.kind in "iu" and a[scores].size for a in expected)
        and all(np.array_equal(a[name].ravel(), a[scores].argmax(-1).ravel()) for a in expected)
    )
    return Closeness(errors, same / total if total else 1.0, scores, labels)


def _error(pairs: Sequence[tuple[Array, Array]]) -> float:
    if any(a.shape != b.shape for a, b in pairs):
        return math.inf
    if pairs[0][0].dtype.kind not in "fc":
        return sum(int(np.sum(a != b)) for a, b in pairs) / max(1, sum(a.size for a, _ in pairs))
    difference = size = 0.0
    for a, b in pairs:
        finite = np.isfinite(a)
        if not (np.isfinite(b[finite]).all() and np.array_equal(a[~finite], b[~finite], equal_nan=True)):
            return math.inf
        wide = a[finite].astype(np.promote_types(a.dtype, np.float64))
        difference += float(np.sum(np.abs(wide - b[finite]) ** 2))
        size += float(np.sum(np.abs(wide) ** 2))
    return math.sqrt(difference / size) if size else math.inf if difference else 0.0


class Stopwatch:
    """Times a sample of middling size, in a batch such as a busy worker would execute."""

    def __init__(self, original: Model, samples: Sequence[Sample], batched: bool) -> None:
        by_size = sorted(samples, key=lambda sample: sum(array.size for array in sample.feed.values()))
        self._original, self.feed = original, by_size[len(by_size) // 2].feed
        self.rows = original.verdict.fixed_rows or 1
        if batched and not original.verdict.fixed_rows:
            most = min(_MOST_ROWS, original.config.max_batch or _MOST_ROWS)
            self.rows = max(1, min(most, int(_BATCH_S / execution_seconds(original, self.feed))))
            self.feed = with_rows(original, self.feed, self.rows)

    def milliseconds(self) -> float:
        return statistics.median(execution_seconds(self._original, self.feed) for _ in range(3)) * 1000

    def speedup(self, candidate: Model) -> float:
        """The two models alternate, so that a change in the machine's speed affects both."""
        return statistics.median(
            execution_seconds(self._original, self.feed) / execution_seconds(candidate, self.feed)
            for _ in range(_TURNS)
        )


def execution_seconds(model: Model, feed: Feed, clock: Callable[[], float] = time.thread_time) -> float:
    """By default the CPU time of one single-threaded execution, which other processes disturb least."""
    # The first execution brings the weights back into the cache.
    model.run(feed)
    executions, started = 0, clock()
    while (elapsed := clock() - started) < _TURN_S:
        model.run(feed)
        executions += 1
    return elapsed / executions
