"""The messages between a client and a broker. They are public: docs/protocol.md describes them."""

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
    Overflow,
    Record,
    Reset,
    SegmentRef,
    Shared,
    Signature,
    Token,
    Welcome,
)
from inferlane_schemas.wire.status import Status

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
ToClient = Welcome | Shared | Outcomes | Pause | Resume | Refused | Subscribed | Status | Heartbeat | Reset
