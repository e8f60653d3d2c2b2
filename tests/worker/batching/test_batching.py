"""When a batch leaves, and with which rows."""

import math

import numpy as np
import pytest

from inferlane_schemas.wire.worker import Recall
from tests.support.worker_rig import WARM, WorkerRig, answered, rows


def just_before(when):
    return math.nextafter(when, 0)


@pytest.mark.parametrize("ttl_ms", [None, 200])
def test_a_lone_caller_never_waits(ttl_ms):
    rig = WorkerRig(cost=lambda rows: 0.002, samples=WARM)
    for value in range(5):
        job = rig.give(rows(value), ttl_ms=ttl_ms)
        rig.work()
        assert rig.results[job] == answered(rows(value))


def test_a_short_batch_leaves_when_its_oldest_request_has_waited():
    rig = WorkerRig(max_batch=8, max_wait_ms=5)
    rig.give(rows(1))
    rig.work(at=0.003)
    rig.give(rows(2))
    rig.work(at=just_before(0.005))
    assert (rig.batches, rig.worker.wake_at) == ([], 0.005)
    rig.work(at=0.005)
    assert rig.batches == [[1, 2]]
    assert rig.worker.wake_at == math.inf


def test_time_in_the_brokers_queue_counts_as_waiting():
    rig = WorkerRig(max_batch=8, max_wait_ms=5)
    rig.give(rows(1), waited_ms=4)
    rig.work()
    assert rig.worker.wake_at == pytest.approx(0.001)


def test_a_batch_leaves_the_moment_its_rows_fill_it():
    rig = WorkerRig(max_batch=4, max_wait_ms=1000)
    rig.give(rows(1, 2, 3))
    rig.work()
    assert rig.batches == []
    rig.give(rows(4))
    rig.work()
    assert rig.batches == [[1, 2, 3, 4]]


def test_a_deadline_cuts_the_wait_short_in_time_for_the_execution():
    rig = WorkerRig(cost=lambda rows: 0.01, samples=WARM, max_batch=8, max_wait_ms=1000)
    sent = rig.now
    job = rig.give(rows(1), ttl_ms=100)
    rig.work()
    leave_at = rig.worker.wake_at
    rig.work(at=just_before(leave_at))
    assert rig.batches == []
    rig.work(at=leave_at)
    assert rig.results[job] == answered(rows(1))
    assert sent + 0.05 < rig.now < sent + 0.1


def test_callers_just_answered_get_a_moment_to_share_a_batch_again():
    rig = WorkerRig(cost=lambda rows: 0.01, samples=WARM)
    rig.give_each([1, 2, 3])
    rig.work()
    rig.give(rows(4))
    rig.work()
    assert rig.now < rig.worker.wake_at <= rig.now + 0.0011
    rig.give_each([5, 6])
    rig.work()
    assert rig.batches == [[1, 2, 3], [4, 5, 6]]


def test_a_job_that_waited_unread_during_a_batch_is_not_taken_for_one_of_its_callers():
    rig = WorkerRig(cost=lambda rows: 0.01, samples=WARM)
    rig.give_each([1, 2])
    rig.work()
    ended, rig.now = rig.now, rig.now - 0.005
    rig.give_each([3, 4])
    rig.work(at=ended)
    rig.give_each([5, 6])
    rig.work()
    assert rig.batches == [[1, 2], [3, 4, 5, 6]]


def test_a_stopping_worker_does_not_wait():
    rig = WorkerRig(max_batch=8, max_wait_ms=1000)
    rig.give(rows(1))
    assert rig.worker.next_batch(0) is None
    assert rig.worker.next_batch(0, hurry=True).rows == 1


def test_another_shape_does_not_close_a_batch():
    rig = WorkerRig(max_batch=3, max_wait_ms=1000)
    for value, width in enumerate([2, 5, 2, 5, 2]):
        rig.give(rows(value, width=width))
    rig.work()
    assert rig.batches == [[0, 2, 4]]


def test_rows_go_by_priority_and_then_by_deadline():
    rig = WorkerRig(max_batch=1)
    rig.give(rows(1), ttl_ms=900)
    rig.give(rows(2), ttl_ms=100)
    rig.give(rows(3), priority=1)
    rig.give(rows(4), ttl_ms=50, priority=-1)
    rig.work()
    assert rig.batches == [[3], [2], [1], [4]]


@pytest.mark.parametrize(
    ("strategy", "waiting", "size"),
    [
        *[("upper", 1, 2), ("upper", 3, 4), ("upper", 4, 4), ("upper", 5, 8), ("upper", 9, 8)],
        *[("lower", 1, 2), ("lower", 3, 2), ("lower", 4, 4), ("lower", 7, 4), ("lower", 9, 8)],
        *[("nearest", 1, 2), ("nearest", 3, 4), ("nearest", 5, 4), ("nearest", 6, 8), ("nearest", 7, 8)],
    ],
)
def test_the_strategy_picks_a_size_and_the_last_row_fills_it(strategy, waiting, size):
    rig = WorkerRig(batch_sizes=[2, 4, 8], batch_strategy=strategy)
    values = list(range(1, waiting + 1))
    jobs = rig.give_each(values)
    rig.work()
    assert rig.batches[0] == (values + values[-1:] * size)[:size]
    assert set(rig.sizes) <= {2, 4, 8}
    assert rig.results == {job: answered(rows(value)) for job, value in zip(jobs, values, strict=True)}


def test_leftovers_keep_their_own_waiting_time():
    rig = WorkerRig(batch_sizes=[2, 4], batch_strategy="lower", max_wait_ms=10)
    rig.give_each([1, 2])
    rig.work(at=0.004)
    rig.give(rows(3))
    rig.work(at=0.01)
    assert (rig.batches, rig.worker.wake_at) == ([[1, 2]], 0.014)
    rig.work(at=just_before(0.014))
    assert len(rig.batches) == 1
    rig.work(at=0.014)
    assert rig.batches[1] == [3, 3]


def test_warming_up_stops_at_a_size_whose_outputs_are_large():
    rig = WorkerRig(lambda feed: [np.zeros((len(feed["x"]), 1 << 20), np.float32)], samples=WARM)
    assert set(rig.warm_up_sizes) == {1, 4}


def test_every_configured_size_is_warmed_however_slow():
    assert set(WorkerRig(cost=lambda rows: 0.3, samples=WARM, batch_sizes=[1, 3, 8]).warm_up_sizes) == {
        1,
        3,
        8,
    }


def test_a_batch_shrinks_to_meet_its_earliest_deadline():
    rig = WorkerRig(cost=lambda rows: 0.001 * rows, samples=WARM, max_batch=16, max_wait_ms=1)
    deadline = rig.now + 0.006
    rig.give_each(range(1, 16))
    urgent = rig.give(rows(99), ttl_ms=6)
    rig.run(rig.worker.next_batch(rig.now))
    assert rig.results[urgent] == answered(rows(99))
    assert rig.now <= deadline
    assert rig.sizes[0] >= 4


@pytest.mark.parametrize(("ttl_ms", "idle_s"), [(5, 0), (100, 0.1)], ids=["too slow", "expired"])
def test_a_hopeless_request_never_runs(ttl_ms, idle_s):
    rig = WorkerRig(cost=lambda rows: 0.02, samples=WARM)
    hopeless, other = rig.give(rows(1), ttl_ms=ttl_ms), rig.give(rows(2))
    rig.work(at=rig.now + idle_s)
    assert rig.batches == [[2]]
    assert rig.results == {hopeless: {0: "deadline_exceeded"}, other: answered(rows(2))}


def test_at_twice_capacity_requests_of_many_batches_are_finished_and_not_only_begun():
    """A request is 0.1 s of work. One comes every 0.05 s, and is due in 0.5 s."""
    rig = WorkerRig(cost=lambda rows: 0.005 * rows, samples=WARM, max_batch=4)
    start, sent, package = rig.now, 0, rows(*range(20))
    while rig.now < start + 5:
        while (due := start + sent * 0.05) <= rig.now:
            rig.give(package, ttl_ms=500 - (rig.now - due) * 1000)
            sent += 1
        if batch := rig.worker.next_batch(rig.now):
            rig.worker.begin(batch, rig.now)
            rig.run(batch)
        else:
            rig.now = due
    assert list(rig.results.values()).count(answered(package)) >= 45


def test_a_large_request_is_not_ruled_out_by_the_cost_of_small_batches():
    rig = WorkerRig(cost=lambda rows: 0.04, samples=WARM, max_batch=64)
    job = rig.give(package := rows(*range(200)), ttl_ms=1000)
    rig.work()
    rig.work(at=rig.now + 0.01)
    assert rig.results[job] == answered(package)


def test_a_cost_that_rules_everything_out_is_tried_again_later():
    rig = WorkerRig(cost=lambda rows: 0.2, samples=WARM)
    rig.cost = lambda rows: 0.001
    for _ in range(100):
        job = rig.give(rows(1), ttl_ms=50)
        rig.work()
        rig.now += 0.1
    assert rig.results[1] == {0: "deadline_exceeded"}
    assert rig.results[job] == answered(rows(1))


def test_a_recalled_job_is_answered_without_running():
    rig = WorkerRig()
    recalled, kept = rig.give_each([1, 2])
    rig.worker.on_recall(rig.broker, Recall([recalled]))
    rig.work()
    assert rig.batches == [[2]]
    assert rig.results == {recalled: {0: "dropped"}, kept: answered(rows(2))}


def test_a_final_retry_is_announced_runs_alone_and_is_answered_before_all_else():
    rig = WorkerRig()
    rig.give_each([1, 2])
    suspect = rig.give(rows(3), final_retry=True)
    assert rig.worker.next_batch(rig.now) is None
    assert rig.broker.starting_retry == suspect
    rig.work(at=rig.worker.wake_at)
    assert (rig.batches, rig.results) == ([[3]], {suspect: answered(rows(3))})
    rig.work(at=rig.worker.wake_at)
    assert rig.batches == [[3], [1, 2]]


def test_losing_one_broker_drops_its_jobs_and_no_others():
    rig = WorkerRig()
    kept, rig.broker = rig.broker, rig.worker.add_broker()
    rig.give_each([1, 2])
    rig.worker.remove_broker(rig.broker)
    rig.broker = kept
    job = rig.give(rows(3))
    rig.work()
    assert (rig.batches, rig.results) == ([[3]], {job: answered(rows(3))})


class TestTakingTheNextBatchDuringAnExecution:
    @pytest.fixture
    def rig(self):
        return WorkerRig(cost=lambda rows: 0.01, samples=WARM, batch_sizes=[4])

    def test_only_a_full_batch_is_taken(self, rig):
        rig.give_each([1, 2, 3])
        assert rig.worker.take_ahead(rig.replica, rig.now) is None
        rig.give_each([4, 5])
        rig.run(rig.worker.take_ahead(rig.replica, rig.now))
        rig.work(at=rig.now + 1)
        assert rig.batches == [[1, 2, 3, 4], [5, 5, 5, 5]]

    def test_not_with_a_deadline_close(self, rig):
        rig.give_each([1, 2, 3, 4], ttl_ms=20)
        assert rig.worker.take_ahead(rig.replica, rig.now) is None

    def test_not_while_another_shape_waits(self, rig):
        rig.give_each([1, 2, 3, 4])
        rig.give(rows(5, width=3))
        assert rig.worker.take_ahead(rig.replica, rig.now) is None
