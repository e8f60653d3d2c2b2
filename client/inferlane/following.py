"""A consumer's place in a named stream. Every seq comes out once: as its outcome, or as missed."""

from inferlane.inbox import Inbox
from inferlane.result import Block
from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import DROPPED
from inferlane_schemas.messages import Allow, Failure, Outcome, Subscribe, Subscribed

WINDOW = 1024
WINDOW_BYTES = 32 << 20


class Following:
    def __init__(
        self, number: int, name: str, epoch: str, seq: int | None, lossless: bool, follow: bool
    ) -> None:
        self.number = number
        self.name = name
        self.inbox = Inbox()
        self.active = False
        self._lossless = lossless
        self._follow = follow
        self._epoch = epoch
        self._next_seq = seq
        self._end_seen = False
        # What the broker may still send.
        self._credit = self._credit_bytes = 0

    def request(self) -> Subscribe:
        """The message that starts, or after a reconnection resumes, the subscription."""
        self._credit = self._credit_bytes = 0
        return Subscribe(self.number, self.name, self._epoch, self._next_seq, self._lossless)

    def wants_credit(self) -> bool:
        inbox = self.inbox
        room, room_bytes = (
            WINDOW - inbox.unread - self._credit,
            WINDOW_BYTES - inbox.bytes - self._credit_bytes,
        )
        return (room >= WINDOW // 2 or room_bytes >= WINDOW_BYTES // 2) and min(room, room_bytes) >= 0

    def credit(self) -> Allow:
        """Top the broker's credit up to the window, less what the caller has not read."""
        count = max(0, WINDOW - self.inbox.unread - self._credit)
        size = max(0, WINDOW_BYTES - self.inbox.bytes - self._credit_bytes)
        self._credit += count
        self._credit_bytes += size
        return Allow(self.number, count, size)

    def on_subscribed(self, message: Subscribed) -> None:
        self.active = True
        if self._next_seq is None:
            self._next_seq, self._end_seen = message.seq, message.ended
        self._epoch = self._epoch or message.epoch

    def on_outcome(self, outcome: Outcome, frames: Frames) -> None:
        block = Block(self.name, outcome, frames)
        self._credit -= outcome.count or 1
        self._credit_bytes -= block.size
        if self.inbox.ended:
            return
        if self._epoch and outcome.epoch != self._epoch:
            self._next_seq, self._end_seen = 0, False
        self._epoch, expected = outcome.epoch, self._next_seq or 0
        if outcome.seq > expected:
            cause = "they ended, or were lost, while there was no broker"
            if not self._lossless:
                cause = (
                    f"it fell behind (read faster, raise replay_results, or pass lossless=True), or {cause}"
                )
            message = f"this consumer missed seq {expected} to {outcome.seq - 1}: {cause}"
            gap = Outcome(
                0, expected, outcome.seq - expected, (), Failure(DROPPED, message), epoch=outcome.epoch
            )
            self.inbox.put(Block(self.name, gap, [], missed=True))
        if outcome.count:
            self.inbox.put(block)
        self._next_seq = max(expected, outcome.seq + outcome.count)
        if outcome.end and not self._end_seen:
            self._end_seen = True
            self.inbox.ended = not self._follow
