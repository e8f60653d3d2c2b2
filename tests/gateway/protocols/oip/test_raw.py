"""Triton's raw binary request. The expected shapes follow the rules of Triton's server."""

import io

import numpy as np
import pytest

from inferlane import InferenceError
from inferlane_gateway.protocols.oip.raw import raw_feed
from inferlane_schemas.wire.model_info import ModelInfo, Port
from tests.support.gateway import call, http_response, narrow_connection
from tests.support.graphs import assert_same, normal

RAW = {"Inference-Header-Content-Length": "0"}


def feed(dtype, shape, batched, body):
    ports = (Port("x", dtype, shape),), (Port("y", "float32", ("N",)),)
    return raw_feed(ModelInfo("m", "", "cpu", *ports, batched, "", 8, None), memoryview(body), 1 << 20)["x"]


def test_the_body_is_the_input_and_the_outputs_are_binary(gateway, mlp):
    x = normal(1, 8)
    head = "POST /v2/models/mlp/infer HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: 32\r\n"
    with narrow_connection(gateway.at["http"]) as connection, connection.makefile("rb") as file:
        connection.sendall(f"{head}Inference-Header-Content-Length: 0\r\n\r\n".encode() + x.tobytes())
        response = file.read()
    assert b'"binary_data_size":12' in response
    assert_same(http_response(io.BytesIO(response)), mlp(x))


def test_a_model_with_several_inputs_is_refused(gateway):
    status, response = call(gateway.at["http"], "POST", "/v2/models/mixed/infer", b"abcd", RAW)
    assert status == 400 and "one input, and this has 4" in response["error"]


@pytest.mark.parametrize(
    ("shape", "batched", "expected"),
    [
        (("N", "T"), True, (1, 6)),
        (("N", 2), False, (3, 2)),
        ((2, 3), False, (2, 3)),
        ((1, "T", 3), False, (1, 2, 3)),
    ],
)
def test_one_free_axis_follows_from_the_length(shape, batched, expected):
    values = np.arange(6, dtype=np.int16)
    assert_same(feed("int16", shape, batched, values.tobytes()), values.reshape(expected))


def test_a_string_is_the_whole_body():
    assert feed("string", ("N", 1), True, "grüße".encode()).tolist() == [["grüße"]]


@pytest.mark.parametrize(
    ("dtype", "shape", "batched", "text"),
    [
        ("int16", ("N", "T"), False, "only one free axis"),
        ("int16", ("N", 4), False, "a multiple of 8 bytes"),
        ("int16", ("N", 3), True, "expected 6 bytes"),
        ("int16", None, False, "no declared type and shape"),
        ("string", (2,), False, "is one string"),
    ],
)
def test_a_shape_is_never_guessed(dtype, shape, batched, text):
    with pytest.raises(InferenceError, match=text):
        feed(dtype, shape, batched, bytes(12))
