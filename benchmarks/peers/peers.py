"""mosec, Triton and LitServe, each started with given settings and loaded over HTTP."""

import json
import socket
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from http.client import HTTPException, HTTPResponse
from pathlib import Path

import numpy as np

from benchmarks.peers import install
from benchmarks.peers.http_load import DATATYPES, HttpLoad, answer_of, open_inference, post
from benchmarks.peers.processes import HOST, Tree, free_port
from benchmarks.peers.settings import CALLERS, Settings
from benchmarks.peers.traces import Trace
from benchmarks.peers.workloads import BenchmarkError, Workload

_SERVERS = install.HERE / "servers"
_SHARED_MEMORY = Path("/dev/shm")


def exchange(port: int, request: bytes) -> bytes | None:
    """The whole response, if its status is 200."""
    with suppress(OSError, HTTPException), socket.create_connection((HOST, port), timeout=30) as connection:
        connection.sendall(request)
        with HTTPResponse(connection) as response:
            response.begin()
            headers = "".join(f"\r\n{name}: {value}" for name, value in response.getheaders())
            return f"{headers}\r\n\r\n".encode() + response.read() if response.status == 200 else None
    return None


class Peer:
    """It is paused between its turns, since some peers poll while idle."""

    name: str
    route: str

    def __init__(self, work: Workload, settings: Settings) -> None:
        self.work, self.settings = work, settings
        self.environment = install.environment(self.name)
        self.python = self.environment / "bin" / "python"
        self.port, self.tree = free_port(), Tree(self.name)
        self.shared: Path | None = None

    def command(self) -> tuple[list[object], dict[str, str]]:
        raise NotImplementedError

    def request(self, item: np.ndarray) -> bytes:
        return post(self.route, item.tobytes())

    def requests(self) -> list[bytes]:
        return [self.request(item) for item in self.work.items]

    def start(self) -> None:
        python_path = [str(install.site_packages(self.environment)), str(_SERVERS)]
        spec = {**self.work.spec(), **asdict(self.settings), "port": self.port, "python_path": python_path}
        command, environment = self.command()
        self.tree.start(command, {**environment, "PEER_SPEC": json.dumps(spec), "OPENBLAS_NUM_THREADS": "1"})

    def first_answer(self) -> float:
        """Seconds from the start."""
        request, response = self.request(self.work.items[0]), None

        def answered() -> bytes | None:
            nonlocal response
            return (response := exchange(self.port, request))

        self.tree.wait_for(answered)
        elapsed = time.perf_counter() - self.tree.started
        self.work.check(self.name, {0: answer_of(response)})
        return elapsed

    def warm(self) -> None:
        self.first_answer()
        # One worker may answer while another is still loading.
        self.tree.wait_for(lambda: self.tree.busy_share(0.1) < 0.45)
        self._load = HttpLoad(self.name, self.work, self.port, self.requests(), self.tree.folder, self.shared)
        self.tree.pause()

    @contextmanager
    def _turn(self) -> Iterator[HttpLoad]:
        self.tree.resume()
        yield self._load
        if self.settings.timeout_ms:
            # It may still hold work for requests that it has already refused.
            self.first_answer()
        self.tree.pause()

    def _closed_loop(self, connections: int, seconds: float) -> Trace:
        with self._turn() as load:
            trace = load.run(connections, seconds)
        if failed := np.isinf(trace.ends).sum():
            text = f"{self.name} failed {failed} requests for {self.work.name}, with no limit set"
            if failed > len(trace.ends) / 10:
                raise BenchmarkError(text)
            print(f"  {text}; its rate is that of the rest", flush=True)
        return trace

    def rate(self, seconds: float) -> float:
        return self._closed_loop(self.settings.connections, seconds).rate()

    def callers(self, seconds: float) -> float:
        return self._closed_loop(CALLERS, seconds).rate()

    clients = http = callers

    def connections(self, seconds: float, count: int) -> float:
        return self._closed_loop(count, seconds).rate()

    def lone_ms(self, seconds: float) -> float:
        return self._closed_loop(1, seconds).latency_ms(50)

    def open_loop(self, schedule: np.ndarray, seconds: float, deadline_ms: float | None = None) -> Trace:
        """The deadline is in the server's settings."""
        with self._turn() as load:
            return load.run(CALLERS, seconds, schedule)

    def close(self) -> None:
        self.tree.close()


class Mosec(Peer):
    name, route = "mosec", "/inference"

    def command(self) -> tuple[list[object], dict[str, str]]:
        flags = ["--address", HOST, "--port", self.port, "--log-level", "error"]
        flags += ["--capacity", self.settings.queue or 4096, "--timeout", self.settings.timeout_ms or 60_000]
        return [self.python, _SERVERS / "mosec_server.py", *flags], {}


class LitServe(Peer):
    name, route = "litserve", "/predict"

    def command(self) -> tuple[list[object], dict[str, str]]:
        return [self.python, _SERVERS / "litserve_server.py"], {}


def triton_command(
    tree: Tree, port: int, http_threads: int, name: str, model: Path, configuration: str
) -> tuple[list[object], dict[str, str]]:
    """Lay out a repository with this model for the Python backend. Only HTTP listens, and on loopback."""
    home, models = install.triton_home(install.environment("triton")), tree.folder / "models"
    version = models / name / "1"
    version.mkdir(parents=True)
    (version / "model.py").write_text(model.read_text())
    (version.parent / "config.pbtxt").write_text(configuration)
    flags = {
        "model-repository": models,
        "backend-directory": home / "backends",
        "backend-config": f"python,shm-region-prefix-name={tree.folder.name}",
        "http-address": HOST,
        "http-port": port,
        "http-thread-count": http_threads,
        "allow-grpc": "false",
        "allow-metrics": "false",
        "log-info": "false",
    }
    command = [home / "bin" / "tritonserver", "--disable-auto-complete-config"]
    environment = {"PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    return [*command, *(f"--{flag}={value}" for flag, value in flags.items())], environment


def remove_shared_memory(tree: Tree) -> None:
    """What a killed Triton leaves behind."""
    for path in _SHARED_MEMORY.glob(f"{tree.folder.name}*"):
        path.unlink()


class Triton(Peer):
    name = "triton"

    def _configuration(self) -> str:
        work, settings = self.work, self.settings
        datatype = DATATYPES[work.items[0].dtype.name]
        ragged = "allow_ragged_batch: true" if work.ragged else ""
        lines = [
            f'backend: "python" max_batch_size: {settings.batch}',
            f'input {{ name: "x" data_type: TYPE_{datatype} dims: {work.shape} {ragged} }}',
            f'output {{ name: "y" data_type: TYPE_FP32 dims: {[-1] * (work.expected[0].ndim - 1)} }}',
            f"instance_group {{ count: {settings.workers} kind: KIND_CPU }}",
        ]
        if settings.batch > 1:
            limits = (
                f"max_queue_size: {settings.queue} default_timeout_microseconds: {settings.timeout_ms * 1000}"
            )
            lines += [
                f"dynamic_batching {{ max_queue_delay_microseconds: {settings.wait_ms * 1000}",
                f"default_queue_policy {{ timeout_action: REJECT {limits} }} }}",
            ]
        return "\n".join(lines)

    def command(self) -> tuple[list[object], dict[str, str]]:
        model = _SERVERS / "triton_model.py"
        return triton_command(
            self.tree, self.port, self.settings.front, self.work.name, model, self._configuration()
        )

    def request(self, item: np.ndarray) -> bytes:
        return open_inference(self.work.name, item)

    def requests(self) -> list[bytes]:
        if not self.settings.shared_memory:
            return super().requests()
        item, slots = self.work.items[0], self.settings.connections
        self.shared = _SHARED_MEMORY / f"{self.tree.folder.name}-items"
        self.shared.write_bytes(bytes(slots * item.nbytes))
        region = {"key": f"/{self.shared.name}", "offset": 0, "byte_size": slots * item.nbytes}
        register = post("/v2/systemsharedmemory/region/items/register", json.dumps(region).encode())
        if not exchange(self.port, register):
            raise BenchmarkError("triton refused a region of shared memory")
        place = {"shared_memory_region": "items", "shared_memory_byte_size": item.nbytes}
        return [
            open_inference(self.work.name, item, {**place, "shared_memory_offset": slot * item.nbytes})
            for slot in range(slots)
        ]

    def close(self) -> None:
        super().close()
        remove_shared_memory(self.tree)


PEERS: dict[str, type[Peer]] = {peer.name: peer for peer in (Mosec, Triton, LitServe)}
