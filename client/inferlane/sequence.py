"""Requests made through a stream or `map`: their outcomes reach the caller in order, each once."""

import logging
from collections import deque
from collections.abc import Callable

from inferlane.channel import Channel, Entry, Terms
from inferlane.inbox import Inbox
from inferlane.result import Block, rest_of
from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import DROPPED, UPSTREAM, quoted
from inferlane_schemas.messages import Failure, Open, Outcome, Signature

log = logging.getLogger("inferlane")

MAX_BYTES = 128 << 20
# Under drop_oldest, sending goes on until this many requests await the broker's word, dropped or not.
MAX_MARKERS = 65_536
_DROPPED = Failure(DROPPED, "dropped for a newer request, as the stream's overflow policy asks")


class Sequence(Channel):
    def __init__(self, opening: Open, max_pending: int, on_entry: Callable[[Entry], None]) -> None:
        super().__init__(opening, max_pending, MAX_BYTES, on_entry)
        self.inbox = Inbox()
        self.drops_oldest = opening.overflow == "drop_oldest"
        self._delivered = 0
        # The runs that the broker has yet to answer, and the tail of those that the caller has yet to get.
        self._unanswered: deque[Entry] = deque()
        self._undelivered: deque[Entry] = deque()
        self._with_payload: deque[Entry] = deque()
        self._warned: set[str] = set()

    @property
    def full(self) -> bool:
        if self.drops_oldest:
            return self.pending >= MAX_MARKERS
        return self.pending >= self.max_pending or self.bytes >= self.max_bytes

    def check_readable(self) -> None:
        if not self.opening.results:
            raise RuntimeError("this stream was opened with results=False; subscribe to its name instead")

    def start(self, tensors: Signature, terms: Terms, deadline: float, now: float) -> Entry:
        entry = super().start(tensors, terms, deadline, now)
        self._unanswered.append(entry)
        self._undelivered.append(entry)
        if self.drops_oldest and not entry.terms.skip:
            self._with_payload.append(entry)
        return entry

    def shed(self) -> None:
        """Keep the payloads of the newest requests only. The broker decides about those already sent."""
        kept = self._with_payload
        while len(kept) > 1 and (
            not kept[0].left or self.next_seq - kept[1].seq >= self.max_pending or self.bytes > self.max_bytes
        ):
            entry = kept.popleft()
            if entry.left:
                self.fail(entry, _DROPPED)

    def on_outcome(self, outcome: Outcome, frames: Frames) -> None:
        end = outcome.seq + outcome.count
        if self._unanswered:
            entry = self._unanswered[0]
            # After a reconnection a run is answered from its start again.
            fresh = end - (entry.seq + entry.count - entry.left)
            if fresh > 0 or (outcome.end and entry.terms.end):
                self.answered(entry, fresh)
                if not entry.left:
                    self._unanswered.popleft()
        self._deliver(outcome, frames)

    def _deliver(self, outcome: Outcome, frames: Frames) -> None:
        seen = self._delivered - outcome.seq
        if outcome.end:
            self.inbox.ended = True
        if seen >= outcome.count:
            return
        if seen:
            outcome, frames = rest_of(outcome, frames, self._delivered)
        self._delivered += outcome.count
        waiting = self._undelivered
        while waiting and waiting[0].count and waiting[0].seq + waiting[0].count <= self._delivered:
            waiting.popleft()
        if self.opening.results:
            self.inbox.put(Block(self.opening.name or None, outcome, frames))
        elif (error := outcome.error) and error.code not in (DROPPED, UPSTREAM, *self._warned):
            # Nobody here reads results, and there may be no consumer either.
            self._warned.add(error.code)
            log.warning(
                "stream %s, seq %d: %s: %s", quoted(self.opening.name), outcome.seq, error.code, error.message
            )

    def deliver_failures(self, connected: bool) -> None:
        while self._undelivered and (entry := self._undelivered[0]).failure:
            if entry.failure is _DROPPED and entry.sent:
                break
            error = entry.terms.error if entry.terms.skip else entry.failure
            if entry.terms.end:
                self._undelivered.popleft()
            epoch, end = self.opening.epoch, entry.terms.end
            self._deliver(Outcome(0, entry.seq, entry.count, (), error, entry.meta, "", epoch, end), [])
        while not connected and self._unanswered and (entry := self._unanswered[0]).failure:
            self.answered(self._unanswered.popleft(), entry.left)
        while self.unsent and self.unsent[0].seq not in self.entries:
            self.unsent.popleft()
