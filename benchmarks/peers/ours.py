"""Inferlane: `inferlane serve` with its defaults, loaded with one item a request."""

import asyncio
import json
import math
import selectors
import sys
import time
from contextlib import AsyncExitStack, closing
from functools import partial
from itertools import cycle

import numpy as np

from benchmarks.peers.http_load import HttpLoad, open_inference
from benchmarks.peers.processes import HOST, Tree, free_port, listening
from benchmarks.peers.settings import CALLERS
from benchmarks.peers.traces import Trace, steady_rate
from benchmarks.peers.workloads import HEIGHT, WIDTH, BenchmarkError, Workload
from benchmarks.peers.zeromq_load import ZeroMqLoad
from inferlane import AsyncClient, Client, Frame

Answers = dict[int, dict[str, np.ndarray]]
clock = time.perf_counter
# Under overload the sender wakes no more often than this, to leave the CPUs to the model. Its delay counts.
_TICK_S = 0.005


class Inferlane:
    name = "inferlane"

    def __init__(self, work: Workload, workers: int | None = None, gateway: bool = False) -> None:
        self.work, self.tree, self._model = work, Tree(self.name), work.path.stem
        self._port, self._http_port = free_port(), free_port()
        self._endpoint = f"tcp://{HOST}:{self._port}"
        self._flags = ["--bind", self._endpoint, "--metrics", f"{HOST}:0"]
        self._flags += ["--workers", workers] if workers else []
        self._flags += ["--http", f"{HOST}:{self._http_port}"] if gateway else []
        self._last_rate = 0.0
        if work.kind == "nv12":
            self._feeds = [
                {"x": Frame.from_buffer(item.ravel(), "nv12", WIDTH, HEIGHT)} for item in work.items
            ]
        else:
            self._feeds = [work.feed(item) for item in work.items]

    def start(self) -> None:
        served = self.work.path
        if self.work.ragged:
            served, table = self.tree.folder / "service.toml", f"models.{self._model}"
            served.write_text(f"[{table}]\npath = {json.dumps(str(self.work.path))}\n[{table}.padding]\n")
        self.tree.start([sys.executable, "-m", "inferlane_cli", "serve", served, *self._flags], {})

    def _client(self) -> Client:
        client = Client(self._endpoint)
        client.wait_ready(self._model, timeout_s=120)
        return client

    def _check(self, answers: Answers) -> None:
        self.work.check(
            self.name, {index: next(iter(outputs.values())) for index, outputs in answers.items()}
        )

    def first_answer(self) -> float:
        """Seconds from the start."""
        self.tree.wait_for(lambda: listening(self._port))
        with self._client() as client:
            outputs = client.infer(self._model, self._feeds[0])
            elapsed = clock() - self.tree.started
        self._check({0: outputs})
        return elapsed

    def warm(self) -> None:
        self.tree.wait_for(lambda: "ready: " in (self.tree.folder / "log").read_text())
        self.first_answer()

    def _settle(self) -> None:
        """Lets what the workers still hold run out, before the next side's turn."""
        with self._client() as client:
            self.tree.wait_for(lambda: not any(worker["held"] for worker in client.status()["workers"]))

    def _whole_rounds(self, rounds: int) -> float:
        """Requests a second, from the first send to the last answer."""
        feeds = self._feeds * rounds
        with self._client() as client:
            started = clock()
            results = list(client.map(self._model, feeds))
            elapsed = clock() - started
        if errors := [result.error for result in results if result.error]:
            raise errors[0]
        self._check({result.seq % len(self._feeds): result.outputs for result in results})
        return len(feeds) / elapsed

    def rate(self, seconds: float) -> float:
        if self.work.ragged:
            # Lengths run out of order and come back in order, so a turn cut short would lose finished work.
            self._last_rate = self._last_rate or self._whole_rounds(1)
            self._last_rate = self._whole_rounds(math.ceil(seconds * self._last_rate / len(self._feeds)))
            return self._last_rate
        ends, answers, count = [], {}, len(self._feeds)
        with self._client() as client, closing(client.map(self._model, cycle(self._feeds))) as results:
            started = clock()
            for result in results:
                if result.error:
                    raise result.error
                answers[result.seq % count] = result.outputs
                ends.append(elapsed := clock() - started)
                if elapsed >= seconds:
                    break
        self._settle()
        self._check(answers)
        return steady_rate(np.array(ends), seconds)

    async def _call_in_turn(self, clients: int, seconds: float) -> float:
        ends, answers, model, feeds = [], {}, self._model, cycle(enumerate(self._feeds))

        async def caller(client: AsyncClient) -> None:
            for index, feed in feeds:
                answers[index] = await client.infer(model, feed)
                ends.append(elapsed := clock() - started)
                if elapsed >= seconds:
                    return

        async with AsyncExitStack() as stack:
            opened = [await stack.enter_async_context(AsyncClient(self._endpoint)) for _ in range(clients)]
            await asyncio.gather(*(client.wait_ready(model) for client in opened))
            started = clock()
            await asyncio.gather(*(caller(opened[number % clients]) for number in range(CALLERS)))
        self._check(answers)
        return steady_rate(np.array(ends), seconds)

    def callers(self, seconds: float) -> float:
        return asyncio.run(self._call_in_turn(1, seconds))

    def clients(self, seconds: float) -> float:
        return asyncio.run(self._call_in_turn(CALLERS, seconds))

    def connections(self, seconds: float, count: int) -> float:
        trace = ZeroMqLoad(self.name, self.work, self._port, self.tree.folder).run(count, seconds)
        if failed := np.isinf(trace.ends).sum():
            raise BenchmarkError(f"{self.name} failed {failed} requests for {self.work.name}")
        return trace.rate()

    def http(self, seconds: float) -> float:
        requests = [open_inference(self._model, item) for item in self.work.items]
        load = HttpLoad(self.name, self.work, self._http_port, requests, self.tree.folder)
        return load.run(CALLERS, seconds).rate()

    def lone_ms(self, seconds: float) -> float:
        due, ends, answers = [], [], {}
        with self._client() as client:
            started = clock()
            for index, feed in cycle(enumerate(self._feeds)):
                due.append(clock())
                answers[index] = client.infer(self._model, feed)
                ends.append(clock())
                if ends[-1] - started >= seconds:
                    break
        self._check(answers)
        return Trace(seconds, np.array(due) - started, np.array(ends) - started).latency_ms(50)

    async def _send_on_schedule(self, schedule: list[float], deadline_ms: float | None) -> list[float]:
        ends, answers, count = [np.inf] * len(schedule), {}, len(self._feeds)
        pending, finished = len(schedule), asyncio.Event()

        def ended(number: int, future: asyncio.Future[dict[str, np.ndarray]] | None) -> None:
            nonlocal pending
            if future and not future.exception():
                ends[number] = clock() - started
                answers[number % count] = future.result()
            pending -= 1
            if not pending:
                finished.set()

        async with AsyncClient(self._endpoint) as client:
            await client.wait_ready(self._model)
            started = clock()
            for number, due in enumerate(schedule):
                # A sender that is behind must still let the loop read the answers.
                if (early := started + due - clock()) > 0 or number % 64 == 0:
                    await asyncio.sleep(max(0, early, _TICK_S if deadline_ms and early > 0 else 0))
                left_ms = deadline_ms and deadline_ms - (clock() - started - due) * 1000
                if left_ms is not None and left_ms <= 0:
                    ended(number, None)
                    continue
                future = client.submit(self._model, self._feeds[number % count], deadline_ms=left_ms)
                future.add_done_callback(partial(ended, number))
            await finished.wait()
        self._check(answers)
        return ends

    def open_loop(self, schedule: np.ndarray, seconds: float, deadline_ms: float | None = None) -> Trace:
        # asyncio's usual selector rounds every sleep up to a millisecond, which would count as latency.
        with asyncio.Runner(
            loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())
        ) as runner:
            ends = runner.run(self._send_on_schedule(schedule.tolist(), deadline_ms))
        self._settle()
        return Trace(seconds, schedule, np.array(ends))

    def close(self) -> None:
        self.tree.close()
