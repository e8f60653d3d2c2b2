"""On-time results a second under bursts and mixed deadlines: the default against fixed sizes and waits.

One worker serves the same model under each setting, and each gets the same seeded arrivals. The load is open
loop, and a result is on time if it arrives within its deadline of the moment when it was due to be sent,
and before the turn is over.
"""

import asyncio
import os
import statistics
import sys
import time
from collections import defaultdict
from itertools import product

import numpy as np
import psutil

from benchmarks.common import mlp, rate, serving
from inferlane import AsyncClient
from tests.support.graphs import normal

SECONDS = 1.5
LOADS = (0.5, 0.9, 2.0)
MEAN_BURST = 12
# In times the model's cost at batch 32.
DEADLINES = (2, 5, 12)
SWEEP = {f"{size} rows, {wait} ms": (size, wait) for size, wait in product((16, 32, 64, 128), (0, 4))}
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
            on_time += future.exception() is None and time.monotonic() <= min(due, started + SECONDS)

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
    return rate(lambda: sum(result.error is None for result in client.map(model, [ROW] * 1024)), 0.5)


def main(turns=6):
    """Many short turns, since the machine's own speed drifts by more than the settings differ."""
    model, (own_cpu, *other_cpus) = mlp(64, 3072, 3072, 3072, 10), sorted(os.sched_getaffinity(0))
    settings = {"default": {}} | {
        name: {"max_batch": size, "max_wait_ms": wait} for name, (size, wait) in SWEEP.items()
    }
    models = {name: (model, {"devices": [f"cpu:{own_cpu}"], **keys}) for name, keys in settings.items()}
    with serving(models) as service, service.client() as client:
        for process in (psutil.Process(), psutil.Process(service.pid)):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, other_cpus)
        rates = {name: saturated(client, name) for name in models if name.endswith(" 0 ms")}
        fastest, unit_s = max(rates, key=rates.get), 32 / rates["32 rows, 0 ms"]
        print(
            f"deadlines {[round(d * unit_s * 1000) for d in DEADLINES]} ms; fastest when saturated: {fastest}"
        )
        for load in LOADS:
            measured, capacities = defaultdict(list), []
            for turn in range(turns):
                capacities.append(saturated(client, fastest))
                schedule = arrivals(load * statistics.median(capacities), unit_s, turn)
                for name in models:
                    measured[name].append(asyncio.run(on_time_rate(service.endpoint, name, schedule)))
            means, capacity = (
                {name: np.mean(values) for name, values in measured.items()},
                np.mean(capacities),
            )
            default, best = means["default"], max(SWEEP, key=means.get)
            print(
                f"load {load}: default {default:,.0f}/s, best fixed ({best}) {means[best]:,.0f}/s, "
                f"ratio {default / means[best]:.2f}; {default / capacity:.2f} of capacity ({capacity:,.0f}/s)"
            )
            print("  " + "; ".join(f"{name}: {means[name]:.0f}" for name in SWEEP), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
