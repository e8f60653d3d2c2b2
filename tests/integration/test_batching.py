"""Batching never changes an answer, and tunes itself. The workers' journal shows what really ran."""

import time

import numpy as np
import pytest

from tests.support import models
from tests.support.fixtures import PATIENT
from tests.support.graphs import bare, image_model, normal, zipmap_classifier
from tests.support.models import affine, assert_answers, assert_outputs
from tests.support.rig import Rig, requests, run_affine
from tests.support.service import codes, fails, output, until
from tests.support.wire import peer


def filling(rows):
    """A batch leaves only when it has this many rows."""
    return {"max_batch": rows, "max_wait_ms": 600_000}


def sized(strategy):
    return affine(), {"batch_sizes": [2, 8], "batch_strategy": strategy, "max_wait_ms": 100}


MODELS = {
    "puppet": affine(),
    "lookup": (models.lookup(), filling(8)),
    "requantised": models.requantised(),
    "tokens": (models.tokens(), filling(2)),
    "padded": (models.tokens(), {"padding": {"axis": 1}, **filling(3)}),
    "scaled": (models.scaled(), filling(2)),
    "one": affine(rows=1),
    "four": affine(rows=4),
    "freed": (affine(rows=1), {"free_batch_axis": True, **filling(5)}),
    "stretched": (models.stretched(), {"max_wait_ms": 50}),
    "detector": models.detector(),
    "eight": (affine(), {"max_batch": 8}),
    "off": (affine(), {"batching": "off"}),
    "waiting": (affine(), filling(8)),
    "flat_2": affine(),
    "flat_10": (affine(), {"max_batch": 64}),
    "linear_5": (affine(), {"max_batch": 64}),
    "compiling_300": (affine(), {"batch_sizes": [1, 4]}),
    **{strategy: sized(strategy) for strategy in ("upper", "lower", "nearest")},
    "classifier": zipmap_classifier(),
    "unchecked": (affine(), {"check_inputs": False}),
    "image": (image_model(), {"image_sizes": [[8, 8], [6, 10]]}),
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("batching"))


@pytest.fixture(scope="module")
def service(rig):
    with rig.serve(MODELS, **PATIENT) as service:
        pids = service.worker_pids()
        yield service
        assert service.worker_pids() == pids


@pytest.fixture
def runs(rig, service):
    """A model's runs since the test began."""
    earlier = {name: len(rig.executions(name)) for name in MODELS}
    return lambda name: rig.executions(name)[earlier[name] :]


@pytest.fixture
def alone(rig, service):
    return lambda name: bare(rig.folder / f"{name}.onnx")


@pytest.fixture
def check(client, alone, runs):
    """Send feeds together, compare each answer with its lone one, and give the shapes that ran."""

    def check(name, feeds):
        for result, feed in zip(client.map(name, feeds), feeds, strict=True):
            assert result.error is None
            assert_outputs(result.outputs, alone(name)(feed))
        return [run["shape"] for run in runs(name)]

    return check


def sentence(length, seed=0):
    ids = np.random.default_rng([length, seed]).integers(1, 50, (1, length))
    return {"ids": ids, "mask": np.ones((1, length), np.float32)}


def test_one_bad_index_fails_only_its_own_request(client, alone, runs):
    feeds = [{"x": np.array([index])} for index in (0, 1, 2, 3, 4, 99, 6, 7)]
    results = list(client.map("lookup", feeds))
    assert runs("lookup")[0]["shape"] == [8]
    assert codes(results) == ["ok"] * 5 + ["model_failed"] + ["ok"] * 2
    assert "99" in results.pop(5).error.message
    for result in results:
        assert_outputs(result.outputs, alone("lookup")(feeds[result.seq]))


def test_a_model_that_mixes_rows_runs_unbatched_and_says_why(service, check):
    feeds = [{"x": np.float32([row])} for row in ([0.1, 0.2, 0.3], [1000, 0, 0])] * 4
    assert check("requantised", feeds) == [[1, 3]] * 8
    service.expect('model "requantised" on cpu runs unbatched: .*DynamicQuantizeLinear')
    info = service.model("requantised")["info"]
    assert not info["batched"] and "DynamicQuantizeLinear" in info["batching_reason"]
    assert "DynamicQuantizeLinear" in output("status", "--connect", service.endpoint)


def test_a_neighbour_s_nan_stays_in_its_own_request(check):
    feeds = [{"x": normal(1, 1, 8) * np.float32(factor)} for factor in (1, np.nan, 2, np.inf) * 2]
    assert check("stretched", feeds) == [[1, 1, 8]] * 8


def test_lengths_are_grouped_and_none_closes_another_s_batch(check):
    feeds = [sentence(length, seed) for seed in range(2) for length in (5, 7, 8, 120)]
    assert sorted(check("tokens", feeds)) == [[2, 5], [2, 7], [2, 8], [2, 120]]


def test_with_padding_short_lengths_share_a_batch_and_are_trimmed(check):
    feeds = [sentence(length) for length in (5, 120, 7, 119, 8, 118)]
    assert sorted(check("padded", feeds)) == [[3, 8], [3, 120]]


def test_requests_share_a_batch_only_if_their_inputs_without_rows_are_equal(check):
    feeds = [{"x": x, "factor": np.array(n % 2 + 2, np.float32)} for n, x in enumerate(requests(4))]
    assert check("scaled", feeds) == [[2, 3], [2, 3]]


@pytest.mark.parametrize(("name", "size"), [("one", 1), ("four", 4)])
def test_a_fixed_batch_is_filled_with_copies_that_nobody_sees(service, client, runs, name, size):
    inputs = requests(5)
    assert_answers(client.map(name, inputs), run_affine, inputs)
    assert {len(run["rows"]) for run in runs(name)} == {size}
    distinct = [row for run in runs(name) for row in set(map(tuple, run["rows"]))]
    assert sorted(distinct) == sorted(tuple(x[0].tolist()) for x in inputs)
    assert service.metric("inferlane_batch_rows_sum", model=name) == 5


def test_a_freed_batch_axis_takes_more_rows_than_were_exported(check):
    assert check("freed", [{"x": x} for x in requests(5)]) == [[5, 3]]


def test_an_output_sized_by_the_data_is_never_split_and_may_be_empty(client, check):
    scores = ([1, -1, -1, -1, -1], [-1] * 5, [1, 1, -1, -1, -1], [1] * 5)
    feeds = [{"x": np.abs(normal(1, 5, 6)) * np.float32(signs)[:, None]} for signs in scores]
    assert check("detector", feeds) == [[1, 5, 6]] * 4
    assert client.infer("detector", feeds[1])["y"].shape == (0, 6)


def test_no_run_exceeds_max_batch_and_a_large_request_comes_back_whole(check):
    sizes = [shape[0] for shape in check("eight", [{"x": normal(n, 3, seed=n)} for n in (20, 5, 5)])]
    assert max(sizes) <= 8 and sum(sizes) == 30


def test_with_batching_off_each_package_runs_as_it_is(check):
    assert check("off", [{"x": normal(n, 3)} for n in (1, 1, 300)]) == [[1, 3], [1, 3], [300, 3]]


def test_a_sequential_client_never_waits_for_a_batch(client):
    took = []
    for x in requests(30):
        started = time.monotonic()
        client.infer("flat_2", x, deadline_ms=2000)
        took.append(time.monotonic() - started)
    assert np.median(took) < 0.1


def test_a_deadline_cuts_a_configured_wait_short(client):
    (x,) = requests(1)
    assert_outputs(client.infer("waiting", x, deadline_ms=3000), run_affine({"x": x}))


def test_a_flat_cost_gets_large_batches_and_a_linear_cost_small_ones(service, client, runs):
    sizes = {}
    for name, count in (("flat_10", 640), ("linear_5", 128)):
        inputs = requests(count)
        assert_answers(client.map(name, inputs), run_affine, inputs)
        sizes[name] = np.median([len(run["rows"]) for run in runs(name)])
    assert sizes["linear_5"] <= 16 < sizes["flat_10"]
    assert service.model("linear_5")["preferred_batch"] <= 16 < service.model("flat_10")["preferred_batch"]


def test_only_the_configured_sizes_run_and_all_are_warm_before_ready(rig, check):
    assert {len(run["rows"]) for run in rig.executions("compiling_300")} == {1, 4}
    shapes = check("compiling_300", [{"x": normal(n, 3)} for n in (1, 2, 3, 7, 1)])
    assert {shape[0] for shape in shapes} <= {1, 4}


@pytest.mark.parametrize(
    ("strategy", "count", "sizes"),
    [("upper", 3, [8]), ("lower", 5, [2, 2, 2]), ("nearest", 4, [2, 2]), ("nearest", 5, [8])],
)
def test_the_strategy_sizes_a_short_queue(rig, service, client, runs, strategy, count, sizes):
    inputs = requests(count)
    with rig.halted(service), client.stream(strategy) as stream:
        for x in inputs:
            stream.send(x)
        until(lambda: client.status()["pending"] == 1 + count)
    assert_answers(stream.results(), run_affine, inputs)
    assert [len(run["rows"]) for run in runs(strategy)] == sizes


def test_a_zipmap_export_gives_labels_and_a_probability_tensor(client, alone):
    inputs = list(normal(6, 2, 4))
    for result, x in zip(client.map("classifier", inputs), inputs, strict=True):
        expected = alone("classifier")({"x": x})
        expected["probability"] = np.float32([list(row.values()) for row in expected["probability"]])
        assert_outputs(result.outputs, expected)


def test_without_input_checks_the_runtime_judges_and_neighbours_succeed(client):
    (x,) = requests(1)
    results = list(client.map("unchecked", [x, x.astype(np.float64), x[:, :2], {"z": x}, {}, x[0, 0], x]))
    assert codes(results) == ["ok", *["model_failed"] * 5, "ok"]
    assert_outputs(results[-1].outputs, run_affine({"x": x}))


def test_without_input_checks_the_wire_checks_remain(service):
    with peer(service.endpoint) as stranger:
        stranger.greet()
        stranger.send("open", stream=0, model="unchecked")
        spec = {"name": "x", "dtype": "float32", "shape": [1, 3]}
        stranger.send("requests", bytes(11), runs=[{"stream": 0, "seq": 0, "tensors": [spec]}])
        (outcome,) = stranger.receive()[0]["outcomes"]
    assert outcome["error"]["code"] == "invalid_input"


def test_free_height_and_width_can_be_limited_to_a_list(client, check):
    check("image", [{"x": normal(1, 3, *size)} for size in ((8, 8), (6, 10), (8, 8))])
    with fails("invalid_input", "8x8 or 6x10, got 9x9"):
        client.infer("image", normal(1, 3, 9, 9))
