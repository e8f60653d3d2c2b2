"""A function in service in a `Worker`."""

import pytest

from tests.support.worker_rig import WorkerRig, function_of, rows


@pytest.fixture
def rig():
    rig = WorkerRig()
    rig.worker.serve(function_of("same", name="m"))
    return rig


def test_it_is_offered_unbatched_and_gets_one_request_until_it_proves_brief(rig):
    job = rig.give(rows(1, 2))
    assert rig.worker.models["m"].credit().rows == 1
    rig.work()
    assert rig.results == {job: {0: {"y": rows(1, 2).tolist()}}}
    assert (rig.offer.info.batched, rig.offer.info.max_batch) == (False, 1)
    assert rig.offer.credit.rows > 1


def test_a_job_of_several_packages_is_refused_whole(rig):
    job = rig.give(rows(1), rows(2))
    rig.work()
    assert rig.results == {job: {0: "invalid_input", 1: "invalid_input"}}
