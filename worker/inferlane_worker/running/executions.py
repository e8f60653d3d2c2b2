"""Executions under way: when one has stalled or timed out, and when another may start beside them."""

from msgspec import Struct

from inferlane_transport.turns import waits_for
from inferlane_worker.batching.batch import AnyReplica, Batch
from inferlane_worker.batching.chains import ChainExecute

# No execution counts as stalled sooner than this, however quick its model usually is.
_STALLED_AFTER_S = 0.2


class Execution(Struct, frozen=True):
    batch: Batch
    started: float

    @property
    def expected_s(self) -> float:
        return self.batch.pieces[0].layout.batch_class.cost.expected(self.batch.rows)

    def excludes(self, replica: AnyReplica) -> bool:
        """A model executes one batch at a time, be it its own or a chain's."""
        model = self.batch.replica.model
        running = run.running if isinstance(run := getattr(model, "run", None), ChainExecute) else model.name
        return replica.model.name in (model.name, running) or running in replica.members

    def left_s(self, now: float) -> float:
        """An overdue execution is expected to go on for as long as it is already late."""
        return abs(self.started + self.expected_s - now)

    def is_stalled(self, now: float) -> bool:
        return now - self.started > max(_STALLED_AFTER_S, 4 * self.expected_s)

    def has_timed_out(self, now: float) -> bool:
        return now - self.started > self.batch.replica.run_timeout_s


def may_start(executions: dict[str, Execution], now: float, replica: AnyReplica, seconds: float) -> bool:
    """Whether an execution of this replica, expected to take `seconds`, may start beside those under way."""
    return not any(
        each.excludes(replica) or waits_for(seconds, each.left_s(now)) for each in executions.values()
    )
