"""Every message on the wire, but for `Status`. docs/protocol.md describes the same for other languages.

Fields at their default are left out, and unknown fields are ignored, so a field can always be added.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from inferlane_schemas.wire.images import ImageSpec
from inferlane_schemas.wire.model_info import ModelInfo

Number = Annotated[int, Meta(ge=0, le=2**53)]
Count = Annotated[int, Meta(ge=0, le=65_536)]
Duration = Annotated[float, Meta(ge=0, le=1e12)]
Token = Annotated[str, Meta(max_length=64)]
Overflow = Literal["block", "drop_oldest", "reject"]


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """Part of a message."""


class Message(Struct, omit_defaults=True, gc=False, tag_field="type", tag=str.lower):
    """A header. Its `type` on the wire is the class name in lower case."""


class TensorSpec(Record, frozen=True):
    """One tensor of one package. An empty name stands for a model's only input."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    image: ImageSpec | None = None
    # In an outcome: what the tensor is, if not an output of the model.
    role: Token = ""


Signature = tuple[TensorSpec, ...]
# The role of int32 [rows,8]: for each row of the image input of that name, its source and target box.
TRANSFORM = "transform"
# The role of a float32 scalar: the seconds that the pipeline node of that name took.
TIMING = "timing"
# An empty tensor with the role LIST starts a list of that name, and its members follow in order.
LIST = "list"
MEMBER = "member"
FAILED_MEMBER = "member_failed"
# The dtype of a function's port, and the providers of what is not a model.
ANY = "any"
PYTHON = "python"
PIPELINE = "pipeline"


class SegmentRef(Record, frozen=True):
    """Shared memory that process `pid` holds as descriptor `fd`, and the secret that opens it."""

    pid: Number
    fd: Number
    secret: Token


class Failure(Record, frozen=True):
    code: str
    message: str


class Limits(Record, frozen=True, omit_defaults=False):
    """What a broker accepts. Clients learn it from the welcome."""

    header_bytes: int = 1 << 20
    frames: int = 4096
    tensors: int = 256
    rank: int = 32
    request_bytes: int = 512 << 20
    meta_bytes: int = 64 << 10
    name_bytes: int = 256
    streams: int = 4096
    stream_requests: int = 65_536


# How long a broker holds a lossless consumer's place, and a name's replay buffer, for a client that is away.
AWAY_S = 300.0


class Standing(Record, frozen=True):
    """How fit a broker is for new streams."""

    draining: bool = False
    # The models and pipelines that have workers, or had until a moment ago.
    served: tuple[str, ...] = ()

    def rank(self, model: str) -> tuple[bool, bool]:
        """Of several brokers, a client uses those that rank highest."""
        return not self.draining, model in self.served


# Both kinds of peer


class Welcome(Message):
    heartbeat_ms: Duration
    silence_ms: Duration
    limits: Limits
    # For a worker to try: if it can map this, it can map the clients' shared memory too.
    segment: SegmentRef | None = None
    # For a client to place streams by. The name is drawn anew at each start.
    broker: Token = ""
    standing: Standing = Standing()
    # The models and pipelines that join several producers' inputs, and those that have windows.
    joins: tuple[str, ...] = ()
    windows: tuple[str, ...] = ()
    uptime_ms: Duration = 0.0
    # For a worker: the broker's `DIALECT`.
    dialect: int = 1


class Shared(Message):
    """Whether the segment that was offered could be mapped."""

    accepted: bool


class Heartbeat(Message):
    memory_bytes: Number = 0
    # The size of the next message, if it is large: nothing else can arrive while it does.
    next_bytes: Annotated[int, Meta(ge=0, le=2**40)] = 0
    standing: Standing | None = None
    # To a client, after the configuration has changed: these replace the welcome's.
    joins: tuple[str, ...] | None = None
    windows: tuple[str, ...] | None = None

    @property
    def grace_s(self) -> float:
        """The further silence to allow: what the next message takes at 1 MB a second, within an hour."""
        return min(3600.0, self.next_bytes / 1e6)


class Reset(Message):
    """The broker holds nothing for this connection (any more): greet it again."""


class Goodbye(Message):
    """From a client: forget me. From a worker: send no more work. To a worker: none will follow."""


# Client to broker


class Hello(Message):
    client: Token
    # The client can read folded messages.
    folded: bool = False


class Share(Message):
    segment: SegmentRef


class Open(Message):
    stream: Number
    model: str
    name: str = ""
    epoch: Token = ""
    seq: Number = 0
    ordered: bool = True
    results: bool = True
    overflow: Overflow = "block"
    max_pending: Count = 0
    served_before: bool = False
    # If given, outcomes are sent only against this credit, which `Allow` adds to.
    credit_bytes: Number | None = None
    # The producer keeps what the broker asks it to, so that any broker can rebuild its windows and joins.
    rebuilds: bool = False
    # The last `Outcome.snapshot`, and how many segments have ended since then without reaching a broker.
    snapshot: bytes = b""
    ended_segments: Number = 0


class Run(Record, frozen=True):
    """`count` consecutive packages of one stream that agree in everything but contents and metadata."""

    stream: Number
    seq: Number
    count: Count = 1
    tensors: Signature = ()
    ttl_ms: Duration | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    meta: list[bytes | None] | None = None
    key: Annotated[str, Meta(max_length=256)] | int | None = None
    skip: bool = False
    error: Failure | None = None
    end: bool = False
    top: Count = 0
    # For each tensor, where it lies in the client's shared memory. Its part is then empty.
    offsets: list[Number | None] | None = None
    timestamp: Annotated[float, Meta(ge=-1e18, le=1e18)] | None = None
    end_segment: bool = False
    # The number by which the broker will say that nobody can still read the memory at `offsets`.
    lease: Number | None = None


class Restore(Message):
    """A request that has had its outcome, and that the producer kept with this `Outcome.note`."""

    stream: Number
    seq: Number
    tensors: Signature
    note: bytes


class Flush(Message):
    """Close the stream's open windows, as its end would."""

    stream: Number


class Requests(Message):
    runs: list[Run]


class Cancel(Message):
    stream: Number
    seq: Number
    count: Count = 1
    # The sender's own time has run out, so the runs end as `deadline_exceeded` and not as `dropped`.
    expired: bool = False


class Close(Message):
    stream: Number
    # It goes on at another broker, so its consumers must not be told that anything was dropped.
    moved: bool = False
    # The producer has ended the stream at this seq, but cannot wait for the rest of its outcomes.
    end_seq: Number | None = None


class Subscribe(Message):
    stream: Number
    name: str
    epoch: Token = ""
    seq: Number | None = None
    lossless: bool = False
    # The consumer confirms what it receives, and the broker holds its place while it is disconnected.
    confirms: bool = False


class Allow(Message):
    """More credit for a subscription or a stream."""

    stream: Number
    count: Number
    bytes: Number
    # To be sent back in an outcome, if this credit covers all that there is to send.
    echo: Number = 0
    # For a subscription, how many outcomes have come on this connection. For a stream, its first seq that
    # has no outcome yet.
    received: Number = 0
    # For a stream without order: later seqs that have had their outcomes since the last `Allow`.
    answered: tuple[Number, ...] = ()


class Ask(Message):
    id: Number
    streams: bool = False


# Broker to client


class Outcome(Record, frozen=True):
    """How `count` consecutive requests ended. With a count of 0 it only marks a position."""

    stream: Number
    seq: Number
    count: Count = 1
    tensors: Signature = ()
    error: Failure | None = None
    meta: list[bytes | None] | None = None
    version: str = ""
    epoch: str = ""
    end: bool = False
    # From `Allow`. Such an outcome says only, by its epoch, whether the stream has a producer here.
    echo: Number = 0
    # It was published before the subscription began.
    replayed: bool = False
    # For a producer that rebuilds. With a note, it keeps this request. It forgets those before `keep_from`.
    note: bytes | None = None
    keep_from: Number | None = None
    snapshot: bytes | None = None
    # Says only that the broker has all before `seq`, and that an open window awaits the next request.
    awaiting: bool = False


class Outcomes(Message):
    outcomes: list[Outcome]
    # Leases whose memory is free again; and those whose memory a lost worker may yet read at any time.
    released: tuple[Number, ...] = ()
    forfeited: tuple[Number, ...] = ()


class Pause(Message):
    """The run at `seq`, and all sent after it, were not taken."""

    stream: Number
    seq: Number


class Resume(Message):
    """There is room again. The client sends this back, and then the runs that were not taken."""

    stream: Number


class Refused(Message):
    """The stream or subscription is closed. Without a stream: one message could not be read."""

    error: Failure
    stream: Number | None = None


class Subscribed(Message):
    stream: Number
    epoch: str = ""
    seq: Number = 0
    ended: bool = False
    # Since the stream's last outcome on this broker.
    idle_ms: Duration = 0.0


# Worker and broker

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


FromClient = (
    Hello
    | Share
    | Open
    | Requests
    | Restore
    | Flush
    | Resume
    | Cancel
    | Close
    | Subscribe
    | Allow
    | Ask
    | Heartbeat
    | Goodbye
)
FromWorker = Register | Shared | Call | Answers | Stuck | Pulse | Heartbeat | Goodbye
ToWorker = Welcome | Jobs | Reply | Recall | Standby | Pulse | Heartbeat | Goodbye | Reset
