"""Workers that die, clients that vanish, and queues that fill."""

import pytest

from inferlane_schemas.wire.client import Allow, Pause, Refused, Resume, Subscribe
from inferlane_schemas.wire.common import Reset
from inferlane_schemas.wire.worker import Answer, Answers, Jobs
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, kill, offer, registration


def test_a_stream_waits_for_its_gap_and_holds_up_no_other(rig):
    held_up, other, worker = FakeClient(rig), FakeClient(rig), FakeWorker(rig)
    held_up.send(1)
    held_up.send(2)
    other.send(3)
    assert worker.answer(1) + worker.answer(1) == [2, 3]
    assert (held_up.endings, other.endings) == ([], [(0, None)])
    worker.answer()
    assert held_up.endings == [(0, None), (1, None)]


def test_a_silent_workers_requests_go_to_another_and_its_late_answer_is_discarded(rig):
    client, silent = FakeClient(rig), FakeWorker(rig)
    client.send(1)
    silent.vanish()
    other = FakeWorker(rig)
    rig.advance_to(2.5)
    assert other.tags == []
    rig.advance_to(3)
    assert other.answer() == silent.answer() == [1]
    assert client.endings == [(0, None)]
    assert silent.heard(Reset)


def test_a_dropped_worker_that_updates_its_offers_is_reset_and_given_no_work(rig):
    client, silent = FakeClient(rig), FakeWorker(rig)
    silent.vanish()
    rig.advance_to(3)
    resets = len(silent.heard(Reset))
    silent.say(registration("silent", [offer()], again=True))
    client.send(1)
    assert len(silent.heard(Reset)) == resets + 1 and not silent.heard(Jobs)
    assert FakeWorker(rig).answer() == [1]


def test_a_long_execution_with_heartbeats_is_not_a_death(rig):
    client, worker = FakeClient(rig), FakeWorker(rig)
    client.send(1)
    rig.advance_to(60)
    worker.answer()
    assert client.endings == [(0, None)]
    assert [event.kind for event in rig.broker.fleet.events] == ["joined"]


def test_a_broker_that_stood_still_blames_nobody(rig):
    FakeClient(rig), FakeWorker(rig)
    rig.now = 60
    rig.step()
    assert (rig.status().clients, len(rig.status().workers)) == (1, 1)


def test_a_request_that_kills_workers_ends_alone(rig):
    client, worker, deaths = FakeClient(rig), FakeWorker(rig), 0
    client.send(1, 666, 3)
    while worker.held:
        if 666 in worker.tags:
            kill(worker)
            worker, deaths = FakeWorker(rig), deaths + 1
        else:
            worker.answer()
    assert client.endings == [(0, None), (1, "worker_lost"), (2, None)]
    # Two with its neighbours, and two alone.
    assert deaths == 4


def test_without_a_worker_a_request_ends_as_unavailable(rig):
    client = FakeClient(rig)
    client.send(1)
    rig.advance_to(9.99)
    assert client.endings == []
    rig.advance_to(10.2)
    assert client.endings == [(0, "unavailable")]


def test_a_vanished_client_and_all_that_it_left_expire(rig):
    producer, consumer = FakeClient(rig, name="door"), FakeClient(rig, model=None)
    consumer.say(Subscribe(0, "door", lossless=True))
    producer.send(1, 2, 3)
    producer.send(4)
    FakeWorker(rig).answer_all()
    producer.vanish()
    consumer.vanish()
    rig.advance_to(9.9)
    assert rig.status().clients == 2
    rig.advance_to(12)
    assert (rig.status().clients, rig.broker.admission.total.bytes) == (0, 0)
    assert [stream.published for stream in rig.status().streams] == [4]
    rig.advance_to(320)
    assert rig.status().streams == []


def test_a_live_producer_keeps_its_name(rig):
    owner, intruder = FakeClient(rig, name="door"), FakeClient(rig, name="door")
    rig.advance_to(1)
    assert [refusal.error.code for refusal in intruder.heard(Refused)] == ["unauthorized"]
    owner.send(1)
    FakeWorker(rig).answer()
    assert owner.endings == [(0, None)]


def test_a_draining_broker_finishes_what_it_has_and_takes_no_more(rig):
    client, worker = FakeClient(rig), FakeWorker(rig)
    client.send(1)
    rig.broker.drain(rig.now)
    client.send(2)
    assert client.heard(Pause) == [Pause(0, 1)]
    assert not rig.broker.ready
    assert not rig.broker.drained(rig.now)
    assert worker.answer_all() == [1]
    assert rig.broker.drained(rig.now)


class TestAFullBroker:
    @pytest.fixture
    def rig(self):
        return BrokerRig(max_queue_requests=8)

    def flood(self, rig, **opening):
        client = FakeClient(rig, **opening)
        for tag in range(6):
            client.send(tag)
        return client

    def test_pauses_a_blocking_stream_until_there_is_room(self, rig):
        client = self.flood(rig)
        assert (client.heard(Pause), client.heard(Resume)) == ([Pause(0, 4)], [])
        assert FakeWorker(rig).answer_all() == [0, 1, 2, 3]
        assert client.heard(Resume) == [Resume(0)]

    def test_rejects_the_newest(self, rig):
        client = self.flood(rig, overflow="reject")
        assert FakeWorker(rig).answer_all() == [0, 1, 2, 3]
        assert client.endings[4:] == [(4, "overloaded"), (5, "overloaded")]

    def test_drops_the_oldest(self, rig):
        client = self.flood(rig, overflow="drop_oldest", max_pending=100)
        assert FakeWorker(rig).answer_all() == [2, 3, 4, 5]
        assert client.endings[:2] == [(0, "dropped"), (1, "dropped")]

    def test_still_admits_a_quiet_stream(self, rig):
        self.flood(rig)
        FakeClient(rig).send(99)
        assert 99 in FakeWorker(rig).answer_all()[:2]


def test_drop_oldest_drops_what_a_worker_gave_back_before_the_newest(rig):
    client, worker = FakeClient(rig, overflow="drop_oldest", max_pending=2), FakeWorker(rig)
    client.send(0), client.send(1)
    rig.advance_to(0.01)
    client.send(2)
    worker.say(Answers([Answer(job.id, 0, 1, returned=True) for job, _ in worker.held], [], stalled=("m",)))
    client.send(3)
    assert FakeWorker(rig).answer_all() == [2, 3]


def test_a_slow_consumer_slows_nobody_and_is_told_where_it_is():
    rig = BrokerRig(replay_results=2)
    producer, consumer, worker = FakeClient(rig, name="door"), FakeClient(rig, model=None), FakeWorker(rig)
    consumer.say(Subscribe(0, "door"))
    for tag in range(5):
        producer.send(tag)
        worker.answer()
    assert (len(producer.endings), consumer.outcomes) == (5, [])
    consumer.say(Allow(0, 10, 1000))
    assert [(outcome.seq, outcome.count) for outcome in consumer.outcomes] == [(3, 0), (3, 1), (4, 1)]


def test_a_lossless_consumer_slows_the_producer_instead():
    rig = BrokerRig(replay_results=2)
    producer, consumer, worker = FakeClient(rig, name="door"), FakeClient(rig, model=None), FakeWorker(rig)
    consumer.say(Subscribe(0, "door", lossless=True))
    for tag in range(5):
        producer.send(tag)
        worker.answer()
    assert len(producer.endings) == 1
    consumer.say(Allow(0, 10, 1000))
    assert producer.endings == consumer.endings == [(seq, None) for seq in range(5)]


def asking_for_an_echo(rig):
    """A consumer that asks while one request of its stream is with a worker."""
    producer, consumer, worker = FakeClient(rig, name="door"), FakeClient(rig, model=None), FakeWorker(rig)
    consumer.say(Subscribe(0, "door"))
    producer.send(1)
    consumer.say(Allow(0, 10, 1000, echo=7))
    assert consumer.outcomes == []
    return producer, consumer, worker


def test_an_echo_follows_the_requests_that_were_under_way(rig):
    producer, consumer, worker = asking_for_an_echo(rig)
    producer.send(2)
    consumer.say(Allow(0, 0, 0, echo=7))
    worker.answer()
    rig.advance_to(0.2)
    assert [(outcome.count, outcome.echo) for outcome in consumer.outcomes] == [(1, 0), (0, 7)]


def test_an_echo_does_not_wait_for_ever_on_a_stuck_request():
    rig = BrokerRig(client_timeout_s=10)
    _, consumer, _ = asking_for_an_echo(rig)
    rig.advance_to(4.9)
    consumer.say(Allow(0, 0, 0, echo=7))
    assert consumer.outcomes == []
    rig.advance_to(6)
    consumer.say(Allow(0, 0, 0, echo=8))
    assert [outcome.echo for outcome in consumer.outcomes] == [7, 8]


def test_only_what_is_older_than_a_subscription_is_marked_as_replayed(rig):
    producer, consumer, worker = FakeClient(rig, name="door"), FakeClient(rig, model=None), FakeWorker(rig)
    producer.send(1), worker.answer()
    consumer.say(Subscribe(0, "door", seq=0))
    producer.send(2), worker.answer()
    consumer.say(Allow(0, 10, 1000))
    assert [outcome.replayed for outcome in consumer.outcomes] == [True, False]


@pytest.mark.parametrize(("shared", "endings"), [(False, [(0, "worker_lost")]), (True, [])])
def test_a_final_retry_is_not_used_up_on_a_worker_that_took_on_another_broker(rig, shared, endings):
    client = FakeClient(rig)
    client.send(1)
    for _ in range(2):
        kill(FakeWorker(rig))
    worker = FakeWorker(rig)
    worker.say(registration(worker.peer.decode(), [offer()], shared=shared))
    kill(worker)
    assert client.endings == endings
