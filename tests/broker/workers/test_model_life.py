"""Models that come, change their signature, and go."""

from pathlib import Path

from msgspec.structs import replace

from inferlane_broker.scheduling.catalog import InService
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.wire.common import Failure, Goodbye
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.worker import Standby
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, kill, offer

WIDE = (Port("x", "int64", ("N", 8)),)


def configure(rig, *names):
    rig.broker.configure(Config({name: ModelConfig(Path(name)) for name in names}), rig.now)
    rig.step()


def names(rig):
    return [model.name for model in rig.status().models]


def test_another_signature_stands_by_until_the_last_worker_with_the_old_one_has_left(rig):
    client, old, new = FakeClient(rig), FakeWorker(rig, rows=1), FakeWorker(rig, inputs=WIDE)
    client.send(1), client.send(2)
    assert (old.tags, new.tags) == ([1], [])
    assert "inputs or outputs differ" in new.heard(Standby)[0].reasons["m"]
    assert [(list(w.providers), list(w.standby)) for w in rig.status().workers] == [(["m"], []), ([], ["m"])]
    old.say(Goodbye())
    assert new.answer() + old.answer() == [2, 1]
    assert client.endings == [(0, None), (1, None)]
    assert rig.status().models[0].info.inputs == WIDE and rig.broker.ready


def test_the_names_of_free_axes_are_no_part_of_a_signature(rig):
    FakeWorker(rig, inputs=WIDE), FakeWorker(rig, inputs=(Port("x", "int64", ("batch", 8)),))
    assert rig.status().models[0].workers == 2


def test_a_job_that_meets_a_new_signature_on_its_way_runs_again(rig):
    client, changing = FakeClient(rig), FakeWorker(rig)
    client.send(1), client.send(2)
    steady = FakeWorker(rig)
    changing.offer(offer(inputs=WIDE, version="v2"))
    changing.answer(version="v1")
    changing.answer(error=Failure("invalid_input", "expected 8 columns"))
    assert steady.answer_all() == [2]
    assert client.endings == [(0, None), (1, None)]


def test_a_worker_s_offers_replace_its_earlier_ones(rig):
    client, worker = FakeClient(rig), FakeWorker(rig)
    worker.offer(offer("other"))
    client.send(1)
    assert worker.tags == [] and list(rig.status().workers[0].providers) == ["other"]
    worker.offer(offer("m"))
    assert worker.answer() == [1]


def test_an_extra_model_never_costs_readiness_and_goes_after_its_last_worker_has_left(rig):
    FakeWorker(rig)
    leaving, crashing = FakeWorker(rig, model="left"), FakeWorker(rig, model="crashed")
    leaving.say(Goodbye()), kill(crashing)
    waiting = FakeClient(rig, "left")
    waiting.send(1, ttl_ms=60_000)
    assert rig.broker.ready and names(rig) == ["crashed", "left", "m"]
    rig.advance_to(11)
    assert rig.broker.ready and names(rig) == ["crashed", "m"]
    assert waiting.endings == [(0, "unknown_model")]


def test_a_removed_model_finishes_what_workers_hold_and_refuses_the_rest():
    rig = BrokerRig(models=("m", "kept"))
    client, worker = FakeClient(rig, served_before=True), FakeWorker(rig, rows=1)
    client.send(1), client.send(2)
    configure(rig, "kept")
    worker.offer(offer("kept"))
    rig.advance_to(1)
    worker.answer()
    rig.advance_to(1.2)
    client.send(3)
    assert client.endings == [(0, None), (1, "unknown_model"), (2, "unknown_model")]
    assert "has been removed" in client.outcomes[-1].error.message
    assert names(rig) == ["kept"] and rig.broker.ready
    configure(rig, "m")
    worker.offer(offer("m"))
    client.send(4)
    assert worker.answer() == [4]


def test_models_that_have_gone_leave_a_bounded_trace(rig):
    worker = FakeWorker(rig)
    for number in range(200):
        configure(rig, name := f"model-{number}")
        worker.offer(offer(name))
        client = FakeClient(rig, name)
        client.send(number), worker.answer(), client.say(Goodbye()), client.vanish()
        rig.advance_to(rig.now + 0.6)
    rig.broker.validate()
    assert (
        list(rig.broker.catalog.entries)
        == list(rig.broker.dispatcher.workers[worker.peer].replicas)
        == [name]
    )
    assert len(rig.broker.catalog.stats) < 40


def test_requests_wait_for_as_long_as_a_worker_is_on_its_way(rig):
    client = FakeClient(rig)
    rig.broker.expect({"m"})
    client.send(1)
    rig.advance_to(100)
    assert client.endings == [] and rig.status().models[0].loading
    rig.broker.expect(())
    rig.advance_to(110.2)
    assert client.endings == [(0, "unavailable")]


def test_under_serve_a_new_version_gets_requests_only_once_it_is_put_in_service(rig):
    def switch(generation):
        rig.broker.switch(
            Config({"m": ModelConfig(Path("m"))}), {"m": InService(generation, offer().info)}, rig.now
        )
        rig.step()

    def serving():
        return [list(worker.providers) for worker in rig.status().workers]

    switch(1)
    for generation in (1, 2):
        FakeWorker(rig).offer(replace(offer(), generation=generation))
    assert serving() == [["m"], []]
    switch(2)
    assert serving() == [["m"], ["m"]]
