"""What consumers are told when a producer sends steps again whose first outcomes they have had."""

import pytest

from inferlane._common.inbox import Inbox, results_of
from inferlane._consumer.gaps import Position
from inferlane_schemas.wire.client import Allow, Hello, Open, Subscribe
from inferlane_schemas.wire.common import Goodbye
from tests.support.broker_rig import BrokerRig
from tests.support.pipeline_rig import PipelineRig, Sender, pipeline, step

ALONE = {"p": pipeline({"seen": step("history", "x", state=True)})}


def subscribed(rig):
    consumer = Sender(rig, None)
    consumer.say(Subscribe(0, "door", seq=0))
    consumer.say(Allow(0, 100, 1 << 20))
    return consumer


def resume(rig, first, seq, state):
    """The producer `first`, on a new connection."""
    sender, epoch = Sender(rig, None), first.peer.decode()
    sender.say(Hello(epoch))
    sender.seq = seq
    opening = Open(0, "p", "door", epoch, seq, keeps_state=True, has_state=bool(state))
    sender.say(opening, [state] if state else [])
    return sender


def merged(*consumers):
    """The results of one subscription that has had these connections."""
    delivered = []
    inbox = Inbox()
    inbox.put = delivered.append
    position = Position("door", inbox, "", 0, lossless=False)
    for consumer in consumers:
        for message, payload in consumer.rig.mail[consumer.peer]:
            parts = iter(payload)
            for outcome in getattr(message, "outcomes", ()):
                position.deliver(outcome, [next(parts) for _ in outcome.tensors])
    return [result for each in delivered for result in results_of(each)]


def shown(results):
    return [(r.error and r.error.code, r.outputs["y"].tolist() if r.outputs else None) for r in results]


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize(
    ("before", "again", "then"),
    [
        ([2, 3], [2, 3], [(None, [1, 2, 3, 4]), (None, [1, 2, 3, 4, 5])]),
        ([2, 3], [-2, 3], [("state_lost", [1, 3, 4]), (None, [1, 3, 4, 5])]),
        ([-2, 3], [2, 3], [("state_lost", [1, 2, 3, 4]), (None, [1, 2, 3, 4, 5])]),
        ([-2, -3], [], [(None, [1, 4]), (None, [1, 4, 5])]),
        ([2, 3], [], [("state_lost", [1, 4]), (None, [1, 4, 5])]),
    ],
)
def test_a_consumer_is_told_once_and_only_if_other_steps_counted(moves, before, again, then):
    """A negative value fails. Without `again`, the producer gave both requests up while it was away."""
    rig = PipelineRig(ALONE)
    consumers, first = [subscribed(rig)], rig.sender(name="door", keeps_state=True)
    first.put_all([1, *before])
    rig.worker.run()
    if moves:
        consumers.append(subscribed(rig := PipelineRig(ALONE)))
    sender = resume(rig, first, 3 - len(again), first.outcomes[0].state)
    sender.put_all([*again, 4, 5])
    rig.worker.run()
    assert shown(merged(*consumers))[3:] == then
    assert sender.got()[-2:] == [outputs for _, outputs in then]
    if not moves:
        assert shown(subscribed(rig).results)[3:] == then


@pytest.mark.parametrize(("ends_segment", "code"), [(False, "state_lost"), (True, None)])
def test_a_gap_hides_the_difference_only_if_the_state_changed_within_it(ends_segment, code):
    rig = PipelineRig(ALONE)
    consumer, first = subscribed(rig), rig.sender(name="door", keeps_state=True)
    first.put_all([1, 2])
    rig.worker.run()
    other = PipelineRig(ALONE)
    late = Sender(other, None)
    sender = resume(other, first, 2, first.outcomes[0].state)
    sender.put(-3, end_segment=ends_segment)
    other.worker.run()
    late.say(Subscribe(0, "door"))
    late.say(Allow(0, 100, 1 << 20))
    sender.put(4)
    other.worker.run()
    assert shown(merged(consumer, late))[2:] == [("dropped", None), (code, [4] if ends_segment else [1, 4])]


@pytest.mark.parametrize("misses_reset", [False, True])
def test_a_producer_that_moves_after_a_reset_has_lost_nothing(misses_reset):
    rig = PipelineRig(ALONE)
    consumer, first = subscribed(rig), rig.sender(name="door", keeps_state=True)
    first.put(1)
    rig.worker.run()
    if misses_reset:
        consumer.say(Goodbye())
    first.put(2, end_segment=True)
    rig.worker.run()
    late = subscribed(other := PipelineRig(ALONE))
    resume(other, first, 2, first.outcomes[-1].state).put(3)
    other.worker.run()
    second = ("dropped", None) if misses_reset else (None, [1, 2])
    assert shown(merged(consumer, late)) == [(None, [1]), second, (None, [3])]


def test_outcomes_from_a_broker_without_workers_are_no_gap():
    """The producer never heard of its first step, and goes on with no state."""
    rig = PipelineRig(ALONE)
    consumer, first = subscribed(rig), rig.sender(name="door", keeps_state=True)
    first.put(1)
    rig.worker.run()
    between = subscribed(bare := BrokerRig(["p"]))
    sender = resume(bare, first, 0, b"")
    sender.put_all([1, 2], ttl_ms=10.0)
    bare.advance_to(0.02)
    late = subscribed(other := PipelineRig(ALONE))
    resume(other, first, 2, b"").put(3)
    other.worker.run()
    expected = [(None, [1]), ("deadline_exceeded", None), ("state_lost", [3])]
    assert shown(merged(consumer, between, late)) == expected
