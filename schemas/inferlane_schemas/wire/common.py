"""What messages are made of, and the messages that both clients and workers exchange with a broker.

Fields at their default are left out, and unknown fields are ignored, so a field can always be added.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from inferlane_schemas.wire.images import ImageSpec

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
