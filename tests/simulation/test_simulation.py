"""`python -m tests.simulation --seeds 1 --first SEED` runs one seed again."""

from collections import Counter

import pytest

from inferlane_broker.admission import Admission
from inferlane_broker.ordering import ReorderBuffer
from tests.simulation.scenario import simulate

SEEDS = 500
FAULTS = {"worker fault", "worker reset", "worker stop", "poisoned", "client reset", "broker restart"}
EVENTS = {"pause", "recall", "cancel", "missed", "consumer resume", "producer restart", "reopen"}
EVENTS |= {"move", "trial", "mixed batch"}
OUTCOMES = {"ok", "deadline_exceeded", "dropped", "overloaded", "unavailable", "worker_lost", "model_failed"}


def run_seeds(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed)
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
    return seen


@pytest.mark.parametrize("half", [0, 1])
def test_every_promise_holds_through_every_kind_of_fault(half):
    assert set(run_seeds(range(half, SEEDS, 2))) >= FAULTS | EVENTS | OUTCOMES


def test_a_seed_always_runs_the_same_way():
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]


def test_catches_a_reorder_buffer_that_does_not_wait_for_gaps(monkeypatch):
    pop = ReorderBuffer.pop

    def pop_lowest(self):
        self.next_seq = min(self._early, default=self.next_seq)
        return pop(self)

    monkeypatch.setattr(ReorderBuffer, "pop", pop_lowest)
    with pytest.raises(AssertionError, match=r"out of order|of another request"):
        run_seeds(range(20))


def test_catches_a_byte_that_is_never_given_back(monkeypatch):
    charge = Admission.charge
    monkeypatch.setattr(Admission, "charge", lambda self, stream, n, size: charge(self, stream, n, size + 1))
    with pytest.raises(AssertionError, match="admitted bytes"):
        run_seeds(range(1))
