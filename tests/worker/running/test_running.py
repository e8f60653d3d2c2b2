"""Whatever shares a batch, each request gets the answer that it would get alone."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from inferlane_schemas.config.tables import PaddingConfig
from inferlane_schemas.wire.model_info import Port
from inferlane_worker import worker
from inferlane_worker.models.model import ExecutionError
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import DeviceBroken, run
from tests.support.fake_models import BAD, BY_ROWS, SINGLY, X, Y, answer_to, doubler
from tests.support.worker_rig import WARM, WorkerRig, answered, rows


def test_a_request_larger_than_a_batch_is_split_and_joined():
    rig = WorkerRig(max_batch=8, max_wait_ms=1)
    requests = [rows(*range(20)), rows(*range(20, 25)), rows(*range(25, 30))]
    jobs = [rig.give(x) for x in requests]
    rig.work(at=1)
    assert max(rig.sizes) == 8
    assert sum(rig.sizes) == 30
    assert [rig.results[job] for job in jobs] == [answered(x) for x in requests]


@pytest.mark.parametrize("guilty", range(8))
@pytest.mark.parametrize("per_job", [1, 8])
def test_a_failed_batch_is_halved_until_the_guilty_request_stands_alone(guilty, per_job):
    rig = WorkerRig(max_batch=8, max_wait_ms=1)
    requests = [rows(BAD if value == guilty else value) for value in range(8)]
    jobs = [rig.give(*requests[first : first + per_job]) for first in range(0, 8, per_job)]
    rig.work()
    expected = answered(*requests) | {guilty: "model_failed"}
    assert [rig.results[job][i] for job in jobs for i in range(per_job)] == list(expected.values())
    # The whole, two halves at each of three levels, and one check of the device.
    assert len(rig.feeds) <= 8


def test_a_bad_row_fails_its_split_request_once_and_no_other():
    rig = WorkerRig(max_batch=4)
    split, other = rig.give(rows(1, 2, 3, 4, 5, BAD, 7, 8, BAD)), rig.give(rows(10))
    rig.work()
    assert rig.results == {split: {0: "model_failed"}, other: answered(rows(10))}
    assert rig.worker.idle


def test_a_device_that_fails_on_what_it_once_took_blames_no_request():
    def works_once(feed):
        if len(rig.feeds) > 1:
            raise ExecutionError("device lost")
        return doubler(feed)

    rig = WorkerRig(works_once)
    rig.give(rows(1))
    rig.work()
    job = rig.give(rows(2))
    with pytest.raises(DeviceBroken, match="device lost"):
        rig.work()
    assert job not in rig.results


def test_a_wrong_dtype_is_refused_without_an_execution():
    rig = WorkerRig()
    wrong, right = rig.give(rows(1).astype(np.int32)), rig.give(rows(2))
    rig.work()
    assert rig.results == {wrong: {0: "invalid_input"}, right: answered(rows(2))}
    assert rig.batches == [[2]]


def test_a_request_with_no_rows_is_answered():
    rig = WorkerRig()
    empty, other = rig.give(rows()), rig.give(rows(1))
    rig.work()
    assert rig.results == {empty: {0: {"y": []}}, other: answered(rows(1))}


def test_an_unbatched_model_gets_each_package_as_it_is():
    rig = WorkerRig(verdict=SINGLY, max_batch=2)
    job = rig.give(rows(1, 2, 3), rows(4, 5, 6))
    rig.work()
    assert rig.batches == [[1, 2, 3], [4, 5, 6]]
    assert rig.results[job] == answered(rows(1, 2, 3), rows(4, 5, 6))


def test_a_fixed_batch_is_filled_with_copies_that_are_never_published():
    rig = WorkerRig(verdict=replace(BY_ROWS, fixed_rows=4))
    requests = [rows(value) for value in range(1, 6)]
    job = rig.give(*requests)
    rig.work()
    assert rig.batches == [[1, 2, 3, 4], [5, 5, 5, 5]]
    assert rig.results == {job: answered(*requests)}


def test_filler_repeats_the_same_row_of_every_input_with_its_padding():
    rig = WorkerRig(
        lambda feed: [feed["x"] + feed["shift"]],
        verdict=replace(BY_ROWS, row_inputs=("x", "shift")),
        inputs=(X, Port("shift", "int64", ("N", 1))),
        batch_sizes=[4],
        padding=PaddingConfig(value=9),
    )
    rig.give({"x": rows(1, width=3), "shift": rows(10, width=1)})
    rig.give({"x": rows(2, width=2), "shift": rows(20, width=1)})
    rig.work()
    [feed] = rig.feeds
    assert feed["x"].tolist() == [[1, 1, 1], *[[2, 2, 9]] * 3]
    assert feed["shift"].tolist() == [[10], [20], [20], [20]]


def refuse_zeros(feed):
    if 0 in feed["x"]:
        raise ExecutionError("division by zero")
    return doubler(feed)


@pytest.mark.parametrize("samples", [(), WARM])
@pytest.mark.parametrize("settings", [{"batch_sizes": [4]}, {"verdict": replace(BY_ROWS, fixed_rows=4)}])
def test_filler_fails_neither_a_short_request_nor_an_empty_one(settings, samples):
    rig = WorkerRig(refuse_zeros, samples=samples, **settings)
    short, empty = rig.give(rows(3)), rig.give(rows(width=5))
    rig.work()
    assert rig.results == {short: answered(rows(3)), empty: {0: {"y": []}}}
    assert rig.sizes == [4, 4]


def test_outputs_that_lose_rows_end_batching_and_are_never_split_by_guessing():
    rig = WorkerRig(lambda feed: [answer_to(feed["x"][feed["x"][:, 0] > 1])])
    none, one = rig.give_each([1, 2])
    rig.work()
    assert rig.results == {none: {0: {"y": []}}, one: answered(rows(2))}
    assert not rig.offer.info.batched
    assert "now runs unbatched" in rig.worker.notices[0]


def test_requests_share_a_batch_only_where_their_inputs_without_rows_are_equal():
    rig = WorkerRig(
        lambda feed: [feed["x"] * feed["scale"], feed["scale"]],
        inputs=(X, Port("scale", "int64", ())),
        outputs=(Y, Port("used", "int64", ())),
    )
    first = rig.give(*({"x": rows(value), "scale": scale} for value, scale in [(1, 10), (2, 100), (3, 10)]))
    second = rig.give({"scale": 100, "x": rows(4)})
    rig.work()
    assert sorted(rig.batches) == [[1, 3], [2, 4]]
    results = [*(rig.results[first][index] for index in range(3)), rig.results[second][0]]
    assert [(r["y"][0][0], r["used"]) for r in results] == [(10, 10), (200, 100), (30, 10), (400, 100)]


@pytest.mark.parametrize(
    ("buckets", "shapes"), [(None, [(3, 8), (1, 120)]), ([16, 128], [(3, 16), (1, 128)])]
)
def test_padding_lets_similar_lengths_share_a_batch_and_is_trimmed_again(buckets, shapes):
    rig = WorkerRig(padding=PaddingConfig(value=9, buckets=buckets))
    requests = [rows(1, width=length) for length in (5, 7, 8, 120)]
    jobs = [rig.give(x) for x in requests]
    rig.work()
    assert [feed["x"].shape for feed in rig.feeds] == shapes
    assert rig.feeds[0]["x"][0, :8].tolist() == [1] * 5 + [9] * 3
    assert [rig.results[job] for job in jobs] == [answered(x) for x in requests]


def test_work_already_here_finishes_on_the_old_version():
    rig, new = WorkerRig(), WorkerRig(lambda feed: [feed["x"]], samples=WARM)
    before = rig.give(rows(1))
    rig.worker.serve(new.replica)
    after = rig.give(rows(1))
    rig.work()
    assert rig.results == {before: answered(rows(1)), after: {0: {"y": [[1, 1]]}}}


def test_memory_levels_off_while_shapes_keep_changing():
    rig = WorkerRig()

    def objects_after(widths):
        for width in widths:
            rig.give(rows(1, width=width))
            rig.work()
        rig.feeds.clear()
        rig.results.clear()
        gc.collect()
        return len(gc.get_objects())

    level = objects_after(range(1, 600))
    assert objects_after(range(600, 1200)) < level + 200


def test_results_far_larger_than_the_broker_expects_are_returned_with_their_size(monkeypatch):
    monkeypatch.setattr(worker, "EXCESS_BYTES", 20)
    rig = WorkerRig(samples=WARM, max_batch=4, max_wait_ms=1)
    job = rig.give(*(rows(value) for value in range(6)), result_bytes=1)
    batch = rig.worker.next_batch(rig.now)
    rig.worker.finish(batch, run(assemble(batch, rig.clock), rig.clock), rig.now)
    answers = [(a.id, a.first, a.count, a.returned, a.result_bytes) for a in rig.broker.answers]
    assert answers == [(job, 0, 2, False, 0), (job, 2, 2, True, 16), (job, 4, 2, True, 0)]
    assert rig.worker.idle
