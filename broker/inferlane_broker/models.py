"""The models that a broker has heard of, each with its queue and the workers that serve it."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from inferlane_broker.queue import ModelQueue
from inferlane_broker.stats import UNKNOWN, ModelStats
from inferlane_broker.task import State, Task
from inferlane_broker.workers import Slot, rows_in
from inferlane_schemas.errors import UNKNOWN_MODEL, choices, quoted
from inferlane_schemas.layout import ITEM_BYTES
from inferlane_schemas.messages import PYTHON, Failure
from inferlane_schemas.model_info import ModelInfo
from inferlane_schemas.status import ModelStatus

# After a start, workers that served an earlier broker need this long to find the new one.
STARTUP_GRACE_S = 2.0
_MAX_RESULT_BYTES = 1 << 40


class Runner(Protocol):
    """Takes a model's queue in the place of workers."""

    @property
    def ready(self) -> bool: ...

    def capacity(self) -> int: ...

    def start_requests(self, now: float) -> None: ...


@dataclass(eq=False, slots=True)
class Model:
    name: str
    unserved_since: float
    queue: ModelQueue = field(default_factory=ModelQueue)
    suspects: deque[Task] = field(default_factory=deque)
    slots: list[Slot] = field(default_factory=list)
    info: ModelInfo | None = None
    overloaded_until: float = -math.inf
    # Every device that has served it, so that the count of workers there can fall to 0 and stay visible.
    devices: set[str] = field(default_factory=set)
    pipeline: Runner | None = None
    # What a stream that has had no result yet should expect for each row.
    row_bytes: float = 0.0

    @property
    def served(self) -> bool:
        return self.pipeline.ready if self.pipeline else bool(self.slots)

    def describe(self, info: ModelInfo) -> None:
        """Until a result has been seen, expect the declared outputs with each free axis at 1."""
        self.info = info
        self.row_bytes = self.row_bytes or sum(
            math.prod(size for size in port.shape or () if isinstance(size, int) and size > 0)
            * ITEM_BYTES.get(port.dtype, 0)
            for port in info.outputs
        )

    def remove_slot(self, slot: Slot, now: float) -> None:
        self.slots.remove(slot)
        self.unserved_since = now

    def result_bytes(self, task: Task) -> int:
        """The expected size of each of the task's results; at least 1."""
        row_bytes = task.flow.row_bytes
        if row_bytes is None:
            row_bytes = self.row_bytes
        return min(_MAX_RESULT_BYTES, int(row_bytes * rows_in(self.info, task.tensors)) + 1)

    def note_result(self, task: Task, size: float) -> None:
        """Learn from the size of one result. The estimate rises at once, and falls by an eighth each time."""
        flow = task.flow
        flow.row_bytes = max(size / rows_in(self.info, task.tensors), (flow.row_bytes or 0.0) * 0.875)
        if not task.top:
            self.row_bytes = flow.row_bytes

    def waiting(self) -> list[Task]:
        """The tasks that wait for a worker. Safe from any thread."""
        tasks = self.queue.tasks() if self.queue.flows else []
        if self.suspects:
            tasks += (task for task in self.suspects.copy() if task.state is State.SUSPECT)
        for slot in self.slots.copy():
            if slot.pinned:
                tasks += (task for task in slot.pinned.copy() if task.state is State.PINNED)
        return tasks


class Catalog:
    """A model is known once configured or offered. Others have an entry only while requests wait."""

    def __init__(self, configured: Iterable[str], now: float) -> None:
        self.entries = {name: Model(name, now) for name in configured}
        self.known = set(self.entries)
        # Pipelines' functions: served like models, but not for clients to call.
        self.functions: set[str] = set()
        self.pipelines: list[Model] = []
        self.stats = {name: ModelStats() for name in self.entries}
        self._settled_at = now if self.known else now + STARTUP_GRACE_S

    def entry(self, name: str, now: float) -> Model:
        return self.entries.get(name) or self.entries.setdefault(name, Model(name, now))

    def learn(self, name: str, now: float) -> Model:
        model = self.entry(name, now)
        self.stats.setdefault(name, ModelStats())
        self.known.add(name)
        return model

    def on_offer(self, info: ModelInfo, device: str, now: float) -> Model:
        model = self.learn(info.name, now)
        model.describe(info)
        model.devices.add(device)
        if info.provider == PYTHON:
            self.functions.add(info.name)
        return model

    def add_pipeline(self, name: str, runner: Runner, functions: Iterable[str], now: float) -> Model:
        model = self.learn(name, now)
        model.pipeline = runner
        self.pipelines.append(model)
        self.functions.update(functions)
        return model

    def stats_for(self, name: str) -> ModelStats:
        return self.stats.get(name) or self.stats.get(UNKNOWN) or self.stats.setdefault(UNKNOWN, ModelStats())

    def refusal(self, name: str, now: float) -> Failure | None:
        """Why requests for this name should not wait for a worker, if they should not."""
        if name not in self.functions and (name in self.known or not self.known or now < self._settled_at):
            return None
        return Failure(
            UNKNOWN_MODEL,
            f"no model is called {quoted(name)}; {choices(name[:256], self.known - self.functions)}",
        )

    def unserved_for(self, seconds: float, now: float) -> list[Model]:
        """The models that have had no worker for so long. Call it regularly."""
        unserved = []
        for model in self.entries.values():
            if model.served:
                model.unserved_since = now
            elif now - model.unserved_since >= seconds:
                unserved.append(model)
        return unserved

    def forget_unknown(self) -> None:
        for name in self.entries.keys() - self.known:
            if not self.entries[name].queue.requests:
                del self.entries[name]

    def all_served(self) -> bool:
        return bool(self.known) and all(self.entries[name].served for name in list(self.known))

    def status(self) -> list[ModelStatus]:
        return [
            self._status(self.entries[name], self.stats[name]) for name in sorted(self.known - self.functions)
        ]

    @staticmethod
    def _status(model: Model, stats: ModelStats) -> ModelStatus:
        return ModelStatus(
            name=model.name,
            ready=model.served,
            workers=len(model.slots),
            queued=model.queue.requests,
            outcomes=dict(stats.outcomes),
            batches=sum(stats.batch_rows.counts),
            batch_rows=int(stats.batch_rows.total),
            largest_batch=stats.largest_batch,
            preferred_batch=max((slot.credit.batch for slot in model.slots), default=None),
            info=model.info,
            duration_s=stats.duration.total,
        )
