"""A key whose worker is busy, in a pipeline that scatters by key."""

import pytest

from tests.support.pipeline_rig import PipelineRig, Runner, pipeline, step

KEYED = pipeline({"n": step("same", scatter="key")})


@pytest.mark.parametrize("terms", [{}, {"ttl_ms": 60_000}], ids=["patient", "with deadlines"])
@pytest.mark.parametrize(
    "pipelines",
    [{"p": KEYED}, {"inner": KEYED, "p": pipeline({"n": {"pipeline": "inner"}})}],
    ids=["plain", "nested"],
)
def test_a_stuck_key_keeps_no_other_key_out_of_its_pipeline(pipelines, terms):
    rig = PipelineRig(pipelines, rows=1)
    workers, sender, keys = [rig.worker, Runner(rig, rows=1)], rig.sender(ordered=False), {}
    for key in range(8):
        sender.put(0, key=key)
        keys[worker := next(each for each in workers if each.held)] = key
        worker.run()
    stuck, free = workers
    for value in range(1, 41):
        sender.put(value, key=keys[stuck], **terms)
        sender.put(-value, key=keys[free], **terms)
    free.run()
    assert [r.outputs["y"] for r in sender.results[8:]] == [-value for value in range(1, 41)]
    assert len(rig.broker.pipelines.by_name["p"].traversals) <= 5
    stuck.run()
    assert [r.outputs["y"] for r in sender.results[48:]] == list(range(1, 41))
    rig.assert_empty()
