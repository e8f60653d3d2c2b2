"""The service's CPU time for a chunk, as a ratio to that of bare onnxruntime running each chunk alone."""

from statistics import median

import numpy as np

from benchmarks.common import compare
from benchmarks.peers.workloads import BenchmarkError
from benchmarks.speech.sides import Inferlane

STREAMS = 64
TARGET = 1.5
_LONGEST_S = 60


def measure(side: Inferlane, turns: int) -> None:
    calls, details = side.calls, []
    count = STREAMS * calls.chunks.shape[1]

    def service_us() -> float:
        (before,) = side.status()["models"]
        trace, cpu_s, generator_s = side.load(STREAMS, np.zeros(count), _LONGEST_S)
        if failed := np.isinf(trace.ends).sum():
            raise BenchmarkError(f"{side.name} failed {failed} of {count} chunks")
        status = side.status()
        (after,) = status["models"]
        batch = (after["batch_rows"] - before["batch_rows"]) / (after["batches"] - before["batches"])
        total_s, workers_s = sum(cpu_s.values()), sum(cpu_s[worker["pid"]] for worker in status["workers"])
        each_us = [1e6 * seconds / count for seconds in (workers_s, total_s - workers_s, generator_s)]
        details.append((*each_us, batch, count / trace.ends.max()))
        return 1e6 * total_s / count

    title = f"CPU for a chunk with {STREAMS} streams, against bare onnxruntime (target: at most {TARGET})"
    compare(title, "µs", service_us, lambda: 1e6 * calls.bare_cpu_s(), turns)
    workers, broker, generator, batch, rate = map(median, zip(*details, strict=True))
    print(
        f"  workers {workers:.0f} µs, broker and supervisor {broker:.0f} µs; mean batch {batch:.1f}; "
        f"{rate:,.0f} chunks a second; the load generator, not counted, {generator:.0f} µs",
        flush=True,
    )
