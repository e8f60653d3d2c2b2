"""Requests made by `infer` and `submit`: each is answered as soon as it can be, in no particular order."""

from collections.abc import Callable

from inferlane._common.credit import Deferred
from inferlane._producer.pending_run import PendingRun
from inferlane._producer.stream import OnRun, ProducerStream
from inferlane._received import ReceivedOutcome
from inferlane.result import Result
from inferlane_schemas.wire.client import Allow, Open, Outcome
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure

MAX_PENDING = 8192
MAX_BYTES = 256 << 20
Reply = Callable[[Result], None]


class UnorderedStream(ProducerStream):
    """One client's calls to one model. Each outcome goes to the `Reply` that was given with its request."""

    def __init__(self, opening: Open, deferred: Deferred, on_run: OnRun) -> None:
        super().__init__(opening, MAX_PENDING, MAX_BYTES, on_run)
        self.keep_s = 30.0
        self._deferred = deferred
        # By seq, until the broker answers. The reply is None once the caller has been told or has gone.
        self._waiting: dict[int, tuple[PendingRun, Reply | None]] = {}
        self._failed: list[PendingRun] = []
        # For a join: the seqs that were answered since the broker was last told.
        self._unconfirmed: list[int] = []

    def expect(self, run: PendingRun, reply: Reply) -> int:
        """Name who gets the outcome of the package just added, and return its seq."""
        self._waiting[self.next_seq - 1] = (run, reply)
        return self.next_seq - 1

    def expect_next(self, reply: Reply) -> None:
        """Name who gets the outcome of the next package, should `append` take it."""
        if self._growing:
            self._waiting[self.next_seq] = (self._growing, reply)

    def forget(self, seq: int) -> PendingRun | None:
        """Drop a cancelled request's reply. Returns its run if no other request of that run is awaited."""
        run, reply = self._waiting.get(seq, (None, None))
        if not (run and reply):
            return None
        self._waiting[seq] = (run, None)
        others = (
            self._waiting.get(s, (None, None))[1] for s in reversed(range(run.seq, run.seq + run.count))
        )
        return None if any(others) else run

    def on_outcome(self, outcome: Outcome, parts: Parts) -> None:
        if outcome.version:
            self.opening.served_before = True
        received = ReceivedOutcome(None, outcome, parts)
        run, count = None, 0
        self._credit.spend(received.size)
        for seq in range(outcome.seq, outcome.seq + outcome.count):
            if waiting := self._waiting.pop(seq, None):
                run, reply = waiting
                count += 1
                if reply:
                    reply(Result(received, seq))
        if run:
            if self.retained:
                self.retained.on_outcome(outcome, run)
            if self.joined and outcome.keep_from is not None:
                self._unconfirmed.append(outcome.seq)
            self.answered(run, count)

    def _open(self) -> Open:
        opening = super()._open()
        opening.credit_bytes = self._credit.start(self._deferred.bytes)
        return opening

    def send_credit(self) -> None:
        if self.opened and ((more := self._credit.top_up(self._deferred.bytes)) or self._unconfirmed):
            # One request that waits for its partner must not keep the broker from releasing later ones.
            answered, self._unconfirmed = tuple(self._unconfirmed), []
            self.broker.say(Allow(self.number, 0, more, received=self.first_unanswered, answered=answered))

    def fail(self, run: PendingRun, failure: Failure) -> None:
        if not run.failure:
            super().fail(run, failure)
            self._failed.append(run)

    def deliver_failures(self, connected: bool) -> None:
        failed, self._failed = self._failed, []
        for run in failed if connected else [run for run in self.runs.values() if run.failure]:
            outcome = Outcome(0, run.seq, run.count, error=run.failure)
            if not connected:
                self.on_outcome(outcome, [])
                continue
            received = ReceivedOutcome(None, outcome, [])
            for seq in range(run.seq, run.seq + run.count):
                if reply := self._waiting.get(seq, (None, None))[1]:
                    self._waiting[seq] = (run, None)
                    reply(Result(received, seq))
