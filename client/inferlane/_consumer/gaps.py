"""Finds a consumer's gaps: the outcomes of a named stream that it can no longer get.

`Position` knows the epoch and seq that the consumer needs next. `SubscriptionState` gives it an outcome only
once no broker has an earlier one. So if that outcome starts later, the seqs in between are a gap, and a `Gap`
goes into the inbox in their place. Seqs that have come before are discarded.
"""

from collections.abc import Iterable

from inferlane._common.inbox import Inbox
from inferlane._received import ReceivedOutcome, rest_of
from inferlane_schemas.errors import DROPPED
from inferlane_schemas.wire.client import Outcome, Subscribed
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure
from inferlane_transport.lineage import LineageCheck

_EPOCHS_REMEMBERED = 256


class Gap(ReceivedOutcome):
    """Stands in for the outcomes that a consumer missed. No broker sends it."""

    __slots__ = ()
    missed = True


class Position:
    def __init__(self, name: str, inbox: Inbox, epoch: str, seq: int | None, lossless: bool) -> None:
        # `next_seq` is None until a subscription that starts from the present has learnt where that is.
        self.epoch, self.next_seq, self.end_seen = epoch, seq, False
        # For each epoch that was left: its next seq, and whether it had ended.
        self.past: dict[str, tuple[int, bool]] = {}
        self._name, self._inbox, self._lossless = name, inbox, lossless
        self._lineages: dict[str, LineageCheck] = {}

    def start(self, latest_epoch: str, replies: Iterable[Subscribed]) -> None:
        """Fill in, from the brokers' replies, the epoch and seq that the caller did not give."""
        self.epoch = self.epoch or latest_epoch
        if self.next_seq is None:
            for reply in sorted(replies, key=lambda reply: (reply.seq, reply.ended)):
                self.past[reply.epoch] = (reply.seq, reply.ended)
            self.next_seq, self.end_seen = self.past.pop(self.epoch)

    def ignore(self, epoch: str) -> None:
        self.past[epoch] = (0, True)

    def pass_over(self, epoch: str, seq: int) -> None:
        """Want nothing of another epoch before `seq`."""
        passed, ended = self.past.get(epoch, (0, False))
        self.past[epoch] = (max(passed, seq), ended)

    def is_next(self, outcome: Outcome) -> bool:
        """True if the outcome leaves no gap in the present epoch, or in an earlier one that was left."""
        if outcome.epoch == self.epoch:
            return outcome.seq <= (self.next_seq or 0)
        past = self.past.get(outcome.epoch)
        return past is not None and outcome.epoch < self.epoch and outcome.seq <= past[0]

    def deliver(self, outcome: Outcome, parts: Parts) -> bool:
        """Put the outcome into the inbox, after any gap before it. Returns whether its epoch ends now."""
        if self.epoch and outcome.epoch != self.epoch:
            self.past[self.epoch] = (self.next_seq or 0, self.end_seen)
            self.next_seq, self.end_seen = self.past.pop(outcome.epoch, (0, False))
            if len(self.past) > _EPOCHS_REMEMBERED:
                del self.past[oldest := next(iter(self.past))]
                self._lineages.pop(oldest, None)
        self.epoch, expected, end = outcome.epoch, self.next_seq or 0, outcome.seq + outcome.count
        if outcome.seq > expected:
            self._inbox.put(self._gap(expected, outcome.seq))
        if outcome.seq < expected < end:
            outcome, parts = rest_of(outcome, parts, expected)
        if outcome.count and end > expected:
            if outcome.lineage or self.epoch in self._lineages:
                outcome = self._lineages.setdefault(self.epoch, LineageCheck()).follow(outcome)
            self._inbox.put(ReceivedOutcome(self._name, outcome, parts))
        ends_now = outcome.end and not self.end_seen
        self.next_seq, self.end_seen = max(expected, end), self.end_seen or outcome.end
        return ends_now

    def _gap(self, first: int, end: int) -> Gap:
        cause = "they were lost with a broker, or never reached one"
        if not self._lossless:
            cause = f"it fell behind (read faster, raise replay_results, or pass lossless=True), or {cause}"
        failure = Failure(DROPPED, f"this consumer missed seq {first} to {end - 1}: {cause}")
        return Gap(self._name, Outcome(0, first, end - first, (), failure, epoch=self.epoch), [])
