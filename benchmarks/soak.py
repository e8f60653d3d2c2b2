"""A million requests through real processes, one of which is killed every few seconds.

Exits with 1 if a request is lost, answered twice, out of order, wrong or failed at its producer.
Run by `make soak`.
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from inferlane import Client
from tests.support import graphs, service

MODEL = "(int64[N,2] x) => (int64[N,2] y) { y = Add(x, x) }"
WORKERS = 2
PRODUCERS = 3
# A producer that gets nothing for this long has lost a request.
STUCK_S = 60.0


class Processes:
    """A broker and its workers, any of which can be killed and started again."""

    def __init__(self, folder: Path) -> None:
        self._model = graphs.save(graphs.parse(MODEL), folder, "double")
        self._config = folder / "soak.toml"
        # Both workers may be starting at once, which on a busy machine is no reason to give up.
        self._config.write_text(f"[broker]\nunavailable_after_s = {STUCK_S}\n")
        self._bind, self._worker_bind = f"ipc://{folder}/clients", f"ipc://{folder}/workers"
        self._stacks = [ExitStack() for _ in range(1 + WORKERS)]
        self._running: dict[int, service.Process] = {}
        self.kills: Counter[str] = Counter()

    def start(self) -> str:
        for index in range(len(self._stacks)):
            self._start(index)
        return self._bind

    def _start(self, index: int) -> None:
        process = (
            service.worker(self._running[0], self._model)
            if index
            else service.broker(self._config, bind=self._bind, worker_bind=self._worker_bind)
        )
        self._running[index] = self._stacks[index].enter_context(process)

    def kill_one(self, chance: random.Random) -> None:
        for process in self._running.values():
            if process.popen.poll() is not None:
                raise RuntimeError(f"a process ended by itself:\n{process.log}")
        index = chance.randrange(len(self._stacks))
        self.kills["worker" if index else "broker"] += 1
        self._running[index].popen.kill()
        self._stacks[index].close()
        self._start(index)

    def close(self) -> None:
        with ExitStack() as all_stacks:
            for stack in self._stacks:
                all_stacks.push(stack)


def produce(endpoint: str, producer: int, requests: int, rate: float) -> Counter[str]:
    tally: Counter[str] = Counter()
    seen = bytearray(requests)
    client = Client(endpoint, unavailable_after_s=STUCK_S)
    stream = client.stream("double", name=f"soak-{producer}")

    def send() -> None:
        started = time.monotonic()
        for seq in range(requests):
            if seq % 500 == 0:
                time.sleep(max(0.0, started + seq / rate - time.monotonic()))
            stream.send(np.array([[producer, seq]]))
        stream.end()

    threading.Thread(target=send, daemon=True).start()
    previous = -1
    try:
        for result in stream.results(timeout_s=STUCK_S):
            tally["duplicated"] += seen[result.seq]
            tally["out of order"] += result.seq < previous
            seen[result.seq], previous = 1, result.seq
            if error := result.error:
                tally[f"failed as {error.code}"] += 1
            else:
                right = result.outputs["y"].tolist() == [[2 * producer, 2 * result.seq]]
                tally["right" if right else "wrong"] += 1
    except TimeoutError:
        tally["stuck producers"] += 1
    client.close(timeout_s=1)
    tally["lost"] = seen.count(0)
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--rate", type=float, default=10_000, help="requests a second, at most")
    parser.add_argument("--kill-every", type=float, default=3.0, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    shares = [len(range(producer, arguments.requests, PRODUCERS)) for producer in range(PRODUCERS)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(PRODUCERS))
        processes = Processes(Path(folder))
        stack.callback(processes.close)
        endpoint = processes.start()
        with Client(endpoint) as client:
            client.wait_ready("double", STUCK_S)
        started = time.monotonic()
        producers = [
            pool.submit(produce, endpoint, producer, share, arguments.rate / PRODUCERS)
            for producer, share in enumerate(shares)
        ]
        while wait(producers, arguments.kill_every * chance.uniform(0.5, 1.5)).not_done:
            processes.kill_one(chance)
        seconds = time.monotonic() - started
    tally = Counter(dict.fromkeys(["right", "wrong", "lost", "duplicated", "out of order"], 0))
    for producer in producers:
        tally.update(producer.result())
    print(f"{arguments.requests:,} requests from {PRODUCERS} producers in {seconds:.0f} s")
    print(
        f"killed the broker {processes.kills['broker']} times and a worker {processes.kills['worker']} times"
    )
    print(", ".join(f"{name} {count:,}" for name, count in tally.items()))
    return int(+tally != Counter(right=arguments.requests))


if __name__ == "__main__":
    sys.exit(main())
