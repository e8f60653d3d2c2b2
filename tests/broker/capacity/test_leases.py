"""Shared memory is free only when the broker says so, whatever became of the request."""

import weakref

import pytest

from inferlane_broker.capacity.outbox import Send
from inferlane_schemas.wire.client import Cancel, Close, Outcomes
from inferlane_schemas.wire.common import Share
from inferlane_transport import shared_memory
from inferlane_transport.segments import HEADER_BYTES
from tests.support.broker_rig import ROW, FakeClient, FakeWorker, kill

pytestmark = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="shared memory needs Linux")
AT = HEADER_BYTES


@pytest.fixture
def client(rig):
    client = FakeClient(rig)
    client.segment = shared_memory.create(4096)
    client.segment.view[AT] = 5
    client.say(Share(client.segment.ref))
    return client


def told(client, field):
    return [lease for message in client.heard(Outcomes) for lease in getattr(message, field)]


@pytest.mark.parametrize("how", ["deadline", "cancel", "close"])
def test_a_request_that_ends_early_keeps_its_memory_until_its_worker_has_answered(rig, client, how):
    worker = FakeWorker(rig)
    client.send_raw(ROW, [b""], offsets=[AT], lease=7, ttl_ms=50)
    if how == "deadline":
        rig.advance_to(0.1)
    else:
        client.say(Cancel(0, 0) if how == "cancel" else Close(0))
    assert rig.status().pending == 0 and told(client, "released") == []
    worker.answer()
    assert told(client, "released") == [7]


def test_memory_that_a_lost_worker_held_is_never_released(rig, client):
    lost = FakeWorker(rig)
    client.send_raw(ROW, [b""], offsets=[AT], lease=7)
    rig.broker.on_unreachable(Send(True, lost.peer, []), rig.now)
    assert FakeWorker(rig).answer_all() == [5]
    assert (told(client, "released"), told(client, "forfeited")) == ([], [7])


def test_a_run_that_is_not_taken_is_released_at_once(rig, client):
    rig.broker.drain(rig.now)
    client.send_raw(ROW, [b""], offsets=[AT], lease=7)
    client.send_raw(ROW, [b""], offsets=[AT], lease=8)
    assert told(client, "released") == [7, 8]


def test_without_a_lease_the_bytes_are_copied_on_arrival(rig, client):
    client.send_raw(ROW, [b""], offsets=[AT])
    client.segment.view[AT] = 6
    worker = FakeWorker(rig)
    assert worker.tags == [5] and worker.held[0][0].places is None


def test_a_lost_worker_s_memory_is_unmapped_without_a_garbage_collection(rig):
    worker, segment = FakeWorker(rig), shared_memory.create(4096)
    worker.say(Share(segment.ref))
    state = rig.broker.dispatcher.workers[worker.peer]
    mapping = weakref.ref(state.segment)
    kill(worker)
    assert mapping() is None
