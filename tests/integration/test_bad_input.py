"""Each fault gets one error that names its cause and its fix, and no other request suffers."""

import msgpack
import numpy as np
import pytest

from inferlane import Client
from tests.support.models import assert_outputs, rows
from tests.support.service import codes, fails
from tests.support.wire import peer

(X,) = rows(1)
SPEC = {"name": "x", "dtype": "float32", "shape": [1, 8]}


@pytest.fixture(autouse=True)
def unharmed(service, client, run_mlp):
    pids = service.worker_pids()
    yield
    assert_outputs(client.infer("mlp", X), run_mlp({"x": X}))
    assert service.worker_pids() == pids
    assert "Traceback" not in service.log


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"z": X}, 'model "mlp" has no input "z"; choose from "x"'),
        ({"x": X, "X": X}, 'has no input "X"; did you mean "x"?'),
        ({}, 'is missing input "x" (float32 [N,8]); send every input by name'),
        (X.astype(np.float64), 'input "x": expected float32 [N,8], got float64 [1,8]; convert with astype'),
        (X[0], "expected float32 [N,8], got float32 [8]; add the leading axis"),
        (X[:, :7], "got float32 [1,7]; make axis 1 of size 8"),
        (X.astype(str), "got string [1,8]; send an array of numbers"),
        (X.astype("datetime64[s]"), "ONNX has no dtype datetime64[s]; convert with astype"),
        (None, "expected numbers or strings, got NoneType"),
        ({"x": [[1.0], [1.0, 2.0]]}, 'tensor "x" is not an array'),
        ({0: X}, "an input's name must be text, got int"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_wrong_feed_fails_alone(client, run_mlp, feed, message):
    neighbours = rows(2, seed=1)
    before, refused, after = client.map("mlp", [neighbours[0], feed, neighbours[1]])
    assert refused.error.code == "invalid_input"
    assert message in refused.error.message
    for result, x in zip((before, after), neighbours, strict=True):
        assert_outputs(result.outputs, run_mlp({"x": x}))
    with fails("invalid_input"):
        client.infer("mlp", feed)
    assert client.submit("mlp", feed).exception(30).message == refused.error.message


def test_an_unknown_model_is_named_beside_the_nearest(client):
    with fails("unknown_model", 'no model is called "digit"; did you mean "digits"'):
        client.infer("digit", X)
    assert codes(client.map("digit", [X] * 3)) == ["unknown_model"] * 3


def test_an_unnamed_array_for_several_inputs_is_refused(client):
    with fails("invalid_input", "got an array with no name; send a dict"):
        client.infer("dtypes", X)


@pytest.mark.parametrize("endpoint", ["127.0.0.1:1", "http://127.0.0.1:1", "tcp://127.0.0.1", ""])
def test_a_malformed_endpoint_is_refused_at_once(endpoint):
    with pytest.raises(ValueError, match="write tcp://HOST:PORT or ipc://PATH"):
        Client(endpoint)


def header(**fields):
    return [b"IL1", msgpack.packb(fields)]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([b""], "expected the version tag"),
        ([b"IL9", b"\x80"], "expected the version tag"),
        ([b"IL1", b"\xc1"], "the header is malformed"),
        ([b"IL1", msgpack.packb({"type": "hello", "client": "a"})[:-1]], "the header is malformed"),
        (header(type="shutdown"), "the header is malformed"),
        (header(type="requests", runs=[{"stream": 0, "seq": -1}]), "the header is malformed"),
        (header(type="requests", runs=[{"stream": 0, "seq": 0, "tensors": [SPEC]}]), "0 payload part(s)"),
        (header(type="heartbeat", filler="x" * 2**20), "the limit is 1048576"),
        ([*header(type="heartbeat"), *[b""] * 4097], "the limit is 4096"),
        ([b"IL1", b"\x82\xa4type\xa9heartbeat\xa1x" + b"\x91" * 500_000 + b"\x00"], "nested too deeply"),
        (header(type="register", name="w", pid=1, device="cpu", threads=1, offers=[]), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_refused_and_the_connection_lives(service, parts, message):
    counted = service.metric("inferlane_malformed_messages_total")
    with peer(service.endpoint) as stranger:
        stranger.socket.send_multipart(parts)
        reply, _ = stranger.receive()
        assert (reply["type"], reply["error"]["code"]) == ("refused", "invalid_input")
        assert message in reply["error"]["message"]
        stranger.greet()
    assert service.metric("inferlane_malformed_messages_total") == counted + 1


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({"shape": [2, 8]}, "invalid_input", "expected 64 bytes"),
        ({"shape": [-1, -8]}, "invalid_input", "negative axis"),
        ({"dtype": "float"}, "invalid_input", "unknown dtype"),
        ({"shape": [2**40, 2**40]}, "too_large", "the limit is"),
        ({"shape": [1] * 40 + [8]}, "too_large", "the limit is 32"),
        ({"name": "x" * 300}, "too_large", "the limit is 256"),
    ],
)
def test_a_run_that_misdescribes_its_payload_fails_alone(service, run_mlp, change, code, message):
    with peer(service.endpoint) as stranger:
        stranger.greet()
        stranger.send("open", stream=0, model="mlp")
        runs = [
            {"stream": 0, "seq": seq, "tensors": [spec]} for seq, spec in enumerate([SPEC | change, SPEC])
        ]
        stranger.send("requests", X.tobytes(), X.tobytes(), runs=runs)
        outcomes, payload = [], []
        while len(outcomes) < 2:
            reply, payload = stranger.receive()
            outcomes += reply["outcomes"]
    assert outcomes[0]["error"]["code"] == code
    assert message in outcomes[0]["error"]["message"]
    assert_outputs({"y": np.frombuffer(payload[0], "<f4").reshape(1, 3)}, run_mlp({"x": X}))
