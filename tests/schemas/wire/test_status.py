"""Several brokers' statuses as one, from real brokers on a fake clock."""

import msgspec
import pytest

from inferlane_schemas.wire.client import Close, Requests, Run
from inferlane_schemas.wire.status import StreamStatus, WorkerStatus, merge
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker


def test_a_shared_worker_is_listed_once_and_counts_add_up():
    rigs = BrokerRig(), BrokerRig()
    workers = [FakeWorker(rig, rows=2) for rig in rigs]
    FakeClient(rigs[0], name="yard").send(*range(5))
    FakeClient(rigs[1], name="door").send(*range(7))
    for worker in workers:
        worker.answer()

    whole = merge([rig.status() for rig in rigs])

    (worker,), (model,) = whole.workers, whole.models
    assert (worker.held, worker.answered) == (4, 4)
    assert (model.workers, model.queued, model.outcomes) == (1, 4, {"ok": 4})
    assert (whole.received, whole.pending) == (12, 8)
    assert [(s.name, s.published, s.pending) for s in whole.streams] == [("door", 2, 5), ("yard", 2, 3)]


def test_a_model_is_ready_if_any_broker_has_it_ready():
    unserved, served = BrokerRig(models=("m", "other")), BrokerRig()
    FakeWorker(served)
    FakeWorker(served)

    whole = merge([unserved.status(), served.status()])

    assert [(x.name, x.ready, x.workers) for x in whole.models] == [("m", True, 2), ("other", False, 0)]
    assert whole.ready and whole.models[0].info.version == "v1"
    assert not merge([unserved.status(), unserved.status()]).ready


def test_a_stream_that_moved_is_listed_once_with_its_model():
    left, taken = rigs = BrokerRig(), BrokerRig()
    for rig in rigs:
        worker, client = FakeWorker(rig), FakeClient(rig, name="door")
        client.send(1, 2)
        worker.answer()
        if rig is left:
            client.say(Close(0, moved=True))

    (stream,) = merge([left.status(), taken.status()]).streams

    assert (stream.model, stream.published) == ("m", 4)


@pytest.mark.parametrize("end_first", [False, True])
def test_a_stream_that_was_ended_on_one_broker_and_left_on_another_is_what_came_last(end_first):
    ended, left = rigs = BrokerRig(), BrokerRig()
    left.advance_to(2)
    FakeClient(left, name="door").vanish()
    ended.advance_to(1 if end_first else 3)
    FakeClient(ended, name="door").say(Requests([Run(0, 0, 0, end=True)]))
    for rig in rigs:
        rig.advance_to(42)

    for order in (rigs, rigs[::-1]):
        (stream,) = merge([rig.status() for rig in order]).streams
        assert (stream.idle_s, stream.ended_s) == ((40, None) if end_first else (None, 39))
        assert stream.model == "m"


def test_a_status_without_the_optional_fields_is_read():
    worker = {"name": "w", "pid": 1, "device": "cpu", "threads": 1, "providers": {}, "versions": {}}
    worker |= {"held": 0, "answered": 0, "memory_bytes": 0}
    stream = {"name": "door", "model": "m", "published": 1, "pending": 2, "consumers": 3}

    assert msgspec.convert(worker, WorkerStatus).busy_s == 0
    assert msgspec.convert(stream, StreamStatus).idle_s is None
