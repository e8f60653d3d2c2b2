"""The requests of one stream, kept from `add` until the broker has answered them.

A channel holds runs in order of `seq`. It can send any of them again: after a reconnection, all; after a
pause, those that the broker did not take. A run that ends here (deadline, drop, no broker) stays as a marker
with no payload, so that the broker, its metrics and the stream's consumers hear of it too.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from inferlane._common.broker_state import BrokerState
from inferlane._common.credit import OutcomeCredit
from inferlane._producer.packing import FeedLike, Packer
from inferlane._producer.pending_run import PendingRun, Terms
from inferlane._producer.retained import RetainedRequests
from inferlane_schemas.wire.client import Allow, Open, Outcome
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Signature, Welcome

RUN_PACKAGES = 256
RUN_BYTES = 1 << 20
RUN_META_BYTES = 128 << 10
# Packages share a run, and so its deadline, if theirs lie no further apart than this.
_SAME_DEADLINE_S = 0.001


class ProducerStream(ABC):
    broker: BrokerState

    def __init__(
        self, opening: Open, max_pending: int, max_bytes: int, on_run: Callable[[PendingRun], None]
    ) -> None:
        self.opening = opening
        self.packer = Packer()
        self.max_pending = max_pending
        self.max_bytes = max_bytes
        self.runs: dict[int, PendingRun] = {}
        self.unsent: deque[PendingRun] = deque()
        self.next_seq = 0
        # Requests not yet answered by the broker; of those, the ones sent; and the payload bytes kept.
        self.pending = self.in_flight = self.bytes = 0
        # While `leaving` for another broker, it sends nothing more to this one.
        self.opened = self.paused = self.leaving = False
        # How many requests may be in flight. A pause lowers it to what the broker took.
        self.window = math.inf
        # Why nothing more can be sent, once that is so.
        self.closed: Failure | None = None
        # With nothing pending, it is closed this long after its last use.
        self.used, self.keep_s = 0.0, math.inf
        # For a model with windows or a join, once a broker has said so.
        self.retained: RetainedRequests | None = None
        self.windowed = self.joined = False
        # The seq that an open window in the broker waits for. No limit may hold that request back.
        self._awaited = -1
        self._credit = OutcomeCredit()
        self._on_run = on_run
        self._growing: PendingRun | None = None
        self.run_packages = min(RUN_PACKAGES, max(1, max_pending // 4))

    @property
    def full(self) -> bool:
        return self.pending >= self.max_pending or self.bytes >= self.max_bytes

    def has_room(self) -> bool:
        return not self.full or self.closed is not None

    def add(self, parts: Parts, terms: Terms, deadline: float, meta: bytes | None, now: float) -> PendingRun:
        """Take the package that `packer` has just packed, or, for a skip, none."""
        packer, run = self.packer, self._growing
        tensors, size = ((), 0) if terms.skip else (packer.tensors, packer.size)
        if not (
            run
            and (packer.joinable or terms.skip)
            and run.terms == terms
            and not terms.end_segment
            and (run.tensors is tensors or run.tensors == tensors)
            and run.deadline <= deadline <= run.deadline + _SAME_DEADLINE_S
            and run.count < self.run_packages
            and run.size + size <= RUN_BYTES
            and run.meta_bytes < RUN_META_BYTES
        ):
            run = self.start(tensors, terms, deadline, now)
            if packer.joinable or terms.skip:
                self._growing = run
            else:
                run.slots = packer.slots
        if meta is not None or run.meta is not None:
            run.meta = run.meta or [None] * run.count
            run.meta.append(meta)
            run.meta_bytes += len(meta or b"")
        self._extend(run, parts, size)
        return run

    def join(self, feed: FeedLike, terms: Terms, deadline: float) -> PendingRun | None:
        """A shortcut past `pack` and `add`, for a package just like the last. None if it is not."""
        run, packer = self._growing, self.packer
        if not (
            run
            and run.terms is terms
            and run.tensors is packer.tensors
            and run.deadline <= deadline <= run.deadline + _SAME_DEADLINE_S
            and run.count < self.run_packages
            and run.size + (size := packer.size) <= RUN_BYTES
            and run.meta is None
            and self.pending < self.max_pending
            and self.bytes < self.max_bytes
            and (parts := packer.pack_alike(feed))
        ):
            return None
        self._extend(run, parts, size)
        return run

    def _extend(self, run: PendingRun, parts: Parts, size: int) -> None:
        run.payload += parts
        run.count += 1
        run.left += 1
        run.size += size
        self.next_seq += 1
        self.pending += 1
        self.bytes += size

    def start(self, tensors: Signature, terms: Terms, deadline: float, now: float) -> PendingRun:
        run = self.runs[self.next_seq] = PendingRun(self, self.next_seq, tensors, terms, deadline, now)
        self.unsent.append(run)
        self.used, self._growing = now, None
        self._on_run(run)
        return run

    @property
    def first_unanswered(self) -> int:
        return next(iter(self.runs), self.next_seq)

    def move_to(self, broker: BrokerState) -> None:
        """Start afresh with a broker, or with the stand-in for none."""
        self.broker, self.window = broker, math.inf
        self.opened = self.paused = self.leaving = False
        if broker.welcome:
            self._learn(broker.welcome)
        self.rewind(0)

    def on_pause(self, seq: int) -> None:
        self.rewind(seq)
        self.paused, self.window = True, self.in_flight or 1

    def on_resume(self) -> None:
        self.paused = False

    def _learn(self, welcome: Welcome) -> None:
        self.windowed, self.joined = (
            self.opening.model in names for names in (welcome.windows, welcome.joins)
        )
        if (self.windowed or self.joined) and not self.retained:
            self.retained = RetainedRequests()

    def open(self) -> Open:
        """The message that opens the stream on a new connection."""
        self.opened, self._awaited = True, -1
        # A run that was answered in part is sent whole.
        opening = replace(self.opening, seq=next(iter(self.runs), self.next_seq))
        if retained := self.retained:
            retained.rewind()
            opening.rebuilds, opening.snapshot = True, retained.snapshot
            opening.ended_segments = retained.ended_segments
        return opening

    def take_unsent(self) -> PendingRun | None:
        while self.unsent and not (self.paused or self.leaving):
            # In a join, what is in flight may be waiting for a partner who needs a later request first.
            if self.in_flight >= self.window and not (self.joined or self.unsent[0].seq <= self._awaited):
                break
            run = self.unsent.popleft()
            if self.runs.get(run.seq) is run:
                if run is self._growing:
                    self._growing = None
                if run.failure:
                    self._drop_payload(run)
                run.sent = True
                self.in_flight += run.left
                return run
        return None

    def rewind(self, seq: int) -> None:
        """Count the runs from `seq` on as not sent."""
        self.unsent = deque(run for run in self.runs.values() if run.seq >= seq or not run.sent)
        for run in self.unsent:
            if run.sent:
                run.sent = False
                self.in_flight -= run.left

    def fail(self, run: PendingRun, failure: Failure) -> None:
        """End a run here, without the broker's word."""
        if not run.failure:
            run.failure = failure
            # The broker may have taken it into a window or a join, and may yet ask for it to be kept.
            if not (self.retained and run.sent):
                self._drop_payload(run)

    def _drop_payload(self, run: PendingRun) -> None:
        if run is self._growing:
            self._growing = None
        self.bytes -= run.drop_payload()

    def answered(self, run: PendingRun, count: int) -> None:
        run.left -= count
        self.pending -= count
        if run.sent:
            self.in_flight -= count
        self.window += count / 16
        if not run.left:
            self._drop_payload(run)
            del self.runs[run.seq]

    def validate(self) -> None:
        pending = in_flight = size = 0
        for run in self.runs.values():
            pending += run.left
            in_flight += run.left * run.sent
            size += run.size
        assert (pending, in_flight, size) == (self.pending, self.in_flight, self.bytes), "a stream lost count"

    @abstractmethod
    def news(self) -> Allow | None:
        """What the broker should now be told of the outcomes that have come, or have been read."""

    @abstractmethod
    def on_outcome(self, outcome: Outcome, parts: Parts) -> None: ...

    @abstractmethod
    def deliver_failures(self, connected: bool) -> None:
        """Give the caller the outcomes of runs that ended here. Without a broker, nobody else is told."""
