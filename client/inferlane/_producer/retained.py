"""What a producer keeps beyond its outcomes, so that any broker can rebuild its windows and joins.

The broker says which answered requests to keep, and gives a snapshot of what came before those. The client
reads neither: when it opens the stream again, it hands both back.
"""

from collections import deque
from typing import NamedTuple

from inferlane._producer.pending_run import PendingRun
from inferlane_schemas.wire.client import Outcome, Restore
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Signature


class Kept(NamedTuple):
    seq: int
    tensors: Signature
    parts: Parts
    note: bytes

    def message(self, stream: int) -> Parts:
        return encode(Restore(stream, self.seq, self.tensors, self.note), self.parts)


class RetainedRequests:
    """One stream's snapshot, and the answered requests that came after it."""

    def __init__(self) -> None:
        self.snapshot = b""
        # How many requests with `end_segment` have failed for lack of a broker since the snapshot.
        self.ended_segments = 0
        self.kept: deque[Kept] = deque()
        # The kept requests that have yet to be sent on the present connection.
        self.unsent: deque[Kept] = deque()

    def on_outcome(self, outcome: Outcome, run: PendingRun) -> None:
        """`run` is the run that the outcome answers."""
        if outcome.note is not None and (parts := run.package(outcome.seq)):
            self.kept.append(Kept(outcome.seq, run.tensors, parts, outcome.note))
        self.on_snapshot(outcome)

    def on_snapshot(self, outcome: Outcome) -> None:
        if outcome.snapshot is not None:
            self.snapshot, self.ended_segments = outcome.snapshot, 0
        while self.kept and self.kept[0].seq < (outcome.keep_from or 0):
            self.kept.popleft()

    def on_given_up(self, run: PendingRun) -> None:
        self.ended_segments += run.terms.end_segment

    def rewind(self) -> None:
        self.unsent = self.kept.copy()

    def clear(self) -> None:
        self.kept.clear()
        self.unsent.clear()
