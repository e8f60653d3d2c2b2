from dataclasses import replace

import numpy as np
import pytest

from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.batch_safety.trials import BatchTrials
from inferlane_worker.loading.samples import Sample
from inferlane_worker.models.model import ExecutionError
from inferlane_worker.models.rounding import FULL_PRECISION, REDUCED_PRECISION
from inferlane_worker.models.verdict import Verdict
from tests.support.graphs import assert_rows_independent, assert_same, bare, by_name, load, mlp, normal, parse

X = "(float[N,4] x) => (float[] y)"
WEIGHTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "rest": [-1],
    "first": 0,
    "three": 3,
    "yes": True,
    "big": 1e6,
    "nothing": 0.0,
    "w": normal(4, 4),
    "cube": [-1, 2, 2],
    "flat": [-1, 4],
    "single": [1, -1],
}
ROWS = "s = Shape(x) n = Gather(s, zero)"


def branch(condition, then, otherwise):
    return (
        f"y = If({condition}) <then_branch = a () => (float[] p) {{ p = {then} }}, "
        f"else_branch = b () => (float[] q) {{ q = {otherwise} }}>"
    )


def loop(turns, body):
    return (
        f"y = Loop({turns}, yes, x) <body = b (int64 i, bool c, float[] h) => (bool go, float[] next) "
        f"{{ go = Identity(c) {body} }}>"
    )


INDEPENDENT = {
    "reshape by -1": "a = Reshape(x, cube) b = MatMul(a, a) y = Reshape(b, flat)",
    "reshape by shape": f"{ROWS} t = Concat<axis=0>(n, rest, two) y = Reshape(x, t)",
    "heads merged into rows": f"""{ROWS} m = Mul(n, two) t = Concat<axis=0>(m, two) a = Reshape(x, t)
        b = Softmax(a) y = Reshape(b, s)""",
    "rows merged behind a sequence": f"""{ROWS} a = Transpose(x) t = Concat<axis=0>(rest, one)
        b = Reshape(a, t) c = Tanh(b)
        u = Concat<axis=0>(two, two, n) d = Reshape(c, u) y = Transpose<perm=[2,0,1]>(d)""",
    "write to a column": """a = Transpose(x) c = Gather(a, two) i = Unsqueeze(one, zero)
        b = ScatterND(a, i, c) y = Transpose(b)""",
    "rows as columns": "a = Transpose(x) b = MatMul(w, a) y = Transpose(b)",
    "class token": f"{ROWS} t = Concat<axis=0>(n, one) c = Expand(big, t) y = Concat<axis=1>(c, x)",
    "width as a number": "s = Shape(x) k = Gather(s, one) f = Cast<to=1>(k) y = Div(x, f)",
    "einsum": 'y = Einsum<equation="...i,ij->...j">(x, w)',
    "dropout at inference": "y = Dropout(x)",
    "unused mixing": "unused = Softmax<axis=0>(x) y = Relu(x)",
    "mixing among weights": "v = Softmax<axis=0>(w) y = MatMul(x, v)",
    "branch on a constant": branch("yes", "Relu(x)", "Softmax<axis=0>(x)"),
    "loop of set length": loop("three", "a = MatMul(h, w) next = Tanh(a)"),
    "loop that grows": loop("three", "next = Concat<axis=1>(h, x)"),
    "scan along features": """z = ReduceSum<keepdims=0>(x, one) last, y = Scan(z, x)
        <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], body = b (float[] h, float[] e)
        => (float[] next, float[] out) { next = Add(h, e) out = Tanh(next) }>""",
    "contributed": "a = com.microsoft.Gelu(x) y = com.microsoft.FusedMatMul(a, w)",
    "classical": "a = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x) y = ai.onnx.ml.Normalizer(a)",
}

MIXING = {
    "softmax over rows": ("y = Softmax<axis=0>(x)", "Softmax node"),
    "dynamic quantization": (
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        "DynamicQuantizeLinear node",
    ),
    "only for values that no probe reaches": (
        "m = ReduceMax(x) c = Greater(m, big) y = Where(c, nothing, x)",
        "ReduceMax node",
    ),
    "only in large batches": (
        f"{ROWS} h = Mul(three, three) k = Mul(h, h) c = Greater(n, k) y = Where(c, nothing, x)",
        "Where node",
    ),
    "size from the data": ("i = NonZero(x) t = Transpose(i) y = Cast<to=1>(t)", "depends on the data"),
    "reshape to one row": ("y = Reshape(x, single)", "one row for each"),
    "two rows for each": ("t = Concat<axis=0>(rest, two) y = Reshape(x, t)", "one row for each"),
    "rows regrouped wrongly": ("a = Transpose(x) y = Reshape(a, flat)", "Reshape node"),
    "row numbers": (
        f"{ROWS} k = Squeeze(n) u = Squeeze(one) r = Range(first, k, u) y = Cast<to=1>(r)",
        "number of rows",
    ),
    "attention between rows": ("t = Transpose(x) a = MatMul(x, t) y = MatMul(a, x)", "pairs every row"),
    "write to a row": (
        "c = Gather(w, two) i = Unsqueeze(zero, zero) y = ScatterND(x, i, c)",
        "place in the batch",
    ),
    "first row": ("y = Gather(x, zero)", "place in the batch"),
    "random": ("r = RandomUniformLike(x) z = Mul(r, nothing) y = Add(x, z)", "random"),
    "dropout in training": ("y = Dropout(x, nothing, yes)", "random"),
    "squeeze of any axis": ("y = Squeeze(x)", "Squeeze node"),
    "branch on the data": (
        "m = ReduceMax<keepdims=0>(x) c = Greater(m, big) " + branch("c", "Neg(x)", "Relu(x)"),
        "ReduceMax node",
    ),
    "mixing in a loop": (loop("three", "next = CumSum(h, first)"), "CumSum node"),
    "loop over rows": (f"{ROWS} k = Squeeze(n) " + loop("k", "next = Tanh(h)"), "Loop node"),
    "no rule": ("y = EyeLike(x)", "not known to keep rows apart"),
}


def model_of(body, signature=X):
    return parse(f"{signature} {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_batched(name, tmp_path):
    graph = model_of(INDEPENDENT[name])
    verdict = load(graph, tmp_path).verdict
    assert verdict == Verdict(True, "rows are independent", ("x",), ("y",))
    assert_rows_independent(bare(graph), verdict, {"x": normal(5, 4)})


@pytest.mark.parametrize("name", MIXING)
def test_doubtful_graphs_run_singly_and_say_why(name, tmp_path):
    body, reason = MIXING[name]
    verdict = load(model_of(body), tmp_path).verdict
    assert not verdict.batched
    assert reason in verdict.reason


def test_a_lookup_that_can_fail_is_batched(tmp_path):
    graph = parse("(int64[N,S] ids) => (float[N,S,3] y) { y = Gather(table, ids) }", table=normal(4, 3))
    model = load(graph, tmp_path)
    assert model.verdict.batched
    with pytest.raises(ExecutionError, match="idx=99"):
        model.run({"ids": np.array([[99]])})


@pytest.mark.parametrize(("axis", "batched"), [(1, True), (0, False)])
def test_functions_are_looked_into(axis, batched, tmp_path):
    function = f'<domain: "local", opset_import: ["" : 21]> f (a) => (b) {{ b = Softmax<axis={axis}>(a) }}'
    assert load(parse(f"{X} {{ y = local.f(x) }} {function}"), tmp_path).verdict.batched == batched


def test_inputs_and_outputs_without_rows_are_told_apart(tmp_path):
    signature = "(float[N,4] x, float gain, float[4] shift) => (float[] y, float[] echo)"
    verdict = load(
        model_of("a = Mul(x, gain) y = Add(a, shift) echo = Neg(shift)", signature), tmp_path
    ).verdict
    assert (verdict.batched, verdict.row_inputs, verdict.row_outputs) == (True, ("x",), ("y",))


def test_a_second_free_axis_need_not_be_rows(tmp_path):
    signature = "(float[N,4] x, float[M,4] gallery) => (float[] y)"
    verdict = load(model_of("y = Gemm<transB=1>(x, gallery)", signature), tmp_path).verdict
    assert verdict.row_inputs == ("x",)


@pytest.mark.parametrize(
    ("setting", "body"),
    [
        ("bool c", branch("c", "Relu(x)", "Softmax<axis=0>(x)")),
        ("int64 axis", "y = CumSum(x, axis)"),
        ("int64[2] target", "y = Reshape(x, target)"),
    ],
)
def test_a_setting_that_mixes_rows_for_some_values_prevents_batching(setting, body, tmp_path):
    assert not load(model_of(body, f"(float[N,4] x, {setting}) => (float[] y)"), tmp_path).verdict.batched


def test_batching_on_and_off_override_the_graph(tmp_path):
    trusted = load(model_of("y = Softmax<axis=0>(x)"), tmp_path, batching="on").verdict
    assert (trusted.batched, trusted.row_inputs, trusted.row_outputs) == (True, ("x",), ("y",))
    assert load(mlp(), tmp_path, batching="off").verdict == Verdict(False, 'batching = "off"')


def test_batching_on_cannot_split_an_output_without_rows(tmp_path):
    verdict = load(model_of("y = ReduceSum<keepdims=0>(x)"), tmp_path, batching="on").verdict
    assert verdict == Verdict(False, 'batching = "on", but output "y" has shape [] for 1 row(s)')


@pytest.mark.parametrize("rows", [1, 4])
def test_a_fixed_batch_is_batched_at_its_size(rows, tmp_path):
    model = load(mlp(rows), tmp_path)
    assert (model.verdict.batched, model.verdict.fixed_rows) == (True, rows)
    assert model.samples[0]["x"].shape == (rows, 8)


def test_a_first_axis_of_one_is_not_always_a_batch(tmp_path):
    graph = model_of("y = Squeeze(x, zero)", "(float[1,4] x) => (float[4] y)")
    assert not load(graph, tmp_path).verdict.batched


def test_a_fixed_batch_whose_places_differ_is_neither_batched_nor_freed(tmp_path):
    graph = model_of("y = Add(x, w)", "(float[4,4] x) => (float[4,4] y)")
    assert "place in the batch" in load(graph, tmp_path).verdict.reason
    with pytest.raises(SetupError, match=r"cannot be freed: Add node .* remove free_batch_axis"):
        load(graph, tmp_path, free_batch_axis=True)


@pytest.mark.parametrize("rows", [1, 4])
def test_free_batch_axis_rewrites_sizes_and_stored_state(rows, tmp_path):
    graph = parse(
        f"""(float[{rows},6] x) => (float[{rows},5] y) {{
            a = Reshape(x, steps) b = Transpose<perm=[1,0,2]>(a)
            all, last = GRU<hidden_size=5>(b, w, r, "", "", state) y = Reshape(last, flat) }}""",
        steps=[rows, 3, 2],
        flat=[rows, -1],
        w=normal(1, 15, 2),
        r=normal(1, 15, 5),
        state=np.ones((1, rows, 5), np.float32),
    )
    model = load(graph, tmp_path, free_batch_axis=True)
    assert (model.verdict.batched, model.verdict.fixed_rows) == (True, None)
    assert model.inputs[0].shape == ("N", 6)
    x = normal(7, 6)
    expected = [bare(graph)({"x": x[[row] * rows]})["y"][0] for row in range(7)]
    assert_same(by_name(model)({"x": x})["y"], np.stack(expected))


def test_free_batch_axis_compares_answers_even_when_batching_is_on(tmp_path):
    graph = model_of("y = Softmax<axis=0>(x)", "(float[1,4] x) => (float[1,4] y)")
    with pytest.raises(SetupError, match='output "y" changed'):
        load(graph, tmp_path, free_batch_axis=True, batching="on")


def test_free_batch_axis_leaves_a_free_model_alone(tmp_path):
    assert load(mlp(), tmp_path, free_batch_axis=True).verdict == load(mlp(), tmp_path).verdict


def refuse_batches(x):
    if len(x) > 1:
        raise ExecutionError("one at a time")
    return x


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize(
    ("runtime", "fault"),
    [
        (np.tanh, None),
        (lambda x: x + 1e-4 * x.max(), "changed"),
        (lambda x: x[::-1], "changed"),
        (lambda x: x[:1], "has shape [1, 4]"),
        (refuse_batches, "one at a time"),
    ],
)
def test_trials_catch_a_runtime_that_departs_from_the_graph(runtime, fault, thorough):
    trials = BatchTrials(lambda feed: [runtime(feed["x"])], Verdict(True, "", ("x",), ("y",)), ["y"], 1e-3)
    sample = Sample({"x": normal(1, 4)}, [])
    found = trials.fault(replace(sample, outputs=trials.run(sample.feed)), thorough)
    assert found is None if fault is None else fault in found


def weightless(shift, keep=lambda x: x):
    """A runtime that adds a neighbouring row with a weight of 0, after `keep` has cleaned that row."""

    def run(feed):
        x = feed["x"]
        y = x.copy()
        with np.errstate(invalid="ignore"):
            if shift > 0:
                y[:-1] += 0 * keep(x[1:])
            else:
                y[1:] += 0 * keep(x[:-1])
        return [y]

    return run


def trial_fault(run, feed, fixed_rows=None):
    trials = BatchTrials(run, Verdict(True, "", tuple(feed), ("y",), fixed_rows), ["y"], 1e-3)
    return trials.fault(Sample(feed, run(feed)), thorough=False)


@pytest.mark.parametrize("fixed_rows", [None, 2, 3, 4])
@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize(
    ("keep", "beside"),
    [
        (lambda x: x, "NaN"),
        (lambda x: np.fmax(x, 0), "infinity"),
        (lambda x: np.fmin(x, 0), "infinity"),
    ],
)
def test_trials_catch_a_leak_of_nan_or_infinity_from_either_side(keep, beside, shift, fixed_rows):
    fault = trial_fault(weightless(shift, keep), {"x": normal(fixed_rows or 1, 4)}, fixed_rows)
    assert fault == f'output "y" changed when a trial row ran beside a row of {beside}'


@pytest.mark.parametrize("leaks", [False, True])
def test_an_input_that_refuses_nan_is_no_fault_and_hides_none(leaks):
    def run(feed):
        if not np.isfinite(feed["index"]).all():
            raise ExecutionError("index out of range")
        return weightless(1)(feed) if leaks else [feed["x"]]

    assert bool(trial_fault(run, {"index": normal(1, 1), "x": normal(1, 4)})) == leaks


def test_batching_on_reports_a_failed_trial_and_batches_all_the_same(tmp_path):
    graph = parse('(float[N,8] x) => (float[] y) { y = Resize<mode="linear">(x, , k) }', k=[1.0, 2.0])
    verdict = load(graph, tmp_path, batching="on").verdict
    assert verdict.batched
    assert verdict.reason.startswith('batching = "on", although Resize node')
    assert verdict.reason.endswith("beside a row of NaN")


@pytest.mark.parametrize(
    ("body", "tolerance"),
    [("y = Relu(x)", FULL_PRECISION), ("h = Cast<to=10>(x) y = Cast<to=1>(h)", REDUCED_PRECISION)],
)
def test_trials_allow_for_float16_inside_a_graph(body, tolerance, tmp_path):
    assert load(model_of(body), tmp_path).tolerance == tolerance
