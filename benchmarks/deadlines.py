"""On-time results a second under bursts and mixed deadlines: the default against fixed sizes and waits.

One worker serves the same model under each setting, and each gets the same seeded arrivals. The load is open
loop, and a result is on time if it arrives within its deadline of the moment when it was due to be sent.
"""

import asyncio
import statistics
import sys
import time
from collections import defaultdict
from itertools import product

import numpy as np

from benchmarks.common import mlp, rate, serving
from inferlane import AsyncClient
from tests.support.graphs import normal

SECONDS = 3.0
LOADS = (0.5, 0.9, 2.0)
MEAN_BURST = 12
# In times the model's cost at batch 32.
DEADLINES = (2, 5, 12)
SWEEP = {f"{size} rows, {wait} ms": (size, wait) for size, wait in product((8, 16, 32, 64, 128), (0, 4))}
ROW = normal(1, 64)


def arrivals(per_second, unit_s, seed):
    """Bursts of geometric size at Poisson times, as (time, deadline) in seconds."""
    rng = np.random.default_rng(seed)
    count = int(per_second * SECONDS)
    sizes = rng.geometric(1 / MEAN_BURST, count)
    bursts = int(np.searchsorted(sizes.cumsum(), count)) + 1
    times = np.repeat(np.sort(rng.uniform(0, SECONDS, bursts)), sizes[:bursts])[:count]
    # A burst comes from one source, with one deadline.
    deadlines = np.repeat(rng.choice(DEADLINES, bursts), sizes[:bursts])[:count] * unit_s
    return list(zip(times.tolist(), deadlines.tolist(), strict=True))


async def on_time_rate(endpoint, model, schedule):
    on_time, futures = 0, []

    def count(due):
        def done(future):
            nonlocal on_time
            on_time += future.exception() is None and time.monotonic() <= due

        return done

    async with AsyncClient(endpoint) as client:
        await client.wait_ready(model)
        started = time.monotonic()
        for offset, deadline in schedule:
            if (early := started + offset - time.monotonic()) > 0:
                await asyncio.sleep(early)
            due = started + offset + deadline
            futures.append(client.submit(model, ROW, deadline_ms=(due - time.monotonic()) * 1000))
            futures[-1].add_done_callback(count(due))
        await asyncio.wait(futures)
    return on_time / SECONDS


def saturated(client, model):
    return rate(lambda: sum(result.error is None for result in client.map(model, [ROW] * 2048)), 1)


def main(turns=3):
    model = mlp(64, 3072, 3072, 3072, 10)
    models = {"default": (model, {"devices": ["cpu:0"]})} | {
        name: (model, {"devices": ["cpu:0"], "max_batch": size, "max_wait_ms": wait})
        for name, (size, wait) in SWEEP.items()
    }
    with serving(models) as service, service.client() as client:
        rates = {name: saturated(client, name) for name in models if name.endswith(" 0 ms")}
        capacity, unit_s = max(rates.values()), 32 / rates["32 rows, 0 ms"]
        print(
            f"capacity {capacity:,.0f} rows/s; deadlines {[round(d * unit_s * 1000) for d in DEADLINES]} ms"
        )
        for load in LOADS:
            measured = defaultdict(list)
            for turn, name in product(range(turns), models):
                schedule = arrivals(load * capacity, unit_s, turn)
                measured[name].append(asyncio.run(on_time_rate(service.endpoint, name, schedule)))
            medians = {name: statistics.median(values) for name, values in measured.items()}
            default, best = medians["default"], max(SWEEP, key=medians.get)
            print(
                f"load {load}: default {default:,.0f}/s, best fixed ({best}) {medians[best]:,.0f}/s, "
                f"ratio {default / medians[best]:.2f}; {default / capacity:.2f} of capacity",
                flush=True,
            )
            print("  " + "; ".join(f"{name}: {medians[name]:.0f}" for name in SWEEP), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
