"""A sink's decisions, on a fake clock."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane_gateway.sinks.backlog import MAX_GAPS, Limits
from inferlane_gateway.sinks.messages import MISSED, NO_END, Message, Position, gap
from inferlane_gateway.sinks.outbox import BATCH_BYTES, STRIKES, Outbox
from inferlane_gateway.sinks.reports import QUIET_S, Reports
from inferlane_gateway.sinks.resume import INTERVAL_S, ResumeFile
from inferlane_gateway.sinks.server import NoReply, Refused, ServerError, TooLarge

CLOSED = ServerError("closed")


def outbox_of(seconds=60, size=1 << 20, messages=1000):
    return Outbox(["door", "yard"], Limits(seconds, size, messages), Reports("host:1", "secret"))


def add(outbox, seqs, now=0, stream="door", epoch="a", size=10):
    for seq in seqs:
        outbox.add(Message(stream, epoch, seq, seq + 1, bytes(size)), now)


def drain(outbox, now=0):
    sent = []
    while batch := outbox.next_batch(now):
        sent += batch
        outbox.on_sent(batch, batch[-1].end, now)
    return sent


def ranges(messages):
    return [tuple(json.loads(m.payload)["gap"].values()) if m.cause else m.seq for m in messages]


@pytest.mark.parametrize("limit", [{"seconds": 2.5}, {"size": 30}, {"messages": 3}])
def test_past_each_limit_the_oldest_results_become_one_gap(limit, caplog):
    outbox = outbox_of(**limit)
    for seq in range(10):
        add(outbox, [seq], now=seq)
    add(outbox, [0], now=9, stream="yard")
    sent = drain(outbox, 9)
    assert ranges(m for m in sent if m.stream == "door") == [(0, 6), 7, 8, 9]
    assert ranges(m for m in sent if m.stream == "yard") == [0]
    assert len(caplog.messages) == 1 and '"door" has a gap, seq 0 to 6 of epoch a' in caplog.text


def test_each_epoch_has_its_own_gap_and_the_oldest_of_too_many_become_an_open_one():
    outbox = outbox_of(messages=1)
    for epoch in range(MAX_GAPS + 5):
        add(outbox, range(2), epoch=str(epoch))
    sent = drain(outbox)
    assert ranges(sent) == [(0, None)] + [(0, 1)] * (MAX_GAPS - 2) + [(0, 0), 1]
    assert [message.epoch for message in sent[:2]] == ["0", "6"]


def test_an_open_gap_outlasts_an_outage_and_hides_no_later_result():
    outbox = outbox_of(messages=1)
    add(outbox, range(2))
    outbox.add(gap("door", "a", 2, 2, NO_END), 0)
    add(outbox, range(2, 5))
    assert ranges(drain(outbox)) == [(0, 1), (2, None), (2, 3), 4]


def test_an_open_gap_starts_after_what_the_server_has():
    outbox = outbox_of()
    outbox.add(gap("door", "a", 2, 2, NO_END), 0)
    outbox.on_sent(outbox.next_batch(0), 9, 0)
    assert ranges(drain(outbox)) == [(9, None)]


def test_a_successor_starts_at_the_first_result_that_the_server_lacks():
    outbox = outbox_of()
    add(outbox, range(3, 6))
    assert outbox.positions == {"door": Position("a", 3)}


def test_a_reader_waits_for_room_only_while_the_server_works():
    outbox, third = outbox_of(messages=2), Message("door", "a", 2, 3, b"")
    add(outbox, range(2))
    assert not outbox.accepts(third)
    outbox.on_unreachable(CLOSED, 0)
    assert outbox.accepts(third)
    outbox.on_sent(outbox.next_batch(1), 1, 1)
    add(outbox, [2])
    assert not outbox.accepts(Message("door", "a", 3, 4, b""))


def test_a_result_that_is_dropped_on_its_way_is_no_gap():
    outbox = outbox_of(messages=1)
    add(outbox, [0])
    batch = outbox.next_batch(0)
    add(outbox, [1, 2])
    outbox.on_sent(batch, 1, 0)
    assert ranges(drain(outbox)) == [(1, 1), 2]


def test_what_the_server_already_has_is_neither_sent_nor_called_a_gap(caplog):
    outbox = outbox_of()
    outbox.add(gap("door", "a", 0, 50, MISSED), 0)
    outbox.on_sent(outbox.next_batch(0), 60, 0)
    add(outbox, range(50, 55))
    outbox.add(gap("door", "a", 55, 70, MISSED), 0)
    add(outbox, [70])
    assert ranges(drain(outbox)) == [(60, 69), 70]
    assert len(caplog.messages) == 1 and outbox.positions == {"door": Position("a", 71)}


def test_streams_take_turns_in_batches_of_bounded_size():
    outbox = outbox_of()
    for stream in "door", "yard":
        add(outbox, range(4), stream=stream, size=BATCH_BYTES // 2)
    assert "".join(m.stream[0] for m in drain(outbox)) == "dyyddyyd"


def test_an_outage_backs_off_and_is_two_lines_without_the_password(caplog):
    caplog.set_level(logging.INFO)
    outbox, tries = outbox_of(), []
    for now in (step / 4 for step in range(64)):
        if outbox.may_connect(now):
            tries.append(now)
            outbox.on_unreachable(ServerError("bad word secret"), now)
    assert outbox.trouble == "cannot publish to host:1: bad word ***"
    outbox.on_connected()
    assert outbox.trouble is None
    assert tries == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 11.75, 15.75]
    assert caplog.messages == [
        "cannot publish to host:1: bad word ***; retrying",
        "publishing to host:1 again",
    ]


def test_a_refused_stream_waits_alone(caplog):
    outbox = outbox_of()
    add(outbox, [0])
    for now in range(0, 50, 5):
        outbox.on_failed(outbox.next_batch(now), Refused("no"), now)
        add(outbox, [now // 5], now, "yard")
        assert [m.stream for m in drain(outbox, now)] == ["yard"]
    assert ranges(drain(outbox, 50)) == [0] and len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("error", "size", "tries", "expected"),
    [
        (TooLarge("no"), 5000, 1, (1, 1)),
        (CLOSED, 5000, STRIKES, (1, 1)),
        (CLOSED, 5000, STRIKES - 1, 1),
        (CLOSED, 500, 10, 1),
        (NoReply(), 5000, 10, 1),
        (NoReply(), BATCH_BYTES + 1, STRIKES, (1, 1)),
    ],
)
def test_only_a_large_result_that_keeps_failing_is_given_up(error, size, tries, expected):
    outbox = outbox_of()
    for seq, length in enumerate([10, size, 10]):
        add(outbox, [seq], size=length)
    outbox.on_sent(outbox.next_batch(0), 1, 0)
    for now in range(0, 5 * tries, 5):
        batch = outbox.next_batch(now)
        assert ranges(batch) == [1]
        outbox.on_failed(batch, error, now)
        outbox.on_connected()
    assert ranges(drain(outbox, 55)) == [expected, 2]


def test_a_server_that_keeps_crashing_is_not_blamed_on_the_result():
    outbox = outbox_of()
    add(outbox, [0], size=5000)
    for _ in range(2 * STRIKES):
        outbox.on_failed(outbox.next_batch(0), CLOSED, 0)
        outbox.on_unreachable(CLOSED, 0)
    assert ranges(drain(outbox)) == [0]


def test_frequent_gaps_are_summed_up_and_a_stop_names_the_rest(caplog):
    outbox = outbox_of()
    for seq in range(0, 200, 2):
        outbox.add(gap("door", "a", seq, seq + 2, MISSED), 0)
        drain(outbox)
    assert len(caplog.messages) == 1
    drain(outbox, QUIET_S)
    assert "further gaps (99, with 198 results in all); the latest is seq 198 to 199" in caplog.messages[1]
    add(outbox, range(200, 210))
    outbox.close()
    assert len(caplog.messages) == 3 and "seq 200 to 209 of epoch a: the sink stopped" in caplog.messages[2]


@given(
    st.lists(
        st.sampled_from(["add", "add", "add", "epoch", "take", "answer", "lose", "fail", "forget", "wait"]),
        min_size=40,
    )
)
def test_a_server_with_positions_gets_each_seq_once_whatever_fails(events):
    outbox, now, flying = outbox_of(seconds=10, messages=4), 0, []
    added, stored = {"0": 0}, {}

    def store(batch):
        seqs = stored.setdefault(batch[0].epoch, [])
        if batch[0].seq == len(seqs):
            seqs += [seq for message in batch for seq in range(message.seq, message.end)]
        return len(seqs)

    for event in [*events, "add", *["answer", "take"] * (len(events) + 4)]:
        epoch = str(len(added) - 1)
        if event == "add":
            add(outbox, [added[epoch]], now, epoch=epoch)
            added[epoch] += 1
        elif event == "epoch":
            added[str(len(added))] = 0
        elif event == "wait":
            now += 4
        elif event == "forget":
            # A sink finds this out at the epoch's next result.
            stored.pop(epoch, None)
            add(outbox, [added[epoch]], now, epoch=epoch)
            added[epoch] += 1
        elif event == "take":
            now += 1
            flying = flying or outbox.next_batch(now)
        elif flying:
            needed = None if event == "fail" else store(flying)
            if event == "answer":
                outbox.on_sent(flying, needed, now)
            else:
                outbox.on_failed(flying, CLOSED, now)
            flying = []
    assert outbox.is_empty
    assert stored == {epoch: list(range(count)) for epoch, count in added.items() if count}


def test_positions_outlast_the_process_at_a_limited_rate(tmp_path):
    path = tmp_path / "resume"
    ResumeFile(path).note({"door": Position("a", 1), "yard": Position("b", 2)}, 0)
    resume = ResumeFile(path)
    resume.note({"door": Position("a", 3)}, 0)
    resume.note({"door": Position("a", 4)}, INTERVAL_S / 2)
    assert ResumeFile(path).positions == {"door": Position("a", 3), "yard": Position("b", 2)}
    resume.note({"door": Position("a", 4)}, INTERVAL_S)
    assert ResumeFile(path).positions["door"] == Position("a", 4)


def test_an_end_is_noted_only_if_the_server_has_all_before_it(tmp_path):
    ResumeFile(path := tmp_path / "resume").note({"door": Position("a longer epoch", 1)}, 0)
    ended = Position("a", 5, ended=True)
    ResumeFile(path).note_last(
        {"door": Position("a", 5), "yard": Position("a", 4)}, {"door": ended, "yard": ended}
    )
    assert ResumeFile(path).positions == {"door": ended, "yard": Position("a", 4)}


@pytest.mark.parametrize(
    "text", [b"", b'{"door": ["a", -1, false]}', b'{"door": ["", 1, false]}', b'{"\xff": ["a", 1, false]}']
)
def test_a_damaged_resume_file_counts_as_none(tmp_path, text):
    (tmp_path / "resume").write_bytes(text)
    assert ResumeFile(tmp_path / "resume").positions == {}


def test_a_resume_file_that_cannot_be_written_is_one_line(tmp_path, caplog):
    resume = ResumeFile(tmp_path / "gone" / "resume")
    for seq in range(3):
        resume.note({"door": Position("a", seq)}, seq)
    assert len(caplog.messages) == 1
