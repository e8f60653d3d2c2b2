"""Functions, fan-outs, errors and bounds, on the fake clock."""

import msgspec
import numpy as np
import pytest

from inferlane import Frame
from inferlane_broker.pipelines import traversal
from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.client import Cancel, Close
from inferlane_schemas.wire.common import Goodbye
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.worker import Recall
from tests.support.pipeline_rig import Runner, model_info, pipeline, step

CHAIN = pipeline({"first": step("positive"), "second": step("scale", "first")})
FORK = pipeline({"check": step("positive"), "other": step("same"), "sum": step("add", "check", "other")})
CATCH = {"outputs": ["y", "why"], "catch": True}


def test_results_keep_their_order_and_a_failure_ends_its_request_alone(start):
    sender = start(CHAIN).through(1, -1, 3)
    assert sender.got() == [2, "model_failed", 6]
    assert 'pipeline "p" node "first": ValueError: below zero (pipeline_steps.py, line' in str(
        sender.results[1].error
    )


def test_a_function_may_change_its_input_and_takes_options(start):
    nodes = {"triple": step("scale", options={"by": 3}), "sum": step("add", "triple", "x")}
    assert start(pipeline(nodes)).through(5).got() == [20]


def test_a_class_is_set_up_once(start):
    sender = start(pipeline({"n": step("Counter", options={"start": 10})})).through(0, 0, 0)
    assert sorted(count for _, count in sender.got()) == [11, 12, 13]


def test_a_function_s_own_error_code_is_kept(start):
    assert start(pipeline({"n": step("refuse")})).through(1).got() == ["too_large"]


@pytest.mark.parametrize(
    ("value", "fan_out", "message"),
    [
        (3, False, "expected a dict of arrays, got int"),
        ([], False, "for a list, set fan_out = true"),
        ({"z": 1}, False, 'output "y" is missing'),
        ({"y": None}, False, "it returned a bad value"),
        ({"y": [[1], [2, 3]]}, False, "it returned a bad value"),
        ({"y": 1}, True, "return a list of up to 65536 dicts"),
        ([{"y": 1}] * 65_537, True, "return a list of up to 65536 dicts"),
    ],
)
def test_a_bad_return_value_is_explained(start, value, fan_out, message):
    [result] = (
        start(pipeline({"n": step("returns", options={"value": value}, fan_out=fan_out)})).through(1).results
    )
    assert result.error.code == "model_failed" and message in result.error.message


def test_bad_requests_are_refused_one_by_one(start):
    rig = start(pipeline({"n": step("add")}, inputs="ab"))
    assert rig.through({"a": 1}, {"a": 1, "c": 2}, {"a": 1, "b": 2}).got() == ["invalid_input"] * 2 + [3]
    assert rig.through({"a": 1, "b": 2}, top=1).got() == ["invalid_input"]
    direct = rig.sender("p/n")
    direct.put({"a": 1, "b": 2})
    assert direct.got() == ["unknown_model"]


def test_members_run_one_by_one_with_the_other_inputs_and_come_back_in_order(start):
    nodes = {
        "fan": step("count_up", fan_out=True),
        "plus": step("add", "fan", "x"),
        "all": step("flatten", "plus", gather=True),
    }
    sender = start(pipeline(nodes, outputs={"y": "all", "members": "plus"})).through(3, 0, 1)
    assert sender.got("members") == [[[3], [4, 4], [5, 5, 5]], [], [[1]]]
    assert sender.got() == [[3, 4, 4, 5, 5, 5], [], [1]]


NESTED = {
    "outer": step("count_up", fan_out=True),
    "inner": step("count_up", "outer", fan_out=True),
    "plus": step("add", "inner", "x"),
    "all": step("flatten", "plus", gather=True),
}


def test_a_gather_closes_the_innermost_fan_out(start):
    assert start(pipeline(NESTED)).through(3, 0).got() == [[[], [3], [3, 4, 4]], []]


def test_nested_fan_outs_cannot_multiply_without_limit(start, monkeypatch):
    monkeypatch.setattr(traversal, "MAX_MEMBERS", 6)
    assert start(pipeline(NESTED)).through(4, 3).got() == ["too_large", [[], [3], [3, 4, 4]]]


def test_a_nested_pipeline_s_list_reaches_a_function(start):
    outer = pipeline({"list": {"pipeline": "q"}, "all": step("flatten", "list")})
    rig = start(outer, {"q": pipeline({"fan": step("count_up", fan_out=True)})})
    assert rig.through(2, 0).got() == [[0, 1, 1], []]


def test_a_failing_member_is_named(start):
    rig = start(pipeline({"fan": step("each", fan_out=True), "check": step("positive", "fan")}))
    assert 'node "check" member 1: ValueError' in rig.through([1, -2, 3]).results[0].error.message


def test_a_failure_withdraws_its_siblings_and_frees_their_outputs(start):
    rig = start(FORK)
    sender = rig.sender()
    sender.put(-1)
    rig.worker.run("p/other")
    assert rig.broker.admission.total.results > rig.broker.admission.total.reserved
    sender.put(-2)
    rig.worker.run("p/check")
    assert sender.got() == ["model_failed"] * 2 and len(rig.worker.heard(Recall)) == 1
    rig.assert_empty()
    rig.worker.run()
    assert len(sender.results) == 2


def test_a_catching_function_supplies_a_fallback(start):
    nodes = CHAIN["nodes"] | {"n": step("fallback", "second", **CATCH)}
    sender = start(pipeline(nodes, outputs={"y": "n.y", "why": "n.why"})).through(1, -1)
    assert (sender.got(), sender.got("why")) == ([[2], [-1]], ["", "model_failed"])


@pytest.mark.parametrize(("fan", "x", "expected"), [("each", [1, -2, 3], [1, -1, 3]), ("count_up", -1, [-1])])
def test_failed_members_and_failed_fan_outs_are_none_to_a_catching_gather(start, fan, x, expected):
    nodes = {
        "fan": step(fan, fan_out=True),
        "check": step("positive", "fan"),
        "n": step("fallback", "check", gather=True, **CATCH),
    }
    assert start(pipeline(nodes)).through(x).got() == [expected]


def test_one_deadline_covers_every_node_and_cannot_be_caught(start):
    rig = start(pipeline({"inner": {"pipeline": "q"}, "n": step("fallback", "inner", **CATCH)}), {"q": CHAIN})
    sender = rig.sender()
    sender.put(1, ttl_ms=100)
    rig.advance_to(0.06)
    rig.worker.run("q/first")
    assert rig.worker.held[0][0].ttl_ms == pytest.approx(40)
    rig.advance_to(0.099)
    assert sender.got() == []
    rig.advance_to(0.1)
    assert sender.got() == ["deadline_exceeded"] and rig.worker.holding == ["q/second"]


@pytest.mark.parametrize("farewell", [Cancel(0, 0, 3), Close(0), Goodbye()])
def test_a_sender_that_gives_up_leaves_nothing_behind(start, farewell):
    rig = start(pipeline({"inner": {"pipeline": "q"}}), {"q": FORK}, rows=1)
    sender = rig.sender()
    sender.put_all([1, 2, 3])
    rig.worker.run("q/check")
    sender.say(farewell)
    rig.assert_empty()
    rig.worker.run()
    assert sender.got() == (["dropped"] * 3 if isinstance(farewell, Cancel) else [])


def test_drop_oldest_keeps_the_newest(start):
    rig = start(CHAIN)
    sender = rig.sender(overflow="drop_oldest", max_pending=2)
    sender.put_all(range(6))
    rig.worker.run()
    assert sender.got() == [0, 2, "dropped", "dropped", "dropped", 10]


def test_only_the_lost_node_runs_again(start):
    rig = start(CHAIN)
    sender = rig.sender()
    sender.put(4)
    rig.worker.run("p/first")
    rig.worker.vanish()
    rig.advance_to(4)
    heir = Runner(rig)
    assert heir.holding == ["p/second"]
    heir.run()
    assert sender.got() == [8]


def test_without_workers_requests_end_as_unavailable(start):
    rig = start(CHAIN)
    sender = rig.sender()
    sender.put(1)
    rig.worker.vanish()
    rig.advance_to(4)
    sender.put(2)
    rig.advance_to(30)
    assert sender.got() == ["unavailable"] * 2


@pytest.mark.parametrize(
    ("scatter", "keys"), [("even", "aaaaaaaa"), ("key", "abcdefghijklmnop" * 2), ("key", [None] * 8)]
)
def test_scatter_spreads_evenly_or_keeps_related_items_together(start, scatter, keys):
    rig = start(pipeline({"n": step("same", scatter=scatter)}))
    workers, sender = [rig.worker, Runner(rig)], rig.sender()
    for key in keys:
        sender.put(ord(key or " "), key=key)
    left, right = ([bytes(parts[0]) for _, parts in worker.held] for worker in workers)
    if scatter == "even":
        assert len(left) == len(right) == 4
    else:
        assert not {*left} & {*right} and bool(left and right) == (keys[0] is not None)
    for worker in workers:
        worker.run()
    assert sender.got() == [ord(key or " ") for key in keys]


def test_timings_include_waiting(start):
    rig = start(CHAIN)
    sender = rig.sender()
    sender.put(1)
    for when, node in ((0.25, "p/first"), (1.0, "p/second")):
        rig.advance_to(when)
        rig.worker.run(node)
    assert sender.results[0].timings == {"first": 0.25, "second": 0.75}


@pytest.mark.parametrize(("rows", "running"), [(2, 4), (2000, 1024)])
def test_no_more_run_at_once_than_the_workers_need(start, rows, running):
    rig = start(CHAIN, rows=rows)
    sender = rig.sender()
    sender.send(*range(running + 3))
    assert len(rig.broker.pipelines.by_name["p"].traversals) == running
    rig.worker.run()
    assert sender.got() == [[2 * tag] for tag in range(running + 3)]


def test_held_outputs_keep_further_requests_waiting(start):
    rig = start(CHAIN, max_queue_mb=1)
    sender = rig.sender()
    sender.put(np.ones(30_000))
    rig.worker.run("p/first")
    sender.put(1)
    assert rig.worker.holding == ["p/second"]
    rig.worker.run()
    assert sender.got() == [[2] * 30_000, 2]


def test_large_fan_outs_of_several_streams_take_turns_within_the_broker_s_room(start):
    nodes = {
        "f": step("each", fan_out=True),
        "w": step("widen", "f.y"),
        "g": step("firsts", "w.y", gather=True),
    }
    rig = start(pipeline(nodes), rows=1, max_queue_mb=4, max_request_mb=2)
    senders = [rig.sender() for _ in range(6)]
    for sender in senders:
        sender.put(np.arange(25))
    while held := rig.worker.held:
        rig.worker.answer(*held[0])
        assert rig.broker.admission.free_bytes >= 0
    assert [sender.got() for sender in senders] == [[list(range(25))]] * 6


def test_a_request_whose_nodes_outputs_pass_the_limit_is_too_large(start):
    nodes = {
        "f": step("each", fan_out=True),
        "w": step("widen", "f.y"),
        "g": step("firsts", "w.y", gather=True),
    }
    assert start(pipeline(nodes), max_request_mb=1).through(np.arange(25)).got() == ["too_large"]


def test_a_frame_that_many_members_pass_on_is_not_gathered_past_the_limit(start):
    nodes = {
        "many": step("repeated", "x", frames=True, fan_out=True),
        "all": step("count", "many.y", gather=True),
    }
    rig = start(pipeline(nodes), max_request_mb=1)
    sender = rig.sender()
    for height in (10, 100):
        spec, data = pack_value("x", Frame.gray(np.zeros((height, 1000), np.uint8)), None)
        sender.send_raw((spec,), [data])
    rig.worker.run()
    assert sender.got() == [20, "too_large"]


def test_declared_types_describe_the_pipeline_and_hold_its_values(start):
    types = {"input_types": {"x": "int64 [N]"}, "output_types": {"y": "int64[2]"}}
    rig = start(pipeline({"n": step("same", "x", **types)}))
    [info] = (model.info for model in rig.status().models)
    assert [(port.dtype, port.shape) for port in (*info.inputs, *info.outputs)] == [
        ("int64", ("N",)),
        ("int64", (2,)),
    ]
    assert rig.through([1, 2], [1.5, 2], [[1]], [1, 2, 3]).got() == [
        [1, 2],
        "invalid_input",
        "invalid_input",
        "model_failed",
    ]


@pytest.mark.parametrize(
    ("types", "cause"),
    [
        ({"output_types": {"y": "float [N]"}}, 'no dtype "float"'),
        ({"output_types": {"y": "float32 [N,-1]"}}, "write it as in"),
        ({"output_types": {"z": "bool"}}, "not among its outputs"),
        ({"input_types": {"z": "bool"}}, "which it lacks"),
    ],
)
def test_types_that_cannot_be_right_are_refused(start, types, cause):
    with pytest.raises((ValueError, SetupError), match=cause):
        start(pipeline({"n": step("same", "x", **types)}))


def test_a_pipeline_s_version_follows_its_options_and_wiring_but_not_its_workers(start):
    def version(outputs=None, **keys):
        nodes = {"a": step("same", "x", **keys), "b": step("same", "a.y")}
        [model] = start(pipeline(nodes, outputs=outputs)).status().models
        return model.info.version

    assert version() == version(workers=3) != version(frames=True)
    assert version() != version(outputs={"z": "b.y"})


def test_a_pipeline_s_version_follows_the_models_that_its_functions_call(start):
    info = model_info("m", [Port("x", "int64", ())], [Port("y", "int64", ())])
    rig = start(pipeline({"n": step("find_in_right_half", "x", calls=["m"])}), models={"m": {}}, infos=[info])
    before = rig.broker.catalog.entries["p"].info.version
    rig.worker.offer([msgspec.structs.replace(info, version="v2")])
    assert rig.broker.catalog.entries["p"].info.version != before
