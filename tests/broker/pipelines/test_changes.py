"""Pipelines that are edited, and models that change under them."""

import numpy as np

from inferlane_broker.pipelines import time_slices, traversal
from inferlane_schemas.wire.client import Refused
from inferlane_schemas.wire.common import Goodbye
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.worker import Jobs, Standby
from tests.support.pipeline_rig import PipelineRig, Runner, model_info, pipeline, step

X, Y = Port("x", "int64", ()), Port("y", "int64", ())
ECHO, RENAMED = model_info("echo", [X], [X]), model_info("echo", [X], [Y])


def echoing(output):
    return {"p": pipeline({"n": {"model": "echo"}}, outputs={"y": f"n.{output}"})}


def test_a_running_request_starts_again_on_the_edited_graph():
    rig = PipelineRig({"p": pipeline({"a": step("scale"), "b": step("scale", "a")})})
    sender = rig.sender()
    sender.put(1)
    rig.worker.run("p/a")
    rig.configure({"p": pipeline({"a": step("scale"), "b": step("scale", "a"), "c": step("scale", "b")})})
    rig.worker.offer([])
    rig.worker.run()
    assert sender.got() == [8]
    rig.assert_empty()


def test_an_edit_leaves_the_other_pipelines_requests_and_windows_alone():
    kept = {"kept": pipeline({"n": step("same")}, windows={"x": {"size": 2}})}
    rig = PipelineRig(kept | {"p": pipeline({"n": step("same")})})
    steady, doomed = rig.sender("kept"), rig.sender()
    steady.put_all([1, 2, 3]), doomed.put(9)
    rig.configure(kept)
    steady.put(4), steady.end()
    rig.worker.run()
    assert (steady.got(), doomed.got()) == ([None, [1, 2], None, [3, 4]], ["unknown_model"])
    assert [job.model for jobs in rig.worker.heard(Jobs) for job in jobs.jobs].count("kept/n") == 2
    rig.assert_empty()


def test_a_change_of_windows_closes_that_pipeline_s_streams():
    rig = PipelineRig({"p": pipeline({"n": step("same")}, windows={"x": {"size": 3}})})
    sender = rig.sender()
    sender.put_all([1, 2])
    rig.configure({"p": pipeline({"n": step("same")}, windows={"x": {"size": 2}})})
    assert "open the stream again" in sender.heard(Refused)[0].error.message
    assert rig.through(5, 6).got() == [None, [5, 6]]
    rig.assert_empty()


def test_a_function_that_was_set_up_for_another_node_gets_no_requests():
    rig = PipelineRig({"p": pipeline({"n": step("same")})})
    rig.configure({"p": pipeline({"n": step("each", fan_out=True)})})
    newer, sender = Runner(rig), rig.sender()
    sender.put([1, 2])
    assert rig.worker.held == [] and "fan_out" in rig.worker.heard(Standby)[0].reasons["p/n"]
    newer.run()
    assert sender.got() == [[[1], [2]]]


def test_a_signature_that_does_not_fit_stands_by_until_the_pipeline_changes():
    rig = PipelineRig(echoing("x"), {"echo": {}}, [ECHO])
    rig.worker.offer([RENAMED])
    sender = rig.sender()
    sender.put(1)
    assert rig.worker.held == []
    assert 'node "n" has no output "x"' in rig.worker.heard(Standby)[0].reasons["echo"]
    rig.configure(echoing("y"), {"echo": {}})
    assert rig.worker.holding == ["echo"] and rig.broker.ready


def test_an_edit_that_the_workers_do_not_fit_waits_for_them():
    rig = PipelineRig(echoing("x"), {"echo": {}}, [ECHO])
    rig.configure(echoing("y"), {"echo": {}})
    assert rig.through(1).got() == [1] and 'no output "y"' in rig.status().reload_errors["(configuration)"]
    rig.infos = [RENAMED]
    newer = Runner(rig)
    assert rig.through(2).got() == [2] and newer.heard(Standby)[0].misfits == ()
    rig.worker.say(Goodbye())
    rig.sender().put(3)
    assert newer.holding == ["echo"] and rig.broker.ready and rig.status().reload_errors == {}


def test_two_signatures_that_fit_only_each_other_take_over_together():
    def chain(dtype):
        between = Port("h", dtype, ())
        return model_info("a", [X], [between]), model_info("b", [between], [Y])

    (a, b), (new_a, new_b) = chain("int64"), chain("float32")
    nodes = {"a": {"model": "a"}, "b": {"model": "b", "inputs": ["a"]}}
    rig = PipelineRig({"p": pipeline(nodes)}, {"a": {}, "b": {}}, [a, b])
    rig.worker.offer([new_a, b])
    assert not rig.broker.ready
    rig.worker.offer([new_a, new_b])
    assert rig.broker.ready and rig.status().workers[0].standby == {}


def test_no_turn_starts_more_than_a_slice_of_a_large_fan_out(monkeypatch):
    monkeypatch.setattr(traversal, "MAX_TASKS", 500)
    nodes = {
        "fan": step("each", fan_out=True),
        "n": step("scale", "fan"),
        "all": step("flatten", "n", gather=True),
    }
    rig = PipelineRig({"p": pipeline(nodes)}, rows=4)
    queue, turn, sizes = rig.broker.catalog.entries["p/n"].queue, rig.turn, [0]
    monkeypatch.setattr(rig, "turn", lambda: (turn(), sizes.append(queue.requests)))
    sender = rig.sender()
    sender.put(np.arange(700))
    rig.worker.run()
    assert sender.got() == [list(range(0, 1400, 2))]
    assert np.diff(sizes).max() <= time_slices.STEPS_PER_TURN and 490 <= max(sizes) <= 500
    rig.assert_empty()
