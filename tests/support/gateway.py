"""A service with a gateway, and stand-ins for the gateway's callers."""

import http.client
import json
import re
from contextlib import closing, contextmanager

import numpy as np
import zmq

from tests.support import graphs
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

    def exchange(self, header, *frames):
        self.socket.send_multipart([json.dumps(header).encode(), *frames])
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
