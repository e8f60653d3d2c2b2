"""A run of requests on its way through the broker, and the states that it passes through.

A task begins as NEW and ends as DONE, exactly once. `TRANSITIONS` lists every step that it may take between.
Only the `Tracker` moves a task, because it also keeps the counts that depend on the state.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from inferlane_broker.capacity.admission import Usage
from inferlane_broker.capacity.leases import Lease, Places, hold_all
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Signature, TensorSpec
from inferlane_schemas.wire.detection import Reduction
from inferlane_schemas.wire.sizes import cut_parts
from inferlane_schemas.wire.worker import Answer, Origin


class State(enum.IntEnum):
    NEW = enum.auto()
    # Out of the queue until earlier requests of its stream have left the state that it needs.
    AWAITING = enum.auto()
    # In its model's queue.
    QUEUED = enum.auto()
    # Out of the queue until there is room for its results.
    PARKED = enum.auto()
    # Out of the queue until the one worker that its key allows has room.
    PINNED = enum.auto()
    # With a worker.
    HELD = enum.auto()
    # Two workers died while they held it, so it waits to be retried alone.
    SUSPECT = enum.auto()
    # In an open window, or in a join that waits for partners.
    GATHERING = enum.auto()
    # Its window or join is complete, and runs as another task, its `carrier`.
    CARRIED = enum.auto()
    # Its pipeline's nodes are running.
    EXECUTING = enum.auto()
    # Cannot be answered in time; it will not run, and ends at its deadline.
    HOPELESS = enum.auto()
    DONE = enum.auto()


TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.NEW: (State.QUEUED, State.AWAITING, State.GATHERING, State.DONE),
    State.AWAITING: (State.QUEUED, State.DONE),
    State.QUEUED: (
        State.HELD,
        State.EXECUTING,
        State.AWAITING,
        State.PARKED,
        State.PINNED,
        State.SUSPECT,
        State.HOPELESS,
        State.DONE,
    ),
    State.PARKED: (State.QUEUED, State.AWAITING, State.DONE),
    State.PINNED: (
        State.HELD,
        State.EXECUTING,
        State.QUEUED,
        State.AWAITING,
        State.PARKED,
        State.HOPELESS,
        State.DONE,
    ),
    State.HELD: (State.DONE, State.QUEUED, State.SUSPECT, State.HOPELESS),
    State.SUSPECT: (State.HELD, State.DONE),
    State.GATHERING: (State.CARRIED, State.DONE),
    State.CARRIED: (State.DONE,),
    State.EXECUTING: (State.DONE, State.QUEUED, State.HOPELESS),
    State.HOPELESS: (State.DONE,),
    State.DONE: (),
}


class Reader(Protocol):
    """A stream, as the place where results wait until they are read."""

    usage: Usage
    # True while outcomes whose turn has come cannot leave.
    behind: bool
    ordered: bool

    def is_next(self, seq: int) -> bool: ...


# Each stream that a task's results are for, with the seq of the request there.
Readers = Sequence[tuple[Reader, int]]


class Owner(Protocol):
    """What a task's outcome goes to: a stream, a traversal, a combined request or a calling function."""

    def adopt(self, task: Task) -> None:
        """Take on the subtask that was split from the front of one of the owner's tasks."""

    def readers(self, task: Task) -> Readers: ...

    def origin(self, task: Task) -> Origin: ...

    def settle(self, task: Task, answer: Answer, parts: Parts, now: float) -> None: ...


class Order(Protocol):
    """What keeps the requests of a stream with state in order."""

    def start(self, turn: Turn, step: Task, on_wait_over: Callable[[float], None]) -> bool:
        """Queue a node's task with its state, or else return False and do so when its turn comes."""

    def on_answer(self, turn: Turn, site: str, error: Failure | None, state: bytes | None) -> Failure | None:
        """Take the state that a step has left. If that is refused, the step ends with the failure."""

    def on_end(self, turn: Turn) -> None:
        """The turn's request will run no more."""

    @property
    def backlog(self) -> int:
        """About how many tasks have no turn yet."""

    def behind(self) -> Iterable[Task]:
        """The stream's requests that have no turn yet."""


class Turn(Struct, eq=False):
    """A request's place in its `order`, until it ends or is given up. The tasks of its nodes share it."""

    order: Order
    request: Task
    # Set by the order: the sites at which it has taken its step; and the steps that wait for the turn
    # before, each with what to call when it waits no more.
    passed: tuple[str, ...] = ()
    waiting: tuple[tuple[Task, Callable[[float], None]], ...] = ()


class Flow:
    """One stream's share of one model's queue. `ModelQueue` keeps its counts and its heap of tasks."""

    def __init__(self, model: str, max_running: float = math.inf, stream: str = "") -> None:
        self.model = model
        self.stream = stream
        self._onward: dict[str, Flow] = {}
        self.heap: list[tuple[int, float, int, Task]] = []
        self.queued = 0
        self.running = 0
        self.max_running = max_running
        # Its stream has `drop_oldest`, and so wants its newest requests answered.
        self.is_live = max_running < math.inf
        # For a live stream: the time between its latest requests, or 0; and when the last one came.
        self.period_s, self._last_at = 0.0, math.inf
        self.priority = 0
        self.served = 0
        # Its last task left the queue without starting.
        self.passed_over = False
        self.entry: Place | None = None
        # The stream's recent peak of result bytes for each row, or None before its first result.
        self.row_bytes: float | None = None

    def on_live_request(self, now: float) -> None:
        # One early request, as after a late one, is no change of pace.
        self.period_s, self._last_at = max(0.75 * self.period_s, now - self._last_at), now

    def toward(self, model: str) -> Flow:
        """The same stream's share of another model's queue."""
        return self._onward.get(model) or self._onward.setdefault(model, Flow(model, stream=self.stream))


# A flow's place among those of a queue: by rank, rows served, urgency and then the order of coming.
Place = tuple[int, int, tuple[float, float], int, Flow]


class Task(Struct, eq=False):
    """The `count` requests from `seq` on, each charged as `unit_bytes`. Their outcome goes to `owner`."""

    owner: Owner
    flow: Flow
    seq: int
    count: int
    tensors: Signature
    parts: Parts
    meta: list[bytes | None] | None
    unit_bytes: int
    priority: int
    arrived: float
    deadline: float
    state: State = State.NEW
    reduction: Reduction = 0
    key: str | int | None = None
    timestamp: float | None = None
    end_segment: bool = False
    # Where those of `parts` lie that are views of shared memory, and the leases that the task holds for them.
    places: Places = ()
    leases: Sequence[Lease] = ()
    # While a node's task is settled: the same for its result. The owner must hold what it keeps.
    result_places: Places = ()
    # Tasks with the same affinity go to the same worker.
    affinity: str | None = None
    # For a node with `catch`: the failure of one of its inputs.
    caught: Failure | None = None
    # For a function that asks for it: the producer's request that this task is part of.
    origin: Origin | None = None
    # With state: the request's turn, and for a node its site, or for a nested pipeline its sites' prefix.
    turn: Turn | None = None
    site: str = ""
    # For a pipeline's node: the request to the outermost pipeline.
    root: Task | None = None
    # For a node with a deadline: how long the nodes after it take, and what to call if it will be late.
    tail_s: float = 0.0
    on_hopeless: Callable[[float], None] | None = None
    # How long the request may have lain unread. Its worker aims to finish that much before the deadline.
    unread_s: float = 0.0
    # When the task last began to run, and its first request's place in that job.
    started: float = 0.0
    place: int = 0
    # Set by the tracker: what to call if the task is failed in this state, and the task that carries it.
    withdraw: Callable[[float], None] | None = None
    carrier: Task | None = None
    # Set by `Recovery`: how many workers died or hung with it, and how many of those ran nothing else.
    deaths: int = 0
    lone_deaths: int = 0
    # The last of those workers reported that the execution with this task hung.
    hung: bool = False
    # Set by `Backpressure`: the bytes reserved for each request's result, and where they are charged.
    reserved: int = 0
    reserved_in: Sequence[Usage] = ()
    # A result of up to this size needs no room reserved: it is no larger than the inputs that it replaces.
    covered: int = 0

    def __repr__(self) -> str:
        return f"<{self.state.name} task of {self.count} from seq {self.seq}>"

    @property
    def followers(self) -> int:
        """About how many tasks of a stream with state wait behind this one, outside the queue."""
        return self.turn.order.backlog if self.turn else 0

    def share(self, places: Places) -> None:
        """Hold the leases for a task of one request, some of whose parts lie in shared memory."""
        self.places, self.leases = places, hold_all(places)

    def append(self, spec: TensorSpec, part: bytes) -> None:
        """Add a tensor to a task of one request."""
        self.tensors, self.parts = (*self.tensors, spec), [*self.parts, part]
        if self.places:
            self.places = [*self.places, None]

    def inherit_deaths(self, other: Task) -> None:
        if (other.deaths, other.lone_deaths) > (self.deaths, self.lone_deaths):
            self.deaths, self.lone_deaths, self.hung = other.deaths, other.lone_deaths, other.hung

    def drop_payload(self) -> None:
        self.parts = []
        if leases := self.leases:
            self.places = self.leases = ()
            for lease in leases:
                lease.let_go()

    def take(self, count: int) -> Task:
        """Split off the first `count` requests. This task keeps the rest, and its place in any queue."""
        head = Task(
            self.owner,
            self.flow,
            self.seq,
            count,
            self.tensors,
            cut_parts(self.parts, self.count, 0, count),
            self.meta and self.meta[:count],
            self.unit_bytes,
            self.priority,
            self.arrived,
            self.deadline,
            self.state,
        )
        head.withdraw, head.unread_s = self.withdraw, self.unread_s
        if self.deaths:
            head.inherit_deaths(self)
        head.reserved, head.reserved_in = self.reserved, self.reserved_in
        head.reduction, head.key, head.timestamp = self.reduction, self.key, self.timestamp
        head.end_segment, head.place, head.covered = self.end_segment, self.place, self.covered
        self.parts = cut_parts(self.parts, self.count, count, self.count)
        self.meta = self.meta and self.meta[count:]
        self.seq += count
        self.place += count
        self.count -= count
        return head
