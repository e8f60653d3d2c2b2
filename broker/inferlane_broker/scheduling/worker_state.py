"""What the broker knows of each worker: what it offers, and what it holds."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from inferlane_broker.capacity.leases import Lease
from inferlane_broker.counters import WorkerStats
from inferlane_broker.scheduling.task import State, Task
from inferlane_schemas.errors import ProtocolError
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Heartbeat, Shared, Signature
from inferlane_schemas.wire.images import image_rows
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.status import WorkerStatus
from inferlane_schemas.wire.text import LENGTHS, TEXT
from inferlane_schemas.wire.worker import Credit, Job, Link, Register
from inferlane_transport.segments import Segment
from inferlane_transport.turns import waits_for

_place = attrgetter("place")


def rows_in(info: ModelInfo | None, tensors: Signature) -> int:
    """The rows that one package counts as."""
    if info and info.text:
        for spec in tensors:
            if spec.shape and spec.name in (TEXT, LENGTHS, ""):
                return spec.shape[0] or 1
    if info and info.row_input is not None:
        for spec in tensors:
            if spec.shape[info.row_axis :] and spec.name in (info.row_input, ""):
                return image_rows(spec.image) if spec.image else spec.shape[info.row_axis] or 1
    return 1


@dataclass(eq=False, slots=True)
class Replica:
    """One model on one worker. It lasts while the worker offers the model, or holds requests for it."""

    worker: WorkerState
    info: ModelInfo
    credit: Credit
    # `ports` is `wiring.ports_of(info)`. The next two fields come from the offer.
    ports: Hashable = None
    contract: str = ""
    generation: int | None = None
    offered: bool = True
    # Why the replica gets no requests although it is offered.
    standby: str | None = None
    rows: int = 0
    bytes: int = 0
    # How many of its requests are not from live streams.
    lasting: int = 0
    # When the replica last answered or got work while idle. Its present batch began at about that time.
    progressed: float = 0.0
    # When it last got work while idle. And whether it may hold a batch that has yet to start: it has got more
    # work in a later turn, or its last answer left it a short batch, which may wait for more rows.
    woken: float = -math.inf
    has_next: bool = False
    # The worker reports that an execution is taking far longer than expected.
    stalled: bool = False
    # It holds a request that hung before, or is being emptied for one.
    reserved: bool = False
    # Tasks that only this worker may run, in the order that they left the queue.
    pinned: deque[Task] = field(default_factory=deque)
    # For a chain, which is never `offered`: its models, for as long as the worker serves them all.
    links: tuple[Link, ...] = ()

    @property
    def is_closed(self) -> bool:
        return self.stalled or self.reserved or self.worker.reserved or self.worker.unresponsive

    def takes(self, task: Task) -> bool:
        """Whether the worker has credit for a request of this task."""
        if self.is_closed:
            return False
        credit = self.credit
        return not self.rows or (self.rows < credit.rows and self.bytes + task.unit_bytes <= credit.bytes)

    @property
    def row_s(self) -> float:
        return self.credit.batch_s / self.credit.batch

    def backlog(self, now: float) -> tuple[float, float]:
        """The expected time for the work ahead of a new request, and the time already spent on it.

        Much longer executions of other models do not count, since the worker runs this one beside them.
        """
        total_s, since = 0.0, 0.0
        for replica in self.worker.busy:
            if replica is self or (
                not replica.stalled and waits_for(self.credit.batch_s, replica.credit.batch_s)
            ):
                total_s += replica.rows * replica.row_s
                since = max(since, replica.progressed)
        return total_s, now - since if since else 0.0


class DispatchedJob(Struct, eq=False):
    """A job that a worker has not answered in full. `subtasks` are its unanswered stretches, by `place`."""

    id: int
    replica: Replica
    rows_each: int
    subtasks: list[Task]
    alone: bool
    deadline: float
    # The requests that it was sent with, until the first answer.
    count: int = 0
    # The worker may read the request's shared memory until it has answered, even if the request has ended.
    leases: Sequence[Lease] = ()
    may_lend: bool = False
    # A worker that brokers share may die of another broker's request. So on the final retry, a crash is
    # excused until the worker reports that it has started this job.
    excused: bool = False
    # Set if the worker has changed the model's ports since. Only an answer from this version is then taken.
    only_version: str | None = None

    def take(self, first: int, count: int, split: Callable[[Task, int], Task]) -> list[Task]:
        """Take out the subtasks for `count` requests from place `first` on. Raises ProtocolError."""
        tasks, end, whole, self.count = self.subtasks, first + count, self.count, 0
        if not first and 0 < count == whole:
            self.subtasks = []
            return tasks
        start, stop = bisect_right(tasks, first, key=_place) - 1, bisect_left(tasks, end, key=_place)
        taken = tasks[start:stop] if count and start >= 0 else []
        reach = taken[0].place + sum(task.count for task in taken) if taken else -1
        if reach < end or reach != taken[-1].place + taken[-1].count:
            raise ProtocolError(f"it answered requests of job {self.id} that it does not hold")
        kept = [split(taken[0], first - taken[0].place)] if taken[0].place < first else []
        if reach > end:
            kept.append(taken[-1])
            taken[-1] = split(taken[-1], end - taken[-1].place)
        tasks[start:stop] = kept
        return taken


def requests_in(jobs: Iterable[DispatchedJob]) -> int:
    return sum(subtask.count for job in jobs for subtask in job.subtasks)


@dataclass(eq=False, slots=True)
class WorkerState:
    peer: bytes
    registration: Register
    heard: float
    told: float
    stats: WorkerStats
    replicas: dict[str, Replica] = field(default_factory=dict)
    dispatched_jobs: dict[int, DispatchedJob] = field(default_factory=dict)
    # The replicas that hold requests, and the models that the worker has reported as stalled.
    busy: dict[Replica, None] = field(default_factory=dict)
    stalled: tuple[str, ...] = ()
    # Holds a suspect, or is being emptied for one.
    reserved: bool = False
    leaving: bool = False
    # The worker has missed heartbeats, so it gets no new work.
    unresponsive: bool = False
    # Brokers cannot see each other's work on a shared worker. Each misjudges its speed a little, in its own
    # way, so that they do not all pick the same idle one.
    bias: float = 1.0
    # Extra silence that is allowed while a large message is on its way.
    grace_s: float = 0.0
    shares_memory: bool = False
    # The worker's own shared memory, in which it lends results.
    segment: Segment | None = None
    answered: int = 0
    memory_bytes: int = 0
    jobs_out: list[Job] = field(default_factory=list)
    parts_out: Parts = field(default_factory=list)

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
        """Whether to send a heartbeat. A busy worker always gets one, to detect a closed connection."""
        if is_due := bool(self.dispatched_jobs) or now - self.told >= every_s:
            self.told = now
        return is_due

    def is_lost(self, pulse_at: float, timeout_s: float, now: float) -> bool:
        """Whether the worker has been silent too long. Its pulse counts for at most `pulse_limit_s`."""
        sign_of_life = max(self.heard, min(pulse_at, self.heard + self.registration.pulse_limit_s))
        return now - sign_of_life > timeout_s + self.grace_s

    def hold(self, job: DispatchedJob, tasks: list[Task], sign: int, now: float) -> None:
        """Take the credit for some of a job's tasks, or with a `sign` of -1 give it back."""
        replica, requests, size = job.replica, 0, 0
        for task in tasks:
            requests += task.count
            size += task.count * task.unit_bytes
            if not task.flow.is_live:
                replica.lasting += sign * task.count
        was_idle = not replica.rows
        replica.rows += sign * requests * job.rows_each
        replica.bytes += sign * size
        if sign < 0:
            replica.progressed, replica.woken = now, -math.inf
            replica.has_next = 0 < replica.rows < replica.credit.batch
        elif was_idle:
            replica.progressed = replica.woken = now
        elif replica.woken != now:
            replica.has_next = True
        if replica.rows:
            self.busy[replica] = None
        else:
            del self.busy[replica]

    def stalled_s(self, now: float) -> float:
        return max([0.0, *(now - replica.progressed for replica in self.busy)])

    def validate(self) -> list[Task]:
        """Returns the tasks that the worker holds."""
        tasks, rows, size, lasting = [], 0, 0, 0
        for dispatched in self.dispatched_jobs.values():
            assert dispatched.subtasks and all(lease.holders > 0 for lease in dispatched.leases)
            for subtask in dispatched.subtasks:
                assert subtask.state in (State.HELD, State.DONE), f"a job's task is {subtask.state!r}"
                rows += subtask.count * dispatched.rows_each
                size += subtask.count * subtask.unit_bytes
                lasting += 0 if subtask.flow.is_live else subtask.count
            tasks += dispatched.subtasks
        for replica in self.replicas.values():
            rows -= replica.rows
            size -= replica.bytes
            lasting -= replica.lasting
        assert not (rows or size or lasting), "a worker's credit has lost count"
        assert self.busy.keys() == {replica for replica in self.replicas.values() if replica.rows}
        return tasks

    def status(self, now: float) -> WorkerStatus:
        offered = {name: replica for name, replica in self.replicas.items() if replica.offered}
        serving = {name: replica.info for name, replica in offered.items() if not replica.standby}
        return WorkerStatus(
            name=self.registration.name,
            pid=self.registration.pid,
            device=self.registration.device,
            threads=self.registration.threads,
            providers={name: info.provider for name, info in serving.items()},
            versions={name: info.version for name, info in serving.items()},
            held=requests_in(self.dispatched_jobs.values()),
            answered=self.answered,
            memory_bytes=self.memory_bytes,
            busy_s=self.stats.busy_s,
            stalled_s=self.stalled_s(now),
            standby={name: replica.standby for name, replica in offered.items() if replica.standby},
        )
