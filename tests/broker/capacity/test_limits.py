"""Each limit lets through what reaches it and refuses one more; and nothing grows with time."""

import gc
import tracemalloc

import pytest

from inferlane_schemas.wire.client import Close, Open, Pause, Refused, Subscribe
from inferlane_schemas.wire.common import Goodbye, Limits, TensorSpec, Welcome
from tests.support.broker_rig import ROW, BrokerRig, FakeClient, FakeWorker, metric_families

LIMITS = Limits()


def byte(name="x", shape=(1,)):
    return TensorSpec(name, "uint8", shape)


RUNS_OF_SIZE = {
    "tensors": lambda n: {"tensors": tuple(byte(str(i)) for i in range(n)), "payload": [b"1"] * n},
    "rank": lambda n: {"tensors": (byte(shape=(1,) * n),), "payload": [b"1"]},
    "name_bytes": lambda n: {"tensors": (byte("é" * (n // 2) + "x" * (n % 2)),), "payload": [b"1"]},
    "meta_bytes": lambda n: {"tensors": ROW, "payload": [bytes(8)], "meta": [bytes(n)]},
    "request_bytes": lambda n: {"tensors": (byte(), byte("y", (n - 1,))), "payload": [b"1", bytes(n - 1)]},
}


def refusals(client):
    return [(refusal.stream, refusal.error.code) for refusal in client.heard(Refused)]


@pytest.mark.parametrize("name", RUNS_OF_SIZE)
def test_a_limit_on_one_request(name):
    rig = BrokerRig(max_request_mb=1)
    client = FakeClient(rig, ordered=False)
    limit = getattr(client.heard(Welcome)[0].limits, name)
    client.send_raw(**RUNS_OF_SIZE[name](limit))
    client.send_raw(**RUNS_OF_SIZE[name](limit + 1))
    assert client.endings == [(1, "too_large")]
    assert str(limit) in client.outcomes[0].error.message
    assert rig.status().pending == 1


def test_a_message_over_the_header_or_part_limit_is_refused_whole(rig):
    client = FakeClient(rig)
    client.send(*range(17), meta=[bytes(LIMITS.header_bytes // 16)] * 17)
    client.send_raw(**RUNS_OF_SIZE["tensors"](LIMITS.frames + 1))
    assert refusals(client) == [(None, "invalid_input")] * 2
    assert rig.status().received == 0


def test_names_of_models_and_streams(rig):
    client, longest = FakeClient(rig, model=None), "x" * LIMITS.name_bytes
    client.say(Open(0, longest, longest, "e"))
    client.say(Open(1, longest + "x"))
    client.say(Open(2, "m", longest + "x", "e"))
    client.say(Subscribe(3, longest + "x"))
    assert refusals(client) == [(number, "too_large") for number in (1, 2, 3)]


@pytest.mark.parametrize(("config", "limit"), [({}, LIMITS.streams), ({"max_streams": 3}, 3)])
def test_open_streams_and_closing_one_makes_room(config, limit):
    client = FakeClient(BrokerRig(**config), model=None)
    for number in range(limit + 1):
        client.say(Open(number, "m"))
    client.say(Close(0))
    client.say(Open(limit + 1, "m"))
    assert refusals(client) == [(limit, "too_large")]


def test_requests_of_one_stream(rig):
    client = FakeClient(rig)
    client.send(*range(LIMITS.stream_requests - 1))
    client.send(1)
    client.send(2)
    assert client.heard(Pause) == [Pause(0, LIMITS.stream_requests)]


def test_queued_bytes():
    rig = BrokerRig(max_queue_mb=1)
    for _ in range(5):
        FakeClient(rig, overflow="reject").send_raw((byte(shape=(300_000,)),), [bytes(300_000)])
    assert (rig.status().pending, rig.status().models[0].outcomes) == (3, {"overloaded": 2})


@pytest.mark.parametrize(
    ("tensors", "payload", "code"),
    [
        (ROW, [bytes(7)], "invalid_input"),
        ((byte(), byte()), [b"1", b"1"], "invalid_input"),
        ((byte(shape=(-1, -1)),), [b"1"], "invalid_input"),
        ((TensorSpec("x", "object", (1,)),), [bytes(8)], "invalid_input"),
        ((byte(shape=(0, 2**40)),), [b""], "too_large"),
    ],
)
def test_a_request_that_contradicts_itself_fails_alone(rig, tensors, payload, code):
    client, worker = FakeClient(rig), FakeWorker(rig)
    client.send_raw(tensors, payload)
    client.send(1)
    worker.answer()
    assert client.endings == [(0, code), (1, None)]


def test_memory_and_labels_level_off_while_names_shapes_and_connections_change():
    rig = BrokerRig(max_streams=48)

    def churn(numbers):
        for number in numbers:
            worker = FakeWorker(rig)
            clients = [FakeClient(rig, name=f"stream-{number}"), FakeClient(rig, f"model-{number}")]
            for client in clients:
                shape = (1, number + 1, 0)
                client.send_raw((TensorSpec("x", "int64", shape),), [b""], priority=number, ttl_ms=1e9)
            clients[1].say(Subscribe(1, f"unheard-of-{number}"))
            worker.answer_all()
            worker.say(Goodbye())
            rig.living.clear()
            rig.advance_to(rig.now + 1)
            # The server takes these each turn.
            rig.broker.fleet.events.clear()
            rig.mail.clear()
        gc.collect()
        samples = sum(len(family.series) for family in metric_families(rig))
        return samples, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (labels, memory), (later_labels, later_memory) = churn(range(300)), churn(range(300, 800))
    finally:
        tracemalloc.stop()
    assert rig.status().models[0].outcomes == {"ok": 800}
    assert later_labels == labels
    assert later_memory < memory + 60_000
