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

from inferlane._buffers.broker_state import Session
from inferlane._buffers.credit import Credit
from inferlane._producer.packing import FeedLike, Packer
from inferlane._producer.pending_run import Entry, Terms
from inferlane._producer.retained import Keeper
from inferlane_schemas.wire.codec import Frames
from inferlane_schemas.wire.messages import Allow, Failure, Open, Outcome, Signature, Welcome

RUN_PACKAGES = 256
RUN_BYTES = 1 << 20
RUN_META_BYTES = 128 << 10
# Packages share a run, and so its deadline, if theirs lie no further apart than this.
_SAME_DEADLINE_S = 0.001


class Channel(ABC):
    session: Session

    def __init__(
        self, opening: Open, max_pending: int, max_bytes: int, on_entry: Callable[[Entry], None]
    ) -> None:
        self.opening = opening
        self.packer = Packer()
        self.max_pending = max_pending
        self.max_bytes = max_bytes
        self.entries: dict[int, Entry] = {}
        self.unsent: deque[Entry] = deque()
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
        self.keeper: Keeper | None = None
        self.windowed = self.joined = False
        # The seq that an open window in the broker waits for. No limit may hold that request back.
        self._awaited = -1
        self._credit = Credit()
        self._on_entry = on_entry
        self._growing: Entry | None = None
        self.run_packages = min(RUN_PACKAGES, max(1, max_pending // 4))

    @property
    def full(self) -> bool:
        return self.pending >= self.max_pending or self.bytes >= self.max_bytes

    def has_room(self) -> bool:
        return not self.full or self.closed is not None

    def add(self, parts: Frames, terms: Terms, deadline: float, meta: bytes | None, now: float) -> Entry:
        """Take the package that `packer` has just packed, or, for a skip, none."""
        packer, entry = self.packer, self._growing
        tensors, size = ((), 0) if terms.skip else (packer.tensors, packer.size)
        if not (
            entry
            and (packer.joinable or terms.skip)
            and entry.terms == terms
            and not terms.end_segment
            and (entry.tensors is tensors or entry.tensors == tensors)
            and entry.deadline <= deadline <= entry.deadline + _SAME_DEADLINE_S
            and entry.count < self.run_packages
            and entry.size + size <= RUN_BYTES
            and entry.meta_bytes < RUN_META_BYTES
        ):
            entry = self.start(tensors, terms, deadline, now)
            if packer.joinable or terms.skip:
                self._growing = entry
            else:
                entry.slots = packer.slots
        if meta is not None or entry.meta is not None:
            entry.meta = entry.meta or [None] * entry.count
            entry.meta.append(meta)
            entry.meta_bytes += len(meta or b"")
        self._extend(entry, parts, size)
        return entry

    def join(self, feed: FeedLike, terms: Terms, deadline: float) -> Entry | None:
        """A shortcut past `pack` and `add`, for a package just like the last. None if it is not."""
        entry, packer = self._growing, self.packer
        if not (
            entry
            and entry.terms is terms
            and entry.tensors is packer.tensors
            and entry.deadline <= deadline <= entry.deadline + _SAME_DEADLINE_S
            and entry.count < self.run_packages
            and entry.size + (size := packer.size) <= RUN_BYTES
            and entry.meta is None
            and self.pending < self.max_pending
            and self.bytes < self.max_bytes
            and (parts := packer.pack_alike(feed))
        ):
            return None
        self._extend(entry, parts, size)
        return entry

    def _extend(self, entry: Entry, parts: Frames, size: int) -> None:
        entry.parts += parts
        entry.count += 1
        entry.left += 1
        entry.size += size
        self.next_seq += 1
        self.pending += 1
        self.bytes += size

    def start(self, tensors: Signature, terms: Terms, deadline: float, now: float) -> Entry:
        entry = self.entries[self.next_seq] = Entry(self, self.next_seq, tensors, terms, deadline, now)
        self.unsent.append(entry)
        self.used, self._growing = now, None
        self._on_entry(entry)
        return entry

    @property
    def first_unanswered(self) -> int:
        return next(iter(self.entries), self.next_seq)

    def move_to(self, session: Session) -> None:
        """Start afresh with a broker, or with the stand-in for none."""
        self.session, self.window = session, math.inf
        self.opened = self.paused = self.leaving = False
        if session.welcome:
            self._learn(session.welcome)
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
        if (self.windowed or self.joined) and not self.keeper:
            self.keeper = Keeper()

    def open(self) -> Open:
        """The message that opens the stream on a new connection."""
        self.opened, self._awaited = True, -1
        # A run that was answered in part is sent whole.
        opening = replace(self.opening, seq=next(iter(self.entries), self.next_seq))
        if keeper := self.keeper:
            keeper.rewind()
            opening.rebuilds, opening.snapshot = True, keeper.snapshot
            opening.ended_segments = keeper.ended_segments
        return opening

    def take_unsent(self) -> Entry | None:
        while self.unsent and not (self.paused or self.leaving):
            # In a join, what is in flight may be waiting for a partner who needs a later request first.
            if self.in_flight >= self.window and not (self.joined or self.unsent[0].seq <= self._awaited):
                break
            entry = self.unsent.popleft()
            if self.entries.get(entry.seq) is entry:
                if entry is self._growing:
                    self._growing = None
                if entry.failure:
                    self._drop_payload(entry)
                entry.sent = True
                self.in_flight += entry.left
                return entry
        return None

    def rewind(self, seq: int) -> None:
        """Count the runs from `seq` on as not sent."""
        self.unsent = deque(entry for entry in self.entries.values() if entry.seq >= seq or not entry.sent)
        for entry in self.unsent:
            if entry.sent:
                entry.sent = False
                self.in_flight -= entry.left

    def fail(self, entry: Entry, failure: Failure) -> None:
        """End a run here, without the broker's word."""
        if not entry.failure:
            entry.failure = failure
            # The broker may have taken it into a window or a join, and may yet ask for it to be kept.
            if not (self.keeper and entry.sent):
                self._drop_payload(entry)

    def _drop_payload(self, entry: Entry) -> None:
        if entry is self._growing:
            self._growing = None
        self.bytes -= entry.drop_payload()

    def answered(self, entry: Entry, count: int) -> None:
        entry.left -= count
        self.pending -= count
        if entry.sent:
            self.in_flight -= count
        self.window += count / 16
        if not entry.left:
            self._drop_payload(entry)
            del self.entries[entry.seq]

    def validate(self) -> None:
        pending = in_flight = size = 0
        for entry in self.entries.values():
            pending += entry.left
            in_flight += entry.left * entry.sent
            size += entry.size
        assert (pending, in_flight, size) == (self.pending, self.in_flight, self.bytes), "a stream lost count"

    @abstractmethod
    def news(self) -> Allow | None:
        """What the broker should now be told of the outcomes that have come, or have been read."""

    @abstractmethod
    def on_outcome(self, outcome: Outcome, frames: Frames) -> None: ...

    @abstractmethod
    def deliver_failures(self, connected: bool) -> None:
        """Give the caller the outcomes of runs that ended here. Without a broker, nobody else is told."""
