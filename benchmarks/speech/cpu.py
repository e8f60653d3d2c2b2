"""The service's CPU time for a chunk, as a ratio to that of bare onnxruntime running each chunk alone."""

import asyncio
import time
from collections.abc import Callable
from statistics import median

import numpy as np

from benchmarks.common import compare
from benchmarks.peers.workloads import BenchmarkError
from benchmarks.speech.sides import NAME, Inferlane
from inferlane import AsyncClient

STREAMS = 64
TARGET = 1.5
_LONGEST_S = 60
# The CPU seconds of each of the service's processes, those of its callers, and the seconds that they took.
Spent = tuple[dict[int, float], float, float]


def _over_connections(side: Inferlane) -> Spent:
    trace, cpu_s, generator_s = side.load(STREAMS, np.zeros(STREAMS * side.calls.chunks.shape[1]), _LONGEST_S)
    if failed := np.isinf(trace.ends).sum():
        raise BenchmarkError(f"{side.name} failed {failed} chunks")
    return cpu_s, generator_s, trace.ends.max()


def _in_one_client(side: Inferlane) -> Spent:
    answers = {}

    async def call(client: AsyncClient, caller: int) -> None:
        async with client.stream(NAME) as stream:
            results = stream.results()
            for step, chunk in enumerate(side.calls.chunks[caller]):
                await stream.send(chunk[None])
                if (result := await anext(results)).error:
                    raise BenchmarkError(f"{side.name} failed a chunk: {result.error}")
                answers[step * STREAMS + caller] = result.outputs["output"]

    async def call_all() -> None:
        async with AsyncClient(side.endpoint) as client:
            await asyncio.gather(*(call(client, caller) for caller in range(STREAMS)))

    before, own_s, started = side.cpu_s(), time.process_time(), time.monotonic()
    asyncio.run(call_all())
    used = {pid: total - before.get(pid, 0) for pid, total in side.cpu_s().items()}
    spent = used, time.process_time() - own_s, time.monotonic() - started
    side.calls.check(side.name, STREAMS, answers)
    return spent


def _measure(side: Inferlane, turns: int, how: str, load: Callable[[Inferlane], Spent]) -> None:
    calls, details = side.calls, []
    count = STREAMS * calls.chunks.shape[1]

    def service_us() -> float:
        (before,) = side.status()["models"]
        cpu_s, callers_s, seconds = load(side)
        status = side.status()
        (after,) = status["models"]
        batch = (after["batch_rows"] - before["batch_rows"]) / (after["batches"] - before["batches"])
        total_s, workers_s = sum(cpu_s.values()), sum(cpu_s[worker["pid"]] for worker in status["workers"])
        each_us = [1e6 * each / count for each in (workers_s, total_s - workers_s, callers_s)]
        details.append((*each_us, batch, count / seconds))
        return 1e6 * total_s / count

    title = f"CPU for a chunk, {STREAMS} streams {how}, against bare onnxruntime (target: at most {TARGET})"
    compare(title, "µs", service_us, lambda: 1e6 * calls.bare_cpu_s(), turns)
    workers, broker, callers, batch, rate = map(median, zip(*details, strict=True))
    print(
        f"  workers {workers:.0f} µs, broker and supervisor {broker:.0f} µs; mean batch {batch:.1f}; "
        f"{rate:,.0f} chunks a second; the callers, not counted, {callers:.0f} µs",
        flush=True,
    )


def measure(side: Inferlane, turns: int) -> None:
    _measure(side, turns, "in one Python client", _in_one_client)
    _measure(side, turns, "on a connection each", _over_connections)
