"""On a device that plans again at each change of shape, batches keep to a few sizes and seldom change."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.replicas.cost import CostModel
from inferlane_worker.replicas.replica import BatchClass
from inferlane_worker.replicas.steady_size import SteadySize
from tests.support import worker_rig
from tests.support.fake_models import fake_model
from tests.support.gpus import Gpus
from tests.support.graphs import image_model, load, mlp
from tests.support.worker_rig import WARM, WorkerRig, answered, rows


def rig_for(monkeypatch, replans=True, plan_s=0.012, row_s=0.0002, samples=WARM, **config):
    """An execution takes 4 ms and a little for each row, and 12 ms more after a change of size."""
    last = []

    def cost(size):
        changed, last[:] = last != [size], [size]
        return 0.004 + size * row_s + plan_s * changed

    monkeypatch.setattr(
        worker_rig, "fake_model", lambda *a, **k: replace(fake_model(*a, **k), replans=replans)
    )
    return WorkerRig(cost=cost, samples=samples, **config)


def mean_latency(rig, rate, count=1500):
    draw, due, sent, total = random.Random(0), rig.now, {}, 0.0
    for value in range(count):
        due += draw.expovariate(rate)
        while rig.now < due and (batch := rig.worker.next_batch(rig.now, hurry=True)):
            rig.run(batch)
            total += sum(rig.now - sent[piece.job] for piece in batch.pieces)
        rig.now = max(rig.now, due)
        sent[rig.give(rows(value))] = due
    while batch := rig.worker.next_batch(rig.now, hurry=True):
        rig.run(batch)
        total += sum(rig.now - sent[piece.job] for piece in batch.pieces)
    assert rig.results == {job: answered(rows(value)) for value, job in enumerate(sent)}
    return total / count


def changes(rig):
    return sum(a != b for a, b in pairwise(rig.sizes)) / len(rig.sizes)


@pytest.mark.parametrize("rate", [150, 600, 2000])
def test_random_arrivals_seldom_change_the_size_and_are_answered_sooner(monkeypatch, rate):
    steady, free = rig_for(monkeypatch), rig_for(monkeypatch, replans=False)
    assert mean_latency(steady, rate) < 0.8 * mean_latency(free, rate)
    assert set(steady.sizes) <= set(steady.warm_up_sizes) == {1, 4, 16, 64}
    assert changes(steady) < 0.1 and changes(free) > 0.3


@pytest.mark.parametrize("rate", [400, 1200])
def test_sizes_that_were_not_warmed_do_not_learn_the_plan_as_their_cost(monkeypatch, rate):
    warmed, cold = rig_for(monkeypatch), rig_for(monkeypatch, samples=())
    assert mean_latency(cold, rate) < 1.25 * mean_latency(warmed, rate)


def test_a_model_knows_when_its_chain_has_changed_the_plan():
    model, (own, chained) = SteadySize(), (BatchClass(True, CostModel()) for _ in range(2))
    own.cost.observe(4, 0.01)
    model.observe(own, 4, 0.03)
    assert model.observe(own, 4, 0.01) == 0.01
    chain = SteadySize([model])
    chain.observe(chained, 16, 0.05)
    assert model.observe(own, 4, 0.03) is None and chain.change_s == pytest.approx(0.02)


def test_after_a_burst_lone_requests_return_to_the_smallest_size(monkeypatch):
    rig = rig_for(monkeypatch)
    for count in (200, *[1] * 20):
        rig.give_each(range(count))
        while batch := rig.worker.next_batch(rig.now, hurry=True):
            rig.run(batch)
    assert (rig.sizes[0], rig.sizes[-1]) == (64, 1)


def test_sizes_end_at_max_batch_or_where_executions_grow_slow(monkeypatch):
    assert rig_for(monkeypatch, max_batch=24).replica.sizes == [1, 4, 16, 24]
    rig = rig_for(monkeypatch, row_s=0.02)
    job = rig.give(package := rows(*range(50)))
    while batch := rig.worker.next_batch(rig.now, hurry=True):
        rig.run(batch)
    assert rig.results[job] == answered(package) and max(rig.sizes) <= rig.replica.max_rows == 16


def test_only_convolutions_on_cuda_with_no_sizes_of_their_own_are_kept_steady(monkeypatch, tmp_path):
    Gpus(monkeypatch)

    def sizes(graph, device, **config):
        return ModelReplica(load(graph, tmp_path, device, **config)).sizes

    assert sizes(image_model(), "cuda:0") == [1, 4, 16, 64]
    assert sizes(image_model(), "cuda:0", batch_sizes=[2, 8]) == [2, 8]
    assert sizes(image_model(), "cpu") == sizes(mlp(), "cuda:0") == []
