"""The `constants` table."""

import numpy as np
import pytest

from inferlane_schemas.errors import SetupError
from tests.support.graphs import assert_same, bare, load, normal, parse
from tests.support.stream_rig import StreamRig

BRANCHING = """(float[N,4] x, int64 mode) => (float[N,4] y) { plain = Equal(mode, one)
    y = If(plain) <then_branch = a () => (float[] p) { p = Relu(x) },
        else_branch = b () => (float[] q) { q = Softmax<axis=0>(x) }> }"""


def echo(kind, **default):
    return parse(
        f"(float[N] x, {kind} k) => (float[N] y, {kind} z) {{ y = Neg(x) z = Identity(k) }}", **default
    )


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("int64", 16000, np.array(16000)),
        ("float16[2,2]", 0.5, np.full((2, 2), 0.5, np.float16)),
        ("double[K,2]", [[1, 2.5]], np.array([[1, 2.5]])),
        ("uint8[1]", 255.0, np.uint8([255])),
        ("bool[2]", [True, False], np.array([True, False])),
        ("string[2]", "été", np.array(["été"] * 2, object)),
        ("float[]", [-np.inf], np.float32([-np.inf])),
    ],
)
def test_a_constant_takes_its_inputs_type(kind, value, expected, tmp_path):
    rig = StreamRig(load(echo(kind), tmp_path, constants={"k": value}))
    assert ([port.name for port in rig.info.inputs], rig.info.stateful) == (["x"], False)
    assert_same(np.asarray(rig.step({"": normal(3)}).outputs["z"]), expected)


def test_a_constant_replaces_a_default(tmp_path):
    rig = StreamRig(load(echo("float[1]", k=[1.0]), tmp_path, constants={"k": 2}))
    assert rig.step({"x": normal(3)}).outputs["z"].tolist() == [2]


@pytest.mark.parametrize(("constants", "batched"), [({}, False), ({"mode": 1}, True), ({"mode": 2}, False)])
def test_only_the_branch_that_a_constant_takes_is_judged(constants, batched, tmp_path):
    graph, x = parse(BRANCHING, one=1), normal(3, 4)
    rig = StreamRig(load(graph, tmp_path, constants=constants))
    assert rig.info.batched == batched
    if constants:
        expected = bare(graph)({"x": x, "mode": np.array(constants["mode"])})["y"]
        assert_same(rig.step({"x": x}).outputs["y"], expected)


@pytest.mark.parametrize(
    ("kind", "value", "fix"),
    [
        ("int64", 0.5, "write whole numbers"),
        ("int64", float("nan"), "write whole numbers"),
        ("int8", 128, "from -128 to 127"),
        ("int64", "16000", "write whole numbers"),
        ("float", True, "write numbers"),
        ("float16", 1e6, "in the range of float16"),
        ("bool", 1, "true or false"),
        ("string", 1, "text in quotes"),
        ("float", [1], "without a list"),
        ("float[K]", 1, "nested lists of that shape"),
        ("float[3]", [1, 2], "nested lists of that shape"),
        ("float[2,K]", [[1], [1, 2]], "equal lengths"),
    ],
)
def test_a_constant_that_does_not_fit_is_refused(kind, value, fix, tmp_path):
    with pytest.raises(SetupError, match=f'input "k" is .* does not fit; .*{fix}'):
        load(echo(kind), tmp_path, constants={"k": value})
