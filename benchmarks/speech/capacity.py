"""How many real-time callers a side holds, with 99% of chunks answered within 50 ms of being due."""

import math
from collections.abc import Callable
from statistics import median_low

from benchmarks.speech.calls import PERIOD_S, real_time
from benchmarks.speech.sides import MOST_CALLERS, Side, Triton, TritonSettings, running

PERCENTILE, WITHIN_MS = 99, 50
# The likeliest comes first. A wait makes batches larger, and uses up part of the 50 ms.
TRITON_SETTINGS = [
    TritonSettings(instances=2, wait_ms=8, http_threads=1),
    TritonSettings(instances=1, wait_ms=8, http_threads=1),
    TritonSettings(instances=2, wait_ms=0, http_threads=1),
    TritonSettings(instances=2, wait_ms=3, http_threads=1),
    TritonSettings(instances=2, wait_ms=16, http_threads=1),
    TritonSettings(instances=2, wait_ms=8, http_threads=2),
]
_FIRST_GUESS = 160
_PRECISION = 1.05


def most(holds: Callable[[int], bool], guess: int) -> int:
    """The highest count found to hold, within 5% of one that does not. 0 if not even one caller holds."""
    low, high, count, factor = 0, MOST_CALLERS + 1, max(1, guess), 1.1
    while high - low > 1 and high > low * _PRECISION:
        low, high = (count, high) if holds(count) else (low, count)
        if not low:
            count = int(high / factor)
        elif high > MOST_CALLERS:
            count = min(math.ceil(low * factor), MOST_CALLERS)
        else:
            count = (low + high) // 2
        factor = min(factor**2, 2)
    return low


class Trials:
    """Tries a side with some number of callers. It keeps the figures of each number that held."""

    def __init__(self, side: Side, steps: int) -> None:
        self.side, self._steps = side, steps
        self.figures = {0: "not even one caller is answered in time"}

    def holds(self, callers: int) -> bool:
        seconds = self._steps * PERIOD_S
        trace, server_s, generator_s = self.side.load(callers, real_time(callers, self._steps), seconds)
        if held := (latency_ms := trace.latency_ms(PERCENTILE)) <= WITHIN_MS:
            self.figures[callers] = (
                f"median {trace.latency_ms(50):.1f} ms, {PERCENTILE}th percentile {latency_ms:.1f} ms; "
                f"the server uses {sum(server_s.values()) / seconds:.0%} of a core, "
                f"and the load generator {generator_s / seconds:.0%}"
            )
        return held


def _best_triton(ours: Side, steps: int) -> tuple[TritonSettings, int]:
    """Each setting gets two chances to hold 5% more callers than the best so far, and is searched if so."""
    best, record = TRITON_SETTINGS[0], 0
    for settings in TRITON_SETTINGS:
        with running(Triton(ours.calls, settings)) as side:
            holds, to_beat = Trials(side, steps).holds, math.ceil(record * _PRECISION)
            if not record or holds(to_beat) or holds(to_beat):
                best, record = settings, max(to_beat, most(holds, math.ceil(1.1 * to_beat) or _FIRST_GUESS))
        print(f"  trying triton with {settings}: {record if best == settings else 'no more'}", flush=True)
    return best, record


def measure(ours: Side, turns: int, steps: int) -> None:
    settings, record = _best_triton(ours, steps)
    with running(Triton(ours.calls, settings)) as theirs:
        counts: dict[Trials, list[int]] = {Trials(ours, steps): [], Trials(theirs, steps): []}
        for turn in range(turns):
            for trials in list(counts)[:: -1 if turn % 2 else 1]:
                found = counts[trials]
                found.append(most(trials.holds, (found[-1] if found else record) or _FIRST_GUESS))
    print(f"Real-time callers with {PERCENTILE}% answered within {WITHIN_MS} ms (triton with {settings}):")
    for trials, found in counts.items():
        count = median_low(found)
        print(f"  {trials.side.name}: {count} ({min(found)} to {max(found)}); {trials.figures[count]}")
