"""Builds small ONNX models, and runs them on bare onnxruntime for reference."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

from inferlane_schemas.config.tables import ModelConfig
from inferlane_worker.loading.load import load_model


def parse(text, opset=21, **weights):
    """A model from ONNX's text syntax, as in `(float[N,3] x) => (float[N,3] y) { y = Relu(x) }`.

    Keywords become initializers; lists of Python floats become float32.
    """
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1'
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
    for name, value in weights.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def save(model, folder, name="model", **options):
    path = folder / f"{name}.onnx"
    onnx.save(model, path, **options)
    return path


def load(model, folder, device="cpu", **config):
    return load_model("model", ModelConfig(path=save(model, folder), **config), device, 1)


def bare(model):
    """A function from a feed to a dict of outputs. `model` is a path or a model."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def mlp(rows="N", seed=0):
    """`x` [rows,8] to `y` [rows,3]."""
    text = f"(float[{rows},8] x) => (float[{rows},3] y) {{ h = Gemm(x, w, b) r = Relu(h) y = MatMul(r, v) }}"
    return parse(text, w=normal(8, 16, seed=seed), b=normal(16), v=normal(16, 3))


def image_model():
    """`x` [N,3,H,W] to `y` [N,4,H-2,W-2]."""
    return parse("(float[N,3,H,W] x) => (float[N,4,P,Q] y) { y = Conv(x, w) }", w=normal(4, 3, 3, 3))


def lstm(rows="N", sequence_first=False, seed=0):
    """Two layers, as torch exports them. `x` is [rows,T,3], or [T,rows,3]; `h0` and `c0` are [2,rows,4].

    Gives `y`, laid out as `x` with 4 features, and `hn` and `cn`.
    """
    axes, order = (f"T,{rows}", "0,1,2") if sequence_first else (f"{rows},T", "1,0,2")
    state = f"float[2,{rows},4]"
    text = f"""(float[{axes},3] x, {state} h0, {state} c0) => (float[{axes},4] y, {state} hn, {state} cn) {{
        x0 = Transpose<perm=[{order}]>(x)
        ha = Slice(h0, zero, one, zero) ca = Slice(c0, zero, one, zero)
        ya, hp, cp = LSTM<hidden_size=4>(x0, w0, r0, "", "", ha, ca) x1 = Squeeze(ya, one)
        hb = Slice(h0, one, two, zero) cb = Slice(c0, one, two, zero)
        yb, hq, cq = LSTM<hidden_size=4>(x1, w1, r1, "", "", hb, cb) x2 = Squeeze(yb, one)
        y = Transpose<perm=[{order}]>(x2) hn = Concat<axis=0>(hp, hq) cn = Concat<axis=0>(cp, cq) }}"""
    widths = {"w0": 3, "r0": 4, "w1": 4, "r1": 4}
    weights = {name: normal(1, 16, n, seed=4 * seed + i) / 2 for i, (name, n) in enumerate(widths.items())}
    return parse(text, zero=[0], one=[1], two=[2], **weights)


def zipmap_classifier():
    """As scikit-learn's exporter writes it: `x` [N,4] to `label` and a list of maps, `probability`."""
    text = "(float[N,4] x) => (int64[N] label, seq(map(int64, float)) probability) {}"
    model, classes = parse(text), [10, 20, 30]
    model.graph.node.extend(
        [
            helper.make_node(
                "LinearClassifier",
                ["x"],
                ["label", "scores"],
                domain="ai.onnx.ml",
                classlabels_ints=classes,
                coefficients=normal(12).tolist(),
                intercepts=[0.0] * 3,
                post_transform="SOFTMAX",
            ),
            helper.make_node(
                "ZipMap", ["scores"], ["probability"], domain="ai.onnx.ml", classlabels_int64s=classes
            ),
        ]
    )
    return model


def assert_same(got, expected, tolerance=1e-4):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "fc":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * float(scale))
    else:
        np.testing.assert_array_equal(got, expected)


def assert_rows_independent(run, verdict, feed, tolerance=1e-4):
    """Each row's answer in `feed` equals its answer with no other row in the run.

    `run` gives a dict of outputs. A fixed batch is filled with copies of the row, and its first is read.
    """
    together = run(feed)
    inputs, outputs = verdict.axes(verdict.row_inputs), verdict.axes(verdict.row_outputs)
    count = feed[main := verdict.row_inputs[0]].shape[inputs[main]]
    for name, axis in outputs.items():
        assert together[name].shape[axis] == count
    for row in range(count):
        picks = [row] * (verdict.fixed_rows or 1)
        alone = run({name: x.take(picks, inputs[name]) if name in inputs else x for name, x in feed.items()})
        for name, expected in alone.items():
            if (axis := outputs.get(name)) is not None:
                assert_same(together[name].take([row], axis), expected.take([0], axis), tolerance)
            else:
                assert_same(together[name], expected, tolerance)


def by_name(model):
    """A loaded model's `run`, giving a dict of outputs."""
    return lambda feed: dict(zip([port.name for port in model.outputs], model.run(feed), strict=True))
