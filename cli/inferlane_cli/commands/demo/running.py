"""Runs the demo: a real service in other processes, loaded by several producers and then by one caller."""

import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inferlane import Client, Result
from inferlane_cli.commands._shared.private_service import private_service
from inferlane_cli.commands.demo import DATA, MODEL
from inferlane_schemas.arrays.tensors import Array

WORKERS = 2
PRODUCERS = 4
ROUNDS = 10
LONE_REQUESTS = 300
DRAWN = 5


def _produce(endpoint: str, name: str, rows: Array) -> list[Result]:
    with Client(endpoint) as client:
        with client.stream("digits", name) as stream:
            for row in rows:
                stream.send({"x": row})
        return list(stream.results())


def _scores(result: Result) -> Array:
    if error := result.error:
        raise error
    scores: Array = result.outputs["probabilities"][0]
    return scores


def _draw(image: Array) -> list[str]:
    """A 28 x 28 digit as 7 lines of 14 characters, each for two stacked cells."""
    ink = image.reshape(14, 2, 14, 2).mean(axis=(1, 3)) > 90
    shades = " ▀▄█" if "utf" in (sys.stdout.encoding or "").lower() else " '.#"
    return [
        "".join(shades[int(a) + 2 * int(b)] for a, b in zip(*ink[y : y + 2], strict=True))
        for y in range(0, 14, 2)
    ]


def run_demo() -> None:
    with np.load(DATA / "digits.npz") as data:
        images, labels = data["images"], data["labels"]
    rows = (images / np.float32(255)).reshape(-1, 1, 1, 28, 28)
    print(f"Starting a broker and {WORKERS} workers on a small MNIST network...", flush=True)
    service = private_service(MODEL, "digits", [], workers=WORKERS, processes=WORKERS)
    with service as (endpoint, client), ThreadPoolExecutor(PRODUCERS) as pool:
        load = np.concatenate([rows] * ROUNDS)
        started = time.perf_counter()
        streams = list(pool.map(lambda n: _produce(endpoint, f"producer-{n}", load), range(PRODUCERS)))
        elapsed = time.perf_counter() - started
        model = client.status()["models"][0]
        latencies = []
        for row in rows[:LONE_REQUESTS]:
            started = time.perf_counter()
            client.infer("digits", row)
            latencies.append((time.perf_counter() - started) * 1000)

    scores = np.array([[_scores(result) for result in results] for results in streams])
    correct = scores.argmax(axis=2) == np.tile(labels, ROUNDS)
    in_order = all([result.seq for result in results] == list(range(len(load))) for results in streams)
    median, slow = np.percentile(latencies, [50, 99])
    order = "all in order" if in_order else "OUT OF ORDER"
    print()
    for line in zip(*map(_draw, images[:DRAWN]), strict=True):
        print(" ".join(line).rstrip())
    print(" ".join(f"{s.argmax()} ({s.max():.0%})".center(14) for s in scores[0, :DRAWN]).rstrip())
    print(f"""
accuracy  {correct.mean():.1%} on {len(labels)} held-out digits (MNIST: LeCun, Cortes and Burges)
requests  {correct.size:,} from {PRODUCERS} producers, one digit each, {order}
rate      {correct.size / elapsed:,.0f} requests a second
batches   {model["batch_rows"] / model["batches"]:.0f} rows on average, {model["largest_batch"]} at most
latency   {median:.2f} ms for a lone request (median), {slow:.2f} ms at the 99th percentile

Next, with this model or your own:
  inferlane serve {shlex.quote(str(MODEL))}
  inferlane status
  inferlane send digits {shlex.quote(str(DATA / "sample.npy"))} --top 1""")
