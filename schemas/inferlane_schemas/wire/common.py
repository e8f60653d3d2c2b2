"""What messages are made of, and the messages that both clients and workers exchange with a broker.

Fields at their default are left out, and unknown fields are ignored, so a field can always be added. Times
travel as durations, so the peers' clocks need not agree.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from inferlane_schemas.wire.images import ImageSpec

Number = Annotated[int, Meta(ge=0, le=2**53)]
Count = Annotated[int, Meta(ge=0, le=65_536)]
Duration = Annotated[float, Meta(ge=0, le=1e12)]
Token = Annotated[str, Meta(max_length=64)]
Overflow = Literal["block", "drop_oldest", "reject"]


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """A structure inside a message's header."""


class Entry(Protocol):
    """Whatever in a header describes tensors, such as a run or an outcome."""

    @property
    def tensors(self) -> "Signature": ...


class Message(Struct, omit_defaults=True, gc=False, tag_field="type", tag=str.lower):
    """A header. Its `type` on the wire is the class name in lower case."""

    def entries(self) -> Sequence[Entry]:
        """What describes the message's payload, in order. It has one part for each tensor of each entry."""
        return ()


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
# The role of uint8 [size], last in a job or an answer: a stream's state before or after one step. Only
# workers can read it. A job without it starts from zeros, and an answer without it changes nothing.
STATE = "state"
# The dtype of a port that takes any tensor, as a function's ports do.
ANY = "any"
# What `ModelInfo.provider` says for a function, and for a pipeline.
PYTHON = "python"
PIPELINE = "pipeline"


class SegmentRef(Record, frozen=True):
    """Shared memory that process `pid` holds as descriptor `fd`, and the secret that opens it."""

    pid: Number
    fd: Number
    secret: Token


class Failure(Record, frozen=True):
    """Why a request has no result: one of `errors.CODES`, and a text for people."""

    code: str
    message: str


class Limits(Record, frozen=True, omit_defaults=False):
    """What a broker accepts. Clients learn it from the welcome."""

    header_bytes: int = 1 << 20
    # Payload parts in one message.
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
    """A broker's readiness for new streams. Clients with several brokers route by it."""

    draining: bool = False
    # The models and pipelines that have workers, or had until a moment ago.
    served: tuple[str, ...] = ()

    def rank(self, model: str) -> tuple[bool, bool]:
        """Of several brokers, a client uses those that rank highest."""
        return not self.draining, model in self.served


# Both kinds of peer


class Welcome(Message):
    """The broker's reply to `Hello` or to a first `Register`. The peer may then send its other messages.

    The peer sends a `Heartbeat` every `heartbeat_ms`, and reconnects after `silence_ms` with no message.
    """

    heartbeat_ms: Duration
    silence_ms: Duration
    limits: Limits
    # For a worker: an empty segment. A worker that can map it can also map the clients' shared memory.
    segment: SegmentRef | None = None
    # The broker's random name, new at each start. Clients hash it to route streams.
    broker: Token = ""
    standing: Standing = Standing()
    # The models and pipelines that join several producers' inputs, and those that have windows.
    joins: tuple[str, ...] = ()
    windows: tuple[str, ...] = ()
    uptime_ms: Duration = 0.0
    # For a worker: the broker's `DIALECT`.
    dialect: int = 1
    # For a client: the broker reads packed messages.
    packed: bool = False


class Share(Message):
    """A client or worker offers its shared memory. The broker tries to map it, and replies with `Shared`."""

    segment: SegmentRef


class Shared(Message):
    """Whether a segment could be mapped: the broker's reply to `Share`, or a worker's to `Welcome.segment`.

    If it could not, the receiver goes on sending tensors' bytes in its messages.
    """

    accepted: bool


class Heartbeat(Message):
    """Sent regularly both ways. Each side gives up a connection on which nothing arrives for too long."""

    # From a worker: its resident memory.
    memory_bytes: Number = 0
    # The size of the next message, if it is large. No heartbeat can arrive during that transfer.
    next_bytes: Annotated[int, Meta(ge=0, le=2**40)] = 0
    # To a client, after a change: these three replace the values in `Welcome`.
    standing: Standing | None = None
    joins: tuple[str, ...] | None = None
    windows: tuple[str, ...] | None = None

    @property
    def grace_s(self) -> float:
        """The further silence to allow: the next message's transfer at 1 MB/s, up to an hour."""
        return min(3600.0, self.next_bytes / 1e6)


class Reset(Message):
    """From the broker, to a peer that it does not know or has just dropped. The peer reconnects."""


class Goodbye(Message):
    """Sent by a peer that is stopping. The broker forgets a client at once.

    The broker withdraws a worker's offers and replies with `Goodbye`, after which no job follows. The
    worker still answers the jobs that it holds.
    """
