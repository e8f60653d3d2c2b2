"""The base of `BatchPolicy`, for a model, and of `Function`. It works out how much work to ask for."""

import math
from dataclasses import dataclass, field

from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.worker import Credit, Offer
from inferlane_worker.models.model import Servable
from inferlane_worker.replicas.cost import BATCH_OVERHEAD_S, CostModel

_CREDIT_BYTES = 128 << 20
# Credit covers at least this much work, to bridge a round trip to the broker, in at most so many batches.
_CREDIT_S, _CREDIT_BATCHES = 0.003, 16
# With several batch classes, more credit fills more batches but leaves other workers idle as a burst ends.
_MIXED_CREDIT_S = 0.5
# For so long after the batch class changes, a row's cost is the average over about so many executions.
_MIXED_FOR_S, _MIXED_EXECUTIONS = 2.0, 32
# The time constant of the moving average of arrivals.
_ARRIVALS_S = 0.25


@dataclass(eq=False, slots=True)
class BatchClass:
    """Requests that cost alike, and that may share a batch if their inputs without rows are equal."""

    batched: bool
    cost: CostModel
    # The rows of a full batch. Unbatched, it is one package.
    full: int = 1
    full_executions: int = 0
    # Limits on the rows of a full batch, beside the model's.
    least: int = 1
    most: float = math.inf
    # For text: the most tokens in one row.
    tokens: int = 0
    # On a device that plans for each size: the sizes that have run.
    planned: set[int] = field(default_factory=set)


class Replica:
    """One version of a model or function in this worker. `reason` says why it is batched or is not."""

    def __init__(self, model: Servable, run_timeout_s: float, batched: bool, reason: str) -> None:
        self.model, self.run_timeout_s = model, run_timeout_s
        self.batched, self.reason = batched, reason
        # Its model takes tokens, and so may be sent text.
        self.takes_tokens = False
        # For a chain: its models. Its last output then has the seconds that each took.
        self.members: tuple[str, ...] = ()
        # The only batch sizes allowed, and how long a short batch waits, if those are configured.
        self.sizes: list[int] = []
        self.max_wait_s: float | None = None
        # What a batch may take more because its size differs from the last one's.
        self.change_s = 0.0
        self.mixed_credit_s = _MIXED_CREDIT_S
        # Its requests are expiring in the broker's queue, according to the latest job.
        self.overloaded = False
        # The batch class of the latest execution, and when that execution ended.
        self.recent, self.measured = BatchClass(batched, CostModel()), 0.0
        self._other_classes = 0
        self._arrivals = (0.0, 0.0)
        # Decaying sums over the executions of all batch classes.
        self._rows = self._seconds = 0.0
        self._mixed_until = -math.inf

    def filled(self, rows: int) -> int:
        """The size of a batch with this many real rows, once filler is added."""
        for size in self.sizes:
            if size >= rows:
                return size
        return rows

    def arrival_rate(self, now: float) -> float:
        """In rows a second."""
        rate, since = self._arrivals
        return rate * math.exp(min(0.0, since - now) / _ARRIVALS_S)

    def note_arrival(self, rows: int, now: float) -> None:
        self._arrivals = (self.arrival_rate(now) + rows / _ARRIVALS_S, now)

    def note_other_classes(self, count: int) -> None:
        """Credit grows by a batch for each waiting batch class other than `recent`."""
        self._other_classes = min(count, _CREDIT_BATCHES - 1)

    def observe(self, batch_class: BatchClass, rows: int, seconds: float, now: float) -> bool:
        """Learn from an execution, and say whether the credit may have changed."""
        rows = rows if batch_class.batched else 1
        self._rows += rows - self._rows / _MIXED_EXECUTIONS
        self._seconds += seconds - self._seconds / _MIXED_EXECUTIONS
        if batch_class is not self.recent and self.recent.cost.observed:
            self._mixed_until = now + _MIXED_FOR_S
        self.recent, self.measured = batch_class, now
        return batch_class.cost.observe(rows, seconds)

    def credit(self) -> Credit:
        """Room for the running batch and the next; more where batches are brief, or of several classes."""
        full = self.recent.full
        batch_s = self.recent.cost.expected(full)
        batches = max(2, min(_CREDIT_BATCHES, int(_CREDIT_S / (batch_s + BATCH_OVERHEAD_S / 10))))
        rows = full * (batches + self._other_classes)
        if self.measured < self._mixed_until and self._seconds > 0:
            # The latest class alone would make this worker look quick or slow by chance.
            row_s = self._seconds / self._rows
            batch_s = full * row_s
            rows = min(rows, max(full * batches, int(self.mixed_credit_s / row_s)))
        live = self.recent.cost.for_live(full)
        return Credit(rows, _CREDIT_BYTES, full, batch_s, self.max_wait_s, live if live < full else None)

    def info(self) -> ModelInfo:
        model = self.model
        ports = (model.inputs, model.outputs)
        return ModelInfo(
            model.name, model.version, model.provider, *ports, self.batched, self.reason, 1, None
        )

    def offer(self) -> Offer:
        return Offer(self.info(), self.credit())
