"""The client's decisions on a fake clock, with the broker played by the test."""

import gc
import math
import weakref

import numpy as np
import pytest

from inferlane._common import credit
from inferlane._core.operations import Operations, terms_of
from inferlane._core.state import DEADLINE_GRACE_S, ClientCore
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import (
    Allow,
    Cancel,
    Close,
    Open,
    Outcome,
    Outcomes,
    Pause,
    Requests,
    Resume,
    Stateful,
    Subscribe,
    Subscribed,
)
from inferlane_schemas.wire.common import Heartbeat, Limits, TensorSpec, Welcome

PLAIN = terms_of(0, None)
VALUE = (TensorSpec("y", "uint8", ()),)


def at_once(steps):
    with pytest.raises(StopIteration) as done:
        next(steps)
    return done.value.value


def drain(inbox):
    """(seq, value or error code) of all that is unread."""
    results = [inbox.pop() for _ in range(inbox.unread)]
    return [(r.seq, r.error.code if r.error else int(r.outputs["y"])) for r in results]


class ClientRig:
    def __init__(self):
        self.now = 0.0
        self.core = ClientCore("c", "the test", 10.0, self.now)
        self.broker_state = self.core.add_broker()
        self.operations = Operations(self.core, lambda: self.now)

    def hear(self, message, payload=()):
        assert self.core.on_message(self.broker_state, codec.encode(message, payload), self.now)

    def welcome(self, **limits):
        self.hear(Welcome(1000, 5000, Limits(**limits), uptime_ms=1000))

    def answer(self, seq, *values, epoch=""):
        self.hear(Outcomes([Outcome(0, seq, len(values), VALUE, epoch=epoch)]), [bytes(values)])

    def open(self, overflow="block", max_pending=None):
        return self.operations.open("m", None, True, overflow, max_pending)

    def sending(self, stream, value, deadline=math.inf):
        return self.operations.send(stream, np.array(value, np.uint8), PLAIN, deadline, None)

    def send(self, stream, *values, deadline=math.inf):
        return [at_once(self.sending(stream, value, deadline)) for value in values]

    def advance_to(self, when):
        while self.now < when:
            self.now = max(self.now, min(when, self.core.next_wake()))
            self.core.on_time(self.now)

    def said(self):
        """All that it sends now, but heartbeats; `requests` as (seq, payload or error code) for each run."""
        said = []
        while self.core.unsent():
            if parts := self.core.next_message(self.broker_state, self.now):
                message, payload = codec.from_client(Limits()).decode(parts)
                if isinstance(message, Requests):
                    said.append(
                        [
                            (r.seq, r.error.code if r.error else list(payload.pop(0) if r.tensors else b""))
                            for r in message.runs
                        ]
                    )
                elif not isinstance(message, Heartbeat):
                    said.append(message)
        return said


@pytest.fixture
def rig():
    rig = ClientRig()
    rig.welcome()
    return rig


def test_waiting_requests_share_a_message_and_alike_ones_a_run(rig):
    rig.send(rig.open(), 1, 2, 3, [4, 5])
    assert rig.said()[1:] == [[(0, [1, 2, 3]), (3, [4, 5])]]


def test_after_a_reconnection_the_unanswered_is_sent_again_and_comes_out_once(rig):
    stream = rig.open()
    rig.send(stream, 1)
    rig.said()
    rig.send(stream, 2, 3)
    rig.said()
    rig.answer(0, 10)
    rig.answer(1, 20)
    rig.core.on_disconnected(rig.broker_state, rig.now)
    rig.welcome()
    opening, runs = rig.said()
    assert (opening.seq, runs) == (1, [(1, [2, 3])])
    rig.answer(1, 20, 30)
    assert drain(stream.inbox) == [(0, 10), (1, 20), (2, 30)]
    assert not rig.core.pending


def test_a_paused_stream_is_silent_and_then_repeats_what_was_not_taken(rig):
    stream = rig.open()
    rig.send(stream, 1, [2])
    rig.said()
    rig.hear(Pause(0, 1))
    rig.answer(0, 10)
    assert rig.said() == []
    rig.hear(Resume(0))
    assert rig.said() == [Resume(0), [(1, [2])]]


def test_a_deadline_ends_a_request_without_the_broker_but_after_those_before_it(rig):
    stream = rig.open()
    rig.send(stream, 1)
    rig.send(stream, 2, deadline=0.1)
    rig.said()
    rig.advance_to(1)
    assert drain(stream.inbox) == []
    rig.answer(0, 10)
    rig.answer(1, 20)
    assert drain(stream.inbox) == [(0, 10), (1, "deadline_exceeded")]


def test_a_call_ends_on_its_deadline_when_the_broker_says_nothing(rig):
    replies = []
    at_once(rig.operations.call("m", np.zeros(1), PLAIN, 0.1, replies.append))
    rig.said()
    rig.advance_to(math.nextafter(0.1 + DEADLINE_GRACE_S, 0))
    assert replies == []
    rig.advance_to(0.1 + DEADLINE_GRACE_S)
    rig.answer(0, 10)
    assert [reply.error.code for reply in replies] == ["deadline_exceeded"]


def test_a_request_past_its_deadline_leaves_without_its_payload(rig):
    rig.send(rig.open(), 1, deadline=0.1)
    rig.now = 0.1
    assert rig.said()[1:] == [[(0, "deadline_exceeded")]]


def test_without_a_broker_a_request_ends_as_unavailable():
    rig = ClientRig()
    rig.send(stream := rig.open(), 1)
    rig.advance_to(9.99)
    assert drain(stream.inbox) == []
    rig.advance_to(10.11)
    assert drain(stream.inbox) == [(0, "unavailable")]


def test_a_run_is_cancelled_only_once_all_its_callers_have_gone(rig):
    made = [at_once(rig.operations.call("m", np.zeros(1), PLAIN, math.inf, print)) for _ in range(2)]
    rig.said()
    rig.core.cancel(*made[0])
    assert rig.said() == []
    rig.core.cancel(*made[1])
    assert rig.said() == [Cancel(0, 0, 2)]


def test_block_waits_for_an_outcome(rig):
    stream = rig.open("block", 2)
    rig.send(stream, 1, 2)
    rig.said()
    has_room, _ = next(third := rig.sending(stream, 3))
    assert not has_room()
    rig.answer(0, 10)
    assert has_room()
    assert at_once(third) == 2


def test_reject_raises_and_uses_no_seq(rig):
    stream = rig.open("reject", 1)
    rig.send(stream, 1)
    rig.said()
    with pytest.raises(InferenceError, match="overloaded"):
        rig.send(stream, 2)
    rig.answer(0, 10)
    assert rig.send(stream, 3) == [1]


def test_drop_oldest_keeps_the_newest_and_announces_the_rest(rig):
    stream = rig.open("drop_oldest", 2)
    rig.send(stream, 1, 2, 3, 4)
    assert drain(stream.inbox) == [(0, "dropped"), (1, "dropped")]
    assert rig.said()[1:] == [[(0, "dropped"), (1, "dropped"), (2, [3]), (3, [4])]]


def test_a_limit_learnt_at_the_welcome_also_stops_what_was_waiting():
    rig = ClientRig()
    rig.send(stream := rig.open(), [1] * 5, [2] * 4)
    rig.welcome(request_bytes=4)
    assert rig.said()[1:] == [[(0, "too_large"), (1, [2] * 4)]]
    with pytest.raises(InferenceError, match="too_large"):
        rig.send(stream, [3] * 6)


def test_a_consumer_names_each_seq_it_missed_and_resumes_where_it_was(rig):
    subscription = rig.operations.subscribe("door", 0, None, False, False)
    rig.hear(Subscribed(0, "e", 0))
    rig.answer(2, 30, epoch="e")
    assert drain(subscription.inbox) == [(0, "dropped"), (1, "dropped"), (2, 30)]
    rig.core.on_disconnected(rig.broker_state, rig.now)
    rig.welcome()
    assert rig.said()[0] == Subscribe(0, "door", "e", 3)


def test_idle_calls_let_the_broker_forget_their_stream(rig):
    at_once(rig.operations.call("m", np.zeros(1), PLAIN, math.inf, lambda result: None))
    rig.said()
    rig.answer(0, 10)
    rig.advance_to(32)
    assert rig.said() == [Close(0)]
    assert not rig.core.streams


def test_a_name_is_opened_again_only_after_the_stream_that_ended_under_it(rig):
    first = rig.operations.open("m", "door", True, "block", None)
    rig.operations.end(first)
    rig.operations.open("m", "door", True, "block", None)
    assert [message.stream for message in rig.said() if isinstance(message, Open)] == [0]
    rig.hear(Outcomes([Outcome(0, 0, 0, end=True)]))
    assert [message.stream for message in rig.said() if isinstance(message, Open)] == [1]


def test_its_own_standstill_is_not_the_broker_s_absence(rig):
    rig.send(stream := rig.open(), 1)
    rig.said()
    rig.now = 100.0
    rig.core.on_disconnected(rig.broker_state, rig.now)
    rig.advance_to(108)
    assert drain(stream.inbox) == []
    rig.advance_to(110.2)
    assert drain(stream.inbox) == [(0, "unavailable")]


def test_its_own_standstill_does_not_use_up_a_wait_for_the_broker(rig):
    next(asking := rig.operations.status(10))
    rig.now = 100.0
    _, until = next(asking)
    assert until > 108


def test_credit_follows_what_the_caller_has_read(rig, monkeypatch):
    monkeypatch.setattr(credit, "MAX_UNREAD_BYTES", 4000)
    stream = rig.open()
    for value in range(3):
        rig.send(stream, value)
        rig.said()
    large = (TensorSpec("y", "uint8", (2000,)),)
    rig.hear(Outcomes([Outcome(0, seq, 1, large) for seq in range(2)]), [bytes(2000)] * 2)
    assert rig.said() == [] and stream.too_much_unread
    at_once(rig.operations.read(stream, None))
    (allow,) = rig.said()
    assert 0 < allow.bytes <= 2000


def test_closing_does_not_wait_for_ever_for_a_reader(rig, monkeypatch):
    monkeypatch.setattr(credit, "MAX_UNREAD_BYTES", 2)
    rig.send(stream := rig.open(), 1, 1, [2])
    rig.said()
    rig.answer(0, 10, 10)
    for _, until in rig.operations.close(20):
        rig.advance_to(until)
        if any(isinstance(message, Allow) for message in rig.said()):
            rig.answer(2, 20)
    assert 10 <= rig.now < 11 and drain(stream.inbox) == [(0, 10), (1, 10), (2, "overloaded")]


def test_a_window_that_awaits_an_item_lifts_every_limit_for_it():
    rig = ClientRig()
    rig.hear(Welcome(1000, 5000, Limits(), windows=("m",)))
    rig.send(stream := rig.open("block", 1), 1)
    rig.said()
    has_room, _ = next(second := rig.sending(stream, 2))
    rig.hear(Outcomes([Outcome(0, 1, 0, awaiting=True)]))
    assert has_room() and at_once(second) == 1 and stream.full


def test_drop_oldest_leaves_the_items_of_a_window_to_the_broker():
    rig = ClientRig()
    rig.hear(Welcome(1000, 5000, Limits(), windows=("m",)))
    rig.send(rig.open("drop_oldest", 2), 1, 2, 3, 4)
    assert rig.said()[1:] == [[(seq, [seq + 1]) for seq in range(4)]]


def test_a_stream_that_is_closed_before_its_end_was_reached_says_where_it_ends(rig):
    rig.send(stream := rig.open(), 1, 2)
    rig.said()
    rig.operations.end(stream)
    at_once(rig.operations.close(0))
    assert rig.said() == [Close(0, end_seq=2)]


def lost_its_broker(rig, follow=False):
    subscription = rig.operations.subscribe("door", 0, None, False, follow)
    rig.hear(Subscribed(0, "e", 0, idle_ms=1.0))
    rig.answer(0, 10, epoch="e")
    rig.core.on_disconnected(rig.broker_state, rig.now)
    return subscription.inbox


@pytest.mark.parametrize(
    ("broker", "producer", "follow", "ends"),
    [("new", "", False, True), ("new", "e", False, False), ("", "", False, False), ("new", "", True, False)],
)
def test_a_subscription_ends_if_its_broker_was_replaced_and_no_producer_came(
    rig, broker, producer, follow, ends
):
    inbox = lost_its_broker(rig, follow)
    rig.hear(Welcome(1000, 5000, Limits(), broker=broker))
    for second in range(1, 15):
        assert second > 10 or not inbox.ended
        rig.advance_to(second)
        for echo in [message.echo for message in rig.said() if getattr(message, "echo", 0)]:
            rig.hear(Outcomes([Outcome(0, 0, 0, epoch=producer, echo=echo)]))
    assert inbox.ended == ends
    assert not ends or "from seq 1 on is unknown" in inbox.failure.message


@pytest.mark.parametrize("address_is_gone", [False, True])
def test_a_subscription_waits_five_minutes_for_a_broker(rig, address_is_gone):
    inbox = lost_its_broker(rig)
    if address_is_gone:
        rig.core.remove_broker(rig.broker_state)
    rig.advance_to(299)
    assert not inbox.ended
    rig.advance_to(302)
    assert inbox.failure.code == "unavailable"


def test_results_that_wait_for_their_futures_count_as_unread(rig, monkeypatch):
    monkeypatch.setattr(credit, "MAX_UNREAD_BYTES", 2)
    stream, _ = at_once(
        rig.operations.call("m", np.zeros(1), PLAIN, math.inf, lambda _: rig.core.deferred.add(2))
    )
    assert rig.said()[0].credit_bytes == 2
    rig.hear(Outcomes([Outcome(0, 0, 1, (TensorSpec("y", "uint8", (2,)),))]), [bytes(2)])
    assert rig.said() == []
    rig.core.deferred.take(2)
    stream.send_credit()
    assert [message.bytes for message in rig.said()] == [2]


def test_only_the_broker_ends_a_step_that_it_has_and_without_one_the_client_does(rig):
    rig.send(stream := rig.open(), 1, 2, deadline=0.1)
    rig.said()
    rig.hear(Stateful(0))
    rig.advance_to(1)
    rig.hear(Outcomes([Outcome(0, 0, 1, VALUE, state=b"after 0")]), [b"\x0a"])
    assert drain(stream.inbox) == [(0, 10)]
    rig.core.on_disconnected(rig.broker_state, rig.now)
    rig.advance_to(1.11)
    assert drain(stream.inbox) == [(1, "deadline_exceeded")]
    rig.welcome()
    opening, parts = codec.from_client(Limits()).decode(rig.core.next_message(rig.broker_state, rig.now))
    assert (opening.seq, opening.has_state, parts) == (2, True, [b"after 0"])


def test_a_step_that_was_given_up_before_its_model_was_known_to_have_state_is_undone(rig):
    rig.send(stream := rig.open(), 1, deadline=0.1)
    rig.send(stream, 2)
    rig.said()
    rig.advance_to(1)
    rig.hear(Stateful(0))
    rig.hear(Outcomes([Outcome(0, 0, 1, VALUE, state=b"after 0")]), [b"\x0a"])
    closing, opening, runs = rig.said()
    assert (closing, opening.seq, opening.has_state) == (Close(0, moved=True), 0, False)
    assert runs == [(0, "deadline_exceeded"), (1, [2])]
    assert drain(stream.inbox) == [(0, "deadline_exceeded")]


@pytest.mark.parametrize("results", [True, False])
def test_a_state_takes_credit_until_it_has_come_and_no_result_keeps_it(rig, results, monkeypatch):
    monkeypatch.setattr(credit, "MAX_UNREAD_BYTES", 100_000)
    rig.send(stream := rig.operations.open("m", "door", results, "block", None), 1)
    assert rig.said()[0].credit_bytes == 100_000
    rig.hear(Outcomes([Outcome(0, 0, 1, state=bytes(90_000))]))
    assert rig.said() == [Allow(0, 0, 90_000 - stream.inbox.bytes, received=1)] and stream.inbox.bytes < 1000
    assert not results or stream.inbox.pop_outcome().outcome.state is None


def test_a_stream_that_has_closed_is_not_kept(rig):
    stream = rig.open()
    rig.send(stream, 1)
    rig.operations.abandon(stream)
    stream = weakref.ref(stream)
    gc.collect()
    assert stream() is None


@pytest.mark.parametrize(
    ("overflow", "results", "is_awaited"),
    [("drop_oldest", False, False), ("drop_oldest", True, True), ("block", False, True)],
)
def test_only_outcomes_that_nothing_depends_on_are_left_for_the_next_request(
    rig, overflow, results, is_awaited
):
    rig.send(rig.operations.open("m", "door", results, overflow, 1), 1)
    assert rig.core.expecting
    rig.said()
    assert rig.core.pending and rig.core.expecting == is_awaited


@pytest.mark.parametrize("kind", ["joins", "windows"])
def test_a_stream_that_keeps_requests_for_the_broker_is_always_attended(kind):
    rig = ClientRig()
    rig.hear(Welcome(1000, 5000, Limits(), uptime_ms=1000, **{kind: ("m",)}))
    rig.send(rig.operations.open("m", "door", False, "drop_oldest", 1), 1)
    rig.said()
    assert rig.core.expecting


@pytest.mark.parametrize("event", ["pause", "end", "disconnection"])
def test_such_a_stream_is_attended_again_when_it_has_more_to_do(rig, event):
    rig.send(stream := rig.operations.open("m", "door", False, "drop_oldest", 1), 1)
    rig.said()
    if event == "disconnection":
        rig.core.on_disconnected(rig.broker_state, rig.now)
    else:
        rig.hear(Pause(0, 0)) if event == "pause" else rig.operations.end(stream)
        rig.said()
    assert rig.core.expecting
