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
from typing import NamedTuple

from inferlane.arena import Arena, Slot
from inferlane.package import FeedLike, Packer
from inferlane.session import Session
from inferlane_schemas.codec import Frames
from inferlane_schemas.messages import Failure, Open, Outcome, Run, Signature

RUN_PACKAGES = 256
RUN_BYTES = 1 << 20
RUN_META_BYTES = 128 << 10
# Packages share a run, and so its deadline, if theirs lie no further apart than this.
_SAME_DEADLINE_S = 0.001


class Terms(NamedTuple):
    """What packages must agree in to share a run, besides signature and deadline."""

    priority: int = 0
    key: str | int | None = None
    top: int = 0
    skip: bool = False
    error: Failure | None = None
    end: bool = False
    timestamp: float | None = None
    end_segment: bool = False


PLAIN = Terms()


class Entry:
    """One run."""

    __slots__ = (
        *("channel", "count", "created", "deadline", "failure", "left", "meta", "meta_bytes"),
        *("parts", "sent", "seq", "size", "slots", "tensors", "terms"),
    )

    def __init__(
        self, channel: Channel, seq: int, tensors: Signature, terms: Terms, deadline: float, now: float
    ) -> None:
        self.channel = channel
        self.seq = seq
        self.count = self.left = self.size = self.meta_bytes = 0
        self.tensors = tensors
        # Each package's bytes for each tensor, package after package.
        self.parts: Frames = []
        self.slots: list[Slot] = []
        self.meta: list[bytes | None] | None = None
        self.terms = terms
        self.deadline = deadline
        self.created = now
        self.failure: Failure | None = None
        self.sent = False

    def header_bytes(self) -> int:
        """No less than the run takes in a header."""
        size = 1024 + self.meta_bytes + 8 * self.count
        if error := self.failure or self.terms.error:
            size += 4 * len(error.message)
        for spec in self.tensors:
            size += 96 + 4 * len(spec.name) + 9 * len(spec.shape)
            if spec.image:
                size += 128 + 32 * len(spec.image.crops) + 5 * len(spec.image.lengths)
        return size

    def wire(self, arena: Arena, now: float) -> tuple[Run, Frames]:
        terms, number = self.terms, self.channel.opening.stream
        if self.failure or terms.skip or terms.end:
            error = terms.error if terms.skip else self.failure
            return Run(
                number, self.seq, self.count, meta=self.meta, skip=terms.skip, error=error, end=terms.end
            ), []
        width = len(self.tensors)
        frames: Frames = (
            self.parts if self.count == 1 else [b"".join(self.parts[i::width]) for i in range(width)]
        )
        offsets = None
        if self.slots and self.slots[0].arena is arena and arena.accepted:
            places = {id(slot.view): slot.offset for slot in self.slots}
            offsets = [places.get(id(frame)) for frame in frames]
            frames = [b"" if id(frame) in places else frame for frame in frames]
        ttl_ms = None if self.deadline == math.inf else max(0.0, self.deadline - now) * 1000
        head = (number, self.seq, self.count, self.tensors, ttl_ms, terms.priority, self.meta, terms.key)
        return Run(
            *head, top=terms.top, offsets=offsets, timestamp=terms.timestamp, end_segment=terms.end_segment
        ), frames

    def free_slots(self) -> None:
        while self.slots:
            slot = self.slots.pop()
            slot.arena.give_back(slot)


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

    def take_unsent(self) -> Entry | None:
        while self.unsent and not (self.paused or self.leaving) and self.in_flight < self.window:
            entry = self.unsent.popleft()
            if self.entries.get(entry.seq) is entry:
                if entry is self._growing:
                    self._growing = None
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
            self._drop_payload(entry)

    def _drop_payload(self, entry: Entry) -> None:
        if entry is self._growing:
            self._growing = None
        self.bytes -= entry.size
        entry.parts, entry.size = [], 0
        # A worker may read the slots of a run that was sent for as long as the broker has not answered it.
        if not (entry.sent and entry.left):
            entry.free_slots()

    def answered(self, entry: Entry, count: int) -> None:
        entry.left -= count
        self.pending -= count
        if entry.sent:
            self.in_flight -= count
        self.window += count / 16
        if not entry.left:
            self._drop_payload(entry)
            del self.entries[entry.seq]

    @abstractmethod
    def on_outcome(self, outcome: Outcome, frames: Frames) -> None: ...

    @abstractmethod
    def deliver_failures(self, connected: bool) -> None:
        """Give the caller the outcomes of runs that ended here. Without a broker, nobody else is told."""
