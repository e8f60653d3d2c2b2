"""The requests of one stream, kept from `add` until the broker has answered them.

Requests are held in runs, in order of `seq`. A run is first unsent, and the newest unsent run can still grow.
`take_unsent` puts a run in flight, and the outcome of its last request removes it. `rewind` makes runs unsent
again: all of them after a reconnection or a move, and after a pause those that the broker did not take.
A run that fails in the client (deadline, drop, no broker) loses its payload but is still sent, as a marker,
so that the broker's metrics and the stream's consumers learn of the failure.

The stream is `opened` on each connection. The broker's backpressure makes it `paused`, and routing makes it
`leaving`; in both states it sends nothing. Once `closed`, it takes no more requests.

The invariant is that `pending`, `in_flight` and `bytes` are the sums over `runs`.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from inferlane._common.broker_state import BrokerState
from inferlane._common.credit import OutcomeCredit
from inferlane._producer.packing import FeedLike, Packer
from inferlane._producer.pending_run import PendingRun, Terms
from inferlane._producer.retained import RetainedRequests
from inferlane_schemas.wire.client import Close, Open, Outcome
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure, Signature

# Limits on one run. Longer runs cost less for each request, but their first request waits longer.
RUN_PACKAGES = 256
RUN_BYTES = 1 << 20
RUN_META_BYTES = 128 << 10
# Packages share a run, and so its deadline, if theirs lie no further apart than this.
_SAME_DEADLINE_S = 0.001

OnRun = Callable[["ProducerStream", PendingRun], None]


class ProducerStream(ABC):
    """What ordered and unordered streams share. Subclasses decide how outcomes reach the caller."""

    broker: BrokerState

    def __init__(self, opening: Open, max_pending: int, max_bytes: int, on_run: OnRun) -> None:
        self.opening, self.number = opening, opening.stream
        self.packer = Packer()
        self.max_pending = max_pending
        self.max_bytes = max_bytes
        self.runs: dict[int, PendingRun] = {}
        self.unsent: deque[PendingRun] = deque()
        self.next_seq = 0
        # Requests not yet answered by the broker; of those, the ones sent; and the payload bytes kept.
        self.pending = self.in_flight = self.bytes = 0
        self.opened = self.paused = self.leaving = False
        # A pause lowers this limit to what the broker took. It then grows by one for every 16 answers.
        self._max_in_flight = math.inf
        # Why nothing more can be sent, once that is so.
        self.closed: Failure | None = None
        # With nothing pending, the stream is closed `keep_s` after its last use.
        self.used, self.keep_s = 0.0, math.inf
        # For a model with windows or a join, once a broker has said so.
        self.retained: RetainedRequests | None = None
        self.windowed = self.joined = False
        # For a model with state, once a broker has said so; and that state after the last outcome.
        self.stateful, self.state = False, b""
        # The seq that an open window in the broker waits for. No limit may hold that request back.
        self._awaited = -1
        self._credit = OutcomeCredit()
        self._on_run = on_run
        self._growing: PendingRun | None = None
        self.run_packages = min(RUN_PACKAGES, max(1, max_pending // 4))

    @property
    def full(self) -> bool:
        return self.pending >= self.max_pending or self.bytes >= self.max_bytes

    @property
    def is_unattended(self) -> bool:
        """Whether its outcomes can wait for its next request: nobody reads them, and none holds that back."""
        is_needed = self.opening.results or self.closed or self.retained
        return self.opening.overflow == "drop_oldest" and not is_needed

    def send_singly(self) -> None:
        self.run_packages = 1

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

    def append(self, feed: FeedLike, terms: Terms, deadline: float) -> PendingRun | None:
        """The fast path: add a feed just like the last one to the growing run, or else return None."""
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
        run = self.runs[self.next_seq] = PendingRun(self.next_seq, tensors, terms, deadline, now)
        self.unsent.append(run)
        self.used, self._growing = now, None
        self.broker.with_unsent[self.number] = None
        self._on_run(self, run)
        return run

    @property
    def first_unanswered(self) -> int:
        return next(iter(self.runs), self.next_seq)

    def schedule(self) -> None:
        """Queue the stream for a turn to send."""
        self.broker.with_unsent[self.number] = None

    def attach(self, broker: BrokerState) -> None:
        """Start afresh with a broker, or with `Routing.nowhere`."""
        self.broker, self._max_in_flight = broker, math.inf
        self.opened = self.paused = self.leaving = False
        if welcome := broker.welcome:
            model = self.opening.model
            self.windowed, self.joined = model in welcome.windows, model in welcome.joins
            if (self.windowed or self.joined) and not self.retained:
                self.retained = RetainedRequests()
        self.rewind(0)

    def stay(self) -> None:
        self.leaving = False
        if self.unsent:
            self.schedule()

    def begin_leaving(self) -> None:
        self.leaving = True

    def move_to(self, broker: BrokerState, numbers: Iterator[int]) -> None:
        """Send what is unanswered to another broker. A stream that leaves a live one takes a new number."""
        self.broker.with_unsent.pop(self.number, None)
        if self.broker.welcome and self.opened:
            self.broker.say(Close(self.number, moved=True))
            # Late messages from the old broker then match no stream, even if this one moves back.
            self.opening.stream = self.number = next(numbers)
        self.attach(broker)
        self.deliver_failures(connected=broker.welcome is not None)
        self.schedule()

    def on_pause(self, seq: int) -> None:
        self.rewind(seq)
        self.paused, self._max_in_flight = True, self.in_flight or 1

    def on_resume(self) -> None:
        self.paused = False
        self.schedule()

    def close(self, why: Failure, refused: bool) -> None:
        """End all pending requests with `why`. Tell the broker, unless it has `refused` the stream."""
        self.closed = self.closed or why
        if self.opened and not refused:
            # Consumers must still get an end that the broker has yet to reach.
            ended = any(run.terms.end for run in islice(reversed(self.runs.values()), 1))
            self.broker.say(Close(self.number, end_seq=self.next_seq if ended else None))
        self.opened = False
        self.broker.with_unsent.pop(self.number, None)
        self.rewind(0)
        self.state = b""
        if self.retained:
            self.retained.clear()
        for run in list(self.runs.values()):
            self.fail(run, why)
        self.deliver_failures(connected=False)

    def next_preamble(self) -> Parts:
        """The next of the messages that precede the runs on a new connection."""
        if self.opened and self.retained:
            return self.retained.unsent.popleft().message(self.number)
        return encode(self._open(), [self.state] if self.state else [])

    def _open(self) -> Open:
        self.opened, self._awaited = True, -1
        # A run that was answered in part is sent whole.
        opening = replace(self.opening, seq=next(iter(self.runs), self.next_seq), has_state=bool(self.state))
        if retained := self.retained:
            retained.rewind()
            opening.rebuilds, opening.snapshot = True, retained.snapshot
            opening.ended_segments = retained.ended_segments
        return opening

    def take_unsent(self) -> PendingRun | None:
        while self.unsent and not (self.paused or self.leaving):
            # In a join, requests in flight may be waiting for a partner that needs a later request first.
            limited = not self.joined and self.in_flight >= self._max_in_flight
            if limited and self.unsent[0].seq > self._awaited:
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
        """End a run in the client, without an outcome from the broker."""
        if not run.failure:
            run.failure = failure
            # A sent run may be in a window or a join, and the broker may yet ask to retain its payload.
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
        self._max_in_flight += count / 16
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
    def send_credit(self) -> None:
        """After outcomes came or were read: give the broker more credit and confirm them, if that is due."""

    @abstractmethod
    def on_outcome(self, outcome: Outcome, parts: Parts) -> None: ...

    @abstractmethod
    def deliver_failures(self, connected: bool) -> None:
        """Give the caller the errors of failed runs. If not `connected`, drop their markers unsent."""
