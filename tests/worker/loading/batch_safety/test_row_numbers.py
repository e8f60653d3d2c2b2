"""A Range over the rows: the gathers that give each row its own elements, and near misses that do not.

The graph rules are judged alone, so that no trial hides a mistake. Bare onnxruntime gives the answers.
"""

import numpy as np
import pytest

from inferlane_worker.loading.batch_safety.verdict import Hints, judge
from inferlane_worker.models.files.ports import input_ports
from tests.support.graphs import assert_rows_independent, bare, load, normal, parse

WEIGHTS = {
    "i0": 0,
    "i1": 1,
    "i2": 2,
    "back": -1,
    "zero": [0],
    "one": [1],
    "last": [-1],
    "ends": [0, 3],
    "beyond": [0, 4],
    "table": normal(8, 4),
}
# `row` is [N,1] and `place` is [1,S]. `flat` is `x` as [N*S].
NUMBERS = """s = Shape(x) n = Gather(s, i0) width = Gather(s, i1)
    rows = Range(i0, n, i1) row = Unsqueeze(rows, one)
    places = Range(i0, width, i1) place = Unsqueeze(places, zero)
    flat = Reshape(x, last) start = Mul(row, width)"""
# `r` and `p` are the rows and the places as [N,S,1].
PAIRS = """both = Max(row, place) full = Shape(both)
    wide = Expand(row, full) r = Unsqueeze(wide, last) tall = Expand(place, full) p = Unsqueeze(tall, last)"""


def branches(condition, then, otherwise):
    return f"""i = If({condition}) <then_branch = a () => (int64[] u) {{ u = {then} }},
        else_branch = b () => (int64[] v) {{ v = {otherwise} }}>"""


OWN = {
    "whole rows": "y = Gather(x, rows)",
    "whole rows by GatherND": "y = GatherND(x, row)",
    "rows on a later axis": "t = Transpose(x) g = Gather<axis=1>(t, rows) y = Transpose(g)",
    "cast": "i = Cast<to=7>(rows) y = Gather(x, i)",
    "as the dynamo exporter writes a mask": f"{PAIRS} i = Concat<axis=-1>(r, p) y = GatherND(x, i)",
    "as the TorchScript exporter writes a mask": """column = Flatten<axis=2>(x) i = Add(place, start)
        g = Gather(column, i) line = Reshape(g, last) full = Shape(i) y = Reshape(line, full)""",
    "an offset of zero": "q = Add(place, i0) i = Add(start, q) y = Gather(flat, i)",
    "each row's first element": "y = Gather(flat, start)",
    "a place that the row chooses": "a = ArgMax<axis=1>(x) i = Concat<axis=1>(row, a) y = GatherND(x, i)",
    "only the shape": "both = Max(row, place) full = Shape(both) y = Expand(x, full)",
}
OTHERS = {
    "a number as the output": "y = Cast<to=1>(row)",
    "a number added to a value": "f = Cast<to=1>(row) y = Add(x, f)",
    "a number beside a proper gather": "g = Gather(x, rows) f = Cast<to=1>(row) y = Mul(g, f)",
    "a number in a comparison": "c = Less(place, row) m = Neg(x) y = Where(c, x, m)",
    "a number picks a weight": "y = Gather(table, rows)",
    "a number picks a column": "y = Gather<axis=1>(table, rows)",
    "numbers are what is gathered": "g = Gather(rows, rows) y = Cast<to=1>(g)",
    "the row before": "i = Add(rows, back) y = Gather(x, i)",
    "the rows backwards": "i = Mul(rows, back) y = Gather(x, i)",
    "always the first row": "i = Mul(rows, i0) y = Gather(x, i)",
    "a number through a boolean": "b = Cast<to=9>(rows) i = Cast<to=7>(b) y = Gather(x, i)",
    "a range that counts down": """m = Sub(n, i1) down = Range(m, back, back) i = Unsqueeze(down, one)
        y = GatherND(x, i)""",
    "no stride": "i = Add(row, place) y = Gather(flat, i)",
    "too short a stride": "b = Mul(row, i2) i = Add(b, place) y = Gather(flat, i)",
    "an offset before the row": "q = Add(place, back) i = Add(start, q) y = Gather(flat, i)",
    "a second offset": "j = Add(start, place) i = Add(j, back) y = Gather(flat, i)",
    "an offset from the data": "a = ArgMax<axis=1>(x) q = Neg(a) i = Add(start, q) y = Gather(flat, i)",
    "a number as the offset": "i = Add(start, row) y = Gather(flat, i)",
    "rows interleaved": "t = Transpose(x) f = Reshape(t, last) i = Add(start, place) y = Gather(f, i)",
    "the larger of row and place": "i = Max(row, place) y = Gather(x, i)",
    "the pair swapped": f"{PAIRS} i = Concat<axis=-1>(p, r) y = GatherND(x, i)",
    "the diagonal": "i = Concat<axis=1>(row, row) y = GatherND(x, i)",
    "the diagonal, by Expand": "two = Shape(ends) i = Expand(row, two) y = GatherND(x, i)",
    "a pair into the transpose": f"{PAIRS} t = Transpose(x) i = Concat<axis=-1>(r, p) y = GatherND(t, i)",
    "a pair read as two rows": f"{PAIRS} i = Concat<axis=-1>(r, p) y = Gather(x, i)",
    "pairs joined on another axis": f"{PAIRS} i = Concat<axis=1>(r, p) y = GatherND(x, i)",
    "a number after batch_dims": "y = GatherND<batch_dims=1>(x, row)",
    "a number in one branch only": f"""c = Greater(width, i2) odd = Cast<to=9>(width) d = Xor(c, odd)
        {branches("d", "Identity(rows)", "Mul(rows, i0)")} y = Gather(x, i)""",
}


def graph_of(body, width="S"):
    return parse(f"(float[N,{width}] x) => (float[] y) {{ {NUMBERS} {body} }}", **WEIGHTS)


def verdict_of(graph):
    """Rows are stated to be first, as some of these graphs do keep their columns apart."""
    return judge(graph, input_ports(graph), Hints(row_axis={"x": 0}))


@pytest.mark.parametrize("width", ["S", 4])
@pytest.mark.parametrize("name", OWN)
def test_a_row_that_is_picked_by_its_own_number_is_batched(name, width, tmp_path):
    graph = graph_of(OWN[name], width)
    verdict = load(graph, tmp_path).verdict
    assert verdict.batched and not verdict.other_axes
    for rows in (2, 4, 5):
        assert_rows_independent(bare(graph), verdict, {"x": normal(rows, 4)})


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_use_of_a_row_number_is_refused(name):
    for width in ("S", 4):
        verdict = verdict_of(graph_of(OTHERS[name], width))
        assert not verdict.batched
        assert "Range node" in verdict.reason

    # The refusal is needed: some row has another answer alone, or none.
    run, x = bare(graph_of(OTHERS[name])), normal(4, 4)
    together = run({"x": x})["y"]
    try:
        alone = [run({"x": row[None]})["y"] for row in x]
    except Exception as error:
        assert "bounds" in str(error) or "invalid index" in str(error)
    else:
        assert not np.array_equal(np.concatenate(alone), together)


@pytest.mark.parametrize(("offsets", "batched"), [("ends", True), ("beyond", False), ("last", False)])
def test_constant_offsets_must_lie_within_the_row(offsets, batched):
    assert verdict_of(graph_of(f"i = Add(start, {offsets}) y = Gather(flat, i)", 4)).batched == batched


def test_places_counted_on_another_input_may_reach_the_next_row():
    body = f"""{NUMBERS} t = Shape(z) length = Gather(t, i1) q = Range(i0, length, i1)
        i = Add(start, q) g = Gather(flat, i) y = Add(g, z)"""
    assert not verdict_of(
        parse(f"(float[N,S] x, float[N,S] z) => (float[] y) {{ {body} }}", **WEIGHTS)
    ).batched


def test_a_fault_in_the_gathered_tensor_is_the_reason():
    verdict = verdict_of(graph_of("m = Softmax<axis=0>(x) y = Gather(m, rows)"))
    assert not verdict.batched and "Softmax node" in verdict.reason
