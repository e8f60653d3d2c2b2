"""onnxruntime with no server around it: the limit for every side."""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.peers.servers.peer_model import Model
from benchmarks.peers.settings import Settings
from benchmarks.peers.workloads import Workload


class Bare:
    """Each worker is a thread with a session of its own. Batches are sorted by length and made beforehand."""

    name = "bare"

    def __init__(self, work: Workload, settings: Settings) -> None:
        self.work, self.settings = work, settings

    def start(self) -> None:
        spec = {**self.work.spec(), "threads": self.settings.threads}
        self._models = [Model(spec) for _ in range(self.settings.workers)]

    def warm(self) -> None:
        items, size = self.work.items, self.settings.batch
        order = sorted(range(len(items)), key=lambda index: -items[index].size)
        groups = [order[at : at + size] for at in range(0, len(order), size)]
        self._batches = [[items[index] for index in group] for group in groups]
        self._feeds = [self._models[0].feed(batch) for batch in self._batches]
        for model in self._models:
            self.work.check(self.name, dict(zip(groups[0], model.run(self._batches[0]), strict=True)))

    def rate(self, seconds: float) -> float:
        started, lock = time.perf_counter(), threading.Lock()

        def numbers() -> Iterator[int]:
            """Whole rounds, since batches of mixed lengths differ in cost."""
            while time.perf_counter() - started < seconds:
                yield from range(len(self._batches))

        def work(model: Model) -> tuple[int, float]:
            rows = 0
            while True:
                with lock:
                    number = next(remaining, None)
                if number is None:
                    return rows, time.perf_counter() - started
                # A frame is of no use to the model until it is prepared, so that is timed too.
                feed = model.feed(self._batches[number]) if self.work.kind == "nv12" else self._feeds[number]
                rows += len(model.session.run(None, feed)[0])

        remaining = numbers()
        with ThreadPoolExecutor(len(self._models)) as pool:
            rows, elapsed = zip(*pool.map(work, self._models), strict=True)
        return sum(rows) / statistics.mean(elapsed)

    def lone_ms(self, seconds: float) -> float:
        run, times = self._models[0].session.run, [time.perf_counter()]
        while times[-1] - times[0] < seconds / 4:
            run(None, self._feeds[len(times) % len(self._feeds)])
            times.append(time.perf_counter())
        return 1000 * float(np.median(np.diff(times)))

    def close(self) -> None:
        self._models = []
