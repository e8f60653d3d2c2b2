"""What windows and joins work on: one sender's inputs, and that sender as its partners see it."""

from __future__ import annotations

import hashlib
import heapq
from dataclasses import dataclass
from typing import Protocol

from inferlane_broker.capacity.admission import Usage
from inferlane_broker.pipelines.inlets.snapshots import Key, Note, RequestId, Snapshot, Span
from inferlane_broker.scheduling.task import State, Task
from inferlane_schemas.wire.client import Open
from inferlane_schemas.wire.common import TensorSpec

ByInput = dict[str, tuple[TensorSpec, bytes]]


class Source(Protocol):
    """The stream that requests come from."""

    opening: Open
    client: str
    usage: Usage
    next_seq: int
    ending: bool

    def is_next(self, seq: int) -> bool: ...

    def has_room_for(self, size: int) -> bool: ...

    def charge_for(self, request: Task, size: int) -> None: ...

    def submit(self, task: Task, now: float) -> None: ...

    def on_runnable(self, request: Task, now: float) -> None: ...

    def on_caught_up(self) -> None: ...

    def send_snapshot(self) -> None: ...


class Party:
    """One epoch of a producer, as a join sees it. Its identity is the same on every connection and broker."""

    def __init__(self, source: Source, snapshot: Snapshot) -> None:
        opening = source.opening
        self.source = source
        # A client has another id at each broker. That id is its secret, and identities are shown to partners.
        is_known_anywhere = opening.epoch and (opening.name or opening.rebuilds)
        own = (opening.name if is_known_anywhere else source.client, opening.epoch or opening.stream)
        self.identity = hashlib.sha256(repr(own).encode()).hexdigest()[:20]
        # The producer has confirmed the outcome of every request before this seq.
        self.confirmed = opening.seq
        # For each input that this party has been matched with by seq: the identity of its sender.
        self.partners = dict(snapshot.partners)
        # This party's seq no longer counts the same items as its partners'.
        self.misaligned = snapshot.misaligned
        self._notes: dict[int, Note] = {}
        # Of each package that a partner may need again: its seq, and that of its first request.
        self._retained: set[int] = set()
        self._retained_from: list[tuple[int, int]] = []

    def other_partner(self, package: Package) -> str | None:
        """The partner that this party is bound to for the package's inputs, if that is another sender."""
        if package.by_seq:
            for name in package.by_input:
                if (partner := self.partners.get(name)) not in (None, package.party.identity):
                    return partner
        return None

    def bind(self, package: Package) -> None:
        """Record a partner. The producer is told at once, since the outcome may wait long for its turn."""
        if package.by_seq and self.source.opening.ordered and package.by_input.keys() - self.partners.keys():
            self.partners.update(dict.fromkeys(package.by_input, package.party.identity))
            self.source.send_snapshot()

    def mark_misaligned(self) -> None:
        self.misaligned = True
        self.source.send_snapshot()

    def confirm(self, seq: int) -> None:
        self.confirmed = max(self.confirmed, seq)

    def retain(self, package: Package, partners: tuple[RequestId, ...]) -> None:
        if self.source.opening.rebuilds:
            self._retained.add(package.seq)
            heapq.heappush(self._retained_from, (package.first_seq, package.seq))
            if package.waiting:
                note = Note(package.span is not None, package.key, partners, package.span, package.by_seq)
                self._notes[package.seq] = note

    def release(self, seq: int) -> None:
        self._retained.discard(seq)
        self._notes.pop(seq, None)

    def take_note(self, seq: int) -> Note | None:
        return self._notes.pop(seq, None)

    def first_retained(self) -> int | None:
        """The seq of the oldest request that a partner may need again."""
        while self._retained_from and self._retained_from[0][1] not in self._retained:
            heapq.heappop(self._retained_from)
        return self._retained_from[0][0] if self._retained_from else None


@dataclass(eq=False, slots=True)
class Package:
    """The inputs of one request, or of the window that this request was the last in."""

    party: Party
    seq: int
    by_input: ByInput
    # None if the request has had its outcome, and the package is kept only for its partners.
    request: Task | None
    key: Key
    # The key is a count of its stream's requests, windows or segments, and so starts anew with each epoch.
    by_seq: bool
    # The rows that its inputs have, which a join compares. A window has none.
    rows: int | None = None
    span: Span | None = None

    @property
    def id(self) -> RequestId:
        return self.party.identity, self.seq

    @property
    def first_seq(self) -> int:
        return self.span.first_seq if self.span else self.seq

    @property
    def size(self) -> int:
        return sum(len(data) for _, data in self.by_input.values())

    @property
    def waiting(self) -> Task | None:
        """Its request, unless that has ended."""
        return self.request if self.request and self.request.state is not State.DONE else None
