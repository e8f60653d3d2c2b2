"""A producer for models and pipelines with state. Each answer shows which requests have advanced it."""

import numpy as np

from inferlane_schemas.errors import MODEL_FAILED, OVERLOADED, STATE_LOST
from tests.simulation.checks import check_outcome
from tests.simulation.steps import fails_late
from tests.simulation.users import Producer

STATEFUL = ("summing", "tracked", "enclosed", "sliding")
_RESENDS = ("client fault", "broker restart", "move", "client reset")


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

    def next_request(self, sent):
        request = super().next_request(sent)
        request.end_segment = self.random.random() < self._ends_share
        if request.x is not None:
            request.x[:, -1], request.timestamp = len(sent) + 1, len(sent) / 2
            if request.fate == "good" and self.model in ("tracked", "enclosed") and fails_late(request.x):
                request.fate = "failing late"
        return request

    def excused(self, seq):
        return super().excused(seq) | ({OVERLOADED} if self.world.seen["state refused"] else set())

    def check_answer(self, sent, result, read=None):
        self._check_continuity(sent, result, read)

    def check_published(self, result, excused, earlier):
        """Unless the consumer is told, the state must follow from the outcomes that it was given."""
        sent = self.sent[result.epoch]
        if result.error and result.error.code == STATE_LOST:
            assert any(self.world.seen[name] for name in _RESENDS), f"{result}, yet nothing was sent again"
            self.world.seen["diverged"] += 1
            earlier.clear()
            if result.outputs:
                self._counted_in(sent, result)
        elif check_outcome(self.world, sent[result.seq], result, excused):
            steps = {seq for seqs in self._counted_in(sent, result).values() for seq in seqs}
            # It has missed a step, and with that any notice.
            missed = max((seq for seq in steps & earlier.keys() if earlier[seq].missed), default=-1)
            for seq in [seq for seq in earlier if seq <= missed]:
                del earlier[seq]
            self._check_continuity(sent, result, earlier.values())

    def _counted_in(self, sent, result):
        """For each site, the seqs that the answer is made of. Checks the answer's values against those."""
        if not result.outputs:
            assert self.model == "sliding", f"{result} has no outputs"
            return {}
        y, counted = result.outputs["y"], {}
        assert list(result.outputs) == ["y"], f"{result} shows the state"
        self.world.seen["step"] += 1
        if self.model != "summing":
            y = y if self.model == "sliding" else (y - 1) // 2
            seqs = counted["tally"] = _checked_seqs(y[0, 1], sent, result)
            assert y[0, 2] == sum(sent[seq].x[-1, 0] for seq in seqs), f"a wrong answer: {result} holds {y}"
            y = y[0, 3:].reshape(-1, 3)
        if self.model != "sliding":
            seqs = counted["summing"] = _checked_seqs(y[0, 0], sent, result)
            right = np.tile([y[0, 0], 0, seqs[-2] + 1 if seqs[1:] else 0], (len(y), 1))
            right[:, 1] = sum(sent[seq].x[:, 0] for seq in seqs)
            assert np.array_equal(y, right), f"a wrong answer: {result} holds {y}, not {right}"
        return counted

    def _check_continuity(self, sent, result, earlier):
        first = _segment_start(sent, result.seq)
        earlier = [each for each in earlier if each.seq >= first and not each.missed]
        # A notice stands in the place of the request's own error.
        plain = [each for each in earlier if not (each.error and each.error.code == STATE_LOST)]
        owed = {each.seq for each in earlier if each.outputs}
        owed |= {each.seq for each in plain if each.error and _failed_late(sent, each)}
        # In a pipeline, a request may end after its step has run.
        barred = {each.seq for each in earlier if self.model == "summing" or not each.error} - owed
        last = next((each for each in reversed(earlier) if each.outputs), None)
        before = self._counted_in(sent, last) if last else {}
        for site, seqs in self._counted_in(sent, result).items():
            where = f"a wrong state: {result} has counted {seqs} at {site}"
            assert owed <= set(seqs) and barred.isdisjoint(seqs), f"{where}; results came for {owed}"
            start = before.get(site, [])
            assert seqs[: len(start)] == start, f"{where}, after {start}"


def _segment_start(sent, seq):
    return max((each + 1 for each in range(seq) if sent[each].end_segment), default=0)


def _checked_seqs(marks, sent, result):
    seqs, first = _seqs_in(marks), _segment_start(sent, result.seq)
    where = f"a wrong state: {result} has counted {seqs}"
    assert seqs[0] >= first and seqs[-1] == result.seq, f"{where}, in a segment from {first}"
    assert all(sent[seq].fate in ("good", "failing late") for seq in seqs), f"{where}, with a failed step"
    return seqs


def _failed_late(sent, result):
    return sent[result.seq].fate == "failing late" and result.error.code == MODEL_FAILED
