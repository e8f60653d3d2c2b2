"""What the worker learns of a model's cost, and the batches that it then chooses."""

import random
from itertools import count

import pytest

from inferlane_worker.replicas.cost import CostModel
from tests.support.worker_rig import WARM, WorkerRig, rows


def measured(*seconds, size=8):
    cost = CostModel()
    for each in seconds:
        cost.observe(size, each)
    return cost


def test_one_outlier_changes_nothing():
    assert measured(*[0.01] * 5, 3.0).expected(8) == pytest.approx(0.01)


def test_a_slow_first_execution_is_forgotten_at_the_second():
    assert measured(3.0, 0.01).expected(8) == pytest.approx(0.01)


@pytest.mark.parametrize(("before", "after"), [(0.01, 0.05), (0.05, 0.01)])
def test_a_lasting_change_shows_within_three_executions(before, after):
    assert measured(*[before] * 20, *[after] * 3).expected(8) == pytest.approx(after)


def test_sizes_between_those_measured_are_interpolated():
    cost = measured(0.01, size=4)
    cost.observe(16, 0.022)
    assert cost.expected(10) == pytest.approx(0.016)


def sizes_under_load(rig):
    rig.feeds.clear()
    rig.give_each(range(512))
    rig.work()
    return rig.sizes


@pytest.mark.parametrize("samples", [WARM, ()], ids=["warmed", "cold"])
def test_a_cost_linear_in_rows_gets_small_batches(samples):
    rig = WorkerRig(cost=lambda rows: 0.005 * rows, samples=samples, max_batch=64)
    assert max(sizes_under_load(rig)) <= 8
    assert rig.replica.credit().batch <= 8


@pytest.mark.parametrize("samples", [WARM, ()], ids=["warmed", "cold"])
def test_a_flat_cost_gets_large_batches(samples):
    rig = WorkerRig(cost=lambda rows: 0.005, samples=samples, max_batch=64)
    assert sizes_under_load(rig).count(64) >= 6
    assert rig.replica.credit().batch == 64


@pytest.mark.parametrize(
    ("samples", "slow_executions"),
    [(WARM, {0, 1, 2}), ((), {1})],
    ids=["a slow spell", "one outlier at a new size"],
)
def test_batches_grow_again_after_slow_executions(samples, slow_executions):
    rig = WorkerRig(cost=lambda rows: 0.005, samples=samples, max_batch=64)
    executions = count()
    rig.cost = lambda rows: 0.1 if next(executions) in slow_executions else 0.005
    for _ in range(20):
        rig.now += 1
        sizes = sizes_under_load(rig)
    assert sizes.count(64) >= 4


def test_a_machine_whose_speed_drifts_does_not_talk_a_slow_model_into_huge_batches():
    chance = random.Random(0)
    slowdowns = [1 + 0.8 * chance.random() for _ in range(1000)]
    rig = WorkerRig(cost=lambda size: 0.04 * size, samples=WARM)
    rig.cost = lambda size: 0.04 * size * slowdowns[int(rig.now)] * chance.lognormvariate(0, 0.15)
    rig.give(*[rows(1)] * 4000)
    rig.work()
    assert sum(size for size in rig.sizes if size > 16) < 400


@pytest.mark.parametrize(("row_s", "size"), [(0.093, 2), (0.05, 4)])
def test_a_longer_batch_is_tried_only_after_a_clear_gain(row_s, size):
    cost = CostModel()
    for seconds in (0.1, 0.1, 0.1):
        cost.observe(1, seconds)
    cost.observe(2, 2 * row_s)
    assert cost.preferred(256, 1.05) == size


def test_timings_from_a_quicker_spell_do_not_keep_batches_small():
    rig = WorkerRig(cost=lambda size: 0.1, samples=WARM)
    rig.cost = lambda size: 0.15
    rig.give(*[rows(1)] * 2000)
    rig.work()
    assert max(rig.sizes) >= 128


def test_with_mixed_shapes_the_broker_is_told_what_a_row_costs_on_average():
    rig = WorkerRig(samples=WARM, max_batch=1)
    for width, seconds in [(2, 0.09), (3, 0.01)] * 40:
        rig.cost = lambda _, seconds=seconds: seconds
        rig.give(rows(1, width=width))
        rig.work()
    assert rig.replica.credit().batch_s == pytest.approx(0.05, rel=0.1)


def test_a_busy_machine_does_not_lead_a_slow_model_to_long_batches():
    sizes = []
    for draw in map(random.Random, range(12)):
        rig = WorkerRig(cost=lambda n, d=draw: sum(d.uniform(0.035, 0.11) for _ in range(n)), samples=WARM)
        sizes += sizes_under_load(rig)
    # The size of the batch that the average row is in.
    assert sum(size * size for size in sizes) / sum(sizes) < 2.5


def timed(cost_of, *sizes):
    cost = CostModel()
    for size in sizes:
        cost.observe(size, cost_of(size))
    return cost


@pytest.mark.parametrize(
    ("fixed_s", "row_s", "size"), [(0.0, 0.002, 32), (0.01, 0.08, 1), (0.1, 0.01, 16), (0.1, 0.001, 32)]
)
def test_live_streams_get_a_long_batch_only_for_a_clear_gain(fixed_s, row_s, size):
    assert timed(lambda rows: fixed_s + row_s * rows, 1, 2, 4, 8, 16, 32).for_live(32) == size


def test_a_slow_spell_does_not_make_live_streams_try_a_long_batch():
    cost = timed(lambda rows: 0.045 * rows, 1, 2)
    for _ in range(5):
        cost.observe(1, 0.11)
    assert cost.for_live(4) == 2


def test_one_quick_execution_does_not_keep_live_batches_small():
    cost, sizes = timed(lambda _: 0.05, 1), []
    for _ in range(60):
        sizes.append(rows := cost.for_live(8))
        cost.observe(rows, 0.11 + 0.001 * rows)
    assert sizes[-20:].count(8) >= 18


def test_live_streams_try_the_next_size_and_now_and_then_the_one_before():
    assert timed(lambda _: 0.1, 1, 3).for_live(8) == 8
    assert timed(lambda _: 0.2, 1, 2, 4, *[8] * 13).for_live(8) == 4
