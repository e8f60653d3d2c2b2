"""ONNX's operator cases through the loader, the graph analysis and a running service.

A sample runs, or every case under `make test-operators`.
"""

import contextlib
import fcntl
import os
import pickle

import pytest

from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.batch_safety.rules.trace import trace
from inferlane_worker.loading.inspection import inspect_model
from tests.support.graphs import assert_rows_independent, by_name, load, save
from tests.support.operator_cases import chosen_cases
from tests.support.service import serve

SAMPLE = 150
MODELS_A_SERVICE = 200
COPIES = 5


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    """ONNX takes seconds to generate the cases, so the first of xdist's processes does it for all."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return chosen_cases(SAMPLE)
    with (tmp_path_factory.getbasetemp().parent / "operator-cases").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (pickled := file.read()):
            file.write(pickled := pickle.dumps(chosen_cases(SAMPLE)))
    return pickle.loads(pickled)


@pytest.mark.timeout(1800)
def test_what_bare_onnxruntime_passes_passes_through_the_service(chosen, tmp_path, subtests):
    cases = [case for case in chosen if case.has_only_tensors and case.passes_bare()]
    assert len(cases) > SAMPLE / 2
    for start in range(0, len(cases), MODELS_A_SERVICE):
        group = cases[start : start + MODELS_A_SERVICE]
        paths = [save(case.model, tmp_path, case.name) for case in group]
        with serve(*paths) as service, service.client() as client:
            for case in group:
                with subtests.test(case.name):
                    client.wait_ready(case.name, timeout_s=60)
                    futures = [client.submit(case.name, case.feed) for _ in range(COPIES)]
                    assert all(case.matches(future.result()) for future in futures)


def test_what_cannot_travel_is_refused_at_load_by_name(chosen, tmp_path):
    refused = 0
    for case in chosen:
        if odd := case.unservable_ports():
            with pytest.raises(SetupError) as refusal:
                load(case.model, tmp_path)
            assert any(f'put "{name}"' in str(refusal.value) for name in odd), case.name
            refused += 1
    assert refused > 5


def check_rows(model, case):
    """Whether the graph alone, before any probe, was judged batchable; if so, the case must bear that out."""
    verdict = inspect_model(model.config).verdict
    if not verdict.batched or len({case.feed[n].shape[verdict.axis(n)] for n in verdict.row_inputs}) > 1:
        return False
    assert_rows_independent(by_name(model), verdict, case.feed, tolerance=2e-3)
    return True


@pytest.mark.timeout(900)
def test_operator_cases_load_and_are_judged_soundly(chosen, tmp_path, subtests):
    cases = [case for case in chosen if case.has_only_tensors and case.passes_bare()]
    batched = 0
    for case in cases:
        with subtests.test(case.name):
            model = load(case.model, tmp_path)
            assert case.matches(by_name(model)(case.feed))
            for name, value in trace(case.model, model.inputs, {}, None).outputs.items():
                real = case.expected[name].shape
                inferred = zip(real if value.shape is None else value.shape, real, strict=True)
                assert all(size == truth for size, truth in inferred if isinstance(size, int))
            batched += check_rows(model, case)
            # The runtime refuses some operators whose settings have a free size.
            with contextlib.suppress(SetupError):
                batched += check_rows(load(case.with_free_rows(), tmp_path), case)
    assert batched > len(cases) / 2
