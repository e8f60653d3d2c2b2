"""The loader and the graph analysis against ONNX's operator cases."""

import contextlib

import pytest

from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.batch_safety.rules.trace import trace
from inferlane_worker.loading.inspection import inspect_model
from tests.support.graphs import assert_rows_independent, by_name, load
from tests.support.operator_cases import chosen_cases


def check_rows(model, case):
    """Whether the graph alone, before any probe, was judged batchable; if so, the case must bear that out."""
    verdict = inspect_model(model.config).verdict
    if not verdict.batched or len({len(case.feed[name]) for name in verdict.row_inputs}) > 1:
        return False
    assert_rows_independent(by_name(model), verdict, case.feed, tolerance=2e-3)
    return True


@pytest.mark.timeout(900)
def test_operator_cases_load_and_are_judged_soundly(tmp_path, subtests):
    cases = [case for case in chosen_cases(150) if case.has_only_tensors and case.passes_bare()]
    batched = 0
    for case in cases:
        with subtests.test(case.name):
            model = load(case.model, tmp_path)
            assert case.matches(by_name(model)(case.feed))
            for name, value in trace(case.model, model.inputs, (), None).outputs.items():
                real = case.expected[name].shape
                inferred = zip(real if value.shape is None else value.shape, real, strict=True)
                assert all(size == truth for size, truth in inferred if isinstance(size, int))
            batched += check_rows(model, case)
            # The runtime refuses some operators whose settings have a free size.
            with contextlib.suppress(SetupError):
                batched += check_rows(load(case.with_free_rows(), tmp_path), case)
    assert batched > len(cases) / 2
