"""The rules of a source, on a fake clock."""

import random
from itertools import pairwise

import pytest

from inferlane_gateway.sources.backlog import Backlog
from inferlane_gateway.sources.health import Health
from inferlane_gateway.sources.timing import FrameRate, Playback, Timestamps


def chosen(rate, times):
    return [now for now in times if rate.wants(now, has_newer=False) and not rate.on_sent(now)]


@pytest.mark.parametrize(("camera", "fps", "expected"), [(25, 5, 5), (30, 7, 7), (25, 25, 25), (10, 30, 10)])
def test_the_rate_holds_under_jitter(camera, fps, expected):
    jitter = random.Random(0)
    times = [(index + jitter.uniform(-0.2, 0.2)) / camera for index in range(100 * camera)]
    assert len(chosen(FrameRate(fps), times)) == pytest.approx(100 * expected, abs=1)


def test_an_outage_is_not_made_up_for():
    assert chosen(FrameRate(1), [0, 60, 60.1, 60.2, 60.3]) == [0, 60]


def test_a_frame_gives_way_to_a_newer_one_but_not_for_ever():
    (rate := FrameRate(1)).on_sent(0)
    assert rate.wants(0.6, has_newer=False) and not rate.wants(0.6, has_newer=True)
    assert rate.wants(1, has_newer=True)


def test_playback_keeps_time_and_goes_on_from_the_present_after_a_stall_or_a_jump():
    playback = Playback()
    steps = [
        (7, 100),
        (7.5, 100.25),
        (8, 101.25),
        (8.5, 101.25),
        (9, 110),
        (9.5, 110),
        (500, 111),
        (501, 111),
    ]
    assert [playback.wait_s(*step) for step in steps] == [0, 0.25, 0, 0.25, 0, 0.5, 0, 1]


@pytest.mark.parametrize("group", [1, 10, 100])
def test_a_slow_decoder_stays_near_the_present_and_gets_only_what_it_can_decode(group):
    backlog, taken = Backlog(), []
    for index in range(1000):
        backlog.add(index, 100, index % group == 0, now=index / 25)
        if index % 3 == 0 and backlog:
            taken.append(waiting := backlog.take())
            assert index / 25 - waiting.read_at <= 0.5
    assert taken[-1].packet >= 900
    for earlier, later in pairwise(taken):
        assert later.skipped == later.packet - earlier.packet - 1
        assert not later.skipped or later.packet % group == 0


def test_a_burst_is_kept_up_to_a_size():
    backlog = Backlog()
    for index in range(30):
        backlog.add(index, 1 << 20, index % 10 == 0, now=0)
    assert len(backlog) == 30
    for index in range(30, 41):
        backlog.add(index, 1 << 20, index % 10 == 0, now=0)
    assert len(backlog) == 1 and backlog.take().skipped == 40


def test_the_backoff_grows_to_a_limit_and_only_steady_frames_reset_it():
    health = Health(0)
    assert [health.on_failure("down", 0) for _ in range(5)] == [0.25, 0.5, 1, 2, 2]
    health.on_frame(10)
    assert health.on_failure("down", 11) == 2
    health.on_frame(20)
    health.on_frame(30)
    assert health.on_failure("down", 31) == 0.25


def test_trouble_is_the_last_failure_or_the_lack_of_frames():
    health = Health(0)
    assert health.trouble(3) is None and "no frame" in health.trouble(7)
    health.on_failure("refused", 8)
    assert health.trouble(9) == "refused"
    health.on_frame(10)
    assert health.trouble(11) is None
    health.on_progress(20)
    assert not health.is_hung(45) and health.is_hung(55)


def test_timestamps_keep_the_video_s_spacing_in_a_burst_and_rise_through_loops_and_outages():
    timestamps = Timestamps()
    frames = [(5.0, 100.0), (5.2, 100.6), (5.4, 100.6), (0.0, 100.3), (0.2, 100.7), (0.4, 130.0)]
    got = [timestamps.next(pts, read_at) for pts, read_at in frames]
    assert got == pytest.approx([100.0, 100.2, 100.4, 100.4001, 100.6001, 130.0], abs=1e-6)
