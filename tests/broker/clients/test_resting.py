"""The loop rests from its clients while runs come quickly, unless somebody would notice."""

import pytest
from msgspec.structs import replace

from inferlane_broker.clients.resting import QUEUED_MESSAGES
from inferlane_schemas.wire.client import Ask
from inferlane_schemas.wire.common import Heartbeat
from inferlane_schemas.wire.worker import Credit
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, offer

LIGHT = Credit(8, 1 << 30, 4, 0.001, max_wait_s=None)
HEAVY = replace(LIGHT, batch_s=0.2)
PATIENT = {"client_timeout_s": 3600}


class Load:
    """Streams take turns to send to model "m", `gap_s` apart. Model "other" has no load."""

    def __init__(self, streams=50, gap_s=0.001, credit=LIGHT, answers=True, named=True, **terms):
        self.rig, self.gap_s, self.answers, self.terms = (
            BrokerRig(("m", "other"), **PATIENT),
            gap_s,
            answers,
            terms,
        )
        self.resting = self.rig.broker.resting
        self.worker = FakeWorker(self.rig)
        self.worker.offer(replace(offer(), credit=credit), replace(offer("other"), credit=LIGHT))
        self.streams = [FakeClient(self.rig, name=str(number) * named) for number in range(streams)]
        self.sent = 0

    @property
    def next_stream(self):
        return self.streams[self.sent % len(self.streams)]

    def rests_after(self, seconds=0.5):
        # The rig's heartbeats come with every step, and would fill a connection's queue.
        until, self.rig.living = self.rig.now + seconds, [self.worker]
        while self.rig.now < until:
            self.rig.advance_to(self.rig.now + self.gap_s)
            self.next_stream.send(self.sent, **self.terms)
            self.sent += 1
            if self.answers:
                self.worker.answer_all()
                self.rig.mail[self.worker.peer].clear()
            if self.rig.now >= self.resting.begin_at:
                self.resting.begin(self.rig.now)
        return self.resting.until > self.rig.now


@pytest.mark.parametrize(
    ("setting", "rest_ms"),
    [
        ({"streams": 50}, 5),
        ({"streams": 200}, 16),
        ({"ttl_ms": 60.0}, 3),
        ({"streams": 200, "ttl_ms": 900.0}, 8),
    ],
)
def test_a_rest_is_brief_beside_the_streams_pauses_and_deadlines(setting, rest_ms):
    load = Load(**setting)
    assert load.rests_after(0.8) and load.resting.rest_s == pytest.approx(rest_ms / 1000)


@pytest.mark.parametrize(
    "setting",
    [
        {"gap_s": 0.009},
        {"streams": 10},
        {"named": False},
        {"priority": 1},
        {"ttl_ms": 30.0},
        {"credit": replace(LIGHT, max_wait_s=0.0)},
        {"answers": False},
    ],
    ids=[
        "few runs",
        "brief pauses",
        "callers",
        "priority",
        "a near deadline",
        "max_wait_ms",
        "brief batches",
    ],
)
def test_it_never_rests(setting):
    load = Load(**setting)
    load.rests_after()
    assert load.resting.until < 0


def test_it_rests_from_callers_only_while_they_queue_behind_long_batches():
    load = Load(credit=HEAVY, answers=False, named=False)
    assert load.rests_after(0.2)
    while load.worker.answer_all():
        pass
    load.answers = True
    assert not load.rests_after(0.02)


def test_a_named_stream_in_a_hurry_ends_the_rests_for_a_moment():
    load = Load()
    assert load.rests_after()
    FakeClient(load.rig, "other", name="hasty").send(999_999)
    assert not load.rests_after(0.09)
    assert load.rests_after(0.2)


@pytest.mark.parametrize(("name", "terms"), [("", {}), ("rare", {"ttl_ms": 15.0}), ("rare", {"priority": 1})])
def test_a_rare_urgent_request_ends_the_rests_for_minutes(name, terms):
    load = Load(streams=200)
    rare = FakeClient(load.rig, "other", name=name)
    assert load.rests_after(0.8)
    rare.send(999_999, **terms)
    [(job, _)] = load.worker.held
    assert job.ttl_ms is None or job.ttl_ms > 14
    assert not load.rests_after(0.1)
    for rests in (False, True):
        load.rig.advance_to(load.rig.now + 300)
        assert load.rests_after(0.8) == rests


def test_max_wait_ms_0_on_any_model_prevents_rests_as_a_pipeline_may_use_it():
    load = Load()
    load.worker.offer(replace(offer(), credit=LIGHT), offer("other"))
    assert not load.rests_after()


def test_a_connection_whose_queue_filled_during_a_rest_is_then_read_without_a_break():
    load = Load()
    assert load.rests_after()
    for _ in range(QUEUED_MESSAGES):
        load.streams[0].say(Heartbeat())
    assert not load.rests_after(0.09)


def test_an_answer_that_comes_in_a_rest_but_after_its_deadline_is_too_late():
    load = Load(streams=200)
    assert load.rests_after(0.8)
    (stream := load.next_stream).send(999_999, ttl_ms=1.0)
    load.rig.now += 0.002
    load.worker.answer_all()
    assert stream.endings[-1][1] == "deadline_exceeded"


def test_deadlines_that_pass_in_a_rest_wait_for_its_end():
    load = Load(credit=HEAVY, answers=False, named=False, ttl_ms=100.0)
    assert load.rests_after(0.2)
    load.resting.begin(load.rig.now)
    assert load.rig.broker.tracker.next_deadline() < load.rig.broker.next_wake() == load.resting.until


def test_a_worker_is_allowed_less_time_for_a_request_that_may_have_lain_unread():
    load = Load(ttl_ms=60.0)
    assert load.rests_after()
    load.next_stream.send(load.sent, ttl_ms=60.0)
    [(job, _)] = load.worker.held
    assert job.ttl_ms == pytest.approx(57)


def test_a_client_that_asks_one_thing_after_another_waits_out_no_further_rest():
    load = Load()
    assert load.rests_after()
    load.streams[0].say(Ask(0))
    assert not load.rests_after(0.09)
    assert load.rests_after(0.2)
