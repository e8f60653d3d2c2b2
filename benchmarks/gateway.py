"""What the gateway costs: rates through HTTP and gRPC beside the native one, and Frigate's round trip.

    python -m benchmarks.gateway [--seconds S] [--rounds N]

Needs the `dev` and `external` extras. The contenders take turns against one service, with the same number of
requests in flight, and the rounds' median share is shown with its quartiles. All share the machine.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc.aio
import tritonclient.http.aio
import zmq
from tritonclient.utils import np_to_triton_dtype

from benchmarks.common import median_seconds
from benchmarks.peers.processes import free_port
from inferlane import AsyncClient
from tests.support import graphs, real_models
from tests.support.gateway import OIP, FrigateDetector, serve_with_gateway
from tests.support.service import ANY_PORT

TRITON = {"http": tritonclient.http.aio, "grpc": tritonclient.grpc.aio}


def workloads(folder):
    """Each model's file, one request for it, and how many are kept in flight."""
    tokens = np.random.default_rng(0).integers(1000, 20_000, (1, 64))
    text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": tokens * 0}
    mlp = graphs.parse(
        "(float[N,784] x) => (float[N,10] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }",
        w=graphs.normal(784, 256),
        v=graphs.normal(256, 10),
    )
    yield real_models.resnet(18), {"x": graphs.normal(1, 3, 224, 224)}, 8
    yield real_models.minilm(), text, 16
    yield graphs.save(mlp, folder, "mlp-784-256-10"), {"x": graphs.normal(1, 784)}, 64


async def rate(call, in_flight, seconds):
    """Requests a second, from an idle start until the last result."""
    start = time.perf_counter()

    async def loop():
        count = 0
        while time.perf_counter() - start < seconds:
            await call()
            count += 1
        return count

    return sum(await asyncio.gather(*(loop() for _ in range(in_flight)))) / (time.perf_counter() - start)


async def triton_call(module, client, model, feed):
    inputs = [
        module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in feed.items()
    ]
    return await client.infer(model, inputs)


async def compare(service, model, feed, in_flight, options):
    async with AsyncExitStack() as stack:
        native = await stack.enter_async_context(AsyncClient(service.endpoint))
        calls = {"native": partial(native.infer, model, feed)}
        expected = await calls["native"]()
        for name, module in TRITON.items():
            client = await stack.enter_async_context(module.InferenceServerClient(service.at[name]))
            calls[name] = partial(triton_call, module, client, model, feed)
            result = await calls[name]()
            for output, array in expected.items():
                graphs.assert_same(result.as_numpy(output), array)
        for call in calls.values():
            await rate(call, in_flight, options.seconds / 4)
        rates = {name: [] for name in calls}
        for _ in range(options.rounds):
            for name, call in calls.items():
                rates[name].append(await rate(call, in_flight, options.seconds))
    cells = [f"{statistics.median(rates['native']):,.1f}"]
    for name in TRITON:
        low, share, high = np.percentile(np.divide(rates[name], rates["native"]), [25, 50, 75])
        cells.append(f"{statistics.median(rates[name]):,.1f} ({share:.0%}, {low:.0%} to {high:.0%})")
    print(f"| {model} | {in_flight} | {' | '.join(cells)} |", flush=True)


def detector():
    """Untrained, with the input and output of a YOLO of 320 pixels and 80 classes. It finds a few boxes."""
    heads = " ".join(
        f"c{s} = Conv<strides=[{s},{s}]>(x, w{s}) h{s} = Reshape(c{s}, flat)" for s in (8, 16, 32)
    )
    known = np.zeros((1, 84, 2100), np.float32)
    for box in range(30):
        known[0, :5, box] = 30 + 60 * (box % 5) + box // 5, 160, 40, 80, 0.9 - box / 100
    return graphs.parse(
        f"(float[N,3,320,320] x) => (float[N,84,2100] y) {{ {heads} "
        "all = Concat<axis=2>(h8, h16, h32) y = Add(all, known) }",
        flat=[0, 84, -1],
        known=known,
        **{f"w{s}": graphs.normal(84, 3, s, s) * 1e-4 for s in (8, 16, 32)},
    )


def finished_detector():
    """Takes Frigate's default input, and gives five finished detections."""
    known = np.float32([[0, 0.9, 0.1, 0.1, 0.2, 0.2]] * 5)
    return graphs.parse(
        """(uint8[1,320,320,3] x) => (float[5,6] y) {
            f = Cast<to=1>(x) t = Transpose<perm=[0,3,1,2]>(f) c = Conv<strides=[8,8]>(t, w)
            m = ReduceMean<keepdims=0>(c) y = Add(known, m) }""",
        known=known,
        w=np.full((84, 3, 8, 8), 1e-8, np.float32),
    )


def echo(endpoint):
    """The least that any server of Frigate's protocol does."""
    socket = zmq.Context().socket(zmq.REP)
    socket.bind(endpoint)
    while socket.poll(60_000):
        socket.recv_multipart(copy=False)
        socket.send_multipart([b'{"shape":[20,6],"dtype":"float32"}', bytes(480)])


def frigate(folder, model, image, model_type, seconds):
    path = graphs.save(model, folder, model_type)
    floor = f"tcp://127.0.0.1:{free_port()}"
    server = multiprocessing.get_context("spawn").Process(target=echo, args=(floor,), daemon=True)
    server.start()
    # With a worker for each CPU, each has one thread, as the bare session does.
    with (
        serve_with_gateway(path, "--frigate", ANY_PORT, workers=len(os.sched_getaffinity(0))) as service,
        FrigateDetector(service.at["frigate"]) as client,
        FrigateDetector(floor) as echoed,
    ):
        assert client.ask(path.name)["model_loaded"]
        assert np.count_nonzero(client.detect(image, model_type)[:, 1]) == 5
        calls = [
            partial(graphs.bare(path), {"x": image}),
            partial(client.detect, image, model_type),
            partial(echoed.detect, image, model_type),
        ]
        echoed.detect(image)
        turns, until = [], time.perf_counter() + seconds
        while time.perf_counter() < until:
            turns.append([median_seconds(call, 20) for call in calls])
    server.terminate()
    alone, trip, least = np.median(turns, axis=0) * 1000
    cells = [f"{ms:.2f}" for ms in (alone, trip, trip - alone, least)]
    print(f"| {model_type}, {image.nbytes / 1e6:.1f} MB | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each turn")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print("| Model | In flight | Native, req/s | HTTP | gRPC |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for path, feed, in_flight in workloads(Path(folder)):
            with serve_with_gateway(path, *OIP, workers=None) as service:
                asyncio.run(compare(service, path.stem, feed, in_flight, options))
        print("\n| Frigate, ms | Model | Round trip | Added | Bare echo |\n| --- | --- | --- | --- | --- |")
        seconds = options.seconds * options.rounds
        frigate(Path(folder), finished_detector(), np.ones((1, 320, 320, 3), np.uint8), "ssd", seconds)
        frigate(Path(folder), detector(), graphs.normal(1, 3, 320, 320), "yologeneric", seconds)


if __name__ == "__main__":
    main()
