"""Rows on other axes than the first, for models whose callers send every input themselves."""

from itertools import permutations

import numpy as np
import pytest

from inferlane_schemas.config.tables import PaddingConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.batch_safety.trials import BatchTrials
from inferlane_worker.loading.samples import Sample
from inferlane_worker.models.verdict import Verdict
from tests.support.graphs import assert_same, bare, load, lstm, normal, parse
from tests.support.stream_rig import StreamRig

STATES = dict.fromkeys(("h0", "c0", "hn", "cn"), 1)


def assert_served_as_alone(rig, graph, feeds, merge=True):
    run = bare(graph)
    for feed, reply in zip(feeds, rig.steps(feeds, merge=merge), strict=True):
        assert reply.error is None
        for name, expected in run(feed).items():
            assert_same(reply.outputs[name], expected)


def lstm_feed(rows, sequence_first, seed):
    x = normal(5, rows, 3, seed=seed) if sequence_first else normal(rows, 5, 3, seed=seed)
    return {"x": x, "h0": normal(2, rows, 4, seed=seed + 20), "c0": normal(2, rows, 4, seed=seed + 40)}


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize(
    ("exported", "config"),
    [("N", {}), ("?", {}), ("N", {"batching": "on"}), (2, {}), (4, {}), (1, {"free_batch_axis": True})],
)
def test_a_recurrent_network_is_batched(exported, config, sequence_first, tmp_path):
    sizes = {} if exported in (2, 4) and not config else {"batch_sizes": [4]}
    rig = StreamRig(load(lstm(exported, sequence_first), tmp_path, **config, **sizes))
    assert dict(rig.info.other_row_axes) == STATES | ({"x": 1, "y": 1} if sequence_first else {})
    assert (rig.info.row_input, rig.info.row_axis) == ("x", int(sequence_first))
    feeds = [lstm_feed(rows, sequence_first, seed) for seed, rows in enumerate([1, 1, 2, 2, 7, 1])]
    assert_served_as_alone(rig, lstm("N", sequence_first), feeds)
    assert max(rig.batches) == rig.info.max_batch > 1


@pytest.mark.parametrize(("layer", "gates"), [("GRU", 3), ("RNN", 1)])
def test_a_bidirectional_layer_is_batched_with_its_lengths(layer, gates, tmp_path):
    text = f"""(float[T,B,3] x, int32[B] lengths, float[2,B,4] h) => (float[T,2,B,4] y, float[2,B,4] last) {{
        y, last = {layer}<hidden_size=4, direction="bidirectional">(x, w, r, "", lengths, h) }}"""
    graph = parse(text, w=normal(2, 4 * gates, 3) / 4, r=normal(2, 4 * gates, 4) / 4)
    rig = StreamRig(load(graph, tmp_path, batch_sizes=[4]))
    assert dict(rig.info.other_row_axes) == {"x": 1, "h": 1, "y": 2, "last": 1}
    assert (rig.info.row_input, rig.info.row_axis) == ("lengths", 0)
    feeds = [
        {"x": normal(5, 1, 3, seed=n), "lengths": np.int32([n]), "h": normal(2, 1, 4, seed=n)}
        for n in (2, 5, 3)
    ]
    assert_served_as_alone(rig, graph, feeds, merge=False)
    assert rig.batches == [3]


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_an_output_may_have_its_rows_on_any_axis(order, tmp_path):
    graph = parse(f"(float[N,2,3] x) => (float[A,B,C] y) {{ y = Transpose<perm={list(order)}>(x) }}")
    rig = StreamRig(load(graph, tmp_path, batch_sizes=[4]))
    feeds = [{"x": normal(rows, 2, 3, seed=seed)} for seed, rows in enumerate([2, 2, 1, 0, 9])]
    assert_served_as_alone(rig, graph, feeds)
    assert max(rig.batches) == 4


def test_a_guess_with_all_rows_first_wins(tmp_path):
    text = """(float[N,3] x, float[K,3] keys) => (float[N,3] y, float[3,K] z) {
        y = Neg(x) z = Transpose(keys) }"""
    assert load(parse(text), tmp_path).verdict == Verdict(True, "rows are independent", ("x",), ("y",))


@pytest.mark.parametrize(("batching", "axis"), [("auto", 1), ("on", 0)])
def test_a_free_second_axis_holds_rows_unless_the_first_is_trusted(batching, axis, tmp_path):
    graph = parse("(float[T,N,3] x) => (float[T,N,3] y) { y = CumSum(x, first) }", first=0)
    verdict = load(graph, tmp_path, batching=batching).verdict
    assert verdict.batched and verdict.axes("xy") == {"x": axis, "y": axis}


def test_a_recurrent_network_that_mixes_rows_says_where(tmp_path):
    graph = lstm()
    graph.graph.node.extend(parse("(float hn) => (float mixed) { mixed = Softmax<axis=1>(hn) }").graph.node)
    graph.graph.output[1].name = "mixed"
    verdict = load(graph, tmp_path).verdict
    assert not verdict.batched and "Softmax" in verdict.reason


def test_requests_whose_inputs_differ_in_rows_run_alone(tmp_path):
    graph = parse("(float[N,2] x, float[2,N] s) => (float[N,2] y) { t = Transpose(s) y = Add(x, t) }")
    rig = StreamRig(load(graph, tmp_path))
    assert rig.info.other_row_axes == (("s", 1),)
    assert_served_as_alone(rig, graph, [{"x": normal(3, 2), "s": normal(2, 1, seed=n)} for n in range(2)])


@pytest.mark.parametrize("leak", [0, 1e-3])
def test_the_trials_find_a_leak_along_the_row_axis(leak):
    def run(feed):
        return [feed["x"] + leak * (np.roll(feed["x"], 1, axis=1) - feed["x"]) if leak else feed["x"]]

    feed = {"x": normal(2, 1, 8)}
    trials = BatchTrials(run, Verdict(True, "", ("x",), ("y",), None, {"x": 1, "y": 1}), ["y"], 1e-3)
    fault = trials.fault(Sample(feed, run(feed)), thorough=True)
    assert fault == ('output "y" changed when a trial row ran beside others' if leak else None)


def test_row_axis_names_an_axis_that_is_not_guessed(tmp_path):
    graph = parse("(float[2,3,N] x) => (float[2,3,N] y) { a = Softmax<axis=0>(x) y = Softmax<axis=1>(a) }")
    assert not load(graph, tmp_path).verdict.batched
    rig = StreamRig(load(graph, tmp_path, row_axis={"x": 2}, batch_sizes=[3]))
    assert_served_as_alone(rig, graph, [{"x": normal(2, 3, rows, seed=rows)} for rows in (1, 2)])
    assert rig.batches == [3]


def test_row_axis_places_the_rows_of_a_graph_that_cannot_be_followed(tmp_path):
    text = """(float[N,3] x) => (float[3,N] y) { t = Transpose(x) eye = EyeLike(t) zeros = Sub(eye, eye)
        y = Add(t, zeros) }"""
    graph = parse(text)
    assert not load(graph, tmp_path, row_axis={"y": 1}).verdict.batched
    assert not load(graph, tmp_path, batching="on").verdict.batched
    rig = StreamRig(load(graph, tmp_path, batching="on", row_axis={"y": 1}, batch_sizes=[3]))
    assert_served_as_alone(rig, graph, [{"x": normal(rows, 3, seed=rows)} for rows in (1, 2)])
    assert rig.batches == [3]


@pytest.mark.parametrize(("table", "reason"), [({"hn": 0}, "as row_axis says"), ({"h0": 2}, "node")])
def test_a_wrong_row_axis_does_not_batch(table, reason, tmp_path):
    verdict = load(lstm(), tmp_path, row_axis=table).verdict
    assert not verdict.batched and reason in verdict.reason


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"row_axis": {"h_n": 1}}, 'did you mean "hn"'),
        ({"row_axis": {"h0": 3}}, "count its axes from 0"),
        ({"row_axis": {"hn": 3}}, "count its axes from 0"),
        ({"padding": PaddingConfig()}, '"h0" has its rows on axis 1, not the first; remove the table'),
    ],
)
def test_tables_that_do_not_fit_the_rows_are_refused(config, text, tmp_path):
    with pytest.raises(SetupError, match=text):
        StreamRig(load(lstm(), tmp_path, **config))
