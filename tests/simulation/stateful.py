"""A producer for models and pipelines with state. Each answer shows which requests have advanced it."""

import numpy as np

from inferlane_schemas.errors import MODEL_FAILED
from tests.simulation.steps import fails_late
from tests.simulation.users import Producer

STATEFUL = ("summing", "tracked", "enclosed", "sliding")


def _seqs_in(marks):
    """Each step adds 4 to the power of its seq."""
    digits = [int(marks) >> 2 * seq & 3 for seq in range(32)]
    assert max(digits) <= 1, f"a step advanced the state twice: {digits}"
    return [seq for seq, digit in enumerate(digits) if digit]


class StateProducer(Producer):
    def __init__(self, scenario, name, model):
        super().__init__(scenario, name, model)
        self._shapes = self.random.choice([[(1, 2)], [(1, 2)], [(1, 2), (1, 3)], [(7, 2)]])
        self._ends_share = self.random.choice([0, 0, 0.2])
        if model == "sliding":
            self.may_be_stuck, self._shapes, self._fates = True, self._shapes[:1], ["skip", "upstream"]
        # For each epoch and site, the seqs that the producer's last answer was made of.
        self._counted = {}

    def next_request(self, sent):
        request = super().next_request(sent)
        request.end_segment = self.random.random() < self._ends_share
        if request.x is not None:
            request.x[:, -1], request.timestamp = len(sent) + 1, len(sent) / 2
            if request.fate == "good" and self.model in ("tracked", "enclosed") and fails_late(request.x):
                request.fate = "failing late"
        return request

    def check_answer(self, sent, result, read=None):
        if not result.outputs:
            assert self.model == "sliding", f"{result} has no outputs"
            return
        y = result.outputs["y"]
        assert list(result.outputs) == ["y"], f"{result} shows the state"
        self.world.seen["step"] += 1
        if self.model != "summing":
            y = y if self.model == "sliding" else (y - 1) // 2
            seqs = self._check_seqs("tally", y[0, 1], sent, result, read)
            assert y[0, 2] == sum(sent[seq].x[-1, 0] for seq in seqs), f"a wrong answer: {result} holds {y}"
            y = y[0, 3:].reshape(-1, 3)
        if self.model != "sliding":
            seqs = self._check_seqs("summing", y[0, 0], sent, result, read)
            right = np.tile([y[0, 0], 0, seqs[-2] + 1 if seqs[1:] else 0], (len(y), 1))
            right[:, 1] = sum(sent[seq].x[:, 0] for seq in seqs)
            assert np.array_equal(y, right), f"a wrong answer: {result} holds {y}, not {right}"

    def _check_seqs(self, site, marks, sent, result, read):
        seqs = _seqs_in(marks)
        first = max((seq + 1 for seq in range(result.seq) if sent[seq].end_segment), default=0)
        where = f"a wrong state: {result} has counted {seqs} at {site}"
        assert seqs[0] >= first and seqs[-1] == result.seq, f"{where}, in a segment from {first}"
        assert all(sent[seq].fate in ("good", "failing late") for seq in seqs), f"{where}, with a failed step"
        if read is None:
            return seqs
        earlier = read[first:]
        owed = {each.seq for each in earlier if each.outputs or _failed_late(sent, each)}
        # In a pipeline, a request may end after its step has run.
        unknown = {each.seq for each in earlier if each.error and self.model != "summing"}
        assert owed <= set(seqs[:-1]) <= owed | unknown, f"{where}, and the steps with results are {owed}"
        before = [seq for seq in self._counted.get((result.epoch, site), ()) if seq >= first]
        assert seqs[: len(before)] == before, f"{where}, after {before}"
        self._counted[result.epoch, site] = seqs
        return seqs


def _failed_late(sent, result):
    return sent[result.seq].fate == "failing late" and result.error.code == MODEL_FAILED
