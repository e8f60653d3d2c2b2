"""What the broker knows of each worker: what it offers, and what it holds."""

from __future__ import annotations

from dataclasses import dataclass, field

from inferlane_broker.stats import WorkerStats
from inferlane_broker.task import Task
from inferlane_schemas.codec import Frames
from inferlane_schemas.images import image_rows
from inferlane_schemas.messages import Credit, Job, ModelInfo, Register, Signature
from inferlane_schemas.segments import Segment
from inferlane_schemas.status import WorkerStatus


@dataclass(eq=False, slots=True)
class Slot:
    """One model on one worker."""

    worker: Worker
    info: ModelInfo
    credit: Credit
    rows: int = 0
    bytes: int = 0

    def rows_in(self, tensors: Signature) -> int:
        """Rows of credit that one package takes."""
        if self.info.row_input is not None:
            for spec in tensors:
                if spec.shape and spec.name in (self.info.row_input, ""):
                    return image_rows(spec.image) if spec.image else spec.shape[0] or 1
        return 1

    @property
    def row_s(self) -> float:
        return self.credit.batch_s / self.credit.batch


@dataclass(eq=False, slots=True)
class Holding:
    """A job that a worker has not answered in full. `parts` are its unanswered stretches."""

    id: int
    slot: Slot
    first_seq: int
    rows_each: int
    parts: list[Task]
    alone: bool
    # Kept open for the worker to map, even if the request ends meanwhile.
    segment: Segment | None = None
    # A shared worker may die of another broker's request. On a last chance, only a begun run counts.
    excused: bool = False


@dataclass(eq=False, slots=True)
class Worker:
    peer: bytes
    registration: Register
    heard: float
    told: float
    stats: WorkerStats
    slots: dict[str, Slot] = field(default_factory=dict)
    holdings: dict[int, Holding] = field(default_factory=dict)
    # When it last answered or left idleness: about when its present batch began.
    progressed: float = 0.0
    # Holds a suspect, or is being emptied for one.
    reserved: bool = False
    leaving: bool = False
    stalled: bool = False
    # Brokers cannot see each other's work on a shared worker. Each misjudges its speed a little, in its own
    # way, so that they do not all pick the same idle one.
    bias: float = 1.0
    # Further silence that is allowed, while a large message is on its way.
    grace_s: float = 0.0
    shares_memory: bool = False
    answered: int = 0
    memory_bytes: int = 0
    jobs_out: list[Job] = field(default_factory=list)
    frames_out: Frames = field(default_factory=list)

    def backlog_s(self) -> float:
        """How long all that it holds should take."""
        total = 0.0
        for slot in self.slots.values():
            total += slot.rows * slot.row_s
        return total

    def stalled_s(self, now: float) -> float:
        return max(0.0, now - self.progressed) if self.holdings else 0.0

    def status(self, now: float) -> WorkerStatus:
        return WorkerStatus(
            name=self.registration.name,
            pid=self.registration.pid,
            device=self.registration.device,
            threads=self.registration.threads,
            providers={name: slot.info.provider for name, slot in self.slots.items()},
            versions={name: slot.info.version for name, slot in self.slots.items()},
            held=sum(part.count for holding in self.holdings.values() for part in holding.parts),
            answered=self.answered,
            memory_bytes=self.memory_bytes,
            busy_s=self.stats.busy_s,
            stalled_s=self.stalled_s(now),
        )
