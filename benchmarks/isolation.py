"""Slow neighbours, overload, fan-outs and many models: `python -m benchmarks.isolation [PART]`."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.common import mlp, serving
from tests.support.graphs import parse
from tests.support.models import echo
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import script

X = np.ones((1, 4), np.float32)


def waits_while(client, model, futures):
    """The seconds that each of a bystander's requests takes, until these have ended."""
    waits = []
    while not all(future.done() for future in futures):
        started = time.perf_counter()
        client.infer(model, X)
        waits.append(time.perf_counter() - started)
        time.sleep(0.005)
    for future in futures:
        future.result()
    return waits


def neighbour():
    body = " ".join(f"t{i + 1} = MatMul(t{i}, t{i})" for i in range(6))
    slow = parse(f"(float[M,M] t0) => (float y) {{ {body} y = ReduceSum<keepdims=0>(t6) }}")
    with serving({"quick": echo(), "slow": slow}) as service, service.client() as client:
        started = time.perf_counter()
        client.infer("slow", large := np.zeros((2000, 2000), np.float32))
        run_s = time.perf_counter() - started
        waits = waits_while(client, "quick", [client.submit("slow", large) for _ in range(12)])
    p95, worst = np.quantile(waits, [0.95, 1]) * 1000
    print(f"beside runs of {run_s:.1f} s: 95th percentile {p95:.1f} ms, worst {worst:.0f} ms of {len(waits)}")


def fan_out():
    nodes = {"fan": step("each", fan_out=True), "n": {"model": "echo", "inputs": ["fan"]}}
    pipelines = {
        "listed": pipeline(nodes),
        "gathered": pipeline(nodes | {"all": step("flatten_rows", "n", gather=True)}),
    }
    members = np.zeros((65_536, 4), np.float32)
    with serving({"echo": echo()}, pipelines=pipelines) as service, ThreadPoolExecutor(1) as pool:
        for name in pipelines:
            # The caller is a process apart, so that its own work on the list delays no question.
            started = time.perf_counter()
            call = pool.submit(call_apart, service.endpoint, name, len(members))
            with service.client() as client:
                waits = []
                while not call.done():
                    asked = time.perf_counter()
                    client.status()
                    waits.append(time.perf_counter() - asked)
                    time.sleep(0.002)
            call.result()
            print(
                f"fan-out of {len(members):,}, {name}: {time.perf_counter() - started:.1f} s; "
                f"the longest wait for `status` was {max(waits) * 1000:.0f} ms, of {len(waits)}"
            )


def call_apart(endpoint, model, members):
    source = f"""
        import numpy, inferlane
        with inferlane.Client({endpoint!r}) as client:
            assert len(client.infer({model!r}, numpy.zeros(({members}, 4), "f"))["y"]) == {members}
    """
    with script(source) as process:
        assert process.wait() == 0, process.log


def on_time(client, model, rate, seconds=8.0, cameras=12):
    """Each camera's results within half a second."""
    streams = [client.stream(model, overflow="drop_oldest", deadline_ms=500) for _ in range(cameras)]
    counts = [0] * cameras

    def read(index):
        counts[index] = sum(not result.error for result in streams[index].results())

    readers = [threading.Thread(target=read, args=(index,)) for index in range(cameras)]
    for reader in readers:
        reader.start()
    started = time.perf_counter()
    for number in range(int(rate * seconds)):
        time.sleep(max(0.0, started + number / rate - time.perf_counter()))
        streams[number % cameras].send(X)
    for stream in streams:
        stream.end()
    for reader in readers:
        reader.join()
    # Results also come during the last request's half second.
    return np.array(counts) / (time.perf_counter() - started)


def overload():
    def chain(kind, *costs_ms):
        nodes = {
            f"n{i}": step(kind, f"n{i - 1}" if i else "x", options={"ms": ms})
            for i, ms in enumerate(costs_ms)
        }
        return pipeline(nodes)

    pipelines = {
        "sleeping, slow node first": chain("sleep", 50, 30),
        "sleeping, slow node in the middle": chain("sleep", 10, 50, 30),
        "sleeping, slow node last": chain("sleep", 30, 50),
        "computing, slow node last": chain("compute", 10, 30),
    }
    with serving({}, workers=2, pipelines=pipelines) as service, service.client() as client:
        for name in pipelines:
            started = time.perf_counter()
            capacity = sum(not r.error for r in client.map(name, [X] * 240)) / (time.perf_counter() - started)
            for load in (1.5, 2.4, 4):
                rates = on_time(client, name, capacity * load)
                print(
                    f"{name}, {load} times its {capacity:.0f} a second: "
                    f"{rates.sum() / capacity:.2f} of capacity on time; "
                    f"the least served stream has {rates.min() / rates.mean():.2f} of the mean",
                    flush=True,
                )


def memory():
    model = mlp(2048, 2048, 256)
    for keys in ({}, {"workers": 1}):
        with serving({f"m{number}": (model, keys) for number in range(30)}) as service:
            parent = psutil.Process(service.pid)
            sizes = [process.memory_full_info() for process in (parent, *parent.children())]
        print(
            f"30 models, {30 * model.ByteSize() / 1e6:.0f} MB of files, with {keys or 'the defaults'}: "
            f"{sum(size.pss for size in sizes) / 1e6:.0f} MB in {len(sizes)} processes, "
            f"{sum(size.rss for size in sizes) / 1e6:.0f} MB if shared pages count each time"
        )


if __name__ == "__main__":
    for part in (neighbour, fan_out, overload, memory):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
