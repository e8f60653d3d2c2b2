"""What the broker knows of each worker: what it offers, and what it holds."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from inferlane_broker.leases import Lease
from inferlane_broker.stats import WorkerStats
from inferlane_broker.task import State, Task
from inferlane_schemas.codec import Frames
from inferlane_schemas.images import image_rows
from inferlane_schemas.messages import Credit, Heartbeat, Job, Register, Shared, Signature
from inferlane_schemas.model_info import ModelInfo
from inferlane_schemas.status import WorkerStatus


def rows_in(info: ModelInfo | None, tensors: Signature) -> int:
    """The rows that one package counts as."""
    if info and info.row_input is not None:
        for spec in tensors:
            if spec.shape and spec.name in (info.row_input, ""):
                return image_rows(spec.image) if spec.image else spec.shape[0] or 1
    return 1


@dataclass(eq=False, slots=True)
class Slot:
    """One model on one worker."""

    worker: Worker
    info: ModelInfo
    credit: Credit
    rows: int = 0
    bytes: int = 0
    # Tasks that only this worker may run, in the order that they left the queue.
    pinned: deque[Task] = field(default_factory=deque)

    def takes(self, task: Task) -> bool:
        """Whether the worker has credit for a request of this task."""
        if self.worker.reserved or self.worker.stalled:
            return False
        credit = self.credit
        return not self.rows or (self.rows < credit.rows and self.bytes + task.unit_bytes <= credit.bytes)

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
    # The worker may read the request's shared memory until it has answered, even if the request has ended.
    lease: Lease | None = None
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

    def hear(self, now: float) -> None:
        self.heard, self.grace_s = now, 0.0

    def excuse_silence(self, now: float) -> None:
        self.heard = now

    def on_report(self, message: Heartbeat | Shared) -> None:
        if isinstance(message, Shared):
            self.shares_memory = message.accepted
        else:
            self.memory_bytes, self.grace_s = message.memory_bytes or self.memory_bytes, message.grace_s

    def take_heartbeat(self, every_s: float, now: float) -> bool:
        """Whether one is due. One that holds work always gets one, as sending finds a closed connection."""
        if is_due := bool(self.holdings) or now - self.told >= every_s:
            self.told = now
        return is_due

    def backlog_s(self) -> float:
        """How long all that it holds should take."""
        total = 0.0
        for slot in self.slots.values():
            total += slot.rows * slot.row_s
        return total

    def stalled_s(self, now: float) -> float:
        return max(0.0, now - self.progressed) if self.holdings else 0.0

    def validate(self) -> list[Task]:
        """Returns the tasks that it holds."""
        tasks, rows, size = [], 0, 0
        for holding in self.holdings.values():
            assert holding.parts and not (holding.lease and holding.lease.holders < 1)
            for part in holding.parts:
                assert part.state in (State.HELD, State.DONE), f"a worker holds a task that is {part.state!r}"
                rows += part.count * holding.rows_each
                size += part.count * part.unit_bytes
            tasks += holding.parts
        for slot in self.slots.values():
            rows -= slot.rows
            size -= slot.bytes
        assert not (rows or size), "a worker's credit has lost count"
        return tasks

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
