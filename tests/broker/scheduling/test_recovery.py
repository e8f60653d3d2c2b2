"""Retries after a worker dies or hangs, and how a live worker is told from a dead one."""

from inferlane_schemas.wire import codec
from inferlane_schemas.wire.common import Goodbye, Reset
from inferlane_schemas.wire.worker import Pulse as WirePulse
from inferlane_schemas.wire.worker import Register
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, kill, offer


def test_a_dead_worker_s_requests_run_in_batches_on_all_other_workers(rig):
    client, victim = FakeClient(rig), FakeWorker(rig, rows=512, batch=512)
    client.send(*range(512))
    others = [FakeWorker(rig, rows=256, batch=128, batch_s=0.01) for _ in range(3)]
    kill(victim)
    assert all(len(worker.tags) >= 128 for worker in others)
    assert sorted(tag for worker in others for tag in worker.answer_all()) == list(range(512))
    assert client.endings == [(seq, None) for seq in range(512)]


def test_after_a_second_death_each_runs_alone(rig):
    FakeClient(rig).send(1, 2, 3)
    kill(FakeWorker(rig))
    second = FakeWorker(rig)
    assert second.tags == [1, 2, 3]
    kill(second)
    third = FakeWorker(rig)
    assert [third.answer() if len(third.tags) == 1 else None for _ in range(3)] == [[1], [2], [3]]


def test_one_death_alone_after_two_beside_neighbours_fails_no_request(rig):
    client = FakeClient(rig)
    client.send(1, 2)
    for _ in range(3):
        kill(FakeWorker(rig))
    FakeWorker(rig).answer_all()
    assert client.endings == [(0, None), (1, None)]


def test_a_hang_blames_only_its_execution_and_its_retries_hold_up_no_other_model():
    rig = BrokerRig(models=("m", "other"))
    client, bystander = FakeClient(rig), FakeClient(rig, "other")
    client.send(666), client.send(2)
    for attempt in range(3):
        worker = FakeWorker(rig, batch=1)
        worker.offer(offer("m", batch=1), offer("other"))
        bystander.send(100 + attempt)
        while 666 not in worker.tags:
            worker.answer()
        assert worker.answer(worker.tags.index(100 + attempt)) == [100 + attempt]
        worker.offer(offer("other"))
        worker.hang(666)
        worker.say(Goodbye())
        rig.broker.validate()
    FakeWorker(rig).answer_all()
    assert client.endings == [(0, "worker_lost"), (1, None)]
    assert bystander.endings == [(seq, None) for seq in range(3)]


def test_one_model_s_suspects_let_the_worker_s_other_models_take_turns():
    rig = BrokerRig(models=("m", "other"))
    FakeClient(rig).send(*range(8))
    for _ in range(2):
        kill(FakeWorker(rig))
    worker = FakeWorker(rig)
    worker.offer(offer("m"), offer("other"))
    FakeClient(rig, "other").send(99)
    assert worker.answer_all() == [0, 99, *range(1, 8)]


class Pulse:
    """A worker's second connection."""

    def __init__(self, worker, pulse_limit_s):
        self.rig, self.peer = worker.rig, worker.rig.new_peer()
        self.rig.broker.on_worker(self.peer, codec.encode(WirePulse("token")), self.rig.now)
        worker.offer(offer(), pulse="token", pulse_limit_s=pulse_limit_s)

    def echo_until(self, when):
        while self.rig.now < when:
            self.rig.advance_to(self.rig.now + 0.1)
            for message, _ in self.rig.mail.pop(self.peer, ()):
                self.rig.broker.on_worker(self.peer, codec.encode(message), self.rig.now)


def test_a_worker_with_only_a_pulse_keeps_its_work_and_gets_no_more(rig):
    client, worker = FakeClient(rig), FakeWorker(rig)
    pulse = Pulse(worker, pulse_limit_s=100)
    client.send(1)
    worker.vanish()
    pulse.echo_until(50)
    client.send(2)
    assert worker.tags == [1] and not worker.heard(Reset)
    assert worker.answer_all() == [1, 2]
    assert client.endings == [(0, None), (1, None)]


def test_a_worker_is_lost_when_its_pulse_stops_or_has_stood_in_for_too_long():
    for echoes_s, lost_at in ((5, 7.5), (30, 22.5)):
        worker = FakeWorker(rig := BrokerRig())
        pulse = Pulse(worker, pulse_limit_s=20)
        worker.vanish()
        pulse.echo_until(min(echoes_s, lost_at - 0.6))
        rig.advance_to(lost_at - 0.6)
        assert not worker.heard(Reset)
        pulse.echo_until(min(echoes_s, lost_at + 0.6))
        rig.advance_to(lost_at + 0.6)
        assert worker.heard(Reset)


def test_a_worker_of_another_dialect_is_refused_by_name(rig):
    worker = FakeClient(rig, model=None)
    worker.handle = rig.broker.on_worker
    worker.say(Register("old", 1, "cpu", 1, [offer()]))
    assert "different releases" in rig.broker.fleet.events[0].detail
    assert rig.status().workers == []


def test_a_slow_model_s_backlog_does_not_make_a_quick_model_s_requests_stale():
    rig = BrokerRig(models=("m", "slow"))
    worker, client = FakeWorker(rig), FakeClient(rig)
    worker.offer(offer("m", rows=1, batch=1, batch_s=0.001), offer("slow", rows=2, batch=1, batch_s=0.4))
    FakeClient(rig, "slow").send(100, 101)
    for tag in range(5):
        client.send(tag, ttl_ms=1000)
    rig.advance_to(0.5)
    for tag in range(5):
        worker.answer(worker.tags.index(tag))
    assert client.endings == [(seq, None) for seq in range(5)]
