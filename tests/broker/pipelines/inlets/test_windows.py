"""Count, time and segment windows, on the fake clock. The pipeline returns the window that it is given."""

import numpy as np
import pytest

from inferlane_schemas.arrays.values import pack_values
from inferlane_schemas.wire.client import Close, Pause, Refused, Restore
from inferlane_schemas.wire.common import Failure, TensorSpec
from tests.support.pipeline_rig import pipeline, step

_ = None


@pytest.fixture
def windowed(start):
    return lambda broker=None, **window: start(
        pipeline({"n": step("same")}, windows={"x": window}), **broker or {}
    )


def finished(rig, sender):
    sender.end()
    rig.worker.run()
    return sender.got()


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"size": 2}, [_, [1, 2], _, [3, 4], [5]]),
        ({"size": 2, "padding": True}, [_, [1, 2], _, [3, 4], [5, 0]]),
        ({"size": 2, "drop_remainder": True}, [_, [1, 2], _, [3, 4], _]),
        ({"size": 3, "stride": 1}, [_, _, [1, 2, 3], [2, 3, 4], [3, 4, 5]]),
        ({"size": 4, "stride": 2}, [_, _, _, [1, 2, 3, 4], [3, 4, 5]]),
        ({"size": 2, "stride": 3}, [_, [1, 2], _, _, [4, 5]]),
    ],
)
def test_count_windows(windowed, window, expected):
    assert windowed(**window).through(1, 2, 3, 4, 5).got() == expected


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_items_stack_or_join_on_an_axis(windowed, axis):
    items = list(np.arange(72).reshape(3, 2, 3, 4))
    if axis is not None:
        items[1] = items[1].take([0], axis)
    expected = np.stack(items) if axis is None else np.concatenate(items, axis)
    assert windowed(size=3, axis=axis).through(*items).got() == [_, _, expected.tolist()]


def test_a_timeout_runs_the_open_window_and_the_next_starts_afresh(windowed):
    rig = windowed(size=3, timeout_ms=100, padding=True)
    sender = rig.sender()
    sender.put(1)
    rig.advance_to(0.099)
    sender.put(2)
    assert rig.worker.holding == []
    rig.advance_to(0.1)
    sender.put_all([3, 4, 5])
    assert finished(rig, sender) == [_, [1, 2, 0], _, _, [3, 4, 5]]


@pytest.mark.parametrize("bad", [[1, 2], 1.5, np.array("text", object)])
def test_skipped_and_bad_items_leave_empty_places(windowed, bad):
    rig = windowed(size=4, padding=True)
    sender = rig.sender()
    sender.put_all([1, bad, 3])
    sender.skip()
    sender.put(5)
    assert finished(rig, sender) == [_, "invalid_input", [1, 0, 3, 0], _, [5, 0, 0, 0]]


def test_windows_never_mix_streams(windowed):
    rig = windowed(size=2)
    left, right = rig.sender(), rig.sender()
    for value in (1, 2):
        left.put(value)
        right.put(-value)
    assert (finished(rig, left), finished(rig, right)) == ([_, [1, 2]], [_, [-1, -2]])


@pytest.mark.parametrize(("drop", "last"), [(False, [5]), (True, _)])
def test_time_windows_follow_the_timestamps(windowed, drop, last):
    rig = windowed(duration_s=0.1, drop_remainder=drop)
    sender = rig.sender()
    for value, timestamp in enumerate([0.2, 0.29, 0.3, 0.1, None, 0.9]):
        sender.put(value, timestamp=timestamp)
    assert finished(rig, sender) == [_, [0, 1], [2], "invalid_input", "invalid_input", last]


def test_wall_clock_timestamps_on_a_border_open_their_own_window(windowed):
    rig = windowed(duration_s=0.1)
    sender = rig.sender()
    for tenth in range(20):
        sender.put(tenth, timestamp=(17_000_000_000 + tenth) / 10)
    assert finished(rig, sender) == [[tenth] for tenth in range(20)]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"segment": True}, [_, [0, 1], [2]]),
        ({"segment": True, "drop_remainder": True}, [_, [0, 1], _]),
        ({"duration_s": 9}, [_, [0, 1], [2]]),
        ({"duration_s": 9, "drop_remainder": True}, [_, _, _]),
    ],
)
def test_the_end_of_a_segment_closes_a_window(windowed, window, expected):
    rig = windowed(**window)
    sender = rig.sender()
    for value in range(3):
        sender.put(value, timestamp=value, end_segment=value == 1)
    assert finished(rig, sender) == expected


def test_a_bad_item_still_ends_its_segment_and_so_does_each_item_of_a_run(windowed):
    rig = windowed(segment=True)
    sender = rig.sender()
    sender.put([1])
    sender.put([2, 2], end_segment=True)
    sender.send(3, 4, end_segment=True)
    assert finished(rig, sender) == [[[1]], "invalid_input", [[3]], [[4]]]


def test_an_item_that_missed_its_deadline_stays_in_its_window(windowed):
    rig = windowed(size=2)
    sender = rig.sender()
    sender.put(1, ttl_ms=10)
    rig.advance_to(1)
    sender.put(2)
    assert finished(rig, sender) == ["deadline_exceeded", [1, 2]]


def test_requests_without_an_order_are_refused(windowed):
    sender = windowed(size=2).sender(ordered=False)
    sender.put(1)
    assert sender.got() == ["invalid_input"] and "use a stream or map" in sender.results[0].error.message


def test_a_window_is_not_aligned_after_a_reconnection_if_its_producer_keeps_nothing(windowed):
    rig = windowed(size=2)
    sender = rig.sender(seq=1)
    sender.seq = 1
    sender.put_all([2, 3, 4])
    assert finished(rig, sender) == ["not_aligned", _, [3, 4]]


@pytest.mark.parametrize("name", ["", "door"])
def test_a_vanished_producer_s_window_is_freed(windowed, name):
    rig = windowed(size=9)
    sender = rig.sender(name=name)
    sender.put_all([1, 2])
    sender.vanish()
    rig.advance_to(60)
    rig.worker.run()
    rig.assert_empty()


def test_drop_oldest_drops_whole_windows(windowed):
    rig = windowed(size=2)
    sender = rig.sender(overflow="drop_oldest", max_pending=2)
    sender.put_all(range(10))
    assert finished(rig, sender)[1::2] == [[0, 1], [2, 3], "dropped", "dropped", [8, 9]]


def test_a_closed_window_counts_against_the_broker_s_room(windowed):
    rig = windowed(size=10, stride=1)
    sender = rig.sender()
    sender.put_all(np.zeros((29, 1000)))
    assert rig.broker.admission.total.bytes >= 20 * 10 * 8000
    assert len(finished(rig, sender)) == 29


def test_open_windows_never_fill_the_broker(windowed):
    rig = windowed({"max_queue_mb": 1}, segment=True)
    sender = rig.sender()
    for index in range(200):
        sender.put(np.zeros(1000), end_segment=index == 39)
        rig.worker.run()
        if index == 39:
            assert sender.got().count("too_large") == 10
    assert sender.heard(Pause) == [] and len(finished(rig, sender)) == 200


def test_one_run_of_items_cannot_close_more_windows_than_there_is_room_for(windowed):
    rig = windowed({"max_queue_mb": 4}, size=50, stride=1)
    sender = rig.sender()
    items = np.arange(150).repeat(1000)
    sender.send_raw((TensorSpec("x", "int64", (1000,)),), [items.tobytes()], count=150)
    while held := rig.worker.held:
        assert rig.broker.admission.total.bytes < 5 << 20
        rig.worker.answer(*held[0])
    windows = [result.outputs["y"][:, 0].tolist() for result in sender.results[49:]]
    assert windows == [list(range(first, first + 50)) for first in range(101)]
    sender.end()


def test_an_item_that_failed_in_its_sender_still_ends_its_segment(windowed):
    rig = windowed(segment=True)
    sender = rig.sender()
    sender.put(1)
    sender.send_raw((), [], error=Failure("deadline_exceeded", "late"), end_segment=True)
    sender.put(3)
    assert finished(rig, sender) == [[1], "deadline_exceeded", [3]]


def reopened(rig, sender, values, spoil=lambda kept: kept):
    """The stream on a new connection, with what a producer that rebuilds would have kept."""
    outcomes = [outcome for outcome in sender.outcomes if outcome.count]
    snapshot = [outcome.snapshot for outcome in outcomes if outcome.snapshot][-1]
    sender.say(Close(0, moved=True))
    again = rig.sender(seq=len(outcomes), rebuilds=True, snapshot=snapshot)
    for each in spoil([o for o in outcomes if o.note and o.seq >= outcomes[-1].keep_from]):
        tensors, parts = pack_values({"x": np.asarray(values[each.seq])})
        again.say(Restore(0, each.seq, tensors, each.note), parts)
    again.seq = len(outcomes)
    again.put_all(values[again.seq :])
    return again


@pytest.mark.parametrize("cut", range(2, 9))
@pytest.mark.parametrize("window", [{"size": 4}, {"size": 4, "stride": 1}, {"size": 2, "stride": 3}])
def test_a_window_is_rebuilt_from_what_its_producer_kept(windowed, window, cut):
    rig, values = windowed(**window), [1, 2, [0, 0], 4, 5, 6, 7, 8, 9]
    expected = rig.through(*values).got()
    sender = rig.sender(rebuilds=True)
    sender.put_all(values[:cut])
    rig.worker.run()
    assert sender.got() + finished(rig, reopened(rig, sender, values)) == expected


def test_a_window_that_lacks_a_kept_item_is_not_aligned(windowed):
    rig, values = windowed(size=4), list(range(8))
    sender = rig.sender(rebuilds=True)
    sender.put_all(values[:3])
    again = reopened(rig, sender, values, spoil=lambda kept: kept[1:])
    assert finished(rig, again) == [_, "not_aligned", _, _, _, [4, 5, 6, 7]]


def test_a_snapshot_that_no_broker_gave_is_refused(windowed):
    sender = windowed(size=2).sender(rebuilds=True, snapshot=b"[1]")
    assert [refusal.error.code for refusal in sender.heard(Refused)] == ["invalid_input"]


def test_an_item_that_expires_while_it_waits_for_room_still_ends_its_segment(windowed):
    rig = windowed({"max_queue_mb": 16}, segment=True, axis=0)
    sender = rig.sender()
    sender.put(np.full(100_000, 1), end_segment=True)
    sender.put(np.full(300_000, 2))
    sender.put([2], end_segment=True, ttl_ms=100)
    rig.advance_to(0.2)
    rig.worker.run()
    sender.put([3], end_segment=True)
    windows = [got if isinstance(got, str) else set(got) for got in finished(rig, sender)]
    assert windows == [{1}, {2}, "deadline_exceeded", {3}]


def test_requests_behind_a_window_that_never_closes_do_not_fill_the_broker(start):
    windows = {name: {"duration_s": 1} for name in "ab"}
    rig = start(pipeline({"n": step("add")}, inputs="ab", windows=windows), max_queue_mb=1)
    senders = [rig.sender() for _ in range(3)]
    for second in range(40):
        for sender in senders:
            feed = {"a": np.zeros(2000), "b": np.zeros(2000)} if second else {"a": 1}
            sender.put(feed, timestamp=second)
            rig.worker.run()
    for sender in senders:
        assert sender.heard(Pause) == [] and finished(rig, sender)[0] == "not_aligned"


def test_the_end_of_a_stream_does_not_move_the_windows_that_a_next_broker_rebuilds(windowed):
    rig, values = windowed(size=2, stride=3), [0, 1, 2, 3, 4, 5]
    sender = rig.sender(rebuilds=True)
    sender.put_all(values[:4])
    sender.end()
    rig.worker.run()
    assert finished(rig, reopened(rig, sender, values)) == [[3, 4], _]
