"""Work inside a worker: pieces of jobs, the batches made of them, and the result of an execution."""

from __future__ import annotations

import math

from msgspec import Struct, field

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import Answer, Job
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.policy import ModelReplica, PackageLayout
from inferlane_worker.functions.function import Function
from inferlane_worker.images.unprepared import Unprepared
from inferlane_worker.models.detections import Decoding

AnyReplica = ModelReplica | Function
# A request without a deadline ranks as if it were due this long after it arrived. The broker allows longer:
# a worker should disturb the broker's fair order only briefly.
_PATIENCE_S = 1.0


class SplitPackage(Struct, eq=False):
    """One package with more rows than a batch, which is spread over several batches."""

    # Its index in the job.
    first: int
    rows_left: int
    # The time to allow for all of its rows, if that is known. It is not begun with less.
    needs_s: float = 0.0
    # The outputs so far, by each piece's first row.
    outputs: dict[int, list[Array]] = field(default_factory=dict)
    failed: bool = False
    # How many of its pieces are in batches. An answer would free its slots, so `ending` waits for those.
    running: int = 0
    ending: Answer | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self.outputs or self.running)


class Piece(Struct, eq=False):
    """Consecutive packages of one job; or, with `split`, consecutive rows of one package.

    Each array has one entry for each of the `count` units on its first axis.
    """

    broker: BrokerState
    job: int
    first: int
    count: int
    layout: PackageLayout
    arrays: list[Array | Unprepared]
    priority: int
    deadline: float
    # When it reached the broker, and when it reached this worker.
    born: float
    arrived: float
    # Its boxes, or so many top scores, in place of the model's outputs.
    reduction: Decoding | int = 0
    # The room that the broker has reserved for each package's result; 0 for no limit.
    result_bytes: int = 0
    split: SplitPackage | None = None
    # For a function, which takes its job as it came.
    raw: tuple[Job, Parts] | None = None
    # An output of the model that the request has not asked for.
    unwanted: str = ""

    @property
    def rank(self) -> tuple[int, float]:
        return -self.priority, self.deadline if self.deadline < math.inf else self.arrived + _PATIENCE_S

    def take(self, count: int) -> Piece:
        """Split off the first `count` units."""
        head = Piece(
            self.broker,
            self.job,
            self.first,
            count,
            self.layout,
            [array[:count] for array in self.arrays],
            self.priority,
            self.deadline,
            self.born,
            self.arrived,
            self.reduction,
            self.result_bytes,
            self.split,
            unwanted=self.unwanted,
        )
        self.arrays = [array[count:] for array in self.arrays]
        self.first += count
        self.count -= count
        return head


class Batch(Struct, eq=False):
    replica: AnyReplica
    pieces: list[Piece]
    rows: int
    # Why it left: full, ready (no cause to wait), waited, deadline, or retry (after a failed execution).
    reason: str
    formed: float
    # Its model has timed out, so it is never answered.
    abandoned: bool = False
    # The rows to execute, filler included, if that is not simply the next size allowed.
    size: int = 0

    @property
    def is_one_request(self) -> bool:
        return len(self.pieces) == 1 and (self.pieces[0].count == 1 or self.pieces[0].split is not None)


class BatchResult(Struct):
    """An execution's outputs for each piece, shaped like `Piece.arrays`; or why there are none."""

    outputs: list[list[Array]] = field(default_factory=list)
    # A function gives its answer instead.
    answer: tuple[Answer, Parts] | None = None
    failure: Failure | None = None
    # The outputs do not have the batch's rows, so this model must not be batched after all.
    misshapen: str | None = None
    executed_rows: int = 0
    prepare_s: float = 0.0
    execution_s: float = 0.0
    total_s: float = 0.0
