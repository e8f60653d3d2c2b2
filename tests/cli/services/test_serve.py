"""`serve`, `broker` and `worker`: starting, refusing to start, and stopping."""

import signal
import socket

import psutil
import pytest

from tests.support.graphs import mlp, save
from tests.support.models import assert_answers, assert_outputs, configure, rows
from tests.support.rig import request, requests, run_affine
from tests.support.service import (
    ANY_ADDRESSES,
    Process,
    broker,
    cli,
    is_running,
    output,
    refusal,
    serve,
    until,
    worker,
)


@pytest.fixture
def model(tmp_path):
    return save(mlp(), tmp_path, "mlp")


def test_help_lists_the_commands_and_a_misuse_gets_no_traceback():
    text = output("--help")
    for command in ("demo", "serve", "broker", "worker", "send", "consume", "status", "check", "keygen"):
        assert f"\n  {command} " in text
    done = cli("serve", "model.onnx", "--workers", 0)
    assert done.returncode == 2
    assert "--workers" in done.stderr and "Traceback" not in done.stderr


def test_a_broker_and_a_worker_run_apart(model, run_mlp):
    (x,) = rows(1)
    with broker() as service, service.client() as client:
        assert [service.get(path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        early = client.submit("mlp", x, deadline_ms=60_000)
        with worker(service, model) as process:
            assert_outputs(early.result(60), run_mlp({"x": x}))
            assert service.get("/readyz")[0] == 200
            assert process.stop(signal.SIGINT) == 0
        service.expect("worker .* left")
        assert service.get("/readyz")[0] == 503
        assert service.stop(signal.SIGINT) == 0


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_a_signal_finishes_what_is_pending_then_exits_0(rig, how):
    inputs = requests(50)
    with rig.serve() as service, service.client(unavailable_after_s=100) as client:
        subscription = client.subscribe("door", timeout_s=30)
        with rig.busy(service) as pid:
            with client.stream("puppet", "door") as stream:
                for x in inputs:
                    stream.send(x)
            until(lambda: client.status()["pending"] == 51)
            service.popen.send_signal(how)
            until(lambda: service.get("/readyz")[0] == 503)
            late = client.submit("puppet", refused := request())
            assert client.status()["received"] == 51
        for results in (stream.results(timeout_s=30), subscription):
            assert_answers(results, run_affine, inputs)
        assert service.wait() == 0
        assert not is_running(pid)
        assert not rig.executions_of(refused)
        assert late.cancel()
        client.close(0)


def test_ctrl_c_in_a_terminal_stops_cleanly(model):
    with serve(model, start_new_session=True) as service:
        (pid,) = service.worker_pids()
        service.press_ctrl_c()
        assert service.wait() == 0
        assert not is_running(pid)
        assert "WARNING" not in service.log


def test_ctrl_c_while_workers_start_stops_cleanly(model):
    with Process("serve", model, *ANY_ADDRESSES, "--workers", 1, start_new_session=True) as service:
        (child,) = until(psutil.Process(service.pid).children)
        service.press_ctrl_c()
        assert service.wait() == 0
        assert not is_running(child.pid)


def test_a_second_ctrl_c_does_not_wait(rig):
    with rig.serve(drain_timeout_s=600) as service, service.client() as client, rig.blocker() as x:
        future = client.submit("puppet", x)
        pid = rig.runner_of(x)
        service.popen.send_signal(signal.SIGINT)
        until(lambda: service.get("/readyz")[0] == 503)
        assert service.stop(signal.SIGINT) == 0
        assert not is_running(pid)
        client.close(0)
        assert future.exception(30).code == "unavailable"


def test_a_killed_service_leaves_no_worker_busy_or_idle(rig):
    with rig.serve(workers=2) as service, service.client() as client, rig.blocker() as x:
        pids = service.worker_pids()
        client.submit("puppet", x)
        assert rig.runner_of(x) in pids
        service.stop(signal.SIGKILL)
        client.close(0)
        until(lambda: not any(map(is_running, pids)))


def test_a_missing_model_file_is_named(tmp_path):
    error = refusal("serve", tmp_path / "absent.onnx", *ANY_ADDRESSES)
    assert f"{tmp_path / 'absent.onnx'} does not exist; check the path" in error


def test_a_corrupt_model_file_is_named(model, sockets):
    model.write_bytes(model.read_bytes()[:300])
    for command in (["serve", *ANY_ADDRESSES], ["worker", "--broker", f"{sockets}/nobody"], ["check"]):
        assert f"{model} is not an ONNX model, or is corrupt or partly copied" in refusal(*command, model)


def test_a_misspelt_key_is_named_beside_the_nearest(tmp_path):
    config = configure(tmp_path, {"mlp": (mlp(), {"max_bach": 4})})
    error = refusal("serve", config, *ANY_ADDRESSES)
    assert 'unknown key "max_bach" in [models.mlp]; did you mean "max_batch"?' in error


@pytest.mark.parametrize(
    ("flag", "scheme"), [("--bind", "tcp://"), ("--worker-bind", "tcp://"), ("--metrics", "")]
)
def test_a_port_in_use_is_named_with_its_flag(model, flag, scheme):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        error = refusal("serve", model, *ANY_ADDRESSES, flag, scheme + address)
    assert address in error and "in use" in error and error.endswith(flag)


def test_a_live_broker_s_ipc_path_is_not_taken_from_it(model, sockets):
    with broker(bind=f"{sockets}/clients") as service:
        assert "another broker uses it" in refusal("serve", model, *ANY_ADDRESSES, "--bind", service.endpoint)
        assert service.status()["models"] == []


def test_a_worker_at_the_clients_endpoint_is_told_so(service, model):
    assert "give the address of the broker's --worker-bind" in refusal(
        "worker", model, "--broker", service.endpoint
    )
    assert len(service.worker_pids()) == 2
