"""Random edits that add, move and remove state while requests are under way. The simulation has none."""

import random

import pytest

from tests.support.broker_rig import kill
from tests.support.pipeline_rig import PipelineRig, Runner, pipeline, step

HISTORY = step("history", "x", state=True)
LAST = step("same", "seen.y")
GRAPHS = [
    {"p": pipeline({"plain": step("same", "x")})},
    {"p": pipeline({"seen": HISTORY})},
    {"p": pipeline({"seen": HISTORY, "last": LAST})},
    {"p": pipeline({"first": step("same", "x", scatter="key"), "seen": HISTORY | {"inputs": ["first.y"]}})},
    {"p": pipeline({"renamed": HISTORY})},
    {"p": pipeline({"seen": {"pipeline": "inner"}, "last": LAST}), "inner": pipeline({"seen": HISTORY})},
    {"p": pipeline({"seen": {"pipeline": "inner"}}), "inner": pipeline({"plain": step("same", "x")})},
]


def check_histories(got):
    """Request N sent N + 100. Each history goes on from the one before, unless that was declared lost."""
    before = []
    for seq, history in enumerate(got):
        if history == "state_lost":
            before = []
        elif isinstance(history, list):
            assert history[-1] == seq + 100 and history == sorted(set(history)), got
            assert history[: len(before)] == before, f"state was lost in silence at {seq}: {got}"
            before = history


@pytest.mark.parametrize("first_seed", [100, 150])
def test_state_never_repeats_a_step_or_vanishes_in_silence(first_seed):
    for seed in range(first_seed, first_seed + 50):
        choice = random.Random(seed).choice
        rig = PipelineRig(choice(GRAPHS), rows=choice([1, 64]))
        sender = rig.sender(keeps_state=True, **choice([{}, {"overflow": "drop_oldest", "max_pending": 3}]))
        for _ in range(60):
            act = choice(["send"] * 6 + ["answer"] * 10 + ["edit", "offer", "offer", "wait", "kill"])
            if act == "send":
                sender.put(sender.seq + 100, priority=choice([0, 1]), ttl_ms=choice([None, None, 15.0]))
            elif act == "answer" and rig.worker.held:
                job, parts = choice(rig.worker.held)
                rig.worker.answer(job, parts)
            elif act == "edit":
                rig.configure(choice(GRAPHS))
            elif act == "offer":
                rig.worker.run()
                rig.worker.offer(())
            elif act == "wait":
                rig.advance_to(rig.now + 0.01)
            elif act == "kill":
                kill(rig.worker)
                rig.worker = Runner(rig)
            rig.broker.validate()
        sender.end()
        rig.worker.run()
        rig.worker.offer(())
        rig.worker.run()
        rig.advance_to(rig.now + 0.02)
        assert len(sender.got()) == sender.seq, f"in seed {seed}"
        check_histories(sender.got())
        rig.assert_empty()
