"""Loads an HTTP server through load.c, and checks the answers that it gave under that load."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.peers.generator import generate, write_list
from benchmarks.peers.processes import HOST
from benchmarks.peers.traces import Trace
from benchmarks.peers.workloads import Workload

DATATYPES = {"float32": "FP32", "int64": "INT64", "uint8": "UINT8"}
_JSON_LENGTH = "inference-header-content-length"


def post(path: str, body: bytes, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", f"host: {HOST}", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "content-type: application/octet-stream", "", ""]).encode() + body


def open_inference(
    model: str, item: np.ndarray, shared: Mapping[str, object] | None = None, **parameters: object
) -> bytes:
    """A request of the Open Inference Protocol, with binary tensors. `shared` says where the item lies."""
    tensor = {
        "name": "x",
        "shape": [1, *item.shape],
        "datatype": DATATYPES[item.dtype.name],
        "parameters": shared or {"binary_data_size": item.nbytes},
    }
    request = {"inputs": [tensor], "parameters": {"binary_data_output": True, **parameters}}
    head = json.dumps(request, separators=(",", ":")).encode()
    body = head if shared else head + item.tobytes()
    return post(f"/v2/models/{model}/infer", body, f"{_JSON_LENGTH}: {len(head)}")


def answer_of(response: bytes) -> np.ndarray:
    """The float32 values of a response: its body, less any JSON that leads it."""
    head, _, body = response.partition(b"\r\n\r\n")
    headers = dict(line.split(":", 1) for line in head.decode().lower().splitlines()[1:])
    values = body[int(headers.get(_JSON_LENGTH, 0)) :]
    return np.frombuffer(values, np.float32, len(values) // 4)


class HttpLoad:
    """Request N carries the workload's item N, counted round. With `shared`, items go through that file."""

    def __init__(
        self,
        side: str,
        work: Workload,
        port: int,
        requests: list[bytes],
        folder: Path,
        shared: Path | None = None,
    ) -> None:
        self._side, self._work, self._port, self._folder = side, work, port, folder
        self._shared = shared
        write_list(folder / "requests", requests)
        if shared:
            write_list(folder / "payloads", (item.tobytes() for item in work.items))

    values_of = staticmethod(answer_of)

    def run(self, connections: int, seconds: float, schedule: np.ndarray | None = None) -> Trace:
        """Without a schedule, each connection keeps one request in flight."""
        return self._generate(connections, seconds, schedule, [])

    def _generate(
        self, connections: int, seconds: float, schedule: np.ndarray | None, fds: list[int]
    ) -> Trace:
        trace, responses, _ = generate(
            self._folder, self._port, connections, seconds, schedule, fds, self._shared
        )
        count = len(self._work.items)
        self._work.check(
            self._side, {index % count: self.values_of(data) for index, data in responses.items()}
        )
        return trace
