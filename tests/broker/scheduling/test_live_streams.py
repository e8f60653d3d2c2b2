"""Streams with `drop_oldest` on a model that cannot keep up: their newest requests run, in fair turns."""

from collections import Counter

import pytest
from msgspec.structs import replace

from inferlane_schemas.wire.worker import Credit
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, offer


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


@pytest.mark.parametrize("priority", [0, 1])
def test_frames_share_the_batch_of_a_request_that_waits_in_the_worker(priority):
    rig, worker, streams = cameras(4, batch=8)
    film(streams[0], 0)
    film(streams[1], 1)
    film(FakeClient(rig), 99, priority=priority)
    assert worker.tags == [0, 99, 1]
    film(streams[0], 10)
    worker.answer()
    assert worker.tags == [99, 1, 10]


def test_a_worker_that_waits_for_full_batches_gets_them_ahead():
    rig = BrokerRig()
    worker = FakeWorker(rig)
    worker.offer(replace(offer(), credit=Credit(4, 1 << 30, 2, 0.1, max_wait_s=0.005)))
    for tag in range(5):
        film(FakeClient(rig, overflow="drop_oldest", max_pending=1), tag)
    assert worker.tags == [0, 1, 2, 3]


def test_a_worker_that_comes_free_gets_one_whole_batch_of_the_freshest():
    _, worker, streams = cameras(7, batch=4)
    for tag, camera in enumerate(streams):
        film(camera, tag)
    assert worker.answer() == [0]
    assert worker.tags == [6, 5, 4, 3]


def test_a_batch_that_shrinks_does_not_leave_frames_waiting_in_the_worker():
    _, worker, streams = cameras(7, batch=4)
    for tag, camera in enumerate(streams):
        film(camera, tag)
    worker.answer()
    worker.offer(offer(rows=8, batch=2, batch_s=0.1))
    film(streams[0], 10)
    assert worker.tags == [6, 5, 4, 3]


def test_frames_go_in_the_smaller_batch_that_the_worker_names_for_them():
    _, worker, streams = cameras(7)
    worker.offer(replace(offer(), credit=Credit(8, 1 << 30, 4, 0.4, live_batch=2)))
    for tag, camera in enumerate(streams):
        film(camera, tag)
    worker.answer()
    assert worker.tags == [6, 5]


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


def test_a_slow_camera_does_not_wait_out_a_round_of_quick_ones():
    _, worker, (slow, *quick) = cameras(7)
    for _ in range(30):
        for camera in quick:
            film(camera, 1, ttl_ms=5000.0)
        worker.answer()
    film(slow, 2, ttl_ms=5000.0)
    assert [worker.answer(), worker.answer()] == [[1], [2]]


@pytest.mark.parametrize("opening", [{}, {"overflow": "drop_oldest", "max_pending": 1}])
def test_callers_that_open_a_stream_for_each_request_starve_no_lasting_stream(opening):
    rig = BrokerRig()
    worker, lasting = FakeWorker(rig, rows=1, batch=1), FakeClient(rig, **opening)
    for _ in range(4):
        FakeClient(rig).send(1)
    lasting.send(2)
    served = Counter()
    for _ in range(200):
        served.update(tags := worker.answer())
        film(lasting if tags == [2] else FakeClient(rig), *tags)
    assert 20 < served[2] < 60


def test_under_overload_a_frame_that_has_waited_gives_way_to_its_successor():
    rig, worker, streams = cameras(12)
    sent_at, waits, served = {}, [], Counter()
    for tick in range(2400):
        rig.advance_to(tick * 0.025)
        if tick % 2:
            worker.answer()
        sent_at[tag := tick * 5 % 12] = rig.now
        streams[tag].send(tag)
        if tick % 2 and tick > 48:
            waits += (rig.now - sent_at[tag] for tag in worker.tags)
            served.update(worker.tags)
    assert max(waits) < 0.15
    assert len(served) == 12 and max(served.values()) - min(served.values()) <= 3


def test_a_camera_that_stops_under_overload_gets_the_result_of_its_last_frame():
    rig, worker, streams = cameras(12)
    for tick in range(280):
        rig.advance_to(tick * 0.025)
        if tick % 2:
            worker.answer()
        if tick < 240 or tick % 12 > 3:
            streams[tick % 12].send(tick)
    assert [camera.endings[-1] for camera in streams[:4]] == [(19, None)] * 4
