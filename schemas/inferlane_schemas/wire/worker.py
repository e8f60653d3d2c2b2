"""The messages between a worker and a broker. They are private: docs/architecture.md has the dialogue."""

from typing import Annotated

from msgspec import Meta

from inferlane_schemas.wire.common import (
    Count,
    Duration,
    Failure,
    Goodbye,
    Heartbeat,
    Message,
    Number,
    Record,
    Reset,
    SegmentRef,
    Shared,
    Signature,
    Token,
    Welcome,
)
from inferlane_schemas.wire.model_info import ModelInfo

# Raised with each change to the messages below. Brokers and workers of different dialects refuse each other.
DIALECT = 2
# A worker that takes longer to load a model or a function is taken to have hung.
LONGEST_LOAD_S = 600.0


class Credit(Record, frozen=True):
    """How much of one model's work a worker will hold, and what its preferred batch costs."""

    rows: Annotated[int, Meta(ge=1)]
    bytes: Annotated[int, Meta(ge=1)]
    batch: Annotated[int, Meta(ge=1)]
    batch_s: Duration
    # It holds a short batch back for more rows, so rows should go to it and not to an idle worker.
    waits: bool = False


class Offer(Record, frozen=True):
    info: ModelInfo
    credit: Credit
    # For a function: `graph.contract` of the node that it was set up for.
    contract: str = ""
    # From a worker of `serve`: its number for this version. The broker is told which is in service.
    generation: int | None = None


class Register(Message):
    """Sent on connecting, and again whenever the offers change. They replace all earlier ones."""

    name: str
    pid: int
    device: str
    threads: int
    offers: list[Offer]
    # It serves other brokers too.
    shared: bool = False
    dialect: int = 1
    # The token of its `Pulse` connection, and for how long that may stand in for all other messages.
    pulse: Token = ""
    vouch_s: Duration = 0.0
    # Why the last change to a model, or to the worker's configuration, is not in effect.
    reload_errors: dict[str, str] | None = None
    # It has registered on this connection before. A broker that has since dropped it answers with `Reset`.
    again: bool = False


class Pulse(Message):
    """Opens a worker's second connection, which from then on sends back whatever the broker sends on it."""

    token: Token


class Standby(Message):
    """The broker gives this worker no requests for these models, each for the reason given."""

    reasons: dict[str, str]
    # Those of them that would break a pipeline, and so will not take over from other workers either.
    misfits: tuple[str, ...] = ()


class Stuck(Message):
    """A run has passed its time limit. The worker will answer none of `ids`; `running` were in that run."""

    ids: list[Number]
    running: list[Number]


class Job(Record, frozen=True):
    id: Number
    model: str
    count: Count
    tensors: Signature
    ttl_ms: Duration | None = None
    priority: int = 0
    waited_ms: Duration = 0.0
    # Requests for this model are expiring in the broker's queue: full batches matter more than any one.
    overload: bool = False
    top: Count = 0
    segment: SegmentRef | None = None
    offsets: list[Number | None] | None = None
    # For a function that catches errors: the first among its inputs.
    caught: Failure | None = None
    # For a shared worker: if it dies holding this, the request ends. It must say when it starts on it.
    on_trial: bool = False
    # The bytes that the broker has set aside for each request's result.
    result_bytes: Number = 0


class Jobs(Message):
    jobs: list[Job]


class Recall(Message):
    """These jobs are no longer wanted. The worker still answers them, to free their credit."""

    ids: list[Number]


class Answer(Record, frozen=True):
    """How packages `first` to `first + count` of a job ended."""

    id: Number
    first: Count
    count: Count
    tensors: Signature = ()
    error: Failure | None = None
    version: str = ""
    # They have no result, and go back to the queue.
    returned: bool = False
    # If they were returned because the broker expects far smaller results: the real size of each.
    result_bytes: Number = 0


class BatchReport(Record, frozen=True):
    model: str
    rows: Number
    filler_rows: Number
    reason: str
    wait_s: Duration
    prepare_s: Duration
    run_s: Duration


class Answers(Message):
    answers: list[Answer]
    batches: list[BatchReport]
    credits: dict[str, Credit] | None = None
    # These models' runs are taking far longer than expected. Send them nothing until a message omits them.
    stalled: tuple[str, ...] = ()
    # The job on trial that runs next.
    trying: Number | None = None


class Call(Message):
    """A running function asks for a model or a pipeline."""

    id: Number
    model: str
    tensors: Signature
    ttl_ms: Duration | None = None
    priority: int = 0


class Reply(Message):
    id: Number
    tensors: Signature = ()
    error: Failure | None = None


FromWorker = Register | Shared | Call | Answers | Stuck | Pulse | Heartbeat | Goodbye
ToWorker = Welcome | Jobs | Reply | Recall | Standby | Pulse | Heartbeat | Goodbye | Reset
