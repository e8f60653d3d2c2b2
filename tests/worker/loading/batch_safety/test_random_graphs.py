"""The graph analysis alone, with no trials to catch its mistakes, against bare onnxruntime."""

import pytest

from inferlane_worker.loading.batch_safety.free_axis import free_batch_axis
from inferlane_worker.loading.batch_safety.verdict import judge
from inferlane_worker.models.files.ports import input_ports
from tests.support.graphs import assert_rows_independent, assert_same, bare, normal
from tests.support.random_graphs import RandomGraph

GRAPHS = 600
BY_NUMBER = (
    "move_gather_by_count",
    "move_gather_by_pairs",
    "move_gather_from_merged",
    "move_add_count",
    "move_transpose",
    "move_reshape",
)


def batchable(rows, fixed, only=()):
    found = 0
    for seed in range(GRAPHS):
        graph = RandomGraph(seed, rows, fixed, only)
        model = graph.model()
        verdict = judge(model, input_ports(model))
        if verdict.batched:
            found += 1
            yield model, verdict, graph.shape[1:]
    assert GRAPHS // 10 < found < GRAPHS * 9 // 10


def runs(run, feed):
    try:
        run(feed)
    except Exception:
        return False
    return True


@pytest.mark.parametrize(
    ("rows", "only"), [(1, ()), (2, ()), (3, ()), (4, ()), (2, BY_NUMBER), (3, BY_NUMBER)]
)
def test_a_batchable_graph_gives_each_row_its_lone_answer(rows, only):
    for model, verdict, shape in batchable(rows, fixed=False, only=only):
        run = bare(model)
        for count in (2, 3, 4):
            # A failed batch is split by the worker, so only wrong answers count.
            if runs(run, feed := {"x": normal(count, *shape)}):
                assert_rows_independent(run, verdict, feed)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_batchable_fixed_graph_keeps_its_answers_when_freed(rows):
    for model, verdict, shape in batchable(rows, fixed=True):
        exported, x = bare(model), normal(rows, *shape)
        if not runs(exported, {"x": x}):
            continue
        assert_rows_independent(exported, verdict, {"x": x})

        free_batch_axis(model, input_ports(model), verdict)
        freed = bare(model)
        assert_same(freed({"x": x})["y"], exported({"x": x})["y"])
        verdict = judge(model, input_ports(model))
        assert verdict.batched and verdict.fixed_rows is None
        assert_rows_independent(freed, verdict, {"x": normal(5, *shape)})
