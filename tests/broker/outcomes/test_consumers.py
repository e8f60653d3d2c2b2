"""A lossless consumer that is away, and a stream's end that its producer cannot wait for."""

import pytest

from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Allow, Close, Hello, Subscribe
from inferlane_schemas.wire.common import Goodbye, Heartbeat
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, Peer


@pytest.fixture
def rig():
    return BrokerRig(replay_results=1)


@pytest.fixture
def away(rig):
    """A consumer that was sent three outcomes, confirmed one and fell silent; and its producer."""
    consumer = FakeClient(rig, model=None)
    consumer.say(Subscribe(0, "door", lossless=True, confirms=True))
    consumer.say(Allow(0, 100, 1 << 20))
    producer, worker = FakeClient(rig, name="door"), FakeWorker(rig)
    for tag in range(6):
        if tag == 3:
            consumer.say(Allow(0, 0, 0, received=1))
            consumer.vanish()
            rig.advance_to(12)
        producer.send(tag)
        worker.answer_all()
    assert len(producer.endings) == 4
    return consumer, producer


def back(rig, consumer):
    returned = FakeClient.__new__(FakeClient)
    Peer.__init__(returned, rig, rig.broker.on_client)
    returned.say(Hello(consumer.peer.decode()))
    return returned


def test_a_lossless_consumer_goes_on_where_it_was_within_five_minutes(rig, away):
    consumer, producer = away
    rig.advance_to(300)
    consumer = back(rig, consumer)
    consumer.say(Subscribe(0, "door", producer.peer.decode(), 1, lossless=True, confirms=True))
    consumer.say(Allow(0, 100, 1 << 20))
    assert consumer.endings == [(seq, None) for seq in range(1, 6)]
    assert len(producer.endings) == 6


def test_after_five_minutes_its_producer_goes_on(rig, away):
    _, producer = away
    rig.advance_to(309)
    assert len(producer.endings) == 4
    rig.advance_to(313)
    assert len(producer.endings) == 6


@pytest.mark.parametrize("message", [Close(0), Goodbye()])
def test_closing_on_the_old_connection_releases_the_producer_at_once(rig, away, message):
    consumer, producer = away
    consumer.handle(consumer.peer, codec.encode(message), rig.now)
    rig.step()
    assert len(producer.endings) == 6


def test_coming_back_without_the_subscription_releases_the_producer(rig, away):
    consumer, producer = away
    back(rig, consumer).say(Heartbeat())
    assert len(producer.endings) == 6


def test_consumers_get_the_end_of_a_stream_that_is_closed_in_a_hurry(rig):
    consumer = FakeClient(rig, model=None)
    consumer.say(Subscribe(0, "door"))
    consumer.say(Allow(0, 100, 1 << 20))
    producer = FakeClient(rig, name="door")
    producer.send(1, 2)
    producer.say(Close(0, end_seq=5))
    assert consumer.endings == [(0, "dropped"), (1, "dropped")]
    assert (consumer.outcomes[-1].seq, consumer.outcomes[-1].end) == (5, True)
