"""The loop rests from its clients while runs come quickly, unless somebody would notice."""

import pytest
from msgspec.structs import replace

from inferlane_schemas.wire.client import Ask
from inferlane_schemas.wire.worker import Credit
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, offer

LIGHT = Credit(8, 1 << 30, 4, 0.001, max_wait_s=None)
HEAVY = replace(LIGHT, batch_s=0.2)


class Load:
    """Streams take turns to send to model "m", `gap_s` apart. Model "other" has no load."""

    def __init__(self, streams=50, gap_s=0.001, credit=LIGHT, answers=True, ordered=True, **terms):
        self.rig, self.gap_s, self.answers, self.terms = BrokerRig(("m", "other")), gap_s, answers, terms
        self.resting = self.rig.broker.resting
        self.worker = FakeWorker(self.rig)
        self.worker.offer(replace(offer(), credit=credit), replace(offer("other"), credit=LIGHT))
        self.streams = [FakeClient(self.rig, ordered=ordered) for _ in range(streams)]
        self.sent = 0

    def rests_after(self, seconds=0.5):
        until = self.rig.now + seconds
        while self.rig.now < until:
            self.rig.advance_to(self.rig.now + self.gap_s)
            self.streams[self.sent % len(self.streams)].send(self.sent, **self.terms)
            self.sent += 1
            if self.answers:
                self.worker.answer_all()
                self.rig.mail[self.worker.peer].clear()
            if self.rig.now >= self.resting.begin_at:
                self.resting.begin(self.rig.now)
        return self.resting.until > self.rig.now


@pytest.mark.parametrize(
    ("setting", "rest_ms"), [({"streams": 50}, 5), ({"streams": 200}, 16), ({"ttl_ms": 60.0}, 3)]
)
def test_a_rest_is_brief_beside_the_streams_pauses_and_deadlines(setting, rest_ms):
    load = Load(**setting)
    assert load.rests_after(0.8) and load.resting.unread_s == pytest.approx(rest_ms / 1000)


@pytest.mark.parametrize(
    "setting",
    [
        {"gap_s": 0.009},
        {"streams": 10},
        {"ordered": False},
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
    load = Load(credit=HEAVY, answers=False, ordered=False)
    assert load.rests_after(0.2)
    while load.worker.answer_all():
        pass
    load.answers = True
    assert not load.rests_after(0.02)


@pytest.mark.parametrize(("ordered", "lasts_s"), [(True, 0.2), (False, 600)])
def test_a_hurried_request_to_another_model_ends_the_rests_for_a_while(ordered, lasts_s):
    load = Load()
    assert load.rests_after()
    FakeClient(load.rig, "other", ordered=ordered).send(999_999)
    assert not load.rests_after(0.09)
    load.rig.advance_to(load.rig.now + lasts_s - 0.2)
    assert load.rests_after(0.4)


def test_deadlines_that_pass_in_a_rest_wait_for_its_end():
    load = Load(credit=HEAVY, answers=False, ordered=False, ttl_ms=100.0)
    assert load.rests_after(0.2)
    load.resting.begin(load.rig.now)
    assert load.rig.broker.tracker.next_deadline() < load.rig.broker.next_wake() == load.resting.until


def test_a_worker_is_allowed_less_time_for_a_request_that_may_have_lain_unread():
    load = Load(ttl_ms=60.0)
    assert load.rests_after()
    load.streams[load.sent % 50].send(load.sent, ttl_ms=60.0)
    [(job, _)] = load.worker.held
    assert job.ttl_ms == pytest.approx(57)


def test_a_client_that_asks_one_thing_after_another_waits_out_no_further_rest():
    load = Load()
    assert load.rests_after()
    load.streams[0].say(Ask(0))
    assert not load.rests_after(0.09)
    assert load.rests_after(0.2)
