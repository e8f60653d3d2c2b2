"""Models and configuration files for the tests that start a service."""

import json
from pathlib import Path

import numpy as np

from tests.support.graphs import assert_same, normal, parse, save

# numpy's names for the dtypes that onnxruntime can carry, and ONNX's.
DTYPES = {
    **{name: name for name in ("bool", "float16")},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "object": "string",
}


def configure(folder, models=None, **tables):
    """Write models and a configuration file. Each model is a proto, or a proto and its settings."""
    tables["models"] = {}
    for name, entry in (models or {}).items():
        proto, settings = entry if isinstance(entry, tuple) else (entry, {})
        tables["models"][name] = {"path": save(proto, folder, name).name, **settings}
    return write_config(folder, **tables)


def write_config(folder, **tables):
    path = folder / "service.toml"
    path.write_text("".join(f"{name} = {_toml(table)}\n" for name, table in tables.items()))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=Path.as_posix)


def rows(count, seed=0):
    """One-row inputs for `graphs.mlp`."""
    return list(normal(count, 1, 8, seed=seed))


def assert_outputs(got, expected):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(got[name], array)


def assert_answers(results, run, inputs):
    """The results are in order, and are what `run` gives for each value of `x` alone."""
    results = list(results)
    assert [(result.seq, result.error) for result in results] == [(seq, None) for seq in range(len(inputs))]
    got = np.concatenate([result.outputs["y"] for result in results])
    assert_same(got, np.concatenate([run({"x": x})["y"] for x in inputs]))


def echo(kind="float", shape="[N,M]"):
    return parse(f"({kind}{shape} x) => ({kind}{shape} y) {{ y = Identity(x) }}")


def echo_every_dtype():
    """An input named after each dtype, and an output with `_out` added."""
    inputs = ", ".join(f"{kind}[N,M] {name}_in" for name, kind in DTYPES.items())
    nodes = " ".join(f"{name}_out = Identity({name}_in)" for name in DTYPES)
    return parse(f"({inputs}) => ({inputs.replace('_in', '_out')}) {{ {nodes} }}")


def affine(scale=2.0, rows="N"):
    """`x` [rows,3] to `y` [rows,3]."""
    text = f"(float[{rows},3] x) => (float[{rows},3] y) {{ scaled = Mul(x, scale) y = Add(scaled, one) }}"
    return parse(text, scale=[scale], one=[1.0])


def row_maximum():
    """Takes a large input and gives a small output."""
    return parse("(uint8[N,M] x) => (uint8[N,1] y) { y = ReduceMax(x, axes) }", axes=[1])


def lookup():
    """Fails for an index beyond its 10 rows."""
    return parse("(int64[N] x) => (float[N,4] y) { y = Gather(table, x) }", table=normal(10, 4))


def requantised():
    """Its scale comes from the whole tensor, so a neighbouring row would change the answer."""
    nodes = "q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)"
    return parse(f"(float[N,3] x) => (float[N,3] y) {{ {nodes} }}")


def stretched():
    """Doubles the length of `x` [N,1,8], with a kernel that also reads the next row."""
    text = '(float[N,1,8] x) => (float[N,1,16] y) { y = Resize<mode = "linear">(x, , scales) }'
    return parse(text, scales=[1.0, 1.0, 2.0])


def tokens():
    """Embeds `ids` [N,L] as `y` [N,L,4], and sums what `mask` leaves of that as `pooled` [N,4]."""
    text = """(int64[N,L] ids, float[N,L] mask) => (float[N,L,4] y, float[N,4] pooled) {
        y = Gather(table, ids) wide = Unsqueeze(mask, last) kept = Mul(y, wide)
        pooled = ReduceSum<keepdims = 0>(kept, second) }"""
    return parse(text, table=normal(50, 4), last=[2], second=[1])


def detector():
    """Gives the boxes [K,6] of `x` [N,5,6] whose first value is positive."""
    text = """(float[N,5,6] x) => (float[K,6] y) {
        boxes = Reshape(x, flat) score = Gather<axis = 1>(boxes, first) good = Greater(score, zero)
        y = Compress<axis = 0>(boxes, good) }"""
    return parse(text, flat=[-1, 6], first=0, zero=0.0)


def scaled():
    """`factor` has no batch axis, and neither has the output `doubled`."""
    text = """(float[N,3] x, float factor) => (float[N,3] y, float doubled) {
        y = Mul(x, factor) doubled = Add(factor, factor) }"""
    return parse(text)


def counting():
    """Counts to `x` inside the runtime, so its input sets its run time."""
    text = """(int64 x) => (int64 y) {
        y = Loop(x, yes, zero) <body = step (int64 i, bool go, int64 sum) => (bool again, int64 next) {
            again = Identity(go) next = Add(sum, one) }> }"""
    return parse(text, yes=True, zero=0, one=1)
