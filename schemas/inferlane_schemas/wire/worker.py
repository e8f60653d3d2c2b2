"""The messages between a worker and a broker. They are private, and may change in any release.

A worker sends `Register` and gets `Welcome`. The broker then sends `Jobs` within the credit of the worker's
offers, and the worker's `Answers` free that credit. The broker retries what a lost worker left unanswered.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from inferlane_schemas.wire.common import (
    Count,
    Duration,
    Entry,
    Failure,
    Goodbye,
    Heartbeat,
    Message,
    Number,
    Record,
    Reset,
    SegmentRef,
    Share,
    Shared,
    Signature,
    Token,
    Welcome,
)
from inferlane_schemas.wire.detection import Reduction
from inferlane_schemas.wire.model_info import ModelInfo

# Raise this with each change to the messages below. Peers of different dialects refuse each other.
DIALECT = 10
# A worker that takes longer to load a model or a function is taken to have hung.
LONGEST_LOAD_S = 600.0


class Credit(Record, frozen=True):
    """How many `rows` and `bytes` of one model's jobs a worker will hold at once."""

    rows: Annotated[int, Meta(ge=1)]
    bytes: Annotated[int, Meta(ge=1)]
    # The rows of the worker's preferred batch, and the time that such a batch takes.
    batch: Annotated[int, Meta(ge=1)]
    batch_s: Duration
    # The configured wait for more rows. Above 0, rows should join a short batch and not go to an idle worker.
    # With None, the broker may hold requests briefly itself.
    max_wait_s: Duration | None = 0.0
    # A smaller batch for live streams, where the preferred one takes long and gains little.
    live_batch: Annotated[int, Meta(ge=1)] | None = None


class Offer(Record, frozen=True):
    """A worker's statement that it can serve a model or a function."""

    info: ModelInfo
    credit: Credit
    # For a function: `graph.contract` of the node that it was set up for.
    contract: str = ""
    # The number that `serve` gave this version. The broker uses only the generation that `serve` selects.
    generation: int | None = None


class Register(Message):
    """A worker's first message, sent again whenever its offers change. They replace all earlier offers.

    The broker replies to the first with `Welcome`, and to any offer that it cannot use with `Standby`.
    """

    name: str
    pid: int
    device: str
    threads: int
    offers: list[Offer]
    # The worker serves other brokers too.
    shared: bool = False
    dialect: int = 1
    # The token of the worker's `Pulse` connection.
    pulse: Token = ""
    # For how long after the worker's last other message a returned `Pulse` counts as a heartbeat.
    pulse_limit_s: Duration = 0.0
    # Why the last change to a model, or to the worker's configuration, is not in effect.
    reload_errors: dict[str, str] | None = None
    # Not the first on this connection. A broker that has dropped the worker meanwhile replies with `Reset`.
    again: bool = False


class Pulse(Message):
    """A liveness check that works while the worker's Python code is blocked on the GIL.

    The worker sends this once, on a second connection. When its heartbeats are late, the broker sends
    `Pulse` there, and ZeroMQ's C code sends it back. The worker then keeps the jobs that it holds.
    """

    token: Token


class Standby(Message):
    """The broker will send no jobs for these models, each for the reason given. The worker logs that."""

    reasons: dict[str, str]
    # The models whose offered version would break a pipeline. The worker tells its supervisor of them.
    misfits: tuple[str, ...] = ()


class Stuck(Message):
    """A worker reports that an execution passed `run_timeout_s`, and that it will answer none of `ids`.

    The broker takes those jobs back. The ones in `running` were in that execution, and may be the cause.
    """

    ids: list[Number]
    running: list[Number]


class Place(Record, frozen=True):
    """Where a tensor lies in the shared memory of a client or of a worker."""

    segment: SegmentRef
    offset: Number


class Origin(Record, frozen=True):
    """The producer's request that a job is part of. `stream` is its stream's name, if that has one."""

    stream: str | None
    seq: Number
    meta: bytes | None
    timestamp: float | None
    # The width and height of the frames that the node's inputs come from.
    frame_size: tuple[int, int] | None = None


class Link(Record, frozen=True):
    """One model of a chain, which a worker runs in one execution without sending on what lies between."""

    model: str
    # Each of its inputs that is an output of the model before it, with that output's name.
    handed: tuple[tuple[str, str], ...] = ()
    # Each of its other inputs, with its name in the job. The first model's keep their own names.
    given: tuple[tuple[str, str], ...] = ()
    # The worker gives the job back if it has another version.
    version: str = ""


class Job(Record, frozen=True):
    """One task, or several alike, as a worker receives them: `count` packages of one signature."""

    id: Number
    model: str
    count: Count
    tensors: Signature
    ttl_ms: Duration | None = None
    priority: int = 0
    waited_ms: Duration = 0.0
    # This model's requests are expiring in the broker's queue, so full batches come before any one deadline.
    overload: bool = False
    reduction: Reduction = 0
    # For each tensor that lies in shared memory, its place. Its part is then empty.
    places: list[Place | None] | None = None
    # For a function that catches errors: the first failure among its inputs.
    caught: Failure | None = None
    # A suspect's final retry on a shared worker, which sets `Answers.starting_retry` and runs it alone.
    final_retry: bool = False
    # The bytes that the broker has set aside for each request's result.
    result_bytes: Number = 0
    # The result goes on to other workers, so large outputs may stay in this worker's shared memory.
    may_lend: bool = False
    # For a function with `request`.
    origin: Origin | None = None
    # A suspect, which must share no batch with another broker's jobs.
    alone: bool = False
    # If `model` names a chain: its models. The answer has the last one's outputs, then a nameless tensor with
    # each model's seconds as float32, and then the transforms of the first one's frames.
    links: tuple[Link, ...] = ()


class Jobs(Message):
    """The broker sends jobs, with one part for each tensor of each. The worker batches and answers them."""

    jobs: list[Job]
    # The broker's own clock, in seconds. Only its differences mean anything to a worker.
    sent: float = 0.0

    def entries(self) -> Sequence[Entry]:
        return self.jobs


class Recall(Message):
    """The broker no longer wants these jobs. The worker still answers them, to free their credit."""

    ids: list[Number]


class Answer(Record, frozen=True):
    """How `count` packages of job `id` ended, starting at package `first`."""

    id: Number
    first: Count
    count: Count
    tensors: Signature = ()
    error: Failure | None = None
    version: str = ""
    # The worker gives these packages back without a result, and the broker queues them again.
    returned: bool = False
    # If they were returned because the broker expects far smaller results: the real size of each.
    result_bytes: Number = 0
    # After `Job.may_lend`: where tensors lie in the worker's shared memory, and the lease on those slots.
    offsets: list[Number | None] | None = None
    lease: Number = 0
    # For each frame that a function passes on: the job's tensor that has its bytes. Its part is then empty.
    passed: list[Count | None] | None = None
    # The packages are returned because this worker cannot run those models as a chain.
    no_chain: bool = False


class Released(Message):
    """A lease on the worker's slots has ended. Unless `reusable`, a lost worker may still read them."""

    lease: Number
    reusable: bool


class BatchReport(Record, frozen=True):
    """One batch's size and timing, and the reason why it was started, for the broker's metrics."""

    model: str
    rows: Number
    filler_rows: Number
    reason: str
    wait_s: Duration
    prepare_s: Duration
    run_s: Duration


class Answers(Message):
    """A worker reports on jobs, with one part for each tensor of each answer.

    The broker turns the answers into outcomes, and sends more jobs for the credit that they free.
    """

    answers: list[Answer]
    batches: list[BatchReport]
    # The credits that have changed, by model.
    credits: dict[str, Credit] | None = None
    # Models whose execution is far overdue. The broker sends them no jobs until a message omits them.
    stalled: tuple[str, ...] = ()
    # The `final_retry` job that starts next. Only from now on does a crash count against that job.
    starting_retry: Number | None = None

    def entries(self) -> Sequence[Entry]:
        return self.answers


class Call(Message):
    """A function on a worker calls a model or a pipeline. The broker queues that request, and replies."""

    id: Number
    model: str
    tensors: Signature
    ttl_ms: Duration | None = None
    priority: int = 0
    reduction: Reduction = 0

    def entries(self) -> Sequence[Entry]:
        return (self,)


class Reply(Message):
    """The broker sends the outcome of the `Call` with this `id`. The worker wakes the waiting function."""

    id: Number
    tensors: Signature = ()
    error: Failure | None = None

    def entries(self) -> Sequence[Entry]:
        return (self,)


FromWorker = Register | Share | Shared | Call | Answers | Stuck | Pulse | Heartbeat | Goodbye
ToWorker = Welcome | Shared | Released | Jobs | Reply | Recall | Standby | Pulse | Heartbeat | Goodbye | Reset
