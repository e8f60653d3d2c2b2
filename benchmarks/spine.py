"""What the service itself costs, on a model that costs almost nothing: rate, lone latency and memory."""

import multiprocessing
import tempfile
from contextlib import contextmanager
from itertools import cycle, islice

import psutil
import zmq

from benchmarks.common import compare, median_seconds, mlp, rate, serving
from tests.support.graphs import assert_same, bare, normal

REQUESTS = 100_000


def forward(folder, endpoints):
    context = zmq.Context()
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    port = front.bind_to_random_port("tcp://127.0.0.1")
    back.bind(f"ipc://{folder}/back")
    endpoints.put(f"tcp://127.0.0.1:{port}")
    poller = zmq.Poller()
    poller.register(front, zmq.POLLIN)
    poller.register(back, zmq.POLLIN)
    while True:
        for socket, _ in poller.poll():
            (back if socket is front else front).send_multipart(socket.recv_multipart())


def echo(folder):
    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(f"ipc://{folder}/back")
    while True:
        *envelope, payload = socket.recv_multipart()
        socket.send_multipart([*envelope, payload[:40]])


@contextmanager
def relay(payload):
    """Three processes on the same transports as the service, with no headers, model or bookkeeping."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        endpoints = spawn.Queue()
        processes = [
            spawn.Process(target=forward, args=(folder, endpoints)),
            spawn.Process(target=echo, args=(folder,)),
        ]

        def round_trip():
            socket.send_multipart([b"header", payload])
            socket.recv_multipart()

        try:
            for process in processes:
                process.start()
            socket.connect(endpoints.get(timeout=60))
            round_trip()
            yield round_trip
        finally:
            for process in processes:
                process.kill()


def main():
    model, rows = mlp(), normal(1024, 1, 784)
    run, batch, feeds = bare(model), {"x": rows[:64, 0]}, [{"x": row} for row in rows]
    with serving({"mlp": model}) as service, service.client() as client:
        for result, feed in zip(client.map("mlp", feeds), feeds, strict=True):
            assert_same(result.outputs["y"], run(feed)["y"])

        def mapped():
            return sum(
                len(result.outputs["y"]) for result in client.map("mlp", islice(cycle(feeds), REQUESTS))
            )

        compare(
            "client.map, against one thread of onnxruntime at batch 64",
            "rows/s",
            lambda: rate(mapped, 1),
            lambda: rate(lambda: len(run(batch)["y"]), 1),
        )
        with relay(rows[0].tobytes()) as round_trip:
            compare(
                "lone request, against a bare relay's round trip",
                "ms",
                lambda: 1000 * median_seconds(lambda: client.infer("mlp", feeds[0]), 2000),
                lambda: 1000 * median_seconds(round_trip, 2000),
            )
        sizes = []
        for _ in range(10):
            mapped()
            sizes.append(psutil.Process(service.pid).memory_info().rss / 1e6)
        print(
            f"broker memory after each {REQUESTS:,} requests: {' '.join(f'{size:.0f}' for size in sizes)} MB"
        )


if __name__ == "__main__":
    main()
