"""Streams of speech through the stock Silero model: `python -m benchmarks.speech [--only PART]`.

cpu: 64 streams each send a chunk of 512 samples as soon as the last is answered. The CPU time of all the
service's processes is compared with that of bare onnxruntime, which runs each chunk alone on one thread. The
streams first share one `AsyncClient`, and then have a connection each, from a generator written in C.

callers: each caller sends a chunk every 32 ms, and their phases are spread evenly. A search finds how many
get 99% of their answers within 50 ms of when the chunk was due, on Inferlane and on Triton.

The servers and the load generator share two cores. Inferlane has the configuration of examples/speech,
and no deadline.

Triton runs its sequence batcher with the `oldest` strategy, which batches across sequences, and is called
over HTTP with binary tensors. Its build in nvidia-pytriton has only the Python backend, and that has no
implicit state. So the Python model keeps the state, and calls the same onnxruntime once for each batch. That
state never leaves its process, while Inferlane's goes to the caller with each answer. Triton gets the best of
several settings for instances, batching wait and HTTP threads. NVIDIA's container has an onnxruntime backend,
which has no Python on a request's path, and which this benchmark does not measure.
"""

import argparse
import os
import sys
import time

from benchmarks.peers import install
from benchmarks.peers.processes import prepare_for_load
from benchmarks.peers.workloads import BenchmarkError
from benchmarks.speech import capacity, cpu
from benchmarks.speech.calls import PERIOD_S, Calls
from benchmarks.speech.sides import Inferlane, running

_CORES = 2
# The kernel counts CPU time in steps of 10 ms, and a shared core's speed varies. So CPU time gets this many
# times more chunks in a turn, and more turns.
_CPU_STRETCH = 3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speech", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=["cpu", "callers"], help="run just this part")
    add("--turns", type=int, default=3, help="for each side (default: 3)")
    add("--seconds", type=float, default=3, help="of each trial of real-time callers (default: 3)")
    add("--workers", type=int, help="of Inferlane (default: the example's 1)")
    options = parser.parse_args()
    if options.turns < 1 or not 0.1 <= options.seconds <= 30:
        parser.error("--turns must be 1 or more, and --seconds from 0.1 to 30")
    return options


def main() -> None:
    options, started = parse(), time.time()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:_CORES])
    prepare_for_load()
    install.load_generator()
    steps = round(options.seconds / PERIOD_S)
    with running(Inferlane(Calls(_CPU_STRETCH * steps), options.workers)) as ours:
        if options.only != "callers":
            cpu.measure(ours, _CPU_STRETCH * options.turns)
        if options.only != "cpu":
            capacity.measure(ours, options.turns, steps)
    print(f"took {time.time() - started:.0f} s on {len(os.sched_getaffinity(0))} cores")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
