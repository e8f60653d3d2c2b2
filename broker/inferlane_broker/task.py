"""A run of requests on its way through the broker."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from inferlane_schemas.codec import Frames
from inferlane_schemas.layout import cut_frames
from inferlane_schemas.messages import Answer, Failure, Signature
from inferlane_schemas.segments import Segment

if TYPE_CHECKING:
    from inferlane_broker.queue import Flow
    from inferlane_broker.workers import Holding


class State(enum.Enum):
    QUEUED = enum.auto()
    # Was held by a worker that died, and waits to run with no neighbours.
    SUSPECT = enum.auto()
    HELD = enum.auto()
    # In a pipeline, a window or a join.
    INSIDE = enum.auto()
    # Cannot be answered in time; it will not run, and ends at its deadline.
    HOPELESS = enum.auto()
    DONE = enum.auto()


class Owner(Protocol):
    """Whoever waits for tasks. The dispatcher keeps `tasks` up to date as it splits and ends them."""

    tasks: dict[Task, None]

    def settle(self, task: Task, answer: Answer, frames: Frames, now: float) -> None: ...


class Task:
    # What few tasks have. Defaults on the class keep the common task quick to make.
    top = 0
    key: str | int | None = None
    timestamp: float | None = None
    end_segment = False
    # The segment that some of `frames` are views of, and where each of those starts.
    shared: tuple[Segment, list[int | None]] | None = None
    # Tasks with the same affinity go to the same worker.
    affinity: str | None = None
    caught: Failure | None = None
    # Called if the task is failed while it is INSIDE something.
    withdraw: Callable[[float], None] | None = None

    def __init__(
        self,
        owner: Owner,
        flow: Flow,
        seq: int,
        count: int,
        tensors: Signature,
        frames: Frames,
        meta: list[bytes | None] | None,
        unit_bytes: int,
        priority: int,
        arrived: float,
        deadline: float,
    ) -> None:
        self.owner = owner
        self.flow = flow
        self.seq = seq
        self.count = count
        self.tensors = tensors
        self.frames = frames
        self.meta = meta
        self.unit_bytes = unit_bytes
        self.priority = priority
        self.arrived = arrived
        self.deadline = deadline
        self.state = State.QUEUED
        self.deaths = 0
        self.holding: Holding | None = None

    def take(self, count: int) -> Task:
        """Split off the first `count` requests. This task keeps the rest, and its place in any queue."""
        head = Task(
            self.owner,
            self.flow,
            self.seq,
            count,
            self.tensors,
            cut_frames(self.frames, self.count, 0, count),
            self.meta and self.meta[:count],
            self.unit_bytes,
            self.priority,
            self.arrived,
            self.deadline,
        )
        head.state, head.deaths, head.holding = self.state, self.deaths, self.holding
        head.top, head.key, head.timestamp = self.top, self.key, self.timestamp
        self.frames = cut_frames(self.frames, self.count, count, self.count)
        self.meta = self.meta and self.meta[count:]
        self.seq += count
        self.count -= count
        return head
