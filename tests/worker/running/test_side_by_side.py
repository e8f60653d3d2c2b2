"""Several models in one worker: which run at once, and what an execution that hangs takes with it."""

import pytest

from inferlane_schemas.arrays.tensors import pack
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.worker import Job, Jobs, Stuck
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.worker import Worker
from tests.support.fake_models import SINGLY, fake_model
from tests.support.worker_rig import rows

COSTS_S = {"slow": 1.0, "also slow": 0.8, "quick": 0.001}
SPEC, PART = pack("x", rows(1))


class Rig:
    def __init__(self):
        self.worker = Worker("w", 1, "cpu", 1)
        for name, cost_s in COSTS_S.items():
            replica = ModelReplica(fake_model(name=name, verdict=SINGLY, run_timeout_s=5))
            replica.layout((SPEC,)).batch_class.cost.observe(1, cost_s)
            self.worker.serve(replica)
        self.broker = self.worker.add_broker()
        self.said()

    def give(self, number, model, now=0.0):
        self.worker.on_jobs(self.broker, Jobs([Job(number, model, 1, (SPEC,))]), [PART], now)

    def begin(self, now):
        if batch := self.worker.next_batch(now):
            self.worker.begin(batch, now)
        return batch and batch.pieces[0].job

    def finish(self, batch, now):
        self.worker.finish(batch, run(assemble(batch, float), float), now)

    def said(self):
        return [codec.from_worker().decode(parts)[0] for parts in self.worker.outgoing(self.broker)]


@pytest.fixture
def rig():
    return Rig()


def test_a_quick_model_runs_beside_a_slow_one_and_slow_ones_take_turns(rig):
    for number, model in enumerate(["slow", "slow", "also slow", "quick"]):
        rig.give(number, model, now=number / 1000)
    assert [rig.begin(0.01), rig.begin(0.01), rig.begin(0.01)] == [0, 3, None]
    rig.finish(rig.worker.executions["quick"].batch, 0.02)
    assert rig.begin(0.9) is None
    rig.finish(rig.worker.executions["slow"].batch, 1.0)
    assert rig.begin(1.0) == 1


def test_even_a_slow_model_passes_an_execution_that_is_long_overdue(rig):
    rig.give(0, "quick"), rig.give(1, "slow", now=0.001)
    assert [rig.begin(0.001), rig.begin(0.002)] == [0, None]
    assert rig.worker.wake_at < 1 and rig.begin(2.5) == 1


def test_an_execution_that_hangs_gives_up_its_own_model_alone(rig):
    rig.give(0, "quick"), rig.begin(0.0), rig.give(1, "quick"), rig.give(2, "slow")
    hung = rig.worker.executions["quick"].batch
    assert rig.worker.watch_executions(1.0) == []
    (answers,) = rig.said()
    assert (answers.stalled, [(a.id, a.returned) for a in answers.answers]) == (("quick",), [(1, True)])

    assert rig.worker.watch_executions(5.1) == [hung.replica]
    _, stuck, registration = rig.said()
    assert [offer.info.name for offer in registration.offers] == ["slow", "also slow"]
    assert stuck == Stuck([0], [0])
    rig.finish(hung, 6.0), rig.give(3, "quick", 6.0)
    assert [(a.id, a.returned) for a in rig.said()[0].answers] == [(3, True)]
    assert rig.begin(6.0) == 2
