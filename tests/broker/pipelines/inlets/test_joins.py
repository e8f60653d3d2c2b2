"""Inputs from different producers, on the fake clock."""

import pytest

from inferlane_broker.pipelines.inlets import snapshots
from inferlane_schemas.wire.client import Allow, Cancel, Close, Hello, Open
from inferlane_schemas.wire.common import Goodbye, TensorSpec
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.worker import Recall
from tests.support.pipeline_rig import Runner, model_info, pipeline, step


def joined(start, nodes=None, windows=None, overflow="block", **join):
    rig = start(pipeline(nodes or {"n": step("add")}, inputs="ab", join=join, windows=windows or {}))
    return rig, rig.sender(overflow=overflow), rig.sender()


def test_inputs_match_by_seq_and_every_sender_gets_the_outputs(start):
    rig, left, right = joined(start)
    left.put_all([1, 2, 3], port="a")
    right.put_all([10, 20, 30], port="b")
    rig.worker.run()
    assert left.got() == right.got() == [11, 22, 33]
    assert rig.through({"a": 1, "b": 1}).got() == [2]


def test_inputs_match_by_key(start):
    rig, left, right = joined(start)
    for sender, port, values in ((left, "a", {"p": 1, 7: 2}), (right, "b", {7: 20, "p": 10})):
        for key, value in values.items():
            sender.put(value, port, key=key)
    rig.worker.run()
    assert (left.got(), right.got()) == ([11, 22], [22, 11])


def test_a_group_times_out(start):
    rig, left, _ = joined(start, timeout_s=2)
    left.put(1, "a")
    rig.advance_to(1.999)
    assert left.got() == []
    rig.advance_to(2)
    assert left.got() == ["not_aligned"] and '"b" did not come within 2 s' in left.results[0].error.message


def test_with_no_timeout_1024_groups_wait_and_then_the_oldest_gives_way(start):
    rig, left, right = joined(start, overflow="reject", timeout_s="none")
    left.put_all(range(1025), port="a")
    rig.advance_to(700)
    assert left.got() == ["not_aligned"]
    right.put(10, "b", key=1)
    rig.worker.run()
    assert right.got() == [11]
    left.say(Goodbye())


@pytest.mark.parametrize("keys", [{"timeout_s": 601}, {"max_groups": 1025}])
def test_the_limits_cannot_be_raised(start, keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        joined(start, **keys)


@pytest.mark.parametrize(
    ("node", "outputs"), [(step("fallback", "b", catch=True), [[-1]]), (step("add"), [])]
)
def test_a_delivered_group_has_outputs_beside_the_error_if_it_can(start, node, outputs):
    rig, left, _ = joined(start, {"n": node}, overflow="reject", incomplete="deliver", max_groups=1)
    left.put_all([1, 2], port="a")
    rig.worker.run()
    assert left.got() == ["not_aligned"]
    rig.advance_to(10)
    rig.worker.run()
    assert left.got() == ["not_aligned"] * 2
    assert [[y.tolist() for y in result.outputs.values()] for result in left.results] == [outputs] * 2


def test_different_row_counts_and_repeated_inputs_are_not_aligned(start):
    _, left, right = joined(start)
    left.put([1, 2], "a", key="k")
    right.put([1, 2], "a", key="k")
    right.put([1, 2, 3], "b", key="k")
    assert (left.got(), right.got()) == (["not_aligned"], ["not_aligned"] * 2)
    assert ["already waiting" in r.error.message for r in right.results] == [True, False]


@pytest.mark.parametrize("other_gives_up", [False, True])
def test_one_sender_s_deadline_is_its_own(start, other_gives_up):
    rig, left, right = joined(start)
    left.put(1, "a", ttl_ms=50)
    right.put(10, "b")
    rig.advance_to(1)
    if other_gives_up:
        right.say(Cancel(0, 0))
    assert len(rig.worker.heard(Recall)) == other_gives_up
    rig.worker.run()
    assert (left.got(), right.got()) == (["deadline_exceeded"], ["dropped" if other_gives_up else 11])


def test_a_model_s_inputs_join_and_an_optional_one_may_stay_away(start):
    ports = [Port("a", "int64", ()), Port("b", "int64", (), optional=True)]
    rig = start(models={"m": {"join": {"incomplete": "deliver"}}}, infos=[model_info("m", ports, ports)])
    left, right = rig.sender("m"), rig.sender("m")
    left.put_all([1, 2], port="a")
    right.put(10, "b")
    right.put(20, "c")
    rig.advance_to(10)
    rig.worker.run()
    assert (left.got("b"), right.got("a")) == ([10, "not_aligned"], [1, "invalid_input"])
    assert left.results[1].outputs == {"a": 2}


def test_windows_of_different_rates_line_up_by_their_numbers(start):
    nodes = {"n": step("both", outputs="ab")}
    windows = {"a": {"size": 4}, "b": {"duration_s": 1}}
    rig = start(pipeline(nodes, "ab", {"a": "n.a", "b": "n.b"}, join={}, windows=windows))
    fast, slow = rig.sender(), rig.sender()
    fast.put_all(range(8), port="a")
    for value in range(4):
        slow.put(value, "b", timestamp=value / 2)
    slow.end()
    rig.worker.run()
    assert fast.got("b") == [None, None, None, [0, 1], None, None, None, [2, 3]]
    assert slow.got("a") == [None, [0, 1, 2, 3], None, [4, 5, 6, 7]]
    assert rig.through({"a": 1, "b": 1}, timestamp=0).got() == ["invalid_input"]


def test_a_window_s_last_key_replaces_its_number(start):
    rig, left, right = joined(start, windows={"a": {"size": 2}})
    left.put_all([1, 2], port="a", key="k")
    right.put(10, "b", key="k")
    rig.worker.run()
    assert right.got() == [[11, 12]]


def test_the_window_of_a_producer_that_left_does_not_wait_for_a_partner(start):
    rig, left, _ = joined(start, windows={"a": {"size": 3}}, timeout_s="none")
    left.put(1, "a")
    left.say(Goodbye())
    rig.assert_empty()


def test_a_call_with_no_order_must_give_a_key_unless_it_is_complete(start):
    rig, _, _ = joined(start)
    caller = rig.sender(ordered=False)
    caller.put(1, "a")
    caller.put({"a": 1, "b": 2})
    rig.worker.run()
    assert caller.got() == ["invalid_input", 3]


def test_a_blocking_producer_that_is_ahead_waits_for_as_long_as_its_partner_advances(start):
    rig, left, right = joined(start, max_groups=2, timeout_s=1)
    left.put_all(range(20), port="a")
    for value in range(20):
        rig.advance_to(rig.now + 0.9)
        right.put(100 * value, "b")
        rig.worker.run()
    assert left.got() == right.got() == [101 * value for value in range(20)]


def test_what_a_partner_has_passed_over_gives_way(start):
    rig, left, right = joined(start, max_groups=1, timeout_s="none")
    left.put_all(range(3), port="a")
    right.put(10, "b", key=2)
    assert left.got() == ["not_aligned"]
    right.put(10, "b", key=1)
    rig.worker.run()
    assert left.got() == ["not_aligned", 11, 12]


def test_a_partner_gets_into_a_broker_that_is_full_of_its_groups(start):
    rig = start(pipeline({"n": step("add")}, inputs="ab", join={}), max_queue_requests=4)
    left, right = rig.sender(), rig.sender()
    left.send_raw((TensorSpec("a", "int64", ()),), [bytes(64)], count=8)
    for value in range(8):
        right.put(value, "b")
        rig.worker.run()
    assert right.got() == list(range(8))


@pytest.mark.parametrize("restarted_is_ahead", [False, True])
def test_seq_never_pairs_across_a_restart(start, restarted_is_ahead):
    rig, left, right = joined(start, timeout_s="none")
    left.put(1, "a")
    right.put(10, "b")
    rig.worker.run()
    right.say(Goodbye())
    right = rig.sender()
    sends = [lambda: left.put_all([2, 3], port="a"), lambda: right.put_all([20, 30, 40], port="b")]
    for send in reversed(sends) if restarted_is_ahead else sends:
        send()
    rig.worker.run()
    assert (left.got(), right.got()) == ([11, "not_aligned", "not_aligned"], ["not_aligned"] * 3)
    assert all("give each item a key" in result.error.message for result in left.results[1:] + right.results)


@pytest.mark.parametrize("order", ["aabbb", "bbbaa", "bbaba", "abbab"])
def test_a_restarted_partner_is_refused_when_both_came_before_the_first_worker(start, order):
    rig = start(models={"m": {"join": {"timeout_s": "none"}}})
    bound = snapshots.encode(snapshots.Snapshot(partners={"b": "its first partner"}))
    senders = {"a": rig.sender("m", snapshot=bound), "b": rig.sender("m")}
    for port in order:
        senders[port].put(1, port)
    ports = [Port(name, "int64", ()) for name in "ab"]
    rig.worker.offer([model_info("m", ports, ports)])
    assert (senders["a"].got(), senders["b"].got()) == (["not_aligned"] * 2, ["not_aligned"] * 3)


def test_keys_pair_across_a_restart_and_two_new_epochs_pair_by_seq(start):
    rig, left, right = joined(start)
    for key in "pq":
        left.put(1, "a", key=key)
        rig.sender().put(10, "b", key=key)
    for _ in range(2):
        left, right = rig.sender(), rig.sender()
        left.put(2, "a")
        right.put(20, "b")
        rig.worker.run()
        assert left.got() == [22]
    assert rig.status().models[0].outcomes == {"ok": 8}


def test_a_stray_sender_does_not_part_two_that_are_paired(start):
    rig, left, right = joined(start)
    left.put_all([1, 2], port="a")
    right.put(10, "b")
    (stray := rig.sender()).put_all([0, 0], port="b")
    right.put(20, "b")
    rig.worker.run()
    assert (left.got(), stray.got()) == ([11, 22], ["not_aligned"] * 2)


def test_top_is_one_sender_s_own(start):
    ports = [Port(name, "int64", ()) for name in "ab"]
    rig = start(models={"m": {"join": {}}}, infos=[model_info("m", ports, ports)])
    left, right = rig.sender("m"), rig.sender("m")
    left.put(1, "a")
    right.put(10, "b", top=1)
    assert [job.reduction for job, _ in rig.worker.held] == [0, 1]
    rig.worker.answer(*rig.worker.held[0])
    assert (left.got("b"), right.got("a")) == ([10], [])
    rig.worker.run()


def test_drop_oldest_is_one_sender_s_own(start):
    rig = start(pipeline({"n": step("add")}, inputs="ab", join={}), rows=1)
    left, right = rig.sender(), rig.sender(overflow="drop_oldest", max_pending=2)
    left.put_all(range(5), port="a")
    right.put_all([10] * 5, port="b")
    rig.worker.run()
    assert left.got() == [10, 11, 12, 13, 14]
    # The pipeline starts two at once: one for the worker, and one to follow it.
    assert right.got() == [10, 11, "dropped", "dropped", 14]


def test_a_sender_that_reconnects_is_joined_again_with_what_its_partner_sent(start):
    rig, left, _ = joined(start)
    right = rig.sender(rebuilds=True)
    left.put(1, "a", key="k")
    right.put(10, "b", key="k")
    rig.worker.run()
    right.say(Hello(right.peer.decode()))
    right.say(Open(0, "p", epoch=right.peer.decode(), rebuilds=True))
    right.seq = 0
    rig.mail.pop(right.peer)
    right.put(10, "b", key="k")
    # The same key again, for another request: that must wait for a new partner.
    right.put(20, "b", key="k")
    rig.worker.run()
    assert right.got() == [11]
    left.put(2, "a", key="k")
    rig.worker.run()
    assert left.got() == right.got() == [11, 22]
    right.say(Allow(0, 0, 0, received=2))


@pytest.mark.parametrize("name", ["", "door"])
def test_a_partner_is_given_no_part_of_the_window_of_a_producer_that_is_away(start, name):
    rig, _, right = joined(start, windows={"a": {"size": 2}}, timeout_s=60)
    left = rig.sender(name=name)
    left.put(1, "a")
    right.put(10, "b")
    left.vanish()
    rig.advance_to(61)
    rig.worker.run()
    assert right.got() == ["not_aligned"]


def test_in_a_join_of_three_each_match_gives_time_to_all_who_are_ahead(start):
    nodes = {"m": step("add", "a", "b"), "n": step("add", "m.y", "c")}
    rig = start(pipeline(nodes, inputs="abc", join={"timeout_s": 2}))
    a, b, c = (rig.sender() for _ in range(3))
    a.put_all([1] * 5, port="a")
    b.put_all([10] * 10, port="b")
    a.put_all([1] * 5, port="a")
    for _ in range(10):
        rig.advance_to(rig.now + 1)
        c.put(100, "c")
        rig.worker.run()
    assert a.got() == b.got() == c.got() == [111] * 10


def test_old_keys_that_nobody_waits_for_do_not_push_out_newer_ones(start):
    rig, left, right = joined(start, overflow="reject", max_groups=3)
    left.put_all(range(10), port="a")
    right.put_all([10] * 10, port="b")
    rig.worker.run()
    rig.advance_to(10)
    assert left.got() == right.got() == ["not_aligned"] * 7 + [17, 18, 19]


def test_whole_requests_that_come_before_any_worker_do_not_collide(start):
    ports = [Port(name, "int64", ()) for name in "ab"]
    rig = start(models={"m": {"join": {}}})
    senders = [rig.sender("m") for _ in range(4)]
    for sender, feed in zip(senders, [{"a": 1, "b": 2}, {"a": 3, "b": 4}, {"a": 5}, {"b": 6}], strict=True):
        sender.put(feed)
    rig.infos = [model_info("m", ports, ports)]
    Runner(rig).run()
    assert [sender.got("b") for sender in senders] == [[2], [4], [6], [6]]


def test_an_optional_input_that_is_already_waiting_is_used(start):
    ports = [Port("a", "int64", ()), Port("b", "int64", (), optional=True)]
    rig = start(models={"m": {"join": {}}}, infos=[model_info("m", ports, ports)])
    left, right = rig.sender("m"), rig.sender("m")
    right.put(10, "b")
    left.put(1, "a")
    rig.worker.run()
    assert left.got("b") == right.got("b") == [10]


def test_producers_of_different_names_may_have_the_same_epoch(start):
    rig, left, right = joined(start)
    for sender, name, port in ((left, "camera", "a"), (right, "microphone", "b")):
        sender.say(Close(0))
        sender.say(Open(0, "p", name, "1"))
        sender.put(1, port)
    rig.worker.run()
    assert left.got() == right.got() == [2]


def test_a_call_that_waits_does_not_keep_later_ones_inputs_in_the_broker(start):
    rig, left, _ = joined(start)
    caller = rig.sender(ordered=False, rebuilds=True)
    caller.put(0, "b", key="lonely")
    held = rig.broker.admission.total.bytes
    left.put(1, "a", key="k")
    caller.put(10, "b", key="k")
    rig.worker.run()
    assert rig.broker.admission.total.bytes > held
    caller.say(Allow(0, 0, 0, received=0, answered=(1,)))
    assert rig.broker.admission.total.bytes == held
    caller.say(Goodbye())
