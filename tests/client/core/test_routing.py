"""A client with several brokers, on a fake clock, with the brokers played by the test."""

import math
from collections import Counter

import numpy as np

from inferlane._core.operations import Operations
from inferlane._core.routing import LEAVE_WAIT_S, SETTLE_S
from inferlane._core.state import ClientCore
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Allow, Close, Open, Outcome, Outcomes, Requests, Restore, Subscribed
from inferlane_schemas.wire.common import Heartbeat, Limits, Standing, Welcome
from tests.client.core.test_state import PLAIN, VALUE, at_once, drain


class Rig:
    def __init__(self, brokers="ab", up=None, client="c", **welcome):
        self.now = 0.0
        self.core = ClientCore(client, "the test", 10.0, self.now)
        self.operations = Operations(self.core, lambda: self.now)
        self.broker_states = {name: self.core.add_broker() for name in brokers}
        self._welcome = welcome
        for name in brokers if up is None else up:
            self.welcome(name)

    def hear(self, broker, message, payload=()):
        assert self.core.on_message(self.broker_states[broker], codec.encode(message, payload), self.now)

    def welcome(self, broker):
        self.hear(broker, Welcome(1000, 5000, Limits(), broker=broker, **self._welcome))

    def lose(self, broker):
        self.core.on_disconnected(self.broker_states[broker], self.now)

    def wait(self, seconds):
        self.now += seconds
        self.core.on_time(self.now)

    def open(self, name, model="m"):
        return self.operations.open(model, name, True, "block", None)

    def send(self, stream, value):
        at_once(self.operations.send(stream, np.array(value, np.uint8), PLAIN, math.inf, None))

    def answer(self, broker, seq, *values, stream=0, epoch="e", **fields):
        outcome = Outcome(stream, seq, len(values), VALUE if values else (), epoch=epoch, **fields)
        self.hear(broker, Outcomes([outcome]), [bytes(values)] if values else [])

    def echo(self, broker):
        self.answer(broker, 0, echo=self.said(broker, Allow)[-1].echo)

    def home(self, stream):
        return next(
            (name for name, broker_state in self.broker_states.items() if broker_state is stream.broker), None
        )

    def said(self, broker, kind=Open | Close | Requests):
        broker_state, said = self.broker_states[broker], []
        while broker_state.control or broker_state.with_unsent:
            if parts := self.core.next_message(broker_state, self.now):
                said.append(codec.from_client(Limits()).decode(parts)[0])
        return [message for message in said if isinstance(message, kind)]


def homes(rig, count=300):
    return [rig.home(rig.open(f"camera-{number}")) for number in range(count)]


def name_at(broker):
    return f"camera-{homes(Rig()).index(broker)}"


def test_names_spread_evenly_and_every_client_agrees():
    routed = homes(Rig("abc"))
    assert routed == homes(Rig("cba", client="another"))
    assert min(Counter(routed).values()) > 75


def test_the_hash_is_the_documented_one():
    assert "".join(homes(Rig("abc"), 12)) == "caaaacabcbbc"


def test_a_new_broker_takes_streams_only_for_itself():
    moves = {pair for pair in zip(homes(Rig("ab")), homes(Rig("abc")), strict=True) if pair[0] != pair[1]}
    assert moves == {("a", "c"), ("b", "c")}


def test_producers_of_a_join_meet():
    assert len(set(homes(Rig("abc", joins=("m",))))) == 1


def test_a_broker_that_is_down_delays_the_start_only_briefly():
    rig = Rig(up="a")
    stream = rig.open(name_at("b"))
    assert rig.home(stream) is None and rig.core.next_wake() <= SETTLE_S
    rig.wait(SETTLE_S)
    assert rig.home(stream) == "a"


def test_streams_avoid_a_broker_without_workers_and_one_that_drains():
    rig = Rig()
    stream = rig.open(name_at("a"))
    other = rig.open(name_at("a"), "other")
    rig.hear("a", Heartbeat(standing=Standing(served=("other",))))
    rig.hear("b", Heartbeat(standing=Standing(served=("m",))))
    assert (rig.home(stream), rig.home(other)) == ("b", "a")
    rig.hear("b", Heartbeat(standing=Standing(draining=True, served=("m",))))
    assert rig.home(stream) == "a"


def test_a_stream_takes_its_unanswered_requests_from_a_lost_broker():
    rig = Rig()
    stream = rig.open(name_at("a"))
    for value in (1, 2):
        rig.send(stream, value)
        rig.said("a")
    rig.answer("a", 0, 10)
    rig.lose("a")
    opening, requests = rig.said("b")
    assert (opening.seq, [run.seq for run in requests.runs]) == (1, [1])
    rig.answer("b", 1, 20)
    assert drain(stream.inbox) == [(0, 10), (1, 20)]


def joined_by_b(**welcome):
    """A stream that belongs on b, with one request out on a when b comes."""
    rig = Rig(up="a", **welcome)
    rig.wait(SETTLE_S)
    stream = rig.open(name_at("b"))
    rig.send(stream, 1)
    rig.said("a")
    rig.welcome("b")
    rig.send(stream, 2)
    return rig, stream


def test_a_stream_moves_to_a_new_broker_once_its_answers_are_in():
    rig, _ = joined_by_b()
    assert rig.said("a") == rig.said("b") == []
    rig.answer("a", 0, 10)
    assert rig.said("a") == [Close(0, moved=True)]
    assert rig.said("b")[0].seq == 1


def test_a_late_answer_from_the_broker_that_was_left_is_ignored():
    rig, stream = joined_by_b()
    rig.wait(LEAVE_WAIT_S)
    opening, _ = rig.said("b")
    rig.answer("a", 0, 99)
    rig.answer("b", 0, 10, stream=opening.stream)
    assert drain(stream.inbox) == [(0, 10)]


def test_an_open_window_moves_to_a_new_broker_with_its_items():
    rig, stream = joined_by_b(windows=("m",))
    rig.answer("a", 0, 10, note=b"note", keep_from=0, snapshot=b"snapshot")
    opening, kept, _ = rig.said("b", Open | Restore | Requests)
    assert (rig.home(stream), opening.seq, opening.snapshot) == ("b", 1, b"snapshot")
    assert (kept.seq, kept.note) == (0, b"note")


def subscribed(a=None, b=None, from_seq=None):
    rig = Rig()
    subscription = rig.operations.subscribe("door", from_seq, None, False, False)
    rig.hear("a", a or Subscribed(0))
    assert not subscription.active
    rig.hear("b", b or Subscribed(0))
    return rig, subscription.inbox


def test_a_consumer_puts_two_brokers_outcomes_in_order_each_once():
    rig, inbox = subscribed()
    rig.answer("b", 1, 20, 30)
    assert drain(inbox) == []
    rig.answer("a", 0, 10, 20)
    rig.answer("a", 2, 30)
    assert drain(inbox) == [(0, 10), (1, 20), (2, 30)]


def test_a_gap_is_reported_once_the_other_broker_has_nothing_for_it():
    for settle in (Rig.echo, Rig.lose):
        rig, inbox = subscribed()
        rig.answer("b", 1, 20)
        assert drain(inbox) == []
        settle(rig, "a")
        assert drain(inbox) == [(0, "dropped"), (1, 20)]


def test_an_earlier_epoch_on_another_broker_is_not_replayed():
    old, live = Subscribed(0, "old", idle_ms=9000), Subscribed(0, "e", idle_ms=5)
    rig, inbox = subscribed(old, live, from_seq=0)
    rig.answer("a", 0, 99, epoch="old", replayed=True)
    rig.answer("a", 1, epoch="old", end=True, replayed=True)
    rig.answer("b", 0, 10, replayed=True)
    assert drain(inbox) == [(0, 10)] and not inbox.ended


def test_a_consumer_that_resumes_is_not_replayed_an_epoch_before_its_own():
    rig = Rig()
    inbox = rig.operations.subscribe("door", 1, "e", False, False).inbox
    rig.hear("a", Subscribed(0, "e", 1, idle_ms=50))
    rig.hear("b", Subscribed(0, "e", 1))
    rig.answer("a", 0, 99, epoch="d", replayed=True)
    rig.answer("a", 1, 20)
    assert drain(inbox) == [(1, 20)]


def test_epochs_that_come_from_two_brokers_at_once_are_read_oldest_first():
    producer = Rig()
    for _ in range(10):
        earlier, later = (producer.open("door").opening.epoch for _ in range(2))
        rig, inbox = subscribed()
        rig.answer("a", 0, 20, epoch=later)
        rig.answer("b", 0, 10, epoch=earlier)
        rig.echo("b")
        assert drain(inbox) == [(0, 10), (0, 20)]


def test_an_epoch_published_while_the_consumer_reconnects_is_read():
    old, live = Subscribed(0, "d", idle_ms=9000), Subscribed(0, "e", idle_ms=5)
    rig, inbox = subscribed(old, live, from_seq=0)
    rig.answer("a", 0, 98, epoch="d", replayed=True)
    rig.answer("b", 0, 10, replayed=True)
    rig.lose("a"), rig.welcome("a")
    rig.hear("a", Subscribed(0, "d", 1, idle_ms=5))
    rig.answer("a", 1, 99, epoch="d", replayed=True)
    rig.answer("a", 0, 20, epoch="f", replayed=True)
    rig.echo("b")
    assert drain(inbox) == [(0, 10), (0, 20)]


def test_the_late_tail_of_an_earlier_epoch_does_not_wait_behind_the_new_one():
    rig, inbox = subscribed()
    rig.answer("a", 0, 10, epoch="d")
    rig.echo("b")
    rig.answer("b", 0, 20)
    rig.echo("a")
    rig.answer("a", 1, 11, epoch="d")
    rig.answer("b", 1, end=True)
    rig.echo("a")
    assert drain(inbox) == [(0, 10), (0, 20), (1, 11)] and inbox.ended


def test_a_consumer_that_comes_late_starts_where_the_stream_is():
    rig, inbox = subscribed(Subscribed(0, "e", 4, idle_ms=900), Subscribed(0, "e", 7, idle_ms=5))
    rig.answer("b", 7, 80)
    assert drain(inbox) == [(7, 80)]
