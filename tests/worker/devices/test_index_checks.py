"""Indices are checked as the CPU provider checks them."""

from unittest.mock import Mock

import numpy as np
import pytest

from inferlane_worker.devices.index_checks import checking_indices, find_lookups
from inferlane_worker.models.model import ExecutionError
from tests.support.graphs import bare, normal, parse

WEIGHTS = {
    "table": normal(5, 3),
    "small": np.ones((5, 3), np.int8),
    "scale": 0.5,
    "flat": [-1],
    "five": 5,
    "update": [[1.0]],
}
INDICES = [0, 2, 3, 4, 5, -3, -4, -5, -6, 2**32 + 1]


def guarded(nodes, kind="int64"):
    model = parse(f"({kind}[N,L] x, float[R,C] given) => (float[] y) {{ {nodes} }}", **WEIGHTS)
    return bare(model), checking_indices(Mock(), find_lookups(model.graph))


def fails(run, ids):
    try:
        run({"x": ids, "given": normal(4, 2)})
    except Exception as error:
        assert "out of" in str(error).lower(), error
        return True
    return False


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [
        ("y = Gather(table, x)", "int64"),
        ("y = Gather<axis = -1>(table, x)", "int64"),
        ("y = Gather(given, x)", "int64"),
        ("y = GatherElements<axis = 1>(table, x)", "int64"),
        ("y = ScatterElements(table, x, update)", "int64"),
        ("t = Constant<value = float[3] {1, 2, 3}>() y = Gather(t, x)", "int64"),
        ("t = DequantizeLinear(small, scale) i = Reshape(x, flat) y = Gather(t, i)", "int64"),
        ("i = Cast<to = 6>(x) y = Gather(table, i)", "int64"),
        ("i = Cast<to = 7>(x) y = Gather(table, i)", "float"),
    ],
)
def test_the_same_indices_are_refused_as_by_the_cpu_provider(nodes, kind):
    on_cpu, checked = guarded(nodes, kind)
    feeds = [np.array([[index]], kind.replace("float", "float32")) for index in INDICES]

    expected = [fails(on_cpu, ids) for ids in feeds]

    assert [fails(checked, ids) for ids in feeds] == expected
    assert set(expected) == {True, False}


def test_indices_that_the_graph_brings_into_range_pass():
    on_cpu, checked = guarded("i = Mod(x, five) y = Gather(table, i)")

    assert not fails(on_cpu, np.int64([[99]])) and not fails(checked, np.int64([[99]]))


def test_the_refusal_names_the_input_and_the_range():
    _, checked = guarded("y = Gather(table, x)")

    assert not fails(checked, np.zeros((0, 2), np.int64))
    with pytest.raises(ExecutionError, match=r'input "x" has the index 7, .* "table" takes -5 to 4'):
        checked({"x": np.int64([[1, 7]])})
