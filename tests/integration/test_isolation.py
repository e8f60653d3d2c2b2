"""One failure stays one failure, through real processes."""

import os
import resource
import shutil
import signal
import socket
import time
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.models import affine, assert_answers, assert_outputs, configure, counting
from tests.support.pipeline_rig import pipeline, step
from tests.support.rig import request, requests, run_affine
from tests.support.service import codes, fails, is_running, serve, until


def pid_of(service, name):
    return next(worker["pid"] for worker in service.status()["workers"] if name in worker["providers"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("isolation")


@pytest.fixture(scope="module")
def functions(folder):
    pipelines = {
        "gil": pipeline({"n": step("hold_gil", run_timeout_s=3)}),
        "odd": pipeline({"n": step("misbehave")}),
        "checked": pipeline({"n": step("positive")}),
    }
    settings = {"worker_timeout_s": 1.5, "unavailable_after_s": 0.1}
    with serve(configure(folder, {"affine": affine()}, pipelines=pipelines, broker=settings)) as service:
        yield service


def test_a_function_that_holds_the_gil_is_not_taken_for_dead_and_holds_up_nothing_else(functions):
    with functions.client() as client:
        pid, future = pid_of(functions, "gil/n"), client.submit("gil", np.array(2.5))
        until(functions.held)
        assert_outputs(client.infer("affine", x := request()), run_affine({"x": x}))
        assert client.infer("checked", np.array(1))["y"] == 1
        assert not future.done()
        assert future.result(30)["y"] == pid
    assert "lost" not in functions.log


def test_a_call_that_never_gives_the_gil_back_ends_its_process_and_the_next_request_waits(functions):
    with functions.client() as client:
        pid, future = pid_of(functions, "gil/n"), client.submit("gil", np.array(1000))
        until(functions.held)
        assert future.cancel()
        assert client.infer("gil", np.array(0))["y"] != pid
    assert "in hold_gil" in functions.log


def test_a_function_s_exceptions_are_logged_with_a_traceback_but_not_without_end(functions):
    with functions.client() as client:
        assert codes(client.map("checked", [np.array(-1)] * 50)) == ["model_failed"] * 50
    assert functions.log.count('raise ValueError("below zero")') == 10


def test_a_function_may_fork_and_raise_anything(functions):
    with functions.client() as client:
        pid = pid_of(functions, "odd/n")
        assert [client.infer("odd", np.array(case))["y"] for case in (0, 1)] == [0, 7]
        with fails("model_failed", "KeyboardInterrupt"):
            client.infer("odd", np.array(2))
        assert pid_of(functions, "odd/n") == pid


def test_a_worker_stuck_inside_the_runtime_leaves_once_it_is_replaced(tmp_path):
    served = {"counting": (counting(), {"run_timeout_s": 0.3}), "affine": affine()}
    with serve(configure(tmp_path, served)) as service, service.client() as client:
        (pid,), endless = service.worker_pids(), client.submit("counting", np.int64(2**62))
        service.expect("its run_timeout_s")
        assert endless.cancel()
        until(lambda: not is_running(pid))
        assert client.infer("counting", np.int64(5))["y"] == 5


def test_a_model_answers_while_another_s_run_goes_on_and_after_that_has_timed_out(rig):
    models = {"puppet": (affine(), {"run_timeout_s": 2}), "quick": affine()}
    with rig.serve(models) as service, service.client() as client, rig.blocker() as held:
        submitted, stuck = time.monotonic(), client.submit("puppet", held)
        pid = rig.runner_of(held)
        assert_answers(client.map("quick", inputs := requests(20)), run_affine, inputs)
        assert not stuck.done() and stuck.cancel()
        while is_running(pid):
            assert_outputs(client.infer("quick", x := request()), run_affine({"x": x}))
            # The pauses end before the timeout, so that requests are under way while the worker is replaced.
            if time.monotonic() < submitted + 1.8:
                time.sleep(0.02)
        assert_outputs(client.infer("puppet", x), run_affine({"x": x}))
        assert service.metric("inferlane_redeliveries_total") == 0


def test_a_clean_stop_lets_a_function_finish_its_files_and_leaves_none_of_its_processes(tmp_path):
    config = configure(
        tmp_path, pipelines={"p": pipeline({"n": step("Untidy", options={"folder": tmp_path})})}
    )
    buffered = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with serve(config, env=buffered) as service:
        with service.client() as client:
            (child,) = {int(client.infer("p", np.array(number))["y"]) for number in range(3)}
        assert service.stop() == 0
        assert "saw 0\nsaw 1\nsaw 2\n" in service.log
    assert (tmp_path / "lines").read_text() == "0\n1\n2\n" and (tmp_path / "closed").exists()
    until(lambda: not is_running(child))


def test_a_replacement_starts_after_the_temporary_folder_is_cleaned_and_the_files_are_broken(
    tmp_path, sockets
):
    (tmp_path / "steps.py").write_text("def f(x):\n    return {'y': x}\n")
    nodes = {"f": {"function": "steps:f", "outputs": ["y"]}, "m": {"model": "affine", "inputs": ["f"]}}
    config = configure(tmp_path, {"affine": affine()}, pipelines={"p": pipeline(nodes, folder=tmp_path)})
    temporary = sockets.removeprefix("ipc://")
    with serve(config, env=os.environ | {"TMPDIR": temporary}) as service, service.client() as client:
        until(lambda: any("affine.onnx" in files for *_, files in os.walk(temporary)))
        for name in ("affine.onnx", "steps.py"):
            (tmp_path / name).write_text("broken (")
        for name in os.listdir(temporary):  # noqa: PTH208
            shutil.rmtree(f"{temporary}/{name}")
        for pid in service.worker_pids():
            os.kill(pid, signal.SIGKILL)
        assert_outputs(client.infer("p", x := request()), run_affine({"x": x}))
        assert service.stop() == 0
    assert os.listdir(temporary) == []  # noqa: PTH208


def test_clients_cannot_take_the_descriptors_that_a_replacement_needs(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    with (
        serve(configure(tmp_path, {"affine": affine()}), preexec_fn=limit) as service,
        service.client() as client,
        ExitStack() as idle,
    ):
        (worker,) = client.status()["workers"]
        for _ in range(250):
            idle.enter_context(socket.create_connection(("127.0.0.1", service.endpoint.rpartition(":")[2])))
        service.expect("lack of file descriptors")
        os.kill(worker["pid"], signal.SIGKILL)
        assert_outputs(client.submit("affine", x := request()).result(60), run_affine({"x": x}))
        assert service.get("/healthz")[0] == 200


def test_a_worker_that_cannot_start_again_is_retried_ever_later_until_it_can(tmp_path):
    (tmp_path / "needed").touch()
    (tmp_path / "steps.py").write_text(
        f"open({str(tmp_path / 'needed')!r}).close()\nf = lambda x: {{'y': x}}\n"
    )
    pipelines = {"p": pipeline({"f": {"function": "steps:f", "outputs": ["y"]}}, folder=tmp_path)}
    config = configure(tmp_path, pipelines=pipelines, broker={"unavailable_after_s": 0.1})
    with serve(config) as service, service.client() as client:
        (tmp_path / "needed").unlink()
        os.kill(*service.worker_pids(), signal.SIGKILL)
        found = service.expect(r"another in (\S+) s\n(?s:.*)FileNotFoundError.*another in (\S+) s")
        assert float(found[1]) < float(found[2])
        until(lambda: service.get("/readyz")[0] == 503)
        assert service.metric("inferlane_worker_restarts_total") >= 2 and service.log.count("joined") == 1
        with fails("unavailable"):
            client.infer("p", np.array(1))
        (tmp_path / "needed").touch()
        assert client.infer("p", np.array(1), deadline_ms=90_000)["y"] == 1
        assert service.get("/readyz")[0] == 200
