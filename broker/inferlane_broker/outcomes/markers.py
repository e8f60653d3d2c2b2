"""The `Outcome`s that end no request. Each has a count of 0, and marks a position in its stream."""

from inferlane_schemas.wire.client import Outcome


def end_marker(stream: int, seq: int, epoch: str) -> Outcome:
    """Tells the producer and the consumers that the epoch ends before `seq`."""
    return Outcome(stream, seq, 0, epoch=epoch, end=True)


def gap_marker(stream: int, seq: int, epoch: str, end: bool, replayed: bool) -> Outcome:
    """Tells a consumer that it has missed the outcomes before `seq` that it was not sent."""
    return Outcome(stream, seq, 0, epoch=epoch, end=end, replayed=replayed)


def echo_marker(stream: int, number: int, epoch: str) -> Outcome:
    """Answers a consumer's `Allow.echo`. The epoch is empty if the stream has no producer here."""
    return Outcome(stream, 0, 0, epoch=epoch, echo=number)


def awaiting_marker(stream: int, seq: int) -> Outcome:
    """Tells a producer that an open window awaits the request at `seq`."""
    return Outcome(stream, seq, 0, awaiting=True)


def position_marker(stream: int, seq: int) -> Outcome:
    """Carries a snapshot to a producer when no outcome is ready to do so."""
    return Outcome(stream, seq, 0)
