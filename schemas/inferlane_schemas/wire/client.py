"""The messages between a client and a broker. They are public, and docs/protocol.md specifies them.

A client sends `Hello` and gets `Welcome`. A producer then sends `Open` and `Requests`, and a consumer sends
`Subscribe`. Both receive `Outcomes`, and give credit for more with `Allow`. The field `stream` is a number
that the client chooses for each of its streams and subscriptions.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

from inferlane_schemas.wire.common import (
    STATE,
    Count,
    Duration,
    Entry,
    Failure,
    Goodbye,
    Heartbeat,
    Message,
    Number,
    Overflow,
    Record,
    Reset,
    Share,
    Shared,
    Signature,
    TensorSpec,
    Token,
    Welcome,
)
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.status import Status

# Client to broker


class Hello(Message):
    """A client's first message on each connection. The broker replies with `Welcome`."""

    # A random secret that stays the same across reconnections, so that the broker recognises the client.
    client: Token
    # The shorter forms of message that the client reads: see `codec`.
    folded: bool = False
    packed: bool = False


class Open(Message):
    """A producer opens a stream, and again on each new connection. The only reply is a `Refused`, if any."""

    stream: Number
    model: str
    name: str = ""
    epoch: Token = ""
    seq: Number = 0
    ordered: bool = True
    results: bool = True
    overflow: Overflow = "block"
    max_pending: Count = 0
    # The model has answered before, so requests wait for its workers instead of ending as `unknown_model`.
    served_before: bool = False
    # If given, outcomes are sent only against this credit, which `Allow` adds to.
    credit_bytes: Number | None = None
    # The producer keeps the requests that outcomes mark, so that any broker can rebuild windows and joins.
    rebuilds: bool = False
    # The last `Outcome.snapshot`, and how many requests with `end_segment` have reached no broker since.
    snapshot: bytes = b""
    ended_segments: Number = 0
    # The producer keeps each `Outcome.state`. With `has_state`, the last one is this message's one part.
    keeps_state: bool = False
    has_state: bool = False

    @property
    def tensors(self) -> Signature:
        return (TensorSpec("", "uint8", (), None, STATE),) if self.has_state else ()

    def entries(self) -> Sequence[Entry]:
        return (self,)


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
    # The broker lists this number in `Outcomes.released` once nobody can read the memory at `offsets`.
    lease: Number | None = None
    detect: Detect | None = None


class Restore(Message):
    """After reopening a stream that `rebuilds`, a producer sends each request that it kept, before any run.

    The request has had its outcome, and `note` is that `Outcome.note`. The broker uses the request only to
    rebuild its windows and joins.
    """

    stream: Number
    seq: Number
    tensors: Signature
    note: bytes

    def entries(self) -> Sequence[Entry]:
        return (self,)


class Flush(Message):
    """A producer wants its open windows to run now. The broker closes them, as the stream's end would."""

    stream: Number


class Requests(Message):
    """A producer sends runs, with one part for each tensor of each. Every request gets one `Outcome`."""

    runs: list[Run]

    def entries(self) -> Sequence[Entry]:
        return self.runs


class Cancel(Message):
    """A producer gives up on requests. The broker ends the unanswered runs that lie within the range."""

    stream: Number
    seq: Number
    count: Count = 1
    # The producer's own timer expired, so the runs end as `deadline_exceeded` and not as `dropped`.
    expired: bool = False


class Close(Message):
    """A client is done with a stream or subscription. The broker forgets it, and sends no more outcomes."""

    stream: Number
    # The stream continues at another broker, so its consumers must not be told that anything was dropped.
    moved: bool = False
    # The producer has ended the stream at this seq, but cannot wait for the rest of its outcomes.
    end_seq: Number | None = None


class Subscribe(Message):
    """A consumer asks for a named stream's outcomes, from `epoch` and `seq` or else from the present.

    The broker replies with `Subscribed`. It sends outcomes once `Allow` has given credit.
    """

    stream: Number
    name: str
    epoch: Token = ""
    seq: Number | None = None
    # While this consumer has no credit, the broker holds up the producer (backpressure).
    lossless: bool = False
    # The consumer confirms what it receives, and the broker holds its place while it is disconnected.
    confirms: bool = False


class Allow(Message):
    """A client adds to its credit and confirms outcomes. The broker sends what the new credit covers."""

    stream: Number
    count: Number
    bytes: Number
    # If above 0, the consumer asks for an echo with this number: see `Outcome`.
    echo: Number = 0
    # For a subscription, how many outcomes have come on this connection. For a stream, its first seq that
    # has no outcome yet.
    received: Number = 0
    # For a stream without order: later seqs that have had their outcomes since the last `Allow`.
    answered: tuple[Number, ...] = ()


class Ask(Message):
    """A client asks for the broker's state. The broker replies with a `Status` of the same `id`."""

    id: Number
    streams: bool = False


# Broker to client


class Lineage(NamedTuple):
    """Which steps a stream's state is made of, as a checksum, before and after an outcome. 0 means none."""

    # No outcome from this seq up to the present one has changed the state.
    since: Number = 0
    before: Number = 0
    after: Number = 0


class Outcome(Record, frozen=True):
    """How requests ended, or a marker in the same sequence. It takes one of five forms:

    - An *outcome* has a `count` above 0. That many requests from `seq` on ended with `tensors`, with
      `error`, or with neither if they were skipped. The other forms have a `count` of 0.
    - An *echo* has the `echo` of a consumer's `Allow`. The broker has sent the outcomes that it had, or was
      about to have, when asked. `epoch` is set only if the stream has a producer at this broker.
    - An *awaiting* marker tells a producer that an open window needs the request at `seq`. The producer
      sends that request even if it has reached its own limit on pending requests.
    - An *end* has `end` set. The epoch is over, and `seq` follows its last request.
    - A *position* has none of these, and says that the next outcome is at `seq`. For a consumer, what it
      has not received before `seq` is a gap. For a producer, a position only carries the fields for
      rebuilding.
    """

    stream: Number
    seq: Number
    count: Count = 1
    tensors: Signature = ()
    error: Failure | None = None
    meta: list[bytes | None] | None = None
    version: str = ""
    epoch: str = ""
    end: bool = False
    echo: Number = 0
    # It was published before the subscription began.
    replayed: bool = False
    # For a producer that `rebuilds`: keep this request with `note`, forget the kept requests before
    # `keep_from`, and keep `snapshot` in place of the last one.
    note: bytes | None = None
    keep_from: Number | None = None
    snapshot: bytes | None = None
    awaiting: bool = False
    # For a producer that `keeps_state`: the stream's state after this outcome, if it changed. Empty for none.
    state: bytes | None = None
    # For a consumer of a stream with state.
    lineage: Lineage | None = None


class Outcomes(Message):
    """The broker sends outcomes, with one part for each tensor of each. The client delivers them."""

    outcomes: list[Outcome]
    # Leases whose slots the client may reuse.
    released: tuple[Number, ...] = ()
    # Leases whose slots a lost worker may still read, so the client must never reuse them.
    forfeited: tuple[Number, ...] = ()

    def entries(self) -> Sequence[Entry]:
        return self.outcomes


class Stateful(Message):
    """The stream's model has state. A producer that `keeps_state` hears this before any step's outcome.

    Only the broker knows whether a step ran. So the producer now gives up no request that it has sent.
    """

    stream: Number


class Pause(Message):
    """Backpressure: the broker took no run from `seq` on. The producer stops sending until `Resume`."""

    stream: Number
    seq: Number


class Resume(Message):
    """The broker has room again. The producer sends this message back, then the runs that were not taken."""

    stream: Number


class Refused(Message):
    """The broker has closed a stream or subscription, and the client fails what was pending on it.

    Without `stream`, the broker could not read one message, and ignored it.
    """

    error: Failure
    stream: Number | None = None


class Subscribed(Message):
    """The broker's reply to `Subscribe`: where the consumer starts, and whether that epoch has `ended`."""

    stream: Number
    epoch: str = ""
    seq: Number = 0
    ended: bool = False
    # The time since the stream's last outcome here. A consumer starts from the broker that published last.
    idle_ms: Duration = 0.0
    # The epoch of the stream's producer at this broker, if it has one, and the seq of its next request.
    admitted: tuple[str, Number] | None = None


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
ToClient = (
    Welcome
    | Shared
    | Outcomes
    | Stateful
    | Pause
    | Resume
    | Refused
    | Subscribed
    | Status
    | Heartbeat
    | Reset
)
