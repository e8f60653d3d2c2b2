"""Callers that send many requests and read no response until they are told to, one for each protocol.

Each is a context manager of (service, model, feeds). It gives a function that goes on reading, and yields
the one output of every request in order.
"""

import json
import selectors
import threading
from collections import deque
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import grpc
import msgspec
import numpy as np
import zmq
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.gateway import FrigateDetector, Valve, http_request, http_response, narrow_connection

TIMEOUT_S = 300


@contextmanager
def http_connections(service, model, feeds, **options):
    """A connection for each request. They are read in the order in which the gateway responds."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for index, feed in enumerate(feeds):
            connection = stack.enter_context(narrow_connection(service.at["http"]))
            connection.sendall(http_request(model, feed, **options))
            selector.register(connection, selectors.EVENT_READ, index)

        def read():
            early = {}
            for index in range(len(feeds)):
                while index not in early:
                    key = min((key for key, _ in selector.select(TIMEOUT_S)), key=lambda key: key.data)
                    selector.unregister(key.fileobj)
                    with key.fileobj.makefile("rb") as file:
                        early[key.data] = http_response(file)
                yield early.pop(index)

        yield read


@contextmanager
def http_pipelined(service, model, feeds, **options):
    with narrow_connection(service.at["http"]) as connection, connection.makefile("rb") as file:

        def send():
            with suppress(OSError):
                for feed in feeds:
                    connection.sendall(http_request(model, feed, **options))

        threading.Thread(target=send, daemon=True).start()
        yield lambda: (http_response(file) for _ in feeds)


def grpc_request(model, feed, sequence_id=None):
    types = {"float32": "FP32", "int64": "INT64"}
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[
            {"name": name, "datatype": types[a.dtype.name], "shape": a.shape} for name, a in feed.items()
        ],
        raw_input_contents=[array.tobytes() for array in feed.values()],
        parameters={"sequence_id": {"string_param": sequence_id}} if sequence_id else {},
    )


def grpc_output(response):
    if isinstance(response, service_pb2.ModelStreamInferResponse):
        return response.error_message or grpc_output(response.infer_response)
    if response.outputs:
        return np.frombuffer(response.raw_output_contents[0], "<f4").reshape(response.outputs[0].shape)
    return None


@contextmanager
def grpc_stub(address):
    """Without probing, the caller's own gRPC reads little ahead of it."""
    options = {"grpc.max_receive_message_length": -1, "grpc.http2.bdp_probe": 0, "grpc.enable_http_proxy": 0}
    with grpc.insecure_channel(address, list(options.items())) as channel:
        grpc.channel_ready_future(channel).result(30)
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@contextmanager
def grpc_unary(service, model, feeds):
    with closing(Valve(service.at["grpc"])) as valve, grpc_stub(valve.address) as stub:
        valve.open.clear()
        calls = deque(stub.ModelInfer.future(grpc_request(model, feed), TIMEOUT_S) for feed in feeds)

        def read():
            valve.open.set()
            while calls:
                yield grpc_output(calls.popleft().result())

        yield read


@contextmanager
def grpc_streaming(service, model, feeds, sequence_id=None):
    with grpc_stub(service.at["grpc"]) as stub:
        responses = stub.ModelStreamInfer(
            (grpc_request(model, feed, sequence_id) for feed in feeds), TIMEOUT_S
        )
        yield lambda: map(grpc_output, responses)


@contextmanager
def zmq_dealer(endpoint, messages, output, greeting=None):
    """Unlike a REQ socket, a DEALER sends without waiting for replies."""
    with (
        closing(Valve(endpoint.removeprefix("tcp://"))) as valve,
        zmq.Context.instance().socket(zmq.DEALER) as dealer,
    ):
        dealer.linger, dealer.rcvtimeo, dealer.sndhwm = 0, 1000 * TIMEOUT_S, 0
        dealer.connect(f"tcp://{valve.address}")
        dealer.send_multipart([b"", json.dumps(greeting).encode()])
        dealer.recv_multipart()
        valve.open.clear()
        for index, (header, array) in enumerate(messages):
            header |= {"shape": array.shape, "dtype": array.dtype.name}
            dealer.send_multipart([b"%d" % index, b"", json.dumps(header).encode(), array.tobytes()])

        def read():
            valve.open.set()
            early = {}
            for index in range(len(messages)):
                while index not in early:
                    number, _, *reply = dealer.recv_multipart()
                    early[int(number)] = reply
                yield output(early.pop(index))

        yield read


def imagezmq_dealer(service, model, feeds):
    def output(reply):
        response = msgspec.json.decode(reply[0])
        return response["error"] or np.float32(response["outputs"]["y"])

    return zmq_dealer(service.at["imagezmq"], [({"msg": "door"}, feed["x"]) for feed in feeds], output)


def frigate_dealer(service, model, feeds):
    messages = [({"model_type": "ssd"}, feed["x"]) for feed in feeds]
    greeting = {"model_request": True, "model_name": model}
    return zmq_dealer(service.at["frigate"], messages, FrigateDetector.rows, greeting)


OIP_CALLERS = {
    "http binary": http_connections,
    "http json": partial(http_connections, binary=False),
    "http gzip": partial(http_connections, coding="gzip"),
    "http json deflate": partial(http_connections, binary=False, coding="deflate"),
    "http sequence": partial(http_connections, sequence_id="by http"),
    "http pipelined": http_pipelined,
    "grpc unary": grpc_unary,
    "grpc streaming": grpc_streaming,
    "grpc sequence": partial(grpc_streaming, sequence_id="by grpc"),
}
