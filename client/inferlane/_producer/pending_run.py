"""One run of requests, as the client holds it until the broker has answered."""

import math
from typing import NamedTuple

from inferlane_schemas.wire.client import Run
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Signature
from inferlane_schemas.wire.detection import Detect
from inferlane_transport.arena import Arena, Slot


class Terms(NamedTuple):
    """The options of a request. Requests share a run only if these, the signature and the deadline agree."""

    priority: int = 0
    key: str | int | None = None
    top: int = 0
    detect: Detect | None = None
    skip: bool = False
    error: Failure | None = None
    end: bool = False
    timestamp: float | None = None
    end_segment: bool = False


PLAIN = Terms()


class PendingRun:
    """`count` requests from `seq` on, of which `left` are unanswered. Its stream alone changes it."""

    __slots__ = (
        *("count", "created", "deadline", "failure", "left", "meta", "meta_bytes"),
        *("payload", "sent", "seq", "size", "slots", "tensors", "terms"),
    )

    def __init__(self, seq: int, tensors: Signature, terms: Terms, deadline: float, now: float) -> None:
        self.seq = seq
        self.count = self.left = self.size = self.meta_bytes = 0
        self.tensors = tensors
        # Each package's bytes for each tensor, package after package.
        self.payload: Parts = []
        self.slots: list[Slot] = []
        self.meta: list[bytes | None] | None = None
        self.terms = terms
        self.deadline = deadline
        self.created = now
        self.failure: Failure | None = None
        self.sent = False

    def header_bytes(self) -> int:
        """An upper bound on the bytes that this run adds to a message's header."""
        size = 1024 + self.meta_bytes + 8 * self.count
        if error := self.failure or self.terms.error:
            size += 4 * len(error.message)
        for spec in self.tensors:
            size += 96 + 4 * len(spec.name) + 9 * len(spec.shape)
            if spec.image:
                size += 128 + 32 * len(spec.image.crops) + 5 * len(spec.image.lengths)
        return size

    def wire(self, number: int, arena: Arena, now: float) -> tuple[Run, Parts]:
        """The run as it is sent on stream `number`. Slots in `arena` are leased to the broker."""
        terms = self.terms
        if self.failure or terms.skip or terms.end:
            marker = Run(
                number,
                self.seq,
                self.count,
                meta=self.meta,
                skip=terms.skip,
                error=terms.error if terms.skip else self.failure,
                end=terms.end,
                end_segment=terms.end_segment,
            )
            return marker, []
        width = len(self.tensors)
        parts: Parts = (
            self.payload if self.count == 1 else [b"".join(self.payload[i::width]) for i in range(width)]
        )
        offsets = lease = None
        if self.slots and self.slots[0].arena is arena and arena.accepted:
            places = {id(slot.view): slot.offset for slot in self.slots}
            offsets, lease = [places.get(id(part)) for part in parts], arena.lend(self.slots)
            parts = [b"" if id(part) in places else part for part in parts]
        elif self.slots:
            # Copy the slots out: ZeroMQ reads a large part later, when a slot may hold another request.
            parts = self.package(self.seq)
        ttl_ms = None if self.deadline == math.inf else max(0.0, self.deadline - now) * 1000
        head = (number, self.seq, self.count, self.tensors, ttl_ms, terms.priority, self.meta, terms.key)
        run = Run(
            *head,
            top=terms.top,
            offsets=offsets,
            timestamp=terms.timestamp,
            end_segment=terms.end_segment,
            lease=lease,
            detect=terms.detect,
        )
        return run, parts

    def package(self, seq: int) -> Parts:
        """One request's bytes, outside shared memory. Empty if the payload is gone."""
        first = (seq - self.seq) * len(self.tensors)
        payload = self.payload[first : first + len(self.tensors)]
        return [bytes(part) for part in payload] if self.slots else payload

    def drop_answered(self) -> int:
        """Let the run begin at its first unanswered request. Returns the bytes that this frees."""
        answered, size = self.count - self.left, self.size
        self.size -= size // self.count * answered
        del self.payload[: answered * len(self.tensors)]
        self.meta = self.meta and self.meta[answered:]
        self.seq, self.count = self.seq + answered, self.left
        return size - self.size

    def drop_payload(self) -> int:
        """Returns the bytes that this frees."""
        size, self.payload, self.size = self.size, [], 0
        while self.slots:
            slot = self.slots.pop()
            slot.arena.give_back(slot)
        return size
