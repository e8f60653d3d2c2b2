"""A service with a gateway, and stand-ins for the gateway's callers."""

import asyncio
import gc
import http.client
import json
import re
import socket
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import zmq

from inferlane import AsyncClient
from inferlane_gateway.server import serving
from inferlane_schemas.config.tables import GatewayConfig
from tests.support import graphs
from tests.support.forked_workers import children
from tests.support.service import ANY_PORT, serve

OIP = ("--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0")
EVERYTHING = (*OIP, "--frigate", ANY_PORT, "--imagezmq", ANY_PORT)


def addresses(process):
    """The gateway's listeners, by flag, from the log."""
    return dict(re.findall(r"\b(http|grpc|frigate|imagezmq) at (?:https?://)?([^\s,]+)", process.log))


@contextmanager
def serve_with_gateway(*arguments, **options):
    with serve(*arguments, **options) as service:
        service.at = addresses(service)
        yield service


@contextmanager
def gateway_in_thread(broker):
    """HTTP and gRPC in this process, whose constants a test can change. Takes a client or an endpoint."""
    # tritonclient's HTTP clients fail if they are collected on another thread.
    gc.collect()
    started, config = Future(), GatewayConfig(http="127.0.0.1:0", grpc="127.0.0.1:0")

    async def run():
        client, stop = AsyncClient(broker) if isinstance(broker, str) else broker, Future()
        async with serving(client, config, False, 0) as at:
            started.set_result((at, stop))
            await asyncio.wrap_future(stop)

    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(asyncio.run, run())
        at, stop = next(as_completed([started, ended])).result()
        try:
            yield at
        finally:
            stop.set_result(None)
            ended.result()


def call(address, method, path, body=None, headers=None):
    """One HTTP request: its status, and its JSON."""
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def detector(seen=((16, 8, 8, 4, 0.1, 0.9), (17, 8, 8, 4, 0.8, 0.1), (48, 24, 16, 8, 0.7, 0.2))):
    """A YOLO of 64x32 pixels and two classes. It reports `seen`, with scores times the image's mean."""
    table = np.zeros((1, 6, 42), np.float32)
    table[0, :, : len(seen)] = np.transpose(seen)
    is_score = np.float32([0, 0, 0, 0, 1, 1]).reshape(1, 6, 1)
    return graphs.parse(
        """(float[N,3,32,64] x) => (float[N,6,42] y) {
            planes = ReduceMean<keepdims=0>(x, first) mean = ReduceMean(planes, rest)
            scaled = Mul(mean, scores) y = Add(scaled, boxes) }""",
        first=[1],
        rest=[1, 2],
        scores=table * is_score,
        boxes=table * (1 - is_score),
    )


class FrigateDetector:
    """Sends what Frigate's plugin sends."""

    def __init__(self, endpoint):
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.linger, self.socket.rcvtimeo = 0, 40_000
        self.socket.connect(endpoint)

    def exchange(self, header, *parts):
        self.socket.send_multipart([json.dumps(header).encode(), *parts])
        return self.socket.recv_multipart()

    def ask(self, name):
        [reply] = self.exchange({"model_request": True, "model_name": name})
        return json.loads(reply)

    def upload(self, name, data):
        [reply] = self.exchange({"model_data": True, "model_name": name}, data)
        return json.loads(reply)

    def detect(self, image, model_type="yologeneric"):
        header = {"shape": image.shape, "dtype": image.dtype.name, "model_type": model_type}
        return self.rows(self.exchange(header, image.tobytes()))

    @staticmethod
    def rows(reply):
        header, data = reply
        assert json.loads(header) == {"shape": [20, 6], "dtype": "float32"}
        return np.frombuffer(data, "<f4").reshape(20, 6)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


@cache
def gateway_process(service):
    """Cached, since tests poll it. Not for a test that replaces the gateway."""
    workers = service.worker_pids()
    [process] = (child for child in children(service.pid) if child.pid not in workers)
    return process


def peak_mb(service):
    """The most memory that the gateway under `serve` has had."""
    status = Path(f"/proc/{gateway_process(service).pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def spooled_mb(service):
    """The size of the gateway's file of unread responses, which has no name."""
    descriptors = Path(f"/proc/{gateway_process(service).pid}/fd").iterdir()
    sizes = [0]
    for path in descriptors:
        with suppress(FileNotFoundError):
            if re.search(r"/#\d+ \(deleted\)$", str(path.readlink())) and int(path.name) > 2:
                sizes.append(path.stat().st_size)
    return max(sizes) >> 20


def narrow_connection(address):
    """A connection whose own buffer takes next to nothing from a sender."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
    connection.settimeout(60)
    host, port = address.split(":")
    connection.connect((host, int(port)))
    return connection


class Valve:
    """Relays connections to `address`. Responses pass only while `open` is set, as if the caller stopped."""

    def __init__(self, address):
        self.open = threading.Event()
        self.open.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(address,), daemon=True).start()

    def _accept(self, address):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], narrow_connection(address)
                far.settimeout(None)
                self._sockets += (near, far)
                for arguments in ((near, far, lambda: None), (far, near, self.open.wait)):
                    threading.Thread(target=self._pass_on, args=arguments, daemon=True).start()

    @staticmethod
    def _pass_on(source, target, wait):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.open.set()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def http_request(model, feed, binary=True, coding=None, **parameters):
    """The bytes of an inference whose inputs are binary. `binary` is for its outputs."""
    types = {"float32": "FP32", "int64": "INT64"}
    inputs = [
        {"name": name, "datatype": types[a.dtype.name], "shape": a.shape}
        | {"parameters": {"binary_data_size": a.nbytes}}
        for name, a in feed.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": binary, **parameters}}).encode()
    body = b"".join([text, *(array.tobytes() for array in feed.values())])
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
    head += f"Inference-Header-Content-Length: {len(text)}\r\nAccept-Encoding: {coding or 'identity'}\r\n\r\n"
    return head.encode() + body


def http_response(file):
    """Read one response from a connection's file: its one float32 output, or the text of its error."""
    status, headers = int(file.readline().split()[1]), http.client.parse_headers(file)
    if headers["Transfer-Encoding"]:
        chunks = []
        while size := int(file.readline(), 16):
            chunks.append(file.read(size + 2)[:-2])
        file.readline()
        body = b"".join(chunks)
    else:
        body = file.read(int(headers["Content-Length"]))
    if headers["Content-Encoding"]:
        body = zlib.decompress(body, zlib.MAX_WBITS | 32)
    length = int(headers.get("Inference-Header-Content-Length", len(body)))
    described = msgspec.json.decode(body[:length])
    if status != 200:
        return described["error"]
    [output] = described["outputs"]
    if "data" in output:
        return np.fromiter(output["data"], np.float32).reshape(output["shape"])
    return np.frombuffer(body, "<f4", offset=length).reshape(output["shape"])
