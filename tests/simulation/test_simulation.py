"""`python -m tests.simulation --seeds 1 --first SEED` runs one seed again."""

import gc
import logging
from collections import Counter

import pytest

from inferlane._producer.ordered import OrderedStream
from inferlane._producer.retained import RetainedRequests
from inferlane_broker.capacity.admission import Admission
from inferlane_broker.capacity.leases import Lease
from inferlane_broker.outcomes.ordering import ReorderBuffer
from inferlane_broker.pipelines.inlets.packages import Party
from inferlane_broker.scheduling import worker_choice
from inferlane_broker.scheduling.answers import AnswerTaker
from inferlane_broker.scheduling.dispatch import Dispatcher
from inferlane_broker.state.steps import Steps
from inferlane_broker.state.store import Saved, StateRoom
from inferlane_schemas.arrays.frame import Pixels
from inferlane_transport.arena import Arena
from inferlane_transport.lineage import LineageCheck
from tests.simulation.scenario import simulate

SEEDS = 500
FAULTS = {"worker fault", "worker reset", "worker stop", "poisoned", "client reset", "broker restart"}
EVENTS = {"pause", "recall", "cancel", "missed", "consumer resume", "producer restart", "reopen"}
EVENTS |= {"move", "final retry", "mixed batch", "shared job", "parked", "pinned", "unread", "left early"}
EVENTS |= {"window", "join", "joined call", "rebuild", "held place", "end unknown", "merged job"}
EVENTS |= {"lent result", "forfeited result", "step", "awaited turn", "restored state", "frame"}
EVENTS |= {"model added", "model removed", "pipeline changed", "standby", "GIL held", "hung", "side by side"}
EVENTS |= {"chained job", "chain refused", "text batch", "late job", "unattended stream", "lingered"}
EVENTS |= {"rested"}
OUTCOMES = {"ok", "deadline_exceeded", "dropped", "overloaded", "unavailable", "worker_lost", "model_failed"}
OUTCOMES |= {"not_aligned", "unknown_model"}


@pytest.fixture(autouse=True)
def quickly():
    """Capturing each failed request's warning, and collecting garbage often, would slow every seed."""
    threshold = gc.get_threshold()
    gc.set_threshold(50_000)
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)
    gc.set_threshold(*threshold)


def run_seeds(seeds, only=None):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed, only)
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
    return seen


def test_every_promise_holds_through_every_kind_of_fault():
    assert set(run_seeds(range(SEEDS))) >= FAULTS | EVENTS | OUTCOMES


def test_a_seed_always_runs_the_same_way():
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]


def test_catches_a_reorder_buffer_that_does_not_wait_for_gaps(monkeypatch):
    ready = ReorderBuffer.ready

    def skip_gaps(self):
        self.next_seq = min(self._early, default=self.next_seq)
        return ready(self)

    monkeypatch.setattr(ReorderBuffer, "ready", skip_gaps)
    with pytest.raises(AssertionError, match=r"out of order|of another request|came early|a wrong answer"):
        run_seeds(range(20), "batched")


def test_catches_a_byte_that_is_never_given_back(monkeypatch):
    charge = Admission.charge
    monkeypatch.setattr(Admission, "charge", lambda self, stream, n, size: charge(self, stream, n, size + 1))
    with pytest.raises(AssertionError, match="admitted bytes"):
        run_seeds(range(1))


WRONG_VALUES = r"a wrong answer|another request's values"


def test_catches_a_client_that_frees_a_slot_before_the_broker_has_released_it(monkeypatch):
    monkeypatch.setattr(Arena, "lend", lambda self, replicas: 0)
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        run_seeds(range(230, 3000), "chain")


def test_catches_a_broker_that_releases_a_slot_that_a_worker_still_holds(monkeypatch):
    hand_over = Dispatcher._hand_over

    def without_a_hold(self, model, job, *terms):
        hand_over(self, model, job, *terms)
        leases, job.leases = job.leases, ()
        for lease in leases:
            lease.let_go()

    monkeypatch.setattr(Dispatcher, "_hand_over", without_a_hold)
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        # About one seed in 400 has a request end while its job waits, and then reuses its slot.
        run_seeds(range(600, 3000), "chain")


def test_catches_a_pipeline_that_does_not_hold_a_node_s_result(monkeypatch):
    monkeypatch.setattr(AnswerTaker, "_borrow", released_at_once(AnswerTaker._borrow))
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        run_seeds(range(SEEDS), "chain")


def test_catches_a_frame_that_is_passed_on_from_the_wrong_place(monkeypatch):
    monkeypatch.setattr(Pixels, "cut", lambda self, box: [self.planes[0][:, : box.height]])
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        run_seeds(range(SEEDS), "camera")


def released_at_once(borrow):
    def planted(*arguments):
        (lease := borrow(*arguments)).let_go()
        return Lease(lease.segment, bool)

    return planted


def test_catches_results_that_pass_the_limit(monkeypatch):
    monkeypatch.setattr(Admission, "result_room", lambda *_: 1 << 40)
    with pytest.raises(AssertionError, match=r"past its \d+ bytes"):
        run_seeds(range(SEEDS), "wide")


def test_catches_a_worker_that_idles_beside_work(monkeypatch):
    monkeypatch.setattr(worker_choice, "candidates", lambda model, task: model.replicas[:1])
    with pytest.raises(AssertionError, match="idles"):
        run_seeds(range(SEEDS))


def test_catches_a_window_that_is_not_rebuilt(monkeypatch):
    monkeypatch.setattr(RetainedRequests, "rewind", lambda self: None)
    with pytest.raises(AssertionError, match="not_aligned"):
        run_seeds(range(SEEDS), "windowed")


def test_catches_a_join_that_pairs_across_a_restart(monkeypatch):
    monkeypatch.setattr(Party, "other_partner", lambda self, package: None)
    with pytest.raises(AssertionError, match="across a restart"):
        run_seeds(range(SEEDS), "pair")


def test_catches_state_that_is_not_restored(monkeypatch):
    monkeypatch.setattr(StateRoom, "read", lambda self, kept: Saved())
    with pytest.raises(AssertionError, match="a wrong state"):
        run_seeds(range(SEEDS), "summing")


def test_catches_a_client_that_gives_up_a_step_that_ran(monkeypatch):
    monkeypatch.setattr(OrderedStream, "on_stateful", lambda self: False)
    with pytest.raises(AssertionError, match="a wrong state"):
        run_seeds(range(30, SEEDS), "summing")


def test_catches_a_consumer_that_is_not_told_when_steps_end_differently_the_second_time(monkeypatch):
    monkeypatch.setattr(LineageCheck, "follow", lambda self, outcome: outcome)
    with pytest.raises(AssertionError, match="a wrong state"):
        run_seeds(range(40, SEEDS), "summing")


def test_catches_a_step_out_of_turn(monkeypatch):
    monkeypatch.setattr(Steps, "_may_step", lambda *_: True)
    with pytest.raises(AssertionError, match=r"a wrong state|out of order"):
        run_seeds(range(SEEDS), "tracked")


@pytest.mark.parametrize("seed", [9858, 11071, 67766, 99418, 14196])
def test_rare_cases_of_a_consumer_with_several_brokers(seed):
    """A replaying consumer whose stream's end is lost, or not; and an earlier run that comes late."""
    assert simulate(seed, changing=False)["ok"]


def test_a_poisonous_request_ends_although_each_death_makes_its_pipeline_start_it_again():
    assert simulate(1930)["worker_lost"]


def test_a_worker_whose_offers_change_after_it_was_dropped_is_not_taken_for_a_new_one():
    assert simulate(75519)["model added"]


def test_a_consumer_that_resumes_while_a_broker_is_down_gets_no_earlier_run_again():
    assert simulate(9173)["consumer resume"]


def test_a_consumer_gets_no_late_outcomes_of_a_producer_that_died_before_it_subscribed():
    assert simulate(59155)["ok"]


def test_two_brokers_suspects_share_no_batch_on_one_worker():
    assert simulate(89082)["hung"]


def test_a_request_that_hangs_a_nested_pipeline_ends_although_each_hang_restarts_it():
    assert simulate(89582)["worker_lost"]


def test_a_partner_that_restarts_with_the_broker_is_refused_once_the_model_is_known():
    assert simulate(3970, "pair")["not_aligned"]


def test_a_step_whose_state_has_no_room_is_refused_and_its_stream_goes_on():
    assert simulate(78687)["state refused"]
