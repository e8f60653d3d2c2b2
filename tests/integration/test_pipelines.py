"""Pipelines through real processes."""

import json
import os
import signal
from itertools import count

import numpy as np
import pytest

from inferlane import Frame
from tests.support.fixtures import PATIENT
from tests.support.graphs import bare, image_model, mlp
from tests.support.models import affine, configure
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import broker, cli, codes, fails, output, refusal, serve, until, worker

run_affine = bare(affine())
_tags = count(1)


def held_pipeline(folder, **keys):
    hold = step("hold", "before", options={"folder": str(folder)}, **keys)
    return pipeline({"before": step("same"), "hold": hold, "after": {"model": "affine", "inputs": ["hold"]}})


def tagged():
    return np.full((1, 3), next(_tags), np.float32)


def holders(folder, x):
    return [int(path.name.split("-")[-1]) for path in folder.glob(f"held-{x.item(0):.0f}-*")]


def release(folder, x):
    (folder / f"release-{x.item(0):.0f}").touch()


def calling(name):
    return pipeline({"n": step("ask", calls=[name], options={"whom": name})})


CALLS = {"calls": calling("affine"), "calls_deeper": calling("calls")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def service(folder):
    models = {
        "affine": affine(),
        "classifier": (affine(), {"max_batch": 8, "max_wait_ms": 300}),
        "conv": image_model(),
    }
    pipelines = CALLS | {
        "cascade": pipeline(
            {"detect": step("detections"), "classify": {"model": "classifier", "inputs": ["detect"]}}
        ),
        "direct": pipeline({"n": {"model": "classifier"}}),
        "checked": pipeline({"check": step("positive"), "n": {"model": "affine", "inputs": ["check"]}}),
        "seen": pipeline(
            {"n": step("same"), "m": {"model": "conv"}},
            outputs={"rgb": "n", "y": "m", "boxes": "m.transform"},
        ),
        "passed": pipeline({"n": {"pipeline": "checked"}}, outputs={"y": "n", "x": "x"}),
        "many": pipeline({"fan": step("each", fan_out=True)}),
        "undeclared": pipeline({"n": step("ask", calls=["affine"], options={"whom": "conv"})}),
        "windowed": pipeline({"n": step("same")}, windows={"x": {"size": 3}}),
        "timed": pipeline({"n": step("same")}, windows={"x": {"duration_s": 1}}),
        "held": held_pipeline(folder),
    }
    with serve(configure(folder, models, pipelines=pipelines, broker=PATIENT)) as service:
        yield service


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client
    until(lambda: service.status()["pending"] == 0)


def test_frames_with_none_one_and_forty_detections_feed_a_classifier_of_eight_rows(service, client):
    counts = [0, 1, 40, 1, 1, 0, 1, 1]
    results = list(client.map("cascade", map(np.array, counts)))
    assert codes(results) == ["ok"] * len(counts)
    for result, found in zip(results, counts, strict=True):
        crops = np.arange(found * 3, dtype=np.float32).reshape(-1, 3)
        np.testing.assert_array_equal(result.outputs["y"], run_affine({"x": crops})["y"], strict=True)
        assert result.timings.keys() == {"detect", "classify"}
    assert service.model("classifier")["largest_batch"] == 8


def test_a_model_node_batches_across_requests_and_pipelines(service, client):
    before = service.model("classifier")["batches"]
    futures = [client.submit(*request) for request in [("cascade", np.array(1)), ("direct", tagged())] * 4]
    assert [future.result(30)["y"].shape for future in futures] == [(1, 3)] * 8
    # Unless a batch holds rows of both pipelines, there are two at least.
    assert until(lambda: service.model("classifier")["batches"] - before) == 1


def test_calls_two_levels_deep_need_no_second_worker(client):
    inputs = [tagged() for _ in range(40)]
    futures = [client.submit(name, x) for x in inputs for name in CALLS]
    expected = [(run_affine({"x": x})["y"] + depth).tolist() for x in inputs for depth in (1, 2)]
    assert [future.result(60)["y"].tolist() for future in futures] == expected


def test_a_call_s_error_reaches_the_client(client):
    with fails("invalid_input", 'node "n".*node "n".*affine'):
        client.infer("calls_deeper", np.zeros((1, 4), np.float32))
    with fails("model_failed", 'it called "conv", which its `calls` lacks'):
        client.infer("undeclared", tagged())


@pytest.mark.parametrize("size", [8, 600])
def test_a_frame_reaches_functions_as_rgb_and_models_prepared(client, size):
    bgr = np.random.default_rng(0).integers(0, 256, (size, size + 2, 3), np.uint8)
    outputs = client.infer("seen", Frame.bgr(bgr))
    np.testing.assert_array_equal(outputs["rgb"], bgr[None, ..., ::-1], strict=True)
    np.testing.assert_array_equal(outputs["y"], client.infer("conv", Frame.bgr(bgr))["y"])
    assert outputs["boxes"].tolist() == [[0, 0, size + 2, size] * 2]


def test_large_inputs_stay_intact_while_shared_memory_is_reused(service):
    inputs = [np.full((100_000, 3), index, np.float32) for index in range(12)]
    with service.client(shared_memory_mb=4) as client:
        client.wait_ready("passed")
        passed, windows = list(client.map("passed", inputs)), list(client.map("windowed", inputs))
    for result, x in zip(passed, inputs, strict=True):
        assert np.array_equal(result.outputs["x"], x) and np.array_equal(result.outputs["y"], 2 * x + 1)
    assert np.array_equal(np.concatenate([result.outputs["y"] for result in windows[2::3]]), inputs)


def test_a_list_may_have_thousands_of_members(client):
    assert np.concatenate(client.infer("many", np.arange(5000))["y"]).tolist() == list(range(5000))


def test_closing_the_client_runs_the_open_window(service):
    with service.client() as client:
        stream = client.stream("timed", max_pending=2)
        for value, timestamp in enumerate([0.0, 0.5, 1.0, 1.1, 1.2]):
            stream.send(np.array(value), timestamp=timestamp, end_segment=value == 2)
        with fails("invalid_input", "use a stream or map"):
            client.infer("timed", np.array(1))
    results = [next(stream.results(30)) for _ in range(5)]
    assert [result.outputs["y"].tolist() for result in results if result.outputs] == [[0, 1], [2], [3, 4]]


def test_deadlines_and_cancelling_end_a_request_inside_a_node(service, client, folder):
    x = tagged()
    future = client.submit("held", x)
    try:
        until(lambda: holders(folder, x))
        with fails("deadline_exceeded"):
            client.infer("held", x, deadline_ms=50)
        assert future.cancel()
        until(lambda: service.status()["pending"] == 0)
    finally:
        release(folder, x)
    assert client.infer("held", x)["y"].tolist() == (2 * x + 1).tolist()


def test_metrics_have_a_node_label(service, client):
    def runs(node, **labels):
        return service.metric("inferlane_node_requests_total", model="checked", node=node, **labels)

    checked, passed = runs("check"), runs("n")
    assert codes(client.map("checked", [tagged(), -tagged(), tagged()])) == ["ok", "model_failed", "ok"]
    assert (runs("check") - checked, runs("n") - passed, runs("check", outcome="model_failed")) == (3, 2, 1)
    assert service.metric("inferlane_node_duration_seconds_count", model="checked", node="n") == runs("n")


def test_a_killed_worker_s_node_runs_again_and_a_hung_one_is_replaced(tmp_path):
    pipelines = {"held": held_pipeline(tmp_path), "hung": held_pipeline(tmp_path, run_timeout_s=0.2)}
    config = configure(
        tmp_path, {"affine": affine()}, pipelines=pipelines, broker={"unavailable_after_s": 100}
    )
    with serve(config) as service, service.client() as client:
        inputs, stuck = [tagged() for _ in range(5)], tagged()
        for x in inputs[:2] + inputs[3:]:
            release(tmp_path, x)
        with client.stream("held") as stream:
            for x in inputs:
                stream.send(x)
        os.kill(until(lambda: holders(tmp_path, inputs[2]))[0], signal.SIGKILL)
        release(tmp_path, inputs[2])
        assert [r.outputs["y"].tolist() for r in stream.results(60)] == [(2 * x + 1).tolist() for x in inputs]
        assert len(holders(tmp_path, inputs[2])) == 2
        future = client.submit("hung", stuck)
        [pid] = until(lambda: holders(tmp_path, stuck))
        until(lambda: pid not in service.worker_pids())
        release(tmp_path, stuck)
        assert future.result(60)["y"].tolist() == (2 * stuck + 1).tolist()


def test_a_lone_worker_serves_calls_and_outlives_its_broker(tmp_path, sockets):
    pipelines = CALLS | {"held": held_pipeline(tmp_path), "calls_held": calling("held")}
    config = configure(tmp_path, {"affine": affine()}, pipelines=pipelines)
    addresses = {"bind": f"{sockets}/clients", "worker_bind": f"{sockets}/workers"}
    with (
        broker(config, **addresses) as first,
        worker(first, config),
        first.client(unavailable_after_s=100) as client,
    ):
        client.wait_ready(timeout_s=90)
        x = tagged()
        assert client.infer("calls_deeper", x)["y"].tolist() == (2 * x + 3).tolist()
        futures = [client.submit("calls_held", x), client.submit("held", x)]
        until(lambda: holders(tmp_path, x))
        first.stop(signal.SIGKILL)
        release(tmp_path, x)
        with broker(config, **addresses):
            assert [f.result(90)["y"].tolist() for f in futures] == [(2 * x + n).tolist() for n in (2, 1)]


def test_check_draws_the_graph_with_shapes_and_devices(tmp_path):
    nodes = {
        "idle": step("same"),
        "fan": step("each", fan_out=True),
        "net": {"model": "mlp", "inputs": ["fan"]},
    }
    config = configure(tmp_path, {"mlp": mlp()}, pipelines={"p": pipeline(nodes)})
    done = cli("check", config, "--graph")
    assert done.returncode == 0 and 'node "idle" reaches no output' in done.stderr
    assert done.stdout.splitlines()[1:] == [
        "flowchart LR",
        '  n0(["x"])',
        '  n1["fan<br>function tests.support.pipeline_steps:each<br>cpu"]',
        '  n0 -->|"x"| n1',
        '  n2["net<br>model mlp<br>cpu"]',
        '  n1 -.->|"y to x<br>float32 [N,8]"| n2',
        '  o0(["y"])',
        '  n2 -.->|"y<br>float32 [N,3]"| o0',
    ]
    assert [json.loads(line)["name"] for line in output("check", config, "--json").splitlines()] == [
        "mlp",
        "p",
    ]


@pytest.mark.parametrize(
    "command",
    [["check"], ["serve", "--bind", "tcp://127.0.0.1:*", "--metrics", "127.0.0.1:0", "--workers", 1]],
)
def test_check_and_serve_refuse_shapes_that_do_not_fit(tmp_path, command):
    nodes = {"first": {"model": "mlp"}, "second": {"model": "mlp", "inputs": ["first"]}}
    config = configure(tmp_path, {"mlp": mlp()}, pipelines={"p": pipeline(nodes)})
    assert 'node "second" input "x": expected float32 [N,8], but first.y' in refusal(*command, config)
