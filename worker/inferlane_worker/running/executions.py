"""The runs that are under way in a worker: at most one for each model."""

from typing import NamedTuple

from inferlane_transport.turns import waits_for
from inferlane_worker.batching.batch import Batch
from inferlane_worker.batching.policy import BatchPolicy

_STALLED_AFTER_S = 0.2


class Execution(NamedTuple):
    batch: Batch
    started: float

    @property
    def expected_s(self) -> float:
        return self.batch.pieces[0].layout.batch_class.cost.expected(self.batch.rows)

    def left_s(self, now: float) -> float:
        """A run that is overdue will probably take as much longer again."""
        return abs(self.started + self.expected_s - now)

    def is_stalled(self, now: float) -> bool:
        return now - self.started > max(_STALLED_AFTER_S, 4 * self.expected_s)

    def has_timed_out(self, now: float) -> bool:
        return now - self.started > self.batch.policy.model.config.run_timeout_s


def may_start(executions: dict[str, Execution], now: float, policy: BatchPolicy, seconds: float) -> bool:
    """Whether a run of this model, which should take so long, may start beside those under way."""
    if policy.model.name in executions:
        return False
    return not any(waits_for(seconds, execution.left_s(now)) for execution in executions.values())
