"""Inferlane and Triton, each serving Silero to callers from load.c.

On both sides a caller has a connection of its own, and one chunk in flight. The requests are made
beforehand, and every answer is checked afterwards.
"""

import json
import sys
import tomllib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from benchmarks.peers import install, zeromq_load
from benchmarks.peers.generator import generate, write_list
from benchmarks.peers.http_load import answer_of, open_inference
from benchmarks.peers.peers import exchange, remove_shared_memory, triton_command
from benchmarks.peers.processes import HOST, Tree, free_port
from benchmarks.peers.traces import Trace
from benchmarks.peers.workloads import BenchmarkError
from benchmarks.speech.calls import VOICES, Calls
from inferlane import Client
from inferlane_schemas.wire.client import Open
from tests.support.models import write_config
from tests.support.plain_speech import CHUNK, EXAMPLE, MODEL

MOST_CALLERS = 4096
NAME = "vad"


class Load(NamedTuple):
    trace: Trace
    # The CPU seconds of each of the server's processes, by process id, and those of the load generator.
    server_cpu_s: dict[int, float]
    generator_cpu_s: float


class Side:
    name: str

    def __init__(self, calls: Calls) -> None:
        self.calls, self.port, self.tree = calls, free_port(), Tree(self.name)

    def start(self) -> None:
        raise NotImplementedError

    def requests(self, callers: int, steps: int) -> Iterator[bytes]:
        raise NotImplementedError

    def connections(self, callers: int) -> AbstractContextManager[list[int]]:
        """Descriptors for load.c, or none if it is to connect by itself."""
        return nullcontext([])

    def answer(self, response: bytes) -> np.ndarray:
        raise NotImplementedError

    def load(self, callers: int, schedule: np.ndarray, seconds: float) -> Load:
        """Request N of the schedule is the next chunk of caller N % callers. Each caller starts afresh."""
        folder = self.tree.folder
        write_list(folder / "requests", self.requests(callers, len(schedule) // callers))
        with self.connections(callers) as fds:
            before = self.cpu_s()
            trace, responses, cpu_s = generate(
                folder, self.port, callers, seconds, schedule, fds, streams=True
            )
            used = {pid: total - before.get(pid, 0) for pid, total in self.cpu_s().items()}
        self.calls.check(self.name, callers, {index: self.answer(data) for index, data in responses.items()})
        return Load(trace, used, cpu_s)

    def cpu_s(self) -> dict[int, float]:
        return {process.pid: sum(process.cpu_times()[:2]) for process in self.tree.processes()}

    def close(self) -> None:
        self.tree.close()


@contextmanager
def running(side: Side) -> Iterator[Side]:
    """Started, and warmed by a short load."""
    try:
        side.start()
        side.load(VOICES, np.zeros(VOICES * min(16, side.calls.chunks.shape[1])), 10)
        yield side
    finally:
        side.close()


class Inferlane(Side):
    """`inferlane serve` on the example's configuration. Each outcome carries the state, as for any client."""

    name = "inferlane"

    def __init__(self, calls: Calls, workers: int | None) -> None:
        super().__init__(calls)
        self.endpoint = f"tcp://{HOST}:{self.port}"
        self._flags = ["--bind", self.endpoint, "--metrics", f"{HOST}:0"]
        self._workers = workers
        self._requests = [[zeromq_load.request({"input": c[None]}) for c in voice] for voice in calls.chunks]

    def start(self) -> None:
        table = tomllib.loads((EXAMPLE / "service.toml").read_text())["models"][NAME] | {"path": MODEL}
        table["workers"] = self._workers or table["workers"]
        config = write_config(self.tree.folder, models={NAME: table})
        command = [sys.executable, "-m", "inferlane_cli", "serve", config]
        self.tree.start([*command, *self._flags], {})
        self.tree.wait_for(lambda: "ready: " in (self.tree.folder / "log").read_text())

    def status(self) -> dict:
        with Client(self.endpoint) as client:
            return client.status()

    def requests(self, callers: int, steps: int) -> Iterator[bytes]:
        return (self._requests[caller % VOICES][step] for step in range(steps) for caller in range(callers))

    def connections(self, callers: int) -> AbstractContextManager[list[int]]:
        return zeromq_load.greeted(self.port, callers, Open(0, NAME, keeps_state=True))

    def answer(self, response: bytes) -> np.ndarray:
        outcome, values = zeromq_load.outcome_of(response)
        if not outcome.state:
            raise BenchmarkError("an outcome came without its state, so this load is lighter than a client's")
        return values


class TritonSettings(NamedTuple):
    instances: int
    wait_ms: int
    http_threads: int

    def __str__(self) -> str:
        return f"instances {self.instances}, wait {self.wait_ms} ms, HTTP threads {self.http_threads}"


class Triton(Side):
    name = "triton"

    def __init__(self, calls: Calls, settings: TritonSettings) -> None:
        super().__init__(calls)
        self.settings, self._next_sequence = settings, 1

    def start(self) -> None:
        settings = self.settings
        configuration = f"""
            backend: "python" max_batch_size: 128
            input {{ name: "x" data_type: TYPE_FP32 dims: [{CHUNK}] }}
            output {{ name: "y" data_type: TYPE_FP32 dims: [1] }}
            instance_group {{ count: {settings.instances} kind: KIND_CPU }}
            sequence_batching {{
                max_sequence_idle_microseconds: 15000000
                oldest {{
                    max_candidate_sequences: {2 * MOST_CALLERS}
                    max_queue_delay_microseconds: {1000 * settings.wait_ms}
                }}
            }}
        """
        model = install.HERE.parent / "speech" / "triton_model.py"
        command, environment = triton_command(
            self.tree, self.port, settings.http_threads, NAME, model, configuration
        )
        packages = install.site_packages(install.environment(self.name))
        spec = {"path": str(MODEL), "slots": MOST_CALLERS, "python_path": [str(packages)]}
        self.tree.start(command, {**environment, "PEER_SPEC": json.dumps(spec), "OPENBLAS_NUM_THREADS": "1"})
        ready = f"GET /v2/models/{NAME}/ready HTTP/1.1\r\nhost: {HOST}\r\n\r\n".encode()
        self.tree.wait_for(lambda: exchange(self.port, ready))

    def requests(self, callers: int, steps: int) -> Iterator[bytes]:
        first, self._next_sequence = self._next_sequence, self._next_sequence + callers
        for step in range(steps):
            flags = {"sequence_start": step == 0, "sequence_end": step == steps - 1}
            raised = {name: True for name, value in flags.items() if value}
            for caller in range(callers):
                chunk = self.calls.chunks[caller % VOICES, step]
                yield open_inference(NAME, chunk, sequence_id=first + caller, **raised)

    answer = staticmethod(answer_of)

    def close(self) -> None:
        super().close()
        remove_shared_memory(self.tree)
