"""Models with state behind the gateway. Each gives the running sum of a sequence's inputs."""

import json
import os
import queue
import signal
import socket
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate, count

import imagezmq
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from inferlane_gateway.forwarding import streams
from tests.support.fixtures import PATIENT
from tests.support.gateway import (
    EVERYTHING,
    OIP,
    FrigateDetector,
    addresses,
    gateway_in_thread,
    http_request,
    serve_with_gateway,
)
from tests.support.gateway_triton import MODULES, Triton, inputs
from tests.support.graphs import parse, save
from tests.support.models import configure, write_config
from tests.support.service import ANY_PORT, Process, broker, frozen, until, worker

SUM = parse(
    "(float[N,1] x, float[N,1] h) => (float[N,1] y, float[N,1] hn) { hn = Add(x, h) y = Identity(hn) }"
)
STATE = {"state": {"h": "hn"}}
# As SUM, with 1.5 MiB of state for a row.
LARGE = parse(
    """(float[N,1] x, float[N,393216] h) => (float[N,1] y, float[N,393216] hn) {
        hn = Add(x, h) y = ReduceMax(hn, last) }""",
    last=[1],
)
# One row for Frigate's `ssd`, all of whose values are the running sum.
BOXES = parse(
    """(float[1,1,1,1] x, float[1,6] h) => (float[1,6] y, float[1,6] hn) {
        flat = Flatten(x) hn = Add(flat, h) y = Identity(hn) }"""
)
# Adds only where READY is true, as a model for Triton's `direct` strategy must.
GATED = parse(
    """(float[N,1] x, float[N,1] h, float[N,1] READY) => (float[N,1] y, float[N,1] hn) {
        gated = Mul(x, READY) hn = Add(gated, h) y = Identity(hn) }"""
)
PBTXT = """
backend: "onnxruntime"
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [1] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [1] }]
sequence_batching {
  direct { }
  control_input [{ name: "READY" control [{ kind: CONTROL_SEQUENCE_READY fp32_false_true: [0, 1] }] }]
  state [{
    input_name: "h" output_name: "hn" data_type: TYPE_FP32 dims: [1]
    initial_state { name: "zeros" data_type: TYPE_FP32 dims: [1] zero_data: true }
  }]
}
"""
# The protocol has no type for what this function gives for a negative input.
STEPS = """
def total(x, state):
    y = x + (state["y"] if state else 0)
    return {"y": y.astype("complex64") if x.min() < 0 else y, "state": {"y": y}}
"""
START, END = {"sequence_start": True}, {"sequence_end": True}
IDS = count(1)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The model `pairs` holds a request until a second one comes."""
    folder = tmp_path_factory.mktemp("state")
    (folder / "triton/1").mkdir(parents=True)
    save(GATED, folder / "triton/1")
    (folder / "triton/config.pbtxt").write_text(PBTXT)
    summing = {"path": save(SUM, folder, "sum").name, **STATE}
    models = {
        "sum": summing,
        "pairs": summing | {"batch_sizes": [2], "batch_strategy": "upper", "max_wait_ms": 600_000},
        "plain": {"path": "sum.onnx"},
        "large": {"path": save(LARGE, folder, "large").name, **STATE},
        "boxes": {"path": save(BOXES, folder, "boxes").name, **STATE},
        "triton": {"path": "triton"},
    }
    gateway = {"imagezmq_model": "sum", "frigate_model": "boxes", "max_pending_mb": 16}
    (folder / "steps.py").write_text(STEPS)
    node = {"function": "steps:total", "outputs": ["y"], "state": True}
    pipelines = {"function": {"inputs": ["x"], "outputs": {"y": "total.y"}, "nodes": {"total": node}}}
    config = write_config(folder, models=models, pipelines=pipelines, gateway=gateway, broker=PATIENT)
    with serve_with_gateway(config, *EVERYTHING) as service:
        yield service


@pytest.fixture(scope="module", params=MODULES)
def triton(request, service):
    with closing(Triton(request.param, service.at)) as triton:
        yield triton


def worker_of(service, model):
    [pid] = (worker["pid"] for worker in service.status()["workers"] if model in worker["versions"])
    return pid


def x_of(value):
    return {"x": np.float32([[value]])}


def add(triton, name, value, model="sum", **options):
    return triton.infer(model, x_of(value), sequence_id=name, **options).as_numpy("y").item()


def raises(pattern):
    return pytest.raises(InferenceServerException, match=pattern)


@contextmanager
def streaming(at):
    """Gives a function that sends on one gRPC call, and one that reads the next sum or error."""
    responses = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(at["grpc"]) as client:
        client.start_stream(
            lambda result, error: responses.put(str(error or "") or result.as_numpy("y").item())
        )

        def send(name, value, model="sum", **options):
            tensors = inputs(tritonclient.grpc, **x_of(value))
            client.async_stream_infer(model, tensors, sequence_id=name, **options)

        yield send, lambda: responses.get(timeout=30)


def test_sequences_keep_their_own_sums(triton):
    number = next(IDS)
    keys = [
        ("sum", number),
        ("sum", str(number)),
        ("sum", 2**63 - 1),
        ("triton", number),
        ("function", number),
    ]
    for step in range(3):
        for value, (model, name) in enumerate(keys, 1):
            flags = {"sequence_start": step == 0, "sequence_end": step == 2}
            assert add(triton, name, value, model, **flags) == value * (step + 1)


def test_start_resets_and_end_frees(triton):
    name = next(IDS)
    assert [add(triton, name, 1, **START), add(triton, name, 2)] == [1, 3]
    assert [add(triton, name, 4, **START), add(triton, name, 5, **END)] == [4, 9]
    with raises(f"state_lost: .*sequence {name}: it has ended with sequence_end") as caught:
        add(triton, name, 6)
    assert (
        caught.value.status() == {"http": "410", "grpc": "StatusCode.FAILED_PRECONDITION"}[triton.transport]
    )
    assert [add(triton, name, 7), add(triton, name, 8, **END)] == [7, 15]


def test_requests_without_an_id_start_from_zeros(triton):
    """Over HTTP, those after the first are repeats, which skip aiohttp."""
    assert [add(triton, 0, value) for value in range(1, 5)] == [1, 2, 3, 4]


def test_a_model_with_state_is_described_as_a_sequence_model(triton):
    def config(model):
        config = triton.client.get_model_config(model, **triton.as_json)
        return config.get("config", config)

    metadata = triton.client.get_model_metadata("triton", **triton.as_json)
    assert [tensor["name"] for tensor in (*metadata["inputs"], *metadata["outputs"])] == ["x", "y"]
    assert int(config("sum")["sequence_batching"]["max_sequence_idle_microseconds"]) == 60_000_000
    assert "sequence_batching" not in config("plain")


def test_a_request_that_fails_leaves_the_state(triton):
    name = next(IDS)
    assert add(triton, name, 1, **START) == 1
    with raises("invalid_input"):
        triton.infer("sum", {"x": np.float32([[1, 2]])}, sequence_id=name)
    with raises('invalid_input: the model has no output "hn"'):
        add(triton, name, 10, outputs=[triton.module.InferRequestedOutput("hn")])
    with raises("deadline_exceeded"):
        add(triton, name, 100, timeout=1)
    assert add(triton, name, 2, **END) == 3


def test_a_start_that_fails_never_continues_the_old_state(triton):
    name = next(IDS)
    assert add(triton, name, 1, **START) == 1
    with raises("invalid_input"):
        triton.infer("sum", {"x": np.float32([[1, 2]])}, sequence_id=name, **START)
    assert add(triton, name, 2) == 2
    with raises("classification"):
        add(triton, name, 10, outputs=[triton.module.InferRequestedOutput("y", class_count=1)], **START)
    with raises("state_lost: .*a sequence_start ended it, and was then refused"):
        add(triton, name, 3)
    assert add(triton, name, 4, **END) == 4


def test_a_step_whose_response_cannot_be_made_loses_the_state(triton):
    name = next(IDS)
    assert add(triton, name, 5, "function", **START) == 5
    with raises("state_lost: .*a step ran, but its response failed .*complex64"):
        add(triton, name, -1, "function")
    assert add(triton, name, 2, "function", **END) == 2


def test_streamed_steps_run_in_order_and_one_reports_a_loss(service):
    names, values = [next(IDS) for _ in range(8)], range(1, 21)
    with streaming(service.at) as (send, read):
        for value in (0, *values):
            for name in names:
                send(name, value * name, priority=1 + value % 3, sequence_end=value == 20)
        assert all("state_lost" in read() for _ in names)
        expected = [total * name for total in accumulate(values) for name in names]
        assert [read() for _ in expected] == expected


def test_steps_of_two_sequences_share_a_batch(service):
    first, second = next(IDS), next(IDS)
    with streaming(service.at) as (send, read):
        for flags in (START, {}, END):
            send(first, 1, "pairs", **flags)
        for flags in (START, {}, END):
            send(second, 10, "pairs", **flags)
        assert [read() for _ in range(6)] == [1, 2, 3, 10, 20, 30]


def test_a_step_that_runs_after_its_caller_left_loses_the_state(service):
    name = next(IDS)
    with streaming(service.at) as (send, read):
        send(name, 1, **START)
        assert read() == 1
        host, port = service.at["http"].split(":")
        with frozen(worker_of(service, "sum")):
            with socket.create_connection((host, int(port)), timeout=30) as connection:
                connection.sendall(http_request("sum", x_of(2), sequence_id=name))
                until(lambda: service.status()["pending"] == 1)
                connection.shutdown(socket.SHUT_WR)
                assert not connection.recv(1)
            # The caller's retry would count twice.
            send(name, 2)
            until(lambda: service.status()["pending"] == 2)
        assert "left without" in read()
        send(name, 5, **END)
        assert read() == 5


def test_a_step_that_expires_after_its_caller_left_keeps_the_state(service):
    name = next(IDS)
    with streaming(service.at) as (send, read), closing(Triton("grpc", service.at)) as triton:
        send(name, 1, **START)
        assert read() == 1
        with frozen(worker_of(service, "sum")):
            with raises("DEADLINE_EXCEEDED"):
                add(triton, name, 10, client_timeout=0.3)
            until(lambda: not service.status()["pending"])
        send(name, 2, **END)
        assert read() == 3


def test_states_beyond_their_share_of_memory_are_lost(triton):
    """The share is 4 MiB."""
    first, second, third = (next(IDS) for _ in range(3))
    assert [add(triton, name, 1, "large", **START) for name in (first, second)] == [1, 1]
    with raises("state_lost: .*no room for it"):
        add(triton, third, 1, "large", **START)
    assert [add(triton, name, 2, "large", **END) for name in (first, second)] == [3, 3]
    assert [add(triton, third, 4, "large"), add(triton, third, 4, "large", **END)] == [4, 8]


def test_an_idle_sequence_is_lost_but_a_slow_step_is_not_idle(service, monkeypatch):
    monkeypatch.setattr(streams, "IDLE_S", 0.5)
    slow, idle, partner = (f"id {next(IDS)}" for _ in range(3))
    with (
        gateway_in_thread(service.endpoint) as at,
        streaming(at) as (send, read),
        closing(Triton("grpc", at)) as triton,
        service.client() as client,
    ):
        send(slow, 1, "pairs", **START)
        until(lambda: client.status()["pending"])
        subscription = client.subscribe(idle, timeout_s=30)
        assert add(triton, idle, 1, **START) == 1
        assert len(list(subscription)) == 1
        send(partner, 0, "pairs", **START)
        send(slow, 2, "pairs", **END)
        send(partner, 0, "pairs", **END)
        assert [read() for _ in range(4)] == [1, 0, 3, 0]
        with raises("state_lost: .*idle for 0.5 s"):
            add(triton, idle, 2)


def test_a_sequence_whose_stream_the_broker_refuses_is_lost(service, triton):
    name = f"id {next(IDS)}"
    with service.client() as client, client.stream("sum", name) as stream:
        stream.send(x_of(10))
        assert next(stream.results()).outputs["y"].item() == 10
        with raises("unauthorized"):
            add(triton, name, 1, **START)
    with raises("state_lost: .*the broker closed its stream"):
        add(triton, name, 2)
    assert add(triton, name, 4, **END) == 4


def test_imagezmq_senders_never_share_a_state(service):
    def send(sender, name, value):
        reply = json.loads(sender.send_image(name, x_of(value)["x"]))
        return reply["error"]["code"] if reply["error"] else reply["outputs"]["y"][0][0]

    with (
        closing(imagezmq.ImageSender(service.at["imagezmq"])) as first,
        closing(imagezmq.ImageSender(service.at["imagezmq"])) as second,
    ):
        assert [send(sender, None, 1) for sender in (first, second, first)] == [1, 1, 1]
        assert [send(first, "door", 1), send(second, "yard", 10), send(first, "door", 2)] == [1, 10, 3]
        assert [send(second, "door", 100), send(second, "door", 100)] == ["state_lost", 100]
        assert [send(first, "door", 4), send(first, "door", 4)] == ["state_lost", 4]


def test_imagezmq_publishers_have_a_state_for_each_name(service, tmp_path):
    with closing(imagezmq.ImageSender(ANY_PORT, REQ_REP=False)) as sender, service.client() as client:
        settings = {
            "imagezmq_model": "sum",
            "imagezmq_publishers": [sender.zmq_socket.last_endpoint.decode()],
        }
        with Process("gateway", write_config(tmp_path, gateway=settings), "--connect", service.endpoint):
            before = client.status()["received"]
            until(lambda: sender.send_image(None, x_of(7)["x"]) or client.status()["received"] > before)
            subscription = client.subscribe("roof", timeout_s=30)
            for total in (1, 2, 3):
                sender.send_image("cellar", x_of(10)["x"])
                sender.send_image("roof", x_of(1)["x"])
                assert next(subscription).outputs["y"].item() == total


@pytest.mark.external
@pytest.mark.parametrize("mode", ["http", "grpc --streaming"])
def test_perf_analyzer_sends_sequences(service, perf_analyzer, mode):
    transport, *flags = mode.split()
    window = ("--measurement-interval", "300", "--stability-percentage", "999", "--concurrency-range", "4")
    done = perf_analyzer("-m", "sum", "-i", transport, "-u", service.at[transport], *window, *flags)
    assert done.returncode == 0 and "Sequence count" in done.stdout, done.stdout + done.stderr


def test_frigate_detections_start_from_zeros(service):
    image = np.full((1, 1, 1, 1), 0.25, np.float32)
    with FrigateDetector(service.at["frigate"]) as detector:
        assert [detector.detect(image, "ssd")[0, 1] for _ in range(3)] == [0.25] * 3


def test_sums_outlive_workers_and_brokers_but_not_their_gateway(tmp_path, sockets):
    config = configure(tmp_path, {"sum": (SUM, STATE)}, broker=PATIENT)
    with ExitStack() as stack:

        def start_broker():
            return stack.enter_context(broker(config, bind=f"{sockets}/c", worker_bind=f"{sockets}/w"))

        def start_gateway():
            process = stack.enter_context(Process("gateway", "--connect", f"{sockets}/c", *OIP))
            process.expect(r"grpc at \S+")
            return process, addresses(process)

        def step(value, **flags):
            for name in (1, 2, 3):
                send(name, value * name, **flags)

        def assert_sums(total):
            assert [read() for _ in range(3)] == [total, 2 * total, 3 * total]

        service = start_broker()
        gateway, at = start_gateway()
        with streaming(at) as (send, read):
            # No worker has said yet that the model has state.
            send("unstarted", 1)
            step(1, **START)
            until(lambda: service.status()["pending"] == 4)
            stack.enter_context(worker(service, config))
            assert "has had no sequence_start" in read()
            assert_sums(1)

            with frozen(pid := worker_of(service, "sum")):
                step(2)
                until(service.held)
                os.kill(pid, signal.SIGKILL)
            assert_sums(3)

            with frozen(worker_of(service, "sum")):
                step(4)
                step(8)
                until(service.held)
                service.popen.kill()
                service.wait()
            start_broker()
            assert_sums(7)
            assert_sums(15)

        gateway.popen.kill()
        with streaming(start_gateway()[1]) as (send, read):
            step(16)
            step(32)
            assert all("state_lost" in (error := read()) and "restart" in error for _ in range(3))
            assert_sums(32)
