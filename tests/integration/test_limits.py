"""The default limits lie above real use, and the client keeps them."""

import numpy as np
import pytest

from tests.support.models import rows
from tests.support.service import codes, fails

(X,) = rows(1)


def test_a_4k_frame_passes_both_ways(client):
    frame = np.random.default_rng(0).integers(0, 256, (1, 2160 * 3840 * 3), np.uint8)
    assert client.infer("maximum", frame)["y"].item() == frame.max()
    np.testing.assert_array_equal(client.infer("echo", frame.view(np.float32))["y"].view(np.uint8), frame)


def test_a_256_mb_request_passes(client):
    x = np.zeros((4, 64 << 20), np.uint8)
    x[:, -1] = [1, 2, 3, 4]
    assert client.infer("maximum", x)["y"].tolist() == [[1], [2], [3], [4]]


@pytest.mark.parametrize(
    ("model", "feed", "message"),
    [
        ("maximum", np.broadcast_to(np.uint8(0), (1, 2**29 + 1)), "raise max_request_mb"),
        ("mlp", {f"x{n}": X for n in range(257)}, "257 tensors; the limit is 256"),
        ("mlp", {"x" * 257: X}, "257 bytes; the limit is 256"),
        ("m" * 257, X, "257 bytes; the limit is 256"),
    ],
    ids=["payload", "tensors", "tensor name", "model name"],
)
def test_the_client_refuses_what_is_over_a_limit(client, model, feed, message):
    received = client.status()["received"]
    with fails("too_large", message):
        client.infer(model, feed)
    assert client.status()["received"] == received


def test_a_stream_s_name_and_metadata_pass_up_to_their_limits(client):
    with fails("too_large", "stream name"):
        client.stream("mlp", "é" * 129)
    meta = b"m" * (2**16 - 8)
    with client.stream("mlp", "é" * 128) as stream:
        with fails("too_large", "meta takes"):
            stream.send(X, meta=meta + b"m" * 8)
        for _ in range(100):
            stream.send(X, meta=meta)
    results = list(stream.results())
    assert codes(results) == ["ok"] * 100
    assert {result.meta for result in results} == {meta}


def test_a_thousand_streams_are_served_at_once(client):
    streams = [client.stream("echo") for _ in range(1000)]
    for number, stream in enumerate(streams):
        with stream:
            stream.send(np.float32([[number]]))
    assert [result.outputs["y"].item() for s in streams for result in s.results()] == list(range(1000))


def test_names_forge_no_metric_or_log_line(service, client):
    name = 'x"} 1\nforged_total 7\x1b[2J'
    with fails("unknown_model", r"\\nforged_total 7\\u001b"):
        client.infer(name, X)
    with client.stream("mlp", name) as stream:
        stream.send({name: X})
    (result,) = stream.results()
    assert result.stream == name and result.error.message.isprintable()
    for text in (service.get("/metrics")[1], service.log):
        assert "\nforged" not in text and "\x1b" not in text
