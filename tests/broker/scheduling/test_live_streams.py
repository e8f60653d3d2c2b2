"""Streams with `drop_oldest` on a model that cannot keep up: their newest requests run, in fair turns."""

from collections import Counter

import pytest

from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker


def cameras(count, batch=1, batch_s=0.1):
    rig = BrokerRig()
    worker = FakeWorker(rig, rows=2 * batch, batch=batch, batch_s=batch_s)
    return rig, worker, [FakeClient(rig, overflow="drop_oldest", max_pending=1) for _ in range(count)]


def film(camera, tag, **terms):
    camera.rig.advance_to(camera.rig.now + 0.001)
    camera.send(tag, **terms)


@pytest.mark.parametrize("terms", [{}, {"ttl_ms": 5000.0}])
def test_a_frame_waits_for_a_long_batch_where_a_newer_one_can_replace_it(terms):
    _, worker, (first, second) = cameras(2)
    film(first, 1, **terms)
    film(second, 2, **terms)
    film(second, 3, **terms)
    assert worker.answer_all() == [1, 3]
    assert second.endings == [(0, "dropped"), (1, None)]


def test_a_brief_batch_has_its_successor_in_the_worker():
    _, worker, (first, second) = cameras(2, batch_s=0.01)
    film(first, 1)
    film(second, 2)
    assert worker.tags == [1, 2]


def test_other_streams_still_use_all_of_the_credit():
    rig, worker, [camera] = cameras(1)
    film(camera, 1)
    film(FakeClient(rig), 2)
    assert worker.tags == [1, 2]


def test_a_frame_does_not_wait_in_the_broker_for_all_of_a_long_backlog():
    rig = BrokerRig()
    worker = FakeWorker(rig, rows=8, batch=1, batch_s=0.1)
    FakeClient(rig).send(1, 2, 3)
    film(FakeClient(rig, overflow="drop_oldest", max_pending=1), 4, priority=1)
    assert worker.tags == [1, 2, 3, 4]


def test_a_worker_that_comes_free_gets_one_whole_batch_of_the_freshest():
    _, worker, streams = cameras(7, batch=4)
    for tag, camera in enumerate(streams):
        film(camera, tag)
    assert worker.answer() == [0]
    assert worker.tags == [6, 5, 4, 3]


def test_a_caller_goes_before_the_cameras_that_it_is_level_with():
    rig, worker, streams = cameras(3)
    for tag, camera in enumerate(streams):
        film(camera, tag)
    film(FakeClient(rig), 99)
    assert worker.answer_all() == [0, 99, 2, 1]


def test_the_camera_whose_frames_are_never_the_freshest_gets_its_share():
    _, worker, streams = cameras(6)
    served = Counter()
    for _ in range(60):
        for tag, camera in enumerate(streams):
            film(camera, tag)
        served.update(worker.answer() + worker.answer())
    assert len(served) == 6 and max(served.values()) - min(served.values()) <= 2
