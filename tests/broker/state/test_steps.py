"""State in pipelines, on the fake-clock broker. `history` answers with every value that it has counted."""

import msgspec
import pytest

from inferlane_schemas.errors import SetupError
from inferlane_schemas.pipelines.graph import compile_graphs
from inferlane_schemas.pipelines.wiring import wire_all
from inferlane_schemas.wire.client import Close, Open, Refused, Stateful
from tests.support.broker_rig import kill
from tests.support.pipeline_rig import PipelineRig, Runner, Sender, config_of, functions_of, pipeline, step

HISTORY = step("history", "x", state=True)
ALONE = {"p": pipeline({"seen": HISTORY})}
BEHIND = {"p": pipeline({"first": step("positive", "x"), "seen": step("history", "first.y", state=True)})}
AHEAD = {"p": pipeline({"seen": HISTORY, "last": step("same", "seen.y")})}


def kept_by(sender):
    return [outcome.state for outcome in sender.outcomes if outcome.state is not None][-1]


def reopened(rig, seq, state, **opening):
    sender = Sender(rig, None)
    sender.seq = seq
    sender.say(Open(0, "p", seq=seq, keeps_state=True, has_state=True, **opening), [state])
    return sender


def test_a_node_sees_each_stream_in_order_behind_one_that_finishes_in_reverse():
    rig = PipelineRig(BEHIND)
    one, two = rig.sender(), rig.sender()
    for value in (1, 2, 3):
        one.put(value, priority=value)
        two.put(10 * value, ttl_ms=1000.0 / value)
    assert rig.worker.holding == ["p/first"] * 6
    rig.worker.run()
    assert (one.got(), two.got()) == ([[1], [1, 2], [1, 2, 3]], [[10], [10, 20], [10, 20, 30]])


def test_requests_that_end_before_the_node_hold_up_nothing_and_leave_no_trace():
    rig = PipelineRig(BEHIND)
    sender = rig.sender()
    sender.put_all([1, -2])
    sender.skip()
    sender.put(4, ttl_ms=10.0)
    sender.put(5)
    for pair in rig.worker.held[:2] + rig.worker.held[3:]:
        rig.worker.answer(*pair)
    rig.worker.run("p/seen")
    assert sender.got() == [[1], "model_failed", None]
    rig.advance_to(0.02)
    rig.worker.run("p/seen")
    assert sender.got()[3:] == ["deadline_exceeded", [1, 5]]


def test_a_step_that_fails_or_expires_in_a_worker_leaves_the_state():
    rig = PipelineRig(ALONE)
    sender = rig.sender()
    sender.put_all([1, -2])
    rig.worker.run()
    sender.put(3, ttl_ms=10.0)
    sender.put(4)
    rig.advance_to(0.02)
    rig.worker.run()
    assert sender.got() == [[1], "model_failed", "deadline_exceeded", [1, 4]]


def test_a_function_may_keep_or_reset_its_state():
    assert PipelineRig(ALONE).through(1, 0, 2, 99, 3).got() == [[1], [1, 0], [1, 2], [1, 2, 99], [3]]


def test_end_segment_resets_however_its_request_ends_and_the_end_frees_all():
    rig = PipelineRig(ALONE)
    sender = rig.sender()
    for value, ends in [(1, False), (2, True), (3, False), (-4, True), (5, False), (6, False)]:
        sender.put(value, end_segment=ends)
    sender.end()
    rig.worker.run()
    assert sender.got() == [[1], [1, 2], [3], "model_failed", [5], [5, 6]]
    rig.assert_empty()


def test_calls_without_order_start_afresh():
    rig = PipelineRig(ALONE)
    sender = rig.sender(ordered=False)
    for value in (1, 2):
        sender.put(value)
        rig.worker.run()
    assert sender.got() == [[1], [2]]
    rig.assert_empty()


def test_a_retry_starts_from_the_same_state():
    rig = PipelineRig(ALONE)
    sender = rig.sender()
    sender.put_all([1, 2, 3])
    rig.worker.answer(*rig.worker.held[0])
    kill(rig.worker)
    Runner(rig).run()
    assert sender.got() == [[1], [1, 2], [1, 2, 3]]


def test_requests_that_came_before_any_worker_are_put_in_order():
    rig = PipelineRig(ALONE)
    rig.broker = type(rig.broker)(rig.config.broker, [], rig.now, rig.config)
    sender = rig.sender(keeps_state=True)
    for value in (1, 2, 3):
        sender.put(value, priority=value, end_segment=value == 1)
    assert not sender.heard(Stateful)
    Runner(rig).run()
    assert sender.heard(Stateful) and sender.got() == [[1], [2], [2, 3]]


def test_a_request_that_an_edit_starts_again_advances_nothing_twice():
    rig = PipelineRig(AHEAD)
    sender = rig.sender()
    sender.put_all([1, 2, 3])
    rig.worker.run("p/seen")
    rig.worker.answer(*rig.worker.held[1])
    rig.configure({"p": pipeline({"seen": HISTORY, "last": step("same", "seen.y", scatter="key")})})
    sender.put(4)
    rig.worker.run()
    assert sender.got() == [[1], [1, 2], [1, 2, 3], [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("nodes", "after"),
    [
        ({"seen": step("other_history", "x", state=True)}, ["state_lost", [3]]),
        ({"renamed": HISTORY}, ["state_lost", [3]]),
        ({"seen": HISTORY, "more": step("history", "seen.y", state=True)}, [[1, 2], [1, 2, 1, 2, 3]]),
        ({"plain": step("same", "x")}, [2, 3]),
    ],
)
def test_an_edit_keeps_the_state_of_the_nodes_that_stay(nodes, after):
    rig = PipelineRig(ALONE)
    sender = rig.sender()
    sender.put(1)
    rig.worker.run()
    rig.configure({"p": pipeline(nodes)})
    rig.worker.offer(())
    sender.put_all([2, 3])
    sender.end()
    rig.worker.run()
    assert sender.got() == [[1], *after]
    rig.assert_empty()


def test_state_that_requests_have_run_without_does_not_come_back():
    rig = PipelineRig(ALONE)
    sender = rig.sender(keeps_state=True)
    for graph, values in [
        (ALONE, [1]),
        ({"p": pipeline({"plain": step("same", "x")})}, [2]),
        (ALONE, [3, 4]),
    ]:
        rig.configure(graph)
        rig.worker.offer(())
        sender.put_all(values)
        rig.worker.run()
    assert sender.got() == [[1], 2, "state_lost", [4]]


def test_an_edit_may_give_state_to_a_running_pipeline():
    rig = PipelineRig({"p": pipeline({"plain": step("same", "x")})})
    sender = rig.sender()
    for value in (1, 2, 3):
        sender.put(value, priority=value)
    rig.configure(ALONE)
    rig.worker.offer(())
    rig.worker.run("p/seen")
    assert sender.got() == [[1], [1, 2], [1, 2, 3]]


def test_another_broker_goes_on_from_the_last_outcome_although_later_steps_have_run():
    rig = PipelineRig(AHEAD)
    sender = rig.sender(keeps_state=True, results=False)
    sender.put_all([1, 2, 3])
    rig.worker.run("p/seen")
    rig.worker.answer(*rig.worker.held[0])
    other = PipelineRig(AHEAD)
    moved = reopened(other, 1, kept_by(sender))
    moved.put(7)
    other.worker.run()
    assert moved.got() == [[1, 7]]


def test_a_producer_that_keeps_no_state_is_told_once_and_catch_cannot_hide_it():
    rig = PipelineRig({"p": pipeline({"seen": HISTORY, "last": step("fallback", "seen.y", catch=True)})})
    sender = rig.sender(seq=5)
    sender.seq = 5
    sender.put_all([6, 7, 8])
    rig.worker.run()
    assert sender.got() == ["state_lost", [7], [7]]
    assert all(outcome.state is None for outcome in sender.outcomes)


def test_state_that_no_broker_gave_is_refused_or_lost():
    rig = PipelineRig(ALONE)
    assert reopened(rig, 1, b"\xc1").heard(Refused)[0].error.code == "invalid_input"
    rig.assert_empty()
    sender = reopened(rig, 1, msgspec.msgpack.encode([{f"seen: {HISTORY['function']}": b"nonsense"}]))
    sender.put_all([1, 2])
    rig.worker.run()
    assert sender.got() == ["state_lost", [2]]


def test_restored_state_is_charged_for_each_site_and_has_few():
    rig = PipelineRig(ALONE)
    reopened(rig, 1, msgspec.msgpack.encode([{str(site): b"x" for site in range(1000)}]))
    assert rig.broker.admission.total.bytes > 200_000
    many = reopened(rig, 1, msgspec.msgpack.encode([{str(site): b"x" for site in range(2000)}]))
    assert many.heard(Refused)[0].error.code == "invalid_input"


def test_state_has_a_limit_for_one_stream_and_for_all():
    rig = PipelineRig(
        {"p": pipeline({"keep": step("hoard", "x", state=True)})}, max_state_mb=1, max_queue_mb=8
    )
    senders = [rig.sender() for _ in range(3)]
    for sender in senders:
        sender.put_all([900_000, 1_100_000, 900_000])
        rig.worker.run()
    assert senders[0].got() == senders[1].got() == [0, "too_large", 900_000]
    assert senders[2].got() == ["overloaded", "too_large", "overloaded"]
    assert rig.broker.admission.total.bytes > 1_800_000
    senders[0].say(Close(0))
    senders[2].put(900_000)
    rig.worker.run()
    assert senders[2].got()[3:] == [0]


def test_the_states_of_unread_outcomes_are_bounded():
    rig = PipelineRig({"p": pipeline({"keep": step("hoard", "x", state=True)})}, max_queue_mb=8)
    sender = rig.sender(keeps_state=True)
    rig.stopped.add(sender.peer)
    sender.put_all([500_000] * 60)
    rig.worker.run()
    assert rig.broker.admission.total.bytes < 8 << 20 and len(sender.got()) < 10
    rig.stopped.clear()
    rig.step()
    rig.worker.run()
    assert sender.got() == [0] + [500_000] * 59


def test_a_stream_whose_step_is_stuck_holds_up_no_other():
    rig = PipelineRig(ALONE, rows=2)
    stuck, other = rig.sender(), rig.sender()
    stuck.put_all(range(1, 100))
    other.put(7)
    rig.worker.answer(*rig.worker.held[1])
    assert (stuck.got(), other.got()) == ([], [[7]])


def test_drop_oldest_drops_requests_that_wait_for_their_turn():
    rig = PipelineRig(ALONE)
    sender = rig.sender(overflow="drop_oldest", max_pending=1)
    sender.put_all([1, 2, 3, 4])
    rig.worker.run()
    assert sender.got() == [[1], "dropped", "dropped", [1, 4]]


def test_without_workers_all_that_wait_end_together():
    rig = PipelineRig(ALONE)
    kill(rig.worker)
    sender = rig.sender()
    sender.put_all(range(200))
    rig.advance_to(10.5)
    assert sender.got() == ["unavailable"] * 200


def test_a_window_is_one_step():
    nodes = {"sum": step("running_sum", "x", state=True)}
    rig = PipelineRig({"p": pipeline(nodes, windows={"x": {"size": 2}})})
    assert rig.through(1, 2, 3, 4).got() == [None, [1, 2], None, [4, 6]]


def test_two_nodes_with_one_nested_pipeline_have_a_state_each():
    nodes = {"a": {"pipeline": "inner"}, "b": {"pipeline": "inner", "inputs": ["a.y"]}}
    rig = PipelineRig(
        {"p": pipeline(nodes), "inner": pipeline({"sum": step("running_sum", "x", state=True)})}
    )
    assert rig.through(1, 1, 1).got() == [1, 3, 6]


def test_a_function_is_told_of_the_producer_s_request():
    inner = pipeline({"tell": step("tell", "x", request=True)})
    rig = PipelineRig({"p": pipeline({"inner": {"pipeline": "inner"}}), "inner": inner})
    named, plain = rig.sender(name="door"), rig.sender()
    named.skip()
    named.put(1, meta=[msgspec.msgpack.encode({"a": 1})], timestamp=2.5)
    plain.put(1)
    rig.worker.run()
    assert (named.got()[1], plain.got()) == ("('door', 1, {'a': 1}, 2.5)", ["(None, 0, None, None)"])


def test_in_a_join_that_is_the_request_with_the_first_input():
    nodes = {"tell": step("tell", request=True) | {"inputs": {"x": "a", "other": "b"}}}
    rig = PipelineRig({"p": pipeline(nodes, inputs=("a", "b"), join={})})
    second, first = rig.sender(name="second"), rig.sender(name="first")
    second.put(1, "b")
    first.put(1, "a")
    rig.worker.run()
    assert second.got() == ["('first', 0, None, None)"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pipeline({"all": step("each", "x", fan_out=True), "seen": HISTORY | {"inputs": ["all"]}}), "gather"),
        (pipeline({"seen": HISTORY}, join={}), "a join has several"),
        (pipeline({"seen": step("same", "x", state=True)}), "needs a parameter `state`"),
        (pipeline({"seen": step("same", "x", request=True)}), "needs a parameter `request`"),
    ],
)
def test_state_is_refused_where_it_cannot_be_right(table, cause):
    graphs = compile_graphs(config_of({"p": table}))
    with pytest.raises(SetupError, match=cause):
        wire_all(graphs, {name: function.info() for name, function in functions_of(graphs).items()})
