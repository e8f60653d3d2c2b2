"""Which Resize and Upsample nodes keep a NaN within its row: the graph rule against bare onnxruntime."""

import itertools

import numpy as np
import pytest

from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.batch_safety.verdict import judge
from inferlane_worker.models.files.ports import input_ports
from tests.support.graphs import bare, load, normal, parse

# Each form of the operator, with its opset. MODE stands for the interpolation.
FORMS = {
    "scales": (21, "Resize<mode=MODE>(moved, , scales)"),
    "antialias": (21, "Resize<mode=MODE, antialias=1>(moved, , scales)"),
    "sizes": (21, "Resize<mode=MODE, axes=[GROWN]>(moved, , , sizes)"),
    "opset 10": (10, "Resize<mode=MODE>(moved, scales)"),
    "upsample": (9, "Upsample<mode=MODE>(moved, scales)"),
}


def resizer(form="scales", mode="linear", rank=3, row_axis=0, rows="N"):
    """Moves the rows to `row_axis`, doubles the last of the other axes, and moves the rows back."""
    opset, node = FORMS[form]
    order = list(range(rank))
    order[0], order[row_axis] = row_axis, 0
    grown = rank - 1 - (row_axis == rank - 1)
    node = node.replace("MODE", f'"{mode}"').replace("GROWN", str(grown))
    text = f"""(float[{rows}{",4" * (rank - 1)}] x) => (float[] y) {{
        moved = Transpose<perm={order}>(x) resized = {node} y = Transpose<perm={order}>(resized) }}"""
    return parse(text, opset, scales=[1.0 + (axis == grown) for axis in range(rank)], sizes=[8])


def leaks(graph, rank):
    x = normal(5, *[4] * (rank - 1))
    x[2] = np.nan
    return bool(np.isnan(np.delete(bare(graph)({"x": x})["y"], 2, axis=0)).any())


@pytest.mark.parametrize("form", FORMS)
def test_no_graph_that_leaks_is_judged_batchable(form):
    leaking = 0
    for mode, rank in itertools.product(("nearest", "linear", "cubic"), range(2, 6)):
        for row_axis in range(rank):
            graph = resizer(form, mode, rank, row_axis)
            try:
                leaked = leaks(graph, rank)
            except Exception:
                # The runtime has no kernel for this mode on these axes.
                continue
            leaking += leaked
            batched = judge(graph, input_ports(graph)).batched
            assert not (leaked and batched), (mode, rank, row_axis)
            if mode == "nearest" or (rank >= 4 and row_axis == 0):
                assert batched, (mode, rank, row_axis)
    assert leaking or form == "antialias"


@pytest.mark.parametrize(("mode", "rank"), [("nearest", 3), ("linear", 4), ("cubic", 4), ("linear", 5)])
def test_a_safe_resize_passes_the_trials_too(mode, rank, tmp_path):
    assert load(resizer(mode=mode, rank=rank), tmp_path).verdict.batched


@pytest.mark.parametrize("rows", ["N", 4])
def test_a_leaking_resize_runs_alone_and_says_why(rows, tmp_path):
    verdict = load(resizer(rows=rows), tmp_path).verdict
    assert not verdict.batched
    assert "Resize node" in verdict.reason and "NaN" in verdict.reason


def test_an_export_for_one_row_has_no_neighbour_until_its_axis_is_freed(tmp_path):
    assert load(resizer(rows=1), tmp_path).verdict.fixed_rows == 1
    with pytest.raises(SetupError, match=r'"resized" would let a NaN .* remove free_batch_axis'):
        load(resizer(rows=1), tmp_path, free_batch_axis=True)
