"""The models that a broker has heard of, each with its queue and the workers that serve it."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from inferlane_broker.queue import ModelQueue
from inferlane_broker.stats import UNKNOWN, ModelStats
from inferlane_broker.task import Task
from inferlane_broker.workers import Slot
from inferlane_schemas.errors import UNKNOWN_MODEL, choices, quoted
from inferlane_schemas.messages import Failure, ModelInfo
from inferlane_schemas.status import ModelStatus

# After a start, workers that served an earlier broker need this long to find the new one.
STARTUP_GRACE_S = 2.0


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

    @property
    def served(self) -> bool:
        return self.pipeline.ready if self.pipeline else bool(self.slots)


class Catalog:
    """A model is known once configured or offered. Others have an entry only while requests wait."""

    def __init__(self, configured: Iterable[str], now: float) -> None:
        self.entries = {name: Model(name, now) for name in configured}
        self.known = set(self.entries)
        # Pipelines' functions: served like models, but not for clients to call.
        self.functions: set[str] = set()
        self.stats = {name: ModelStats() for name in self.entries}
        self._settled_at = now if self.known else now + STARTUP_GRACE_S

    def entry(self, name: str, now: float) -> Model:
        return self.entries.get(name) or self.entries.setdefault(name, Model(name, now))

    def learn(self, name: str, now: float) -> Model:
        model = self.entry(name, now)
        self.stats.setdefault(name, ModelStats())
        self.known.add(name)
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
