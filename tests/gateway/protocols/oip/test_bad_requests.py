"""Requests that no client library would make."""

import gzip
import json
import socket
import zlib

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.gateway import call, peak_mb
from tests.support.graphs import assert_same, normal
from tests.support.service import until

INFER = "/v2/models/mlp/infer"
LENGTH = "Inference-Header-Content-Length"


def request(**changes):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 8], "data": [0] * 8} | changes]}


def binary(data, size=32, **changes):
    header = json.dumps(request(data=None, parameters={"binary_data_size": size}, **changes)).encode()
    return header + data, {LENGTH: len(header)}


@pytest.fixture
def stub(gateway):
    with grpc.insecure_channel(gateway.at["grpc"], [("grpc.max_send_message_length", -1)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        stub.raw = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        yield stub


BODIES = {
    "empty": (b"", {}, 400),
    "cut short": (json.dumps(request()).encode()[:-9], {}, 400),
    "not text": (b'{"id":"\xff"}', {}, 400),
    "deep": (b'{"z":' + b"[" * 100_000, {}, 400),
    "no inputs": ({"inputs": []}, {}, 400),
    "input twice": ({"inputs": request()["inputs"] * 2}, {}, 400),
    "no data": (request(data=None), {}, 400),
    "too few values": (request(data=[0] * 7), {}, 400),
    "text for numbers": (request(data=["1"] * 8), {}, 400),
    "an empty list for a number": (request(data=[0] * 7 + [[]]), {}, 400),
    "numbers for text": (request(datatype="BYTES"), {}, 400),
    "out of range": (request(datatype="INT8", data=[300] * 8), {}, 400),
    "negative axis": (request(shape=[-1, 8]), {}, 400),
    "huge shape": (request(shape=[2**32, 2**32]), {}, 413),
    "huge and empty": (request(shape=[0, 2**62], data=[]), {}, 413),
    "many axes": (request(shape=[1] * 100, data=[0]), {}, 400),
    "unknown datatype": (request(datatype="FLOAT"), {}, 400),
    "negative timeout": (request() | {"parameters": {"timeout": -1}}, {}, 400),
    "long sequence id": (request() | {"parameters": {"sequence_id": "s" * 999}}, {}, 413),
    "shared memory": (request(parameters={"shared_memory_region": "r"}), {}, 400),
    "binary cut short": (*binary(bytes(31)), 400),
    "binary left over": (*binary(bytes(33)), 400),
    "size against shape": (*binary(bytes(28), size=28), 400),
    "string past the end": (*binary(b"\xff\xff\xff\x7f", size=4, datatype="BYTES", shape=[1]), 400),
    "header past the end": (request(), {LENGTH: 10**6}, 400),
    "header length is text": (request(), {LENGTH: "-1"}, 400),
    "not gzip": (request(), {"Content-Encoding": "gzip"}, 400),
    "gzip cut short": (gzip.compress(json.dumps(request()).encode())[:-6], {"Content-Encoding": "gzip"}, 400),
    "unknown coding": (request(), {"Content-Encoding": "br"}, 400),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_bad_body_gets_a_4xx(gateway, case):
    body, headers, expected = BODIES[case]
    status, response = call(gateway.at["http"], "POST", INFER, body, headers)
    assert (status, list(response)) == (expected, ["error"])


def test_nested_json_of_many_pieces(gateway, mlp):
    x = normal(8000, 8)
    status, response = call(gateway.at["http"], "POST", INFER, request(shape=x.shape, data=x.tolist()))
    assert status == 200
    assert_same(np.float32(response["outputs"][0]["data"]).reshape(-1, 3), mlp(x))


def test_an_unknown_route_says_which_to_use(gateway):
    status, response = call(gateway.at["http"], "GET", "/models")
    assert status == 404 and "/v2/models/NAME/infer" in response["error"]


def deflated_zeros(mb):
    """After a full flush each MiB compresses to the same bytes, so only two need compressing."""
    packer = zlib.compressobj(1)
    first, further = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    adler32 = (mb << 20) % 65521 << 16 | 1
    return first + further * (mb - 1) + packer.flush()[:-4] + adler32.to_bytes(4, "big")


def test_bodies_that_expand_are_refused_in_bounded_memory(gateway, stub):
    before, bomb = peak_mb(gateway), deflated_zeros(256)
    assert call(gateway.at["http"], "POST", INFER, bomb, {"Content-Encoding": "deflate"})[0] == 413
    lists = json.dumps(request(data=[[]] * 1_000_000), separators=(",", ":"))
    assert call(gateway.at["http"], "POST", INFER, lists)[0] == 400
    for message, options, code in (
        (bytes(256 << 20), {"compression": grpc.Compression.Gzip}, grpc.StatusCode.RESOURCE_EXHAUSTED),
        (b"\x2a\x00" * 2_000_000, {}, grpc.StatusCode.INVALID_ARGUMENT),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            stub.raw(message, **options)
        assert caught.value.code() == code
    assert peak_mb(gateway) - before < 64


def test_a_caller_that_hangs_up_frees_its_work(gateway):
    body = json.dumps(request())
    head = f"POST /v2/models/pairs/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    for text, pending in ((head + body[:9], 0), ("\0\0nonsense\r\n\r\n", 0), (head + body, 1)):
        with socket.create_connection(gateway.at["http"].split(":")) as connection:
            connection.sendall(text.encode())
            until(lambda pending=pending: gateway.status()["pending"] == pending)
        until(lambda: gateway.status()["pending"] == 0)


def message(raw=(), **changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 8]} | changes
    return service_pb2.ModelInferRequest(model_name="mlp", inputs=[tensor], raw_input_contents=raw)


def test_grpc_takes_typed_contents(stub, mlp):
    response = stub.ModelInfer(message(contents={"fp32_contents": normal(8).tolist()}))
    assert_same(np.frombuffer(response.raw_output_contents[0], "<f4"), mlp(normal(1, 8))[0])


@pytest.mark.parametrize(
    "data",
    [
        message([bytes(32)]).SerializeToString()[:-3],
        message([bytes(31)]).SerializeToString(),
        message([bytes(32)] * 2).SerializeToString(),
        message([bytes(32)], shape=[-1, 8]).SerializeToString(),
        message([bytes(16)], datatype="BF16").SerializeToString(),
        message(datatype="FP16").SerializeToString(),
        message(contents={"fp64_contents": [0] * 8}).SerializeToString(),
        message(datatype="UINT8", contents={"uint_contents": [256] * 8}).SerializeToString(),
    ],
    ids=range(8),
)
def test_a_bad_message_is_an_invalid_argument(stub, data):
    with pytest.raises(grpc.RpcError) as caught:
        stub.raw(data)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_call_that_is_cancelled_frees_its_work(gateway, stub):
    held = message([bytes(32)])
    held.model_name = "pairs"
    future = stub.ModelInfer.future(held)
    until(lambda: gateway.status()["pending"] == 1)
    future.cancel()
    until(lambda: gateway.status()["pending"] == 0)
