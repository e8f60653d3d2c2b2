"""Model nodes in a row, which one worker runs together, through real processes."""

import os
import signal

import numpy as np
import pytest

from inferlane import Frame
from tests.support.fixtures import PATIENT
from tests.support.graphs import assert_same, bare, image_model, mlp, normal, parse
from tests.support.models import affine, assert_answers, configure, lookup, requantised, rows, scaled
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import codes, output, serve, until

DOUBLED = parse("(int64[N] x) => (int64[N] y) { y = Add(x, x) }")
POOLED = parse("(float[N,4,H,W] x) => (float[N,4,1,1] y) { y = GlobalAveragePool(x) }")


def models_in_turn(*names, **keys):
    nodes = {name: {"model": name, "inputs": [before]} for before, name in zip(("x", *names), names)}  # noqa: B905
    return pipeline(nodes, **keys)


PIPELINES = {
    "chained": models_in_turn("mlp", "affine"),
    "failing": models_in_turn("doubled", "lookup"),
    "frames": models_in_turn("conv", "pooled", outputs={"y": "pooled", "boxes": "conv.transform"}),
    "extra": pipeline(
        {
            "mlp": {"model": "mlp", "inputs": ["x"]},
            "scaled": {"model": "scaled", "inputs": ["mlp", "factor"]},
        },
        inputs=("x", "factor"),
    ),
    "members": pipeline(
        {
            "rows": step("each", fan_out=True),
            "mlp": {"model": "mlp", "inputs": ["rows"]},
            "affine": {"model": "affine", "inputs": ["mlp"]},
        }
    ),
    "shown": models_in_turn("mlp", "affine", outputs={"y": "affine", "between": "mlp"}),
    "mixed": models_in_turn("mlp", "requantised"),
    "apart": models_in_turn("mlp", "own"),
    "diamond": pipeline(
        {
            "mlp": {"model": "mlp", "inputs": ["x"]},
            "factor": step("same", "factor_in"),
            "scaled": {"model": "scaled", "inputs": ["mlp", "factor"]},
        },
        inputs=("x", "factor_in"),
    ),
    "refused": models_in_turn("pairs", "triples"),
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    models = {"mlp": mlp(), "affine": affine(), "doubled": DOUBLED, "lookup": lookup(), "scaled": scaled()}
    models |= {"conv": image_model(), "pooled": POOLED, "requantised": requantised()}
    models |= {"own": (affine(), {"workers": 1}), "pairs": (mlp(), {"batch_sizes": [2]})}
    models["triples"] = (affine(), {"batch_sizes": [3]})
    config = configure(tmp_path_factory.mktemp("chains"), models, pipelines=PIPELINES, broker=PATIENT)
    with serve(config, workers=2) as service:
        yield service


def both(feed, second=None):
    return bare(second or affine())({"x": bare(mlp())(feed)["y"]})


def answered(service):
    return sum(worker["answered"] for worker in service.status()["workers"])


def test_a_chain_is_one_job_and_each_node_and_model_is_still_counted(service, client):
    until(lambda: service.model("chained")["chains"])
    before, batched = answered(service), service.model("affine")["batch_rows"]
    results = list(client.map("chained", inputs := rows(40)))
    assert_answers(results, both, inputs)
    assert answered(service) - before == service.model("affine")["batch_rows"] - batched == 40
    assert all(
        result.timings.keys() == {"mlp", "affine"} and min(result.timings.values()) > 0 for result in results
    )
    for node in ("mlp", "affine"):
        assert service.metric("inferlane_node_requests_total", model="chained", node=node) >= 40
    assert "  chain   mlp > affine" in output("status", "--connect", service.endpoint)
    assert " > " not in service.get("/metrics")[1]


def test_an_error_names_the_node_and_model_that_failed(client):
    results = list(client.map("failing", [np.array([1]), np.array([7]), np.float32([1]), np.array([2])]))
    assert codes(results) == ["ok", "model_failed", "invalid_input", "ok"]
    assert results[1].error.message.startswith('pipeline "failing" node "lookup": model "lookup": ')
    assert results[2].error.message.startswith('pipeline "failing" node "doubled": model "doubled" input "x"')


def test_the_first_model_takes_frames_and_gives_their_transforms(service, client):
    frame = Frame.rgb(np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8))
    result, alone = client.infer("frames", frame), client.infer("conv", frame)
    assert service.model("frames")["chains"]
    assert_same(result["y"], alone["y"].mean((2, 3), keepdims=True))
    assert result["boxes"].tolist() == [[0, 0, 12, 8] * 2]


def test_a_later_model_may_take_other_inputs_too(service, client):
    x, before = normal(2, 8), answered(service)
    assert_same(client.infer("extra", {"x": x, "factor": np.float32(3)})["y"], 3 * bare(mlp())({"x": x})["y"])
    assert answered(service) - before == 1


def test_members_of_a_fan_out_are_chained_and_no_rows_give_no_rows(service, client):
    x, before = normal(5, 8), answered(service)
    assert_same(np.concatenate(client.infer("members", x)["y"]), both({"x": x})["y"])
    assert answered(service) - before == 1 + 5
    assert client.infer("chained", normal(0, 8))["y"].shape == (0, 3)


@pytest.mark.parametrize("name", ["shown", "mixed", "apart", "refused"])
def test_other_nodes_run_one_by_one(service, client, name):
    second = requantised() if name == "mixed" else None
    assert_answers(client.map(name, inputs := rows(10)), lambda feed: both(feed, second), inputs)
    assert not service.model(name)["chains"]


def test_a_node_that_waits_for_another_branch_is_in_no_chain(service):
    assert service.model("diamond")["ready"] and not service.model("diamond")["chains"]


def test_a_killed_worker_s_chains_run_again(service, client):
    victim = next(each["pid"] for each in service.status()["workers"] if "mlp" in each["providers"])
    results = client.map("chained", inputs := rows(1500))
    first = next(results)
    os.kill(victim, signal.SIGKILL)
    assert_answers([first, *results], both, inputs)
    until(lambda: service.model("mlp")["workers"] == 2 and service.model("chained")["chains"])
