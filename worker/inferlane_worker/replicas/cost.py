"""Estimates how long a batch of each size takes, and which size is efficient, from recent executions.

Executions are binned by size, in powers of two. A bin's estimate is the median of its last few, so one
outlier changes nothing and a lasting change shows within three. Sizes between bins are interpolated. Only
the gain of a long batch for live streams goes by the quickest executions instead.
"""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from functools import partial
from statistics import linear_regression

# What one more batch costs outside the worker's timing: a message each way, and the broker's work on it.
BATCH_OVERHEAD_S = 0.0004
# Bins that differ by less than this may differ only by chance, so the trend through them all decides.
_NOISE = 1.2
# A long batch delays everyone, and its estimate rests on few executions. So beyond `_LONG_S`, the gain that
# a larger batch must show grows with each second, up to a limit.
_LONG_S, _SLACK_A_SECOND, _MOST_SLACK = 0.1, 1.0, 0.15
# A live stream's results age while their batch runs. Past this time, a doubling must gain this much.
_LIVE_S, _LIVE_GAIN = 0.1, 1.25
# One such batch in so many has half the size, whose timings may be from a slower spell.
_LIVE_RECHECK_EVERY = 16
_JITTER_MATTERS_S = 0.001
_KEPT, _HISTORY = 5, 24
# In executions.
_RECENT, _HISTORY_LASTS = 12, 96
# In the time of executions. A refit, with the new credit that follows, takes about a hundredth of this.
_REFIT_EVERY_S = 0.02


def _bin(rows: int) -> int:
    return (rows - 1).bit_length()


def _gain_ahead(half_row_s: float, row_s: float) -> float:
    """How many times quicker a row should be at twice the size, given its time at half the size.

    Each doubling saves half of what the last did. Even trying a long batch delays everyone.
    """
    next_s = row_s - (half_row_s - row_s) / 2
    return row_s / next_s if next_s > 0 else math.inf


class CostModel:
    """The timings of one batch class."""

    def __init__(self) -> None:
        self.observed = 0
        # The share by which executions exceed their estimate, as a moving average.
        self.overrun = 0.0
        self._bins: dict[int, deque[tuple[float, int]]] = {}
        # For each bin, the value of `observed` at its last execution.
        self._timed_at: dict[int, int] = {}
        self._fastest: dict[int, float] = {}
        # For each bin, a row's time in more of its executions, each with the value of `observed`.
        self._row_history: defaultdict[int, deque[tuple[float, int]]] = defaultdict(
            partial(deque, maxlen=_HISTORY)
        )
        self._rows: list[int] = []
        self._seconds: list[float] = []
        self._unfitted_s = 0.0

    def observe(self, rows: int, seconds: float) -> bool:
        """Record an execution, and say whether the estimates were refitted."""
        self.observed += 1
        if seconds > _JITTER_MATTERS_S and (expected := self.expected(rows)):
            self.overrun += (min(1.0, max(0.0, seconds / expected - 1)) - self.overrun) / 16
        index = (rows - 1).bit_length()
        timings = self._bins.get(index) or self._bins.setdefault(index, deque(maxlen=_KEPT))
        timings.append((seconds / rows, rows))
        self._timed_at[index] = self.observed
        if seconds < self._fastest.get(index, math.inf):
            self._fastest[index] = seconds
        self._row_history[index].append((seconds / rows, self.observed))
        self._unfitted_s += seconds
        if len(timings) < _KEPT or self._unfitted_s > _REFIT_EVERY_S:
            self._fit()
            return True
        return False

    def forget_above(self, rows: int) -> None:
        last = _bin(rows)
        self._bins = {index: timings for index, timings in self._bins.items() if index <= last}
        self._fit()

    def _fit(self) -> None:
        self._unfitted_s = 0.0
        self._rows, self._seconds = [], []
        for _, timings in sorted(self._bins.items()):
            row_s, rows = sorted(timings)[(len(timings) - 1) // 2]
            self._rows.append(rows)
            self._seconds.append(row_s * rows)

    def expected(self, rows: int) -> float:
        sizes, seconds = self._rows, self._seconds
        if not sizes:
            return 0.0
        above = bisect_left(sizes, rows)
        if above == 0:
            return seconds[0]
        if above == len(sizes):
            return seconds[-1] * rows / sizes[-1]
        share = (rows - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return seconds[above - 1] + share * (seconds[above] - seconds[above - 1])

    def has_timed(self, rows: int) -> bool:
        """Whether the estimate for this size rests on executions of about this size."""
        return _bin(rows) in self._bins

    def at_best(self, rows: int) -> float:
        """A lower bound on the time for this many rows, or 0 if no batch as small has been seen."""
        index = _bin(rows)
        below = [i for i in self._fastest if i < index or i == index == 0]
        return min(seconds for i, seconds in self._fastest.items() if i >= max(below)) if below else 0.0

    def preferred(self, limit: int, good_enough: float) -> int:
        """The smallest size within `good_enough` of the best cost a row, or the next size to try."""
        if not self._rows:
            return min(limit, 4)
        largest = min(limit, 1 << (self._rows[-1] - 1).bit_length())
        sizes = [*(1 << power for power in range((largest - 1).bit_length())), largest]
        row_s = [(self.expected(size) + BATCH_OVERHEAD_S) / size for size in sizes]
        best, trend = min(row_s), self._trend(sizes, row_s)
        for size, cost, smooth in zip(sizes, row_s, trend, strict=True):
            slack = min(_MOST_SLACK, max(0.0, cost * size - _LONG_S) * _SLACK_A_SECOND)
            # On a busy machine chance alone would lead to ever longer batches, so this size has the benefit
            # of the doubt.
            least = min(cost, self._quickest_row_s(size)) if 2 * cost * size > _LONG_S else cost
            if least <= best * (good_enough + slack) or (
                smooth <= trend[-1] * (good_enough + slack) and cost <= best * (_NOISE + 4 * slack)
            ):
                break
        if size < largest:
            return size
        is_vain = False
        # Old timings may be from a quicker spell.
        if (
            size > 1
            and 2 * cost * size > _LONG_S
            and self.observed - self._timed_at.get(_bin(size // 2), -math.inf) <= _RECENT
        ):
            is_vain = _gain_ahead(self._quickest_row_s(size // 2), cost) <= good_enough + slack
        return size if is_vain else min(limit, 2 * size)

    def for_live(self, full: int) -> int:
        """The size, up to `full`, at which live streams' requests run, or the next size to try.

        A gain is judged by each size's quickest of many executions. On a busy machine the others differ more
        by chance than by size, and a batch that is tried in vain makes its results old.
        """
        if self.expected(full) <= _LIVE_S:
            return full
        size, least = 1, {}
        for index, history in self._row_history.items():
            since = min(history[-1][1], self.observed - _HISTORY_LASTS)
            least[index] = min(row_s for row_s, when in history if when >= since)
        while size < full:
            larger = min(full, 2 * size)
            if (seconds := self.expected(larger)) > _LIVE_S:
                row_s, is_untried = least.get(_bin(size), self.expected(size) / size), size >= self._rows[-1]
                if is_untried:
                    gain = _gain_ahead(least.get(_bin(size) - 1, math.inf), row_s)
                else:
                    gain = row_s / least.get(_bin(larger), seconds / larger)
                if gain < 1 + (_LIVE_GAIN - 1) * (larger - size) / size:
                    break
                if is_untried:
                    return larger
            size = larger
        return size if self.observed % _LIVE_RECHECK_EVERY else (size + 1) // 2

    def _quickest_row_s(self, rows: int) -> float:
        """Among the recent executions of about this size."""
        return min(self._bins.get(_bin(rows), ()), default=(math.inf, 0))[0]

    @staticmethod
    def _trend(sizes: list[int], row_s: list[float]) -> list[float]:
        """The cost of a row at each size, smoothed by fitting a fixed cost plus a cost for each row."""
        if len(sizes) < 3:
            return row_s
        fixed, each = linear_regression([1 / size for size in sizes], row_s)
        return [each + fixed / size for size in sizes]
