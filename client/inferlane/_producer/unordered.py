"""Requests made by `infer` and `submit`: each is answered as soon as it can be, in no particular order."""

from collections.abc import Callable

from inferlane._buffers.credit import Deferred
from inferlane._producer.pending import Channel
from inferlane._producer.pending_run import Entry
from inferlane.result import Block, Result
from inferlane_schemas.wire.codec import Frames
from inferlane_schemas.wire.messages import Allow, Failure, Open, Outcome

MAX_PENDING = 8192
MAX_BYTES = 256 << 20
Reply = Callable[[Result], None]


class Calls(Channel):
    def __init__(self, opening: Open, deferred: Deferred, on_entry: Callable[[Entry], None]) -> None:
        super().__init__(opening, MAX_PENDING, MAX_BYTES, on_entry)
        self.keep_s = 30.0
        self._deferred = deferred
        # By seq, until the broker answers. The reply is None once the caller has been told or has gone.
        self._waiting: dict[int, tuple[Entry, Reply | None]] = {}
        self._failed: list[Entry] = []
        # For a join: the seqs that were answered since the broker was last told.
        self._unconfirmed: list[int] = []

    def expect(self, entry: Entry, reply: Reply) -> int:
        """Name who gets the outcome of the package just added, and return its seq."""
        self._waiting[self.next_seq - 1] = (entry, reply)
        return self.next_seq - 1

    def expect_next(self, reply: Reply) -> None:
        """Name who gets the outcome of the next package, should `join` take it."""
        if self._growing:
            self._waiting[self.next_seq] = (self._growing, reply)

    def forget(self, seq: int) -> Entry | None:
        """The caller has gone. Returns its run if nobody waits for any of that now."""
        entry, reply = self._waiting.get(seq, (None, None))
        if not (entry and reply):
            return None
        self._waiting[seq] = (entry, None)
        others = (
            self._waiting.get(s, (None, None))[1] for s in reversed(range(entry.seq, entry.seq + entry.count))
        )
        return None if any(others) else entry

    def on_outcome(self, outcome: Outcome, frames: Frames) -> None:
        block = Block(None, outcome, frames)
        run, count = None, 0
        self._credit.spend(block.size)
        for seq in range(outcome.seq, outcome.seq + outcome.count):
            if waiting := self._waiting.pop(seq, None):
                run, reply = waiting
                count += 1
                if reply:
                    reply(Result(block, seq))
        if run:
            if self.keeper:
                self.keeper.on_outcome(outcome, run)
            if self.joined and outcome.keep_from is not None:
                self._unconfirmed.append(outcome.seq)
            self.answered(run, count)

    def open(self) -> Open:
        opening = super().open()
        opening.credit_bytes = self._credit.start(self._deferred.bytes)
        return opening

    def news(self) -> Allow | None:
        if not (self.opened and ((more := self._credit.top_up(self._deferred.bytes)) or self._unconfirmed)):
            return None
        # One request that waits for its partner must not keep the broker from letting go of later ones.
        answered, self._unconfirmed = tuple(self._unconfirmed), []
        return Allow(self.opening.stream, 0, more, received=self.first_unanswered, answered=answered)

    def fail(self, entry: Entry, failure: Failure) -> None:
        if not entry.failure:
            super().fail(entry, failure)
            self._failed.append(entry)

    def deliver_failures(self, connected: bool) -> None:
        failed, self._failed = self._failed, []
        for entry in failed if connected else [entry for entry in self.entries.values() if entry.failure]:
            outcome = Outcome(0, entry.seq, entry.count, error=entry.failure)
            if not connected:
                self.on_outcome(outcome, [])
                continue
            block = Block(None, outcome, [])
            for seq in range(entry.seq, entry.seq + entry.count):
                if reply := self._waiting.get(seq, (None, None))[1]:
                    self._waiting[seq] = (entry, None)
                    reply(Result(block, seq))
