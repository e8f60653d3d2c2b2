"""Results count against the broker's room until they have left, however slow their reader is."""

import pytest

from inferlane_broker.scheduling.queue import Flow
from inferlane_broker.scheduling.task import State, Task
from inferlane_schemas.wire.client import Allow, Subscribe
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.worker import Answer, Answers, Jobs
from tests.support.broker_rig import ROW, BrokerRig, FakeClient, FakeWorker, Peer, offer, registration

RESULT_BYTES = 256 << 10
LARGE = (TensorSpec("y", "uint8", (RESULT_BYTES,)),)


class Inflater(FakeWorker):
    """Gives each request a large result that starts with its tag."""

    def answer(self, index=0):
        job, part = self.held[index]
        self._answered.add(job.id)
        tags = list(memoryview(part).cast("q"))
        payload = b"".join(bytes([tag]).ljust(RESULT_BYTES) for tag in tags)
        self.say(Answers([Answer(job.id, 0, job.count, LARGE)], []), [payload])
        self.rig.broker.validate()
        assert self.rig.broker.admission.total.bytes <= 9 << 20
        return tags


def tags_of(client):
    parts = [part for _, payload in client.rig.mail[client.peer] for part in payload]
    return [tag for part in parts for tag in part[::RESULT_BYTES]]


@pytest.fixture
def rig():
    return BrokerRig(max_queue_mb=8)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_reader_that_stops_stops_only_its_stream_and_gets_everything_later(rig, ordered):
    stopped, other, worker = FakeClient(rig, ordered=ordered), FakeClient(rig), Inflater(rig, rows=2)
    rig.stopped.add(stopped.peer)
    stopped.send(*range(200))
    assert len(worker.answer_all()) < 20
    other.send(*range(50))
    worker.answer_all()
    assert tags_of(other) == list(range(50))
    rig.stopped.clear()
    rig.step()
    worker.answer_all()
    assert tags_of(stopped) == list(range(200))
    assert rig.broker.admission.total.bytes == 0


def test_a_producer_is_sent_only_what_it_has_credit_for(rig):
    client, worker = FakeClient(rig, credit_bytes=3 * RESULT_BYTES), Inflater(rig, rows=1)
    client.send(*range(100))
    assert len(worker.answer_all()) < 10 and tags_of(client) == [0, 1, 2]
    client.say(Allow(0, 0, 97 * RESULT_BYTES))
    worker.answer_all()
    assert tags_of(client) == list(range(100))


def test_a_lossless_consumer_without_credit_stops_the_work_too(rig):
    consumer = FakeClient(rig, model=None)
    consumer.say(Subscribe(0, "door", lossless=True))
    producer, worker = FakeClient(rig, name="door", results=False), Inflater(rig, rows=2)
    producer.send(*range(200))
    assert len(worker.answer_all()) < 10
    consumer.say(Allow(0, 1000, 1 << 40))
    worker.answer_all()
    assert tags_of(consumer) == list(range(200))


def test_a_stream_full_of_later_results_still_runs_the_one_that_they_wait_for(rig):
    client = FakeClient(rig)
    client.send(0, priority=-1)
    client.send(*range(1, 100))
    Inflater(rig, rows=1).answer_all()
    assert tags_of(client) == list(range(100))


def test_a_result_larger_than_the_broker_s_room_passes_alone():
    rig = BrokerRig(max_queue_mb=1)
    client, worker = FakeClient(rig), FakeWorker(rig)
    client.send(1, 2, 3)
    ((job, _),) = worker.held
    worker._answered.add(job.id)
    worker.say(Answers([Answer(job.id, 0, 3, returned=True, result_bytes=2 << 20)], []))
    for tag in (1, 2, 3):
        assert worker.tags == [tag] and worker.held[0][0].result_bytes > 1 << 20
        worker.answer()
    assert client.endings == [(0, None), (1, None), (2, None)]


def test_many_stopped_readers_leave_room_for_one_that_reads():
    rig = BrokerRig(max_queue_mb=8)
    worker = Inflater(rig, rows=1)
    for _ in range(10):
        rig.stopped.add((stopped := FakeClient(rig)).peer)
        stopped.send(*range(100))
        worker.answer_all()
    (reader := FakeClient(rig)).send(*range(100))
    worker.answer_all()
    assert tags_of(reader) == list(range(100))


def test_a_task_cannot_take_a_step_that_the_table_lacks(rig):
    task = Task(None, Flow("m"), 0, 1, ROW, [], None, 1, 0, 0.0, 1.0, State.DONE)
    with pytest.raises(AssertionError, match="from DONE to QUEUED"):
        rig.broker.tracker.submit(task)


def test_a_quiet_caller_is_served_however_many_readers_have_stopped(rig):
    inflater = Inflater(rig, rows=1)
    for _ in range(60):
        rig.stopped.add((stopped := FakeClient(rig)).peer)
        stopped.send(*range(10))
        inflater.answer_all()
    worker, caller = Peer(rig, rig.broker.on_worker), FakeClient(rig, "small")
    worker.say(registration("small", [offer("small")]))
    caller.send(1)
    assert len(worker.heard(Jobs)) == 1


def test_a_producer_that_reconnects_with_no_credit_is_sent_nothing(rig):
    client = FakeClient(rig, credit_bytes=0)
    client.send(1)
    Inflater(rig).answer_all()
    assert tags_of(client) == []
