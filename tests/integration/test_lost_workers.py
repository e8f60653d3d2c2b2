"""Workers that die, hang, break or leave."""

import os
import signal
from concurrent.futures import wait

import numpy as np

from tests.support import models
from tests.support.models import affine, assert_answers, assert_outputs, configure
from tests.support.rig import request, requests, run_affine
from tests.support.rigged_command import BREAK, CRASH, FAIL, SLEEP
from tests.support.service import broker, codes, fails, frozen, is_running, serve, until, worker


def send_all(client, inputs):
    with client.stream("puppet") as stream:
        for x in inputs:
            stream.send(x)
    return stream


def test_a_killed_worker_s_requests_go_to_another_without_waiting_for_silence(rig):
    with rig.serve(workers=2, worker_timeout_s=600) as service, service.client() as client:
        with rig.blocker() as held:
            inputs = [*requests(20), held, *requests(20)]
            stream = send_all(client, inputs)
            os.kill(victim := rig.runner_of(held), signal.SIGKILL)
            assert rig.runner_of(held, attempt=1) != victim
        assert_answers(stream.results(), run_affine, inputs)
        assert service.metric("inferlane_requests_total") == len(inputs)
        assert service.metric("inferlane_redeliveries_total") >= 1
        until(lambda: len(pids := service.worker_pids()) == 2 and victim not in pids)


def test_the_counts_add_up_across_the_loss_of_the_only_worker(rig):
    def assert_balanced(pending):
        until(lambda: service.metric("inferlane_pending_requests") == pending)
        ended = service.metric("inferlane_requests_total")
        assert service.metric("inferlane_received_requests_total") == ended + pending

    config = configure(rig.folder, {"puppet": affine()}, broker={"unavailable_after_s": 100})
    with broker(config) as service, service.client() as client, rig.blocker() as held:
        with worker(service, config, command=rig.command) as first:
            stream = client.stream("puppet")
            for x in [*[np.zeros(3)] * 5, held]:
                stream.send(x)
            rig.runner_of(held)
            for x in [*requests(69), *[request(FAIL)] * 10]:
                stream.send(x)
            for _ in range(5):
                stream.skip(error="decode failed")
            for x in requests(10):
                stream.send(x, deadline_ms=20)
            stream.end()
            until(lambda: client.status()["received"] == 100)
            assert_balanced(pending=80)
            first.stop(signal.SIGKILL)
        until(lambda: service.get("/readyz")[0] == 503)
        assert service.metric("inferlane_workers", model="puppet") == 0
        assert_balanced(pending=80)
        rig.release(held)
        with worker(service, config, command=rig.command):
            fates = {"invalid_input": 5, "ok": 70, "model_failed": 10, "upstream": 5, "deadline_exceeded": 10}
            assert codes(stream.results()) == [fate for fate, count in fates.items() for _ in range(count)]
            assert service.get("/readyz")[0] == 200
        assert_balanced(pending=0)
        assert {fate: service.metric("inferlane_requests_total", outcome=fate) for fate in fates} == fates


def test_a_request_that_kills_workers_is_lost_alone(rig):
    inputs = [*requests(3), request(CRASH), *requests(4)]
    with rig.serve(unavailable_after_s=100) as service, service.client() as client:
        results = list(send_all(client, inputs).results())
        assert codes(results) == ["ok"] * 3 + ["worker_lost"] + ["ok"] * 4
        assert "do not send it again" in results[3].error.message
        for result, x in zip(results, inputs, strict=True):
            assert result.error or np.array_equal(result.outputs["y"], run_affine({"x": x})["y"])
        assert_answers(client.map("puppet", inputs[:3]), run_affine, inputs[:3])
        # Three if it ran alone on its first or second try.
        assert service.log.count("starting another") == len(rig.executions_of(inputs[3])) in (3, 4)


def test_a_frozen_worker_is_replaced(rig):
    with rig.serve(worker_timeout_s=1, unavailable_after_s=100) as service, service.client() as client:
        (pid,) = service.worker_pids()
        with frozen(pid):
            inputs = requests(10)
            assert_answers(client.map("puppet", inputs), run_affine, inputs)
            assert not is_running(pid)
        assert "silent" in service.log


def test_a_worker_that_wakes_up_late_adds_no_second_outcome(rig):
    config = configure(rig.folder, {"puppet": affine()}, broker={"worker_timeout_s": 1})
    with (
        broker(config) as service,
        service.client() as client,
        worker(service, config, command=rig.command),
        worker(service, config, command=rig.command),
        rig.blocker() as held,
    ):
        until(lambda: len(service.worker_pids()) == 2, 90)
        inputs = [held, *requests(5)]
        subscription = client.subscribe("door")
        stream = client.stream("puppet", "door")
        stream.send(held)
        with frozen(sleeper := rig.runner_of(held)):
            rig.release(held)
            assert next(stream.results()).error is None
        until(lambda: sleeper in service.worker_pids())
        with stream:
            for x in inputs[1:]:
                stream.send(x)
        assert_answers(subscription, run_affine, inputs)
        assert service.metric("inferlane_requests_total") == len(inputs)


def test_a_worker_whose_every_run_fails_is_replaced_and_no_request_is_blamed(rig):
    with rig.serve(unavailable_after_s=100) as service, service.client() as client:
        (pid,) = service.worker_pids()
        inputs = [*requests(9), request(BREAK, pid), *requests(10)]
        assert_answers(client.map("puppet", inputs, max_pending=1), run_affine, inputs)
        assert not is_running(pid)
        assert "now fails on an input that it took before" in service.log


def test_a_long_healthy_run_is_not_taken_for_death(rig):
    with rig.serve(worker_timeout_s=1.5) as service, service.client() as client:
        x = request(SLEEP, 2.5)
        assert_outputs(client.infer("puppet", x), run_affine({"x": x}))
        assert len(rig.executions_of(x)) == 1
        assert "lost" not in service.log


def test_a_run_past_its_time_limit_gets_the_process_replaced(tmp_path):
    served = {"counting": (models.counting(), {"run_timeout_s": 0.3})}
    config = configure(tmp_path, served, broker={"unavailable_after_s": 100})
    with serve(config) as service, service.client() as client:
        (pid,) = service.worker_pids()
        endless = client.submit("counting", np.int64(2**62))
        service.expect("its run_timeout_s")
        assert endless.cancel()
        assert client.infer("counting", np.int64(5))["y"] == 5
        assert not is_running(pid)


def test_a_terminated_worker_finishes_what_it_holds_and_later_requests_end_as_unavailable(rig):
    config = configure(rig.folder, {"puppet": affine()}, broker={"unavailable_after_s": 0.3})
    with broker(config) as service, service.client() as client:
        with worker(service, config, command=rig.command) as process:
            client.wait_ready("puppet", 90)
            with rig.blocker() as held:
                future = client.submit("puppet", held)
                rig.runner_of(held)
                process.popen.terminate()
                until(lambda: not service.worker_pids())
                assert not wait([future], 0).done
            assert_outputs(future.result(30), run_affine({"x": held}))
            assert process.wait() == 0
        assert service.metric("inferlane_redeliveries_total") == 0
        with fails("unavailable", 'no worker has served model "puppet".*start one'):
            client.infer("puppet", request())
