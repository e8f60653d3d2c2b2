"""What a sink publishes: a result, or a gap that stands for a range of results.

An open gap stands for a loss whose extent nobody knows: the rest of an epoch, and any epochs before that of
the stream's next message. It covers no seq, so the results of a producer that does come back are published.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from inferlane import InferenceError, Result
from inferlane_gateway.sinks.encoding import result_json
from inferlane_schemas.errors import DROPPED, TOO_LARGE


class Position(NamedTuple):
    """The next result that is needed."""

    epoch: str
    seq: int
    # The epoch is known to have ended there.
    ended: bool = False


class Cause(NamedTuple):
    code: str
    text: str


MISSED = Cause(DROPPED, "they left the replay buffer, were lost with a broker, or never reached one")
NOT_TAKEN = Cause(DROPPED, "the server did not take them within retry_s and max_pending_mb")
FORGOTTEN = Cause(DROPPED, "the server no longer knows of them")
NO_END = Cause(DROPPED, "no broker has the epoch's end, as after a kill or a restart")
STOPPED = Cause(DROPPED, "the sink stopped first")
OVER_OWN_LIMIT = Cause(TOO_LARGE, "the result is over max_pending_mb")
OVER_SERVERS_LIMIT = Cause(TOO_LARGE, "the result is too large for the server")


@dataclass(frozen=True, slots=True)
class Message:
    """Covers an epoch's seqs from `seq` to just before `end`. It is a gap if it has a `cause`."""

    stream: str
    epoch: str
    seq: int
    end: int
    payload: bytes
    cause: Cause | None = None

    @property
    def is_open(self) -> bool:
        return self.seq == self.end

    def follows(self, other: "Message") -> bool:
        """Whether the two cover one unbroken range."""
        return (self.epoch, self.seq) == (other.epoch, other.end) and not (self.is_open or other.is_open)


def gap(stream: str, epoch: str, seq: int, end: int, cause: Cause) -> Message:
    """It has every field of a failed result, so a reader that knows nothing of gaps sees an error.

    It is open if `end` equals `seq`.
    """
    what = (
        f"seq {seq} to {end - 1} not published" if seq < end else f"results from seq {seq} on may be missing"
    )
    record = {
        "stream": stream,
        "seq": seq,
        "error": {"code": cause.code, "message": f"{what}: {cause.text}"},
        "meta": None,
        "outputs": {},
        "transforms": {},
        "epoch": epoch,
        "version": None,
        "gap": {"first": seq, "last": end - 1 if seq < end else None},
    }
    return Message(stream, epoch, seq, end, msgspec.json.encode(record), cause)


def message_of(stream: str, result: Result, labels: list[Any] | None, max_bytes: int) -> Message:
    # Encoding takes many times the arrays' memory, so their own size is checked first.
    if _array_bytes(result) <= max_bytes and len(payload := _payload(result, labels)) <= max_bytes:
        return Message(stream, result.epoch, result.seq, result.seq + 1, payload)
    return gap(stream, result.epoch, result.seq, result.seq + 1, OVER_OWN_LIMIT)


def _array_bytes(result: Result) -> int:
    lists = (value if isinstance(value, list) else [value] for value in result.outputs.values())
    return sum(array.nbytes for arrays in lists for array in arrays)


def _payload(result: Result, labels: list[Any] | None) -> bytes:
    record: dict[str, Any] = {"stream": result.stream, "seq": result.seq, "error": None, "meta": None}
    error = result.error
    try:
        record["meta"] = result.meta
    except InferenceError as fault:
        error = fault
    if error:
        record["error"] = {"code": error.code, "message": error.message}
    record["outputs"] = result.outputs
    if labels is not None:
        record["labels"] = labels
    return result_json(record, result)
