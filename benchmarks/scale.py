"""Growing: how the rate follows the number of workers, and what a request costs the broker."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, repeat, takewhile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import compare, mlp
from inferlane import Client
from tests.support.graphs import normal
from tests.support.models import affine, configure, row_maximum
from tests.support.rig import Rig, request
from tests.support.service import Process, broker, output, until, worker

WORKERS = 16
# How long a worker sleeps for each batch.
BATCH_MS = (50, 20)
CAMERAS, CAMERA_HOSTS, FRAMES_A_SECOND = 1000, 50, 1
SECONDS = 5


@contextmanager
def sleepers(model, workers, brokers):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rig = Rig(Path(folder))
        config = configure(rig.folder, {model: (affine(), {"max_batch": 4})})
        services = [stack.enter_context(broker(config)) for _ in range(brokers)]
        flags = [f"--broker={service.worker_endpoint}" for service in services]
        for _ in range(workers):
            stack.enter_context(Process("worker", config, *flags, "--threads=1", command=rig.command))
        until(lambda: all(len(service.worker_pids()) == workers for service in services), 120)
        yield stack.enter_context(Client([service.endpoint for service in services]))


def steady_rate(client, model, in_flight):
    """Of 16 streams, so that every broker gets some. Each has a thread, so that none waits for another."""
    stop = threading.Event()

    def produce():
        feeds = takewhile(lambda _: not stop.is_set(), repeat(request()))
        assert not any(result.error for result in client.map(model, feeds, max_pending=in_flight // 16))

    answered, times = [], []
    with ThreadPoolExecutor(16) as pool:
        producers = [pool.submit(produce) for _ in range(16)]
        for seconds in (1, SECONDS):
            time.sleep(seconds)
            answered.append(client.status()["models"][0]["outcomes"]["ok"])
            times.append(time.monotonic())
        stop.set()
        for producer in producers:
            producer.result()
    return (answered[1] - answered[0]) / (times[1] - times[0])


def scaling(batch_ms):
    model = f"flat_{batch_ms}"
    with sleepers(model, 1, 1) as one:
        for brokers in (1, 2):
            with sleepers(model, WORKERS, brokers) as many:
                compare(
                    f"{WORKERS} workers of {batch_ms} ms, {brokers} broker(s), against {WORKERS} times one",
                    "requests/s",
                    lambda: steady_rate(many, model, 64 * WORKERS),
                    lambda: WORKERS * steady_rate(one, model, 64),
                    3,
                )


@contextmanager
def as_in_a_cluster():
    """TCP, keys and no shared memory. Yields the broker, and what a client needs to reach it."""
    # Polling would count as the broker's work, and a loaded broker has no time for it.
    quiet = os.environ | {"INFERLANE_BUSY_WAIT": "0"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output("keygen", "broker", "peer", "--output", folder)
        security = {"key": "broker.key_secret", "clients": ["peer.key"], "workers": ["peer.key"]}
        config = configure(folder, {"mlp": mlp(), "frames": row_maximum()}, security=security)
        keys = {"secret_key": folder / "peer.key_secret", "broker_key": folder / "broker.key"}
        flags = [f"--{key.replace('_', '-')}={path}" for key, path in keys.items()]
        with broker(config, env=quiet) as service, worker(service, config, *flags, env=quiet):
            yield service, keys | {"shared_memory_mb": 0}


def print_cost(title, service, send):
    process = psutil.Process(service.pid)
    before = sum(process.cpu_times()[:2])
    sent = send()
    cost_us = (sum(process.cpu_times()[:2]) - before) / sent * 1e6
    print(f"{title}: {cost_us:,.1f} microseconds of the broker's CPU a request", flush=True)


def film(streams, part):
    """Evenly spaced, so that every frame and result is a message of its own: the broker's worst case."""
    total, started = SECONDS * FRAMES_A_SECOND * len(streams), time.monotonic()
    for number in range(total):
        time.sleep(max(0, started + SECONDS * number / total - time.monotonic()))
        streams[number % len(streams)].send(part)
    for stream in streams:
        assert not any(result.error for result in islice(stream.results(30), SECONDS * FRAMES_A_SECOND))
    return total


def broker_cost():
    with as_in_a_cluster() as (service, keys), ExitStack() as stack:
        consumer, *hosts = (stack.enter_context(service.client(**keys)) for _ in range(1 + CAMERA_HOSTS))
        consumer.wait_ready(timeout_s=60)
        streams = [hosts[n % CAMERA_HOSTS].stream("frames", f"camera-{n}") for n in range(CAMERAS)]
        for number in range(CAMERAS):
            stack.enter_context(consumer.subscribe(f"camera-{number}"))

        def cameras(manner):
            for size in (1000, 100_000):
                title = f"{CAMERAS} cameras with a consumer, {size // 1000} KB a frame, {manner}"
                print_cost(title, service, partial(film, streams, np.zeros((1, size), np.uint8)))

        # A stream's first request has no pause before it, so the broker does not rest yet.
        film(streams, np.zeros((1, 1000), np.uint8))
        cameras("alone")
        rows = [normal(1, 784)] * 100_000
        print_cost(
            "Rows of 3 KB in runs", service, lambda: sum(not r.error for r in consumer.map("mlp", rows))
        )
        cameras("after other requests, which prevent rests")


if __name__ == "__main__":
    for batch_ms in BATCH_MS:
        scaling(batch_ms)
    broker_cost()
