"""The times that `send` gives frames, and how many it keeps for `--draw`."""

import threading

import numpy as np
import pytest

from inferlane import Frame
from inferlane.files import Item
from inferlane_cli.commands.send.pending import MAX_BYTES, Kept, Pending, Sent
from inferlane_cli.commands.send.timeline import Timeline, with_video_ends
from tests.support.service import until

FRAME = Frame.gray(np.zeros((2, 2), np.uint8))


def video(name, *times):
    return [Item(f"{name}#{number}", FRAME, pts=time) for number, time in enumerate(times)]


def test_times_rise_through_several_files_and_a_clock_that_steps_back():
    items = [*video("a", 1, 1.5), *video("b", 9, 9.1, 3, 3.2), Item("c.png", FRAME), Item("d.png", FRAME)]
    assert list(map(Timeline().time_of, items)) == pytest.approx([1, 1.5, 2, 2.1, 2.2, 2.4, 2.6, 2.64])


def test_a_video_ends_a_segment_at_its_last_frame_and_not_at_damage():
    first, second = video("a", 0, 1)
    damage = Item("a", error="damaged")
    items = [first, damage, second, damage, *video("b", 0), Item("c.png", FRAME), *video("d", 0)]
    marked = list(with_video_ends(items))
    assert [item.source for item in marked] == [item.source for item in items]
    assert [item.source for item in marked if item.end_segment] == ["a#1", "b#0"]


@pytest.mark.parametrize(("size", "most"), [(MAX_BYTES // 3, 3), (2 * MAX_BYTES, 1)])
def test_kept_frames_are_limited_in_bytes(size, most):
    frame, pending, added = Frame.gray(np.broadcast_to(np.uint8(0), (1, size))), Pending(), []

    def add_all():
        for number in range(20):
            pending.add(Sent(Kept(frame, number)))
            added.append(number)

    threading.Thread(target=add_all, daemon=True).start()
    for number in range(20):
        until(lambda number=number: len(added) >= min(number + most, 20))
        assert len(added) <= number + most and pending.take().kept.time_s == number
