"""What happened to each request of a load, and the figures drawn from that. Times count from its start."""

import math
from dataclasses import dataclass

import numpy as np

# The first part of every load is not counted.
WARM_UP = 0.2


def poisson(per_second: float, seconds: float, seed: int) -> np.ndarray:
    """Send times."""
    return np.sort(np.random.default_rng(seed).uniform(0, seconds, max(1, round(per_second * seconds))))


def steady_rate(ends: np.ndarray, seconds: float) -> float:
    """Answers a second, from the first after the warm-up to the first after the load's end.

    Answers come in batches, so fixed edges would add or lose a whole batch by chance.
    """
    ends = np.sort(ends)
    first, last = np.searchsorted(ends, [WARM_UP * seconds, seconds])
    if first < last < len(ends):
        return float((last - first) / (ends[last] - ends[first]))
    return float((last - first) / (seconds - WARM_UP * seconds))


@dataclass
class Trace:
    seconds: float
    # When each request was meant to be sent, and when its answer came: infinity for an error.
    due: np.ndarray
    ends: np.ndarray

    def rate(self) -> float:
        return steady_rate(self.ends[np.isfinite(self.ends)], self.seconds)

    def latency_ms(self, percentile: float) -> float:
        """A request that failed ranks as the slowest."""
        latencies = (self.ends - self.due)[self.due >= WARM_UP * self.seconds]
        return (
            1000 * float(np.percentile(latencies, percentile, method="higher"))
            if len(latencies)
            else math.inf
        )

    def on_time_rate(self, deadline_ms: float) -> float:
        """Counted as they arrive, so that a queue emptied after the load's end earns nothing."""
        start = WARM_UP * self.seconds
        counted = (
            (self.ends - self.due <= deadline_ms / 1000) & (self.ends >= start) & (self.ends < self.seconds)
        )
        return float(counted.sum() / (self.seconds - start))
