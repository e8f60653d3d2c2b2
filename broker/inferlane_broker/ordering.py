"""Puts one stream's outcomes back in the order of its requests."""

from typing import NamedTuple

from inferlane_schemas.codec import Frames
from inferlane_schemas.messages import Outcome

# What the Python objects around one run are reckoned to take, so that small runs are bounded in bytes too.
RUN_OVERHEAD_BYTES = 1024


class Finished(NamedTuple):
    outcome: Outcome
    frames: Frames
    size: int


def finished(outcome: Outcome, frames: Frames) -> Finished:
    size = sum(map(len, frames)) + meta_bytes(outcome.meta) + RUN_OVERHEAD_BYTES
    return Finished(outcome, frames, size + len(outcome.error.message) if outcome.error else size)


def meta_bytes(meta: list[bytes | None] | None) -> int:
    return sum(len(item) + 40 for item in meta if item) + 8 * len(meta) if meta else 0


class ReorderBuffer:
    def __init__(self, first_seq: int) -> None:
        self.next_seq = first_seq
        self.requests = 0
        self._early: dict[int, Finished] = {}

    def put(self, item: Finished) -> None:
        self._early[item.outcome.seq] = item
        self.requests += item.outcome.count

    def pop(self) -> Finished | None:
        """The outcome that is next in order, if it has come."""
        if item := self._early.pop(self.next_seq, None):
            self.next_seq += item.outcome.count
            self.requests -= item.outcome.count
        return item
