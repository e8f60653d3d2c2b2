"""Which request goes next, and to which worker."""

import math

import pytest

from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.worker import Answers, Credit, Recall
from tests.support.broker_rig import FakeClient, FakeWorker


def served_order(rig):
    return FakeWorker(rig, rows=1, batch=1).answer_all()


def test_higher_priority_goes_first_whatever_the_deadlines(rig):
    one, other = FakeClient(rig), FakeClient(rig)
    one.send(1, priority=-1, ttl_ms=10)
    one.send(2, ttl_ms=20)
    other.send(3, priority=1)
    one.send(4, priority=2)
    assert served_order(rig) == [4, 3, 2, 1]


def test_streams_take_turns_however_much_each_has_sent(rig):
    FakeClient(rig).send(*range(100, 150), ttl_ms=1000)
    FakeClient(rig).send(1, 2, 3)
    assert served_order(rig)[:7] == [100, 1, 101, 2, 102, 3, 103]


def test_turns_are_counted_in_rows(rig):
    large = FakeClient(rig)
    large.send_raw((TensorSpec("x", "int64", (4,)),), [bytes(8 * 4 * 5)], count=5)
    FakeClient(rig).send(*[1] * 20)
    first_half = served_order(rig)[:20]
    assert abs(first_half.count(0) - first_half.count(1)) <= 4


def test_an_idle_stream_saves_up_no_turns(rig):
    busy, late = FakeClient(rig), FakeClient(rig)
    worker = FakeWorker(rig, rows=1, batch=1)
    busy.send(*[1] * 60)
    for _ in range(50):
        worker.answer()
    late.send(*[2] * 20)
    assert worker.answer_all()[:10].count(2) == 5


def test_the_earliest_deadline_goes_first_within_and_between_streams(rig):
    one, other = FakeClient(rig), FakeClient(rig)
    one.send(1, ttl_ms=900)
    one.send(2, ttl_ms=200)
    other.send(3, ttl_ms=100)
    assert served_order(rig) == [3, 2, 1]


def test_deadlines_do_not_starve_a_request_that_has_none(rig):
    client = FakeClient(rig)
    client.send(1)
    rig.advance_to(6)
    client.send(2, ttl_ms=100)
    assert served_order(rig) == [1, 2]


def test_a_worker_holds_no_more_rows_than_its_credit(rig):
    worker = FakeWorker(rig, rows=4, batch=2)
    FakeClient(rig).send(*range(10))
    assert worker.tags == [0, 1, 2, 3]
    assert rig.status().models[0].queued == 6
    worker.answer()
    assert worker.tags == [2, 3, 4, 5]


@pytest.mark.parametrize(("batch_s", "held"), [(0.001, 5), (0.1, 4)])
def test_a_run_is_cut_to_fit_the_credit_only_if_batches_are_slow(rig, batch_s, held):
    worker, client = FakeWorker(rig, rows=4, batch=2, batch_s=batch_s), FakeClient(rig)
    client.send(0)
    client.send(*range(1, 10))
    assert worker.tags == list(range(held))


def test_credit_in_bytes_binds_too_but_one_request_always_fits(rig):
    worker = FakeWorker(rig, size=1)
    FakeClient(rig).send(1, 2, 3)
    assert worker.tags == [1]
    assert worker.answer_all() == [1, 2, 3]


def test_new_credit_takes_effect_at_once(rig):
    worker = FakeWorker(rig, rows=1, batch=1)
    FakeClient(rig).send(*range(5))
    worker.say(Answers([], [], {"m": Credit(3, 1 << 20, 1, 0.001)}))
    assert worker.tags == [0, 1, 2]


def test_a_lone_request_goes_to_the_faster_of_two_idle_workers(rig):
    slow, fast = FakeWorker(rig, batch_s=0.04), FakeWorker(rig, batch_s=0.01)
    FakeClient(rig).send(1)
    assert (slow.tags, fast.tags) == ([], [1])


def test_workers_get_work_in_proportion_to_their_speed(rig):
    ticks = {FakeWorker(rig, rows=2, batch=1, batch_s=0.001 * each): each for each in (1, 4)}
    FakeClient(rig).send(*range(1000))
    for tick in range(1, 401):
        rig.advance_to(tick / 1000)
        for worker, each in ticks.items():
            if tick % each == 0:
                worker.answer()
    assert [worker.answered for worker in rig.status().workers] == [400, 100]


def test_a_queued_request_ends_on_its_deadline_and_never_runs(rig):
    client, worker = FakeClient(rig, ordered=False), FakeWorker(rig, rows=1, batch=1)
    client.send(1)
    client.send(2, ttl_ms=50)
    assert rig.broker.next_wake() == 0.05
    rig.advance_to(math.nextafter(0.05, 0))
    assert client.endings == []
    rig.advance_to(0.05)
    assert client.endings == [(1, "deadline_exceeded")]
    assert worker.answer_all() == [1]


def test_a_held_request_is_recalled_at_its_deadline_and_its_late_answer_discarded(rig):
    client, worker = FakeClient(rig), FakeWorker(rig)
    client.send(1, ttl_ms=50)
    rig.advance_to(0.05)
    assert worker.heard(Recall) == [Recall([worker.held[0][0].id])]
    worker.answer()
    assert client.endings == [(0, "deadline_exceeded")]
    assert rig.status().workers[0].held == 0


def test_a_job_carries_the_time_left_and_the_time_waited(rig):
    FakeClient(rig).send(1, ttl_ms=100)
    rig.advance_to(0.03)
    job, _ = FakeWorker(rig).held[0]
    assert (job.ttl_ms, job.waited_ms) == pytest.approx((70, 30))
