"""The broker under strain: its memory at three times capacity, and its cost with many streams."""

import time
from contextlib import ExitStack

import numpy as np
import psutil

from benchmarks.common import compare, mlp, rate, serving
from tests.support.graphs import normal

LIMIT_MB = 64
PRODUCERS = 6
SECONDS = 60


def flood():
    """Large requests and results, generous windows, and a consumer of every stream that reads nothing."""
    row = normal(1, 16_384)
    with (
        serving({"wide": mlp(16_384, 768, 16_384)}, workers=1, broker={"max_queue_mb": LIMIT_MB}) as service,
        ExitStack() as stack,
    ):
        consumer, *producers = (stack.enter_context(service.client()) for _ in range(1 + PRODUCERS))
        capacity = rate(lambda: sum(result.error is None for result in consumer.map("wide", [row] * 256)), 3)
        streams = []
        for number, producer in enumerate(producers):
            stack.enter_context(consumer.subscribe(f"s{number}"))
            streams.append(
                producer.stream("wide", f"s{number}", overflow="drop_oldest", max_pending=1024, results=False)
            )
        before = consumer.status()["models"][0]["outcomes"]["ok"]
        broker, sizes, sent, started = psutil.Process(service.pid), [], 0, time.monotonic()
        while (elapsed := time.monotonic() - started) < SECONDS:
            while sent < 3 * capacity * elapsed:
                streams[sent % PRODUCERS].send(row)
                sent += 1
            sizes.append(broker.memory_info().rss / 2**20)
            time.sleep(0.01)
        answered = consumer.status()["models"][0]["outcomes"]["ok"] - before
    halves = np.array_split(sizes, 2)
    print(
        f"{sent / SECONDS / capacity:.1f} times capacity for {SECONDS} s with max_queue_mb = {LIMIT_MB}: "
        f"broker peak {halves[0].max():.0f} MB in the first half and {halves[1].max():.0f} MB in the second; "
        f"{answered / SECONDS / capacity:.2f} of capacity answered"
    )


def many_streams():
    row = normal(1, 784)
    with serving({"mlp": mlp()}) as service, service.client() as client:
        broker = psutil.Process(service.pid)

        def broker_microseconds(count, each=8, requests=40_000):
            """Every stream has `each` requests out at once, each in a run of its own."""
            streams = [client.stream("mlp", f"s{number}") for number in range(count)]
            readers = [stream.results() for stream in streams]
            before = sum(broker.cpu_times()[:2])
            for _ in range(requests // (count * each)):
                for key in range(each):
                    for stream in streams:
                        stream.send(row, key=key)
                assert all(next(reader).error is None for reader in readers for _ in range(each))
            for stream in streams:
                stream.end()
            return (sum(broker.cpu_times()[:2]) - before) / requests * 1e6

        compare(
            "broker CPU a request, 1,000 streams with 8,000 pending against 100 with 800",
            "microseconds",
            lambda: broker_microseconds(1000),
            lambda: broker_microseconds(100),
            turns=3,
        )


if __name__ == "__main__":
    many_streams()
    flood()
