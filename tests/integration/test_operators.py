"""ONNX's operator cases through a running service: a sample, or all of them under `make test-operators`."""

import pytest

from inferlane_schemas.errors import SetupError
from tests.support.graphs import load, save
from tests.support.operator_cases import chosen_cases
from tests.support.service import serve

SAMPLE = 150
MODELS_A_SERVICE = 200
COPIES = 5


@pytest.mark.timeout(1800)
def test_what_bare_onnxruntime_passes_passes_through_the_service(tmp_path, subtests):
    cases = [case for case in chosen_cases(SAMPLE) if case.has_only_tensors and case.passes_bare()]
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


def test_what_cannot_travel_is_refused_at_load_by_name(tmp_path):
    refused = 0
    for case in chosen_cases(SAMPLE):
        if odd := case.unservable_ports():
            with pytest.raises(SetupError) as refusal:
                load(case.model, tmp_path)
            assert any(f'put "{name}"' in str(refusal.value) for name in odd), case.name
            refused += 1
    assert refused > 5
