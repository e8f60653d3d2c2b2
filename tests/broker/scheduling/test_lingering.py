"""Live streams whose requests come close together wait briefly for one another, and share a worker."""

import pytest
from msgspec.structs import replace

from inferlane_schemas.wire.worker import Credit, Jobs
from tests.support.broker_rig import BrokerRig, FakeClient, FakeWorker, kill, offer

LIGHT = Credit(8, 1 << 30, 4, 0.012, max_wait_s=None)


class Cameras:
    """They take turns to send, `gap_s` apart, to two workers that answer at once."""

    def __init__(self, count=12, gap_s=0.008, credit=LIGHT, named=False, **terms):
        self.rig, self.gap_s, self.terms = BrokerRig(), gap_s, terms
        self.workers = [FakeWorker(self.rig), FakeWorker(self.rig)]
        for worker in self.workers:
            worker.offer(replace(offer(), credit=credit))
        self.streams = [
            FakeClient(self.rig, name=str(number) * named, overflow="drop_oldest", max_pending=1)
            for number in range(count)
        ]
        self.sent = 0
        for _ in range(150):
            self.film()
            self.answer()
        self.rig.advance_to(self.rig.now + 0.034)
        self.answer()
        for worker in self.workers:
            self.rig.mail[worker.peer].clear()

    def film(self):
        self.rig.advance_to(self.rig.now + self.gap_s)
        camera = self.streams[self.sent % len(self.streams)]
        camera.send(self.sent, **self.terms)
        self.sent += 1
        return camera

    def answer(self):
        return [tag for worker in self.workers for tag in worker.answer_all()]

    @property
    def messages(self):
        return [message.jobs for worker in self.workers for message in worker.heard(Jobs)]


def test_frames_that_come_within_33_ms_go_to_one_worker_together():
    cameras = Cameras()
    for _ in range(4):
        cameras.film()
    assert not cameras.messages
    cameras.rig.advance_to(cameras.rig.now + 0.01)

    [jobs] = cameras.messages
    assert sum(job.count for job in jobs) == 4 and jobs[0].waited_ms == pytest.approx(1000 / 30)


def test_they_leave_once_they_would_take_a_worker_as_long():
    cameras = Cameras(credit=replace(LIGHT, batch_s=0.048))
    cameras.film()
    assert not cameras.answer()
    cameras.film()
    assert cameras.answer() == [150, 151]


@pytest.mark.parametrize(
    "setting",
    [
        {"count": 3, "gap_s": 0.033},
        {"count": 1},
        {"ttl_ms": 50.0},
        {"priority": 1},
        {"credit": replace(LIGHT, max_wait_s=0.0)},
        {"credit": replace(LIGHT, batch_s=0.06)},
    ],
    ids=["few frames", "one quick camera", "a near deadline", "priority", "max_wait_ms", "a slow model"],
)
def test_a_frame_goes_at_once(setting):
    cameras = Cameras(**setting)
    cameras.film()
    assert cameras.answer() == [150]


def test_another_request_ends_the_wait_and_no_frame_lingers_for_a_while():
    cameras = Cameras()
    cameras.film()
    FakeClient(cameras.rig).send(999)
    assert sorted(cameras.answer()) == [150, 999]
    cameras.film()
    assert cameras.answer() == [151]


def test_no_frame_lingers_beside_a_slow_worker():
    cameras = Cameras()
    FakeWorker(cameras.rig, batch=1, batch_s=0.06)
    cameras.film()
    assert cameras.answer() == [150]


def test_a_frame_that_lingers_is_not_dropped_for_its_successor():
    cameras = Cameras()
    camera = cameras.film()
    camera.send(999)
    assert cameras.answer() + cameras.answer() == [150, 999]
    assert not any(code for _, code in camera.endings)


def test_lingering_frames_outlast_their_workers():
    cameras = Cameras()
    cameras.film()
    for worker in cameras.workers:
        kill(worker)
    cameras.rig.advance_to(cameras.rig.now + 0.1)
    assert FakeWorker(cameras.rig).answer_all() == [150]


def test_an_urgent_request_gets_a_worker_to_itself():
    cameras = Cameras()
    cameras.film()
    FakeClient(cameras.rig).send(999, priority=1)
    assert sorted(worker.tags for worker in cameras.workers) == [[150], [999]]


def test_with_no_worker_free_the_newest_frame_replaces_the_others():
    cameras = Cameras()
    FakeClient(cameras.rig).send(*range(1000, 1016))
    camera = cameras.film()
    camera.send(998)
    camera.send(999)
    assert [tag for tag in cameras.answer() + cameras.answer() if tag < 1000] == [999]


def test_the_broker_rests_from_its_clients_until_the_frames_leave():
    cameras = Cameras(named=True)
    rig, resting = cameras.rig, cameras.rig.broker.resting
    rig.living = cameras.workers
    for _ in range(60):
        cameras.film()
        resting.begin(rig.now)
        cameras.answer()
    rig.advance_to(rig.now + 0.034)
    cameras.answer()
    cameras.film()
    resting.begin(rig.now)
    assert resting.until == pytest.approx(rig.now + 1 / 30) == rig.broker.dispatcher.next_wake()
