"""The models that a broker has heard of, each with its queue and the workers that serve it.

A `ModelState` is one name's record. Configurations, offers and the time move it through these phases:

1. It is known once the configuration names it or a worker offers it.
2. It is served while at least one offer is in `replicas`. `workers/offers.py` decides which those are.
3. Without a worker it is loading if `serve` is starting one, and its requests then wait. Otherwise those
   with no deadline fail after `unavailable_after_s`.
4. It is removed once it is neither configured nor offered: at once if the configuration dropped it, and a
   little later if its last worker left cleanly. A worker's crash never removes it.
"""

import math
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from inferlane_broker.counters import UNKNOWN, ModelStats
from inferlane_broker.scheduling.lingering import Lingering
from inferlane_broker.scheduling.queue import ModelQueue
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.worker_state import Replica, rows_in
from inferlane_schemas.errors import UNKNOWN_MODEL, choices, quoted
from inferlane_schemas.pipelines.wiring import ports_of, sites_of
from inferlane_schemas.wire.common import PYTHON, Failure
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.sizes import ITEM_BYTES
from inferlane_schemas.wire.status import ModelStatus

# After a start, workers that served an earlier broker need this long to find the new one.
STARTUP_GRACE_S = 2.0
_MAX_RESULT_BYTES = 1 << 40
# This many removed models keep their counts, in case they come back.
_REMOVED_KEPT = 32


class InService(NamedTuple):
    """The version of a model or function that `serve` has chosen."""

    generation: int
    info: ModelInfo


class Runner(Protocol):
    """A pipeline, as scheduling sees it: it takes requests from a model's queue in the place of workers."""

    @property
    def ready(self) -> bool: ...

    @property
    def targets(self) -> Iterable["ModelState"]: ...

    def capacity(self) -> int: ...

    def interval_s(self) -> float: ...

    @property
    def step_s(self) -> float:
        """The time for one step at its slowest node with state."""

    @property
    def stream_limit(self) -> float:
        """How many requests with deadlines one stream needs to keep that node busy."""

    @property
    def keyed(self) -> list["ModelState"]:
        """The models and functions that the pipeline scatters by key."""

    def held_back(self) -> list[Task]:
        """The requests that wait outside the queue, because the worker for their key is busy."""

    def chained_nodes(self) -> tuple[tuple[str, ...], ...]: ...

    def start_requests(self, now: float) -> None: ...


@dataclass(eq=False, slots=True)
class ModelState:
    name: str
    unserved_since: float
    queue: ModelQueue = field(default_factory=ModelQueue)
    lingering: Lingering = field(default_factory=Lingering)
    suspects: deque[Task] = field(default_factory=deque)
    # Every worker's offer, oldest first; and those of them that get requests.
    offers: list[Replica] = field(default_factory=list)
    replicas: list[Replica] = field(default_factory=list)
    info: ModelInfo | None = None
    ports: Hashable = None
    # When to remove the model, if it is neither configured nor offered by then.
    remove_at: float = math.inf
    overloaded_until: float = -math.inf
    # Every device that has served the model, so that a device's count of workers stays visible at 0.
    devices: set[str] = field(default_factory=set)
    pipeline: Runner | None = None
    # The expected result bytes for each row, for a stream that has had no result yet.
    row_bytes: float = 0.0
    # For a chain: its first model, under whose name its waiting requests are counted and reported.
    first: str = ""

    @property
    def served(self) -> bool:
        return self.pipeline.ready if self.pipeline else bool(self.replicas)

    def stop_serving(self, now: float) -> None:
        self.replicas, self.unserved_since = [], now

    def describe(self, info: ModelInfo) -> None:
        """Set the model's ports. Until a result is seen, its size is estimated with each free axis at 1."""
        if (ports := ports_of(info)) != self.ports:
            self.row_bytes = 0.0
        self.info, self.ports = info, ports
        self.row_bytes = self.row_bytes or sum(
            math.prod(size for size in port.shape or () if isinstance(size, int) and size > 0)
            * ITEM_BYTES.get(port.dtype, 0)
            for port in info.outputs
        )

    def interval_s(self) -> float:
        """The time that each row takes when all the model's workers are busy, or 0 if unknown."""
        if self.pipeline:
            return self.pipeline.interval_s()
        costs = [replica.row_s for replica in self.replicas if not replica.stalled]
        known = [cost for cost in costs if cost]
        return len(known) / len(costs) / sum(1 / cost for cost in known) if known else 0.0

    def result_bytes(self, task: Task, rows: int = 0) -> int:
        """The expected size of each of the task's results; at least 1. `rows` are one request's."""
        row_bytes = task.flow.row_bytes
        if row_bytes is None:
            row_bytes = self.row_bytes
        return min(_MAX_RESULT_BYTES, int(row_bytes * (rows or rows_in(self.info, task.tensors))) + 1)

    def note_results(self, tasks: list[Task], row_bytes: float) -> None:
        """Learn from one job's result bytes for each row. An estimate rises at once, and falls slowly."""
        for task in tasks:
            if (flow := task.flow).row_bytes != row_bytes:
                flow.row_bytes = max(row_bytes, (flow.row_bytes or 0.0) * 0.875)
        if not tasks[0].reduction:
            self.row_bytes = flow.row_bytes or 0.0

    def waiting(self) -> Iterator[Task]:
        """The tasks that wait for a worker. It walks copies, so the broker may go on between two of them."""
        if self.queue.flows:
            yield from self.queue.tasks()
        if self.pipeline:
            yield from self.pipeline.held_back()
        if self.suspects:
            yield from (task for task in self.suspects.copy() if task.state is State.SUSPECT)
        for replica in self.replicas:
            if replica.pinned:
                yield from (task for task in replica.pinned.copy() if task.state is State.PINNED)


class Catalog:
    """Each known name has an entry. An unknown name has one only while requests wait for it."""

    def __init__(self, now: float, settled: bool) -> None:
        """Unless `settled` is true, no name is refused until workers have had time to connect."""
        self.entries: dict[str, ModelState] = {}
        self.known: set[str] = set()
        self.configured: frozenset[str] = frozenset()
        # Pipelines' functions and chains: served like models, but not for clients to call.
        self.functions: set[str] = set()
        # These have entries too, but are never `known`.
        self.chains: dict[str, ModelState] = {}
        # For each configured function, the contract that an offer must have.
        self.contracts: Mapping[str, str] = {}
        self.pipelines: list[ModelState] = []
        # The sites of each model and pipeline that has state, and whether streams have yet to hear of those.
        self.state_sites: dict[str, tuple[str, ...]] = {}
        self.sites_changed = False
        self._expected: Collection[str] = ()
        # For each model and function of `serve`, the generations that get requests. The last is current.
        self._generations: dict[str, tuple[int, ...]] = {}
        self.removed: dict[str, None] = {}
        self.stats: dict[str, ModelStats] = {}
        # The outcomes of removed models that `stats` no longer has.
        self.forgotten_outcomes = 0
        self._settled_at = now if settled else now + STARTUP_GRACE_S

    def configure(self, names: Iterable[str], contracts: Mapping[str, str], now: float) -> None:
        """`names` are the models and pipelines, and `contracts` has the functions."""
        before, self.configured = self.configured, frozenset((*names, *contracts))
        for name in sorted(self.configured):
            model = self.learn(name, now)
            model.remove_at = math.inf
            if self.contracts.get(name) != contracts.get(name) and name in before:
                model.info = model.ports = None
        for name in before - self.configured:
            self.entries[name].remove_at = -math.inf
        self.contracts = contracts
        self.functions = (self.functions - self.configured) | contracts.keys()

    def changed_by(self, versions: Mapping[str, InService]) -> set[str]:
        return {
            name
            for name, each in versions.items()
            if name in self._generations and each.generation not in self._generations[name][-1:]
        }

    def put_in_service(self, versions: Mapping[str, InService], at_once: Collection[str]) -> None:
        """Of `serve`'s own workers, only those with these versions get requests.

        A model's last version serves on until its workers have switched, unless it is among `at_once` or had
        other ports.
        """
        changed, earlier, self._generations = self.changed_by(versions), self._generations, {}
        for name, (generation, info) in versions.items():
            accepted = earlier.get(name, (generation,))
            if name in changed:
                model = self.entries.get(name)
                may_overlap = model and model.ports == ports_of(info) and name not in at_once
                accepted = (accepted[-1], generation) if may_overlap else (generation,)
                if model:
                    model.describe(info)
            self._generations[name] = accepted

    def review_sites(self) -> None:
        """Call this after any model's ports have changed."""
        sites = {
            name: sites_of(info)
            for name, model in self.entries.items()
            if (info := model.info) and info.stateful
        }
        if sites != self.state_sites:
            self.state_sites, self.sites_changed = sites, True

    def take_sites(self) -> Mapping[str, tuple[str, ...]]:
        self.sites_changed = False
        return self.state_sites

    def is_in_service(self, name: str, generation: int | None) -> bool:
        """True for all versions until `serve` has chosen some, and for workers that are not its own."""
        return generation is None or not self._generations or generation in self._generations.get(name, ())

    def entry(self, name: str, now: float) -> ModelState:
        return self.entries.get(name) or self.entries.setdefault(name, ModelState(name, now))

    def learn(self, name: str, now: float) -> ModelState:
        model = self.entry(name, now)
        self.stats.setdefault(name, ModelStats())
        self.known.add(name)
        self.removed.pop(name, None)
        return model

    def on_offer(self, replica: Replica, device: str, now: float) -> ModelState:
        model = self.learn(replica.info.name, now)
        model.offers.append(replica)
        model.remove_at = math.inf
        model.devices.add(device)
        if replica.info.provider == PYTHON and model.name not in self.configured:
            self.functions.add(model.name)
        return model

    def on_withdrawal(self, replica: Replica, remove_at: float) -> ModelState:
        model = self.entries[replica.info.name]
        model.offers.remove(replica)
        if model.remove_at > -math.inf:
            model.remove_at = remove_at
        return model

    def set_pipeline(self, name: str, runner: Runner | None) -> ModelState:
        model = self.entries[name]
        if (runner is None) != (model.pipeline is None):
            model.info = model.ports = None
        model.pipeline = runner
        self.pipelines = [each for each in self.entries.values() if each.pipeline]
        return model

    def add_chain(self, name: str, first: str, now: float) -> None:
        if name not in self.chains:
            self.chains[name] = self.entries[name] = ModelState(name, now, first=first)
            self.functions.add(name)

    def remove_chain(self, name: str) -> None:
        del self.chains[name], self.entries[name]
        self.functions.remove(name)

    def chain_in_use(self, name: str) -> ModelState | None:
        """The chain, if any worker runs it."""
        return chain if (chain := self.chains.get(name)) and chain.replicas else None

    def with_chains(self, model: ModelState) -> list[ModelState]:
        """The model and the chains that begin with it, whose waiting requests count as its own."""
        return [model, *(each for each in self.chains.values() if each.first == model.name)]

    def remove_due(self, held: Collection[str], now: float) -> list[str]:
        """Remove the models whose time has come, unless a worker still has requests for them."""
        due = [
            name
            for name, model in self.entries.items()
            if model.remove_at <= now and name in self.known and not (name in self.configured or name in held)
        ]
        for name in due:
            self.known.remove(name)
            self.removed[name] = None
        return due

    def stats_for(self, name: str) -> ModelStats:
        return self.stats.get(name) or self.stats.get(UNKNOWN) or self.stats.setdefault(UNKNOWN, ModelStats())

    def refusal(self, name: str, now: float) -> Failure | None:
        """Why requests for this name should not wait for a worker, if they should not."""
        if name in self.removed:
            return Failure(UNKNOWN_MODEL, f"model {quoted(name)} has been removed from the service")
        if name not in self.functions and (name in self.known or not self.known or now < self._settled_at):
            return None
        return Failure(
            UNKNOWN_MODEL,
            f"no model is called {quoted(name)}; {choices(name[:256], self.known - self.functions)}",
        )

    def expect(self, names: Collection[str]) -> None:
        """`serve` is starting workers for these models and functions."""
        self._expected = names

    def is_loading(self, model: ModelState) -> bool:
        """Whether the model lacks only workers that `serve` is starting."""
        if not model.pipeline:
            return not model.replicas and model.name in self._expected
        lacking = [target for target in model.pipeline.targets if not target.served]
        return bool(lacking) and all(map(self.is_loading, lacking))

    def unserved_for(self, seconds: float, now: float) -> list[ModelState]:
        """The models that have had no worker for `seconds`. It must be called regularly."""
        unserved = []
        for model in self.entries.values():
            if model.served or self.is_loading(model):
                model.unserved_since = now
            elif now - model.unserved_since >= seconds:
                unserved.append(model)
        return unserved

    def unknown(self) -> set[str]:
        return self.entries.keys() - self.known - self.chains.keys()

    def forget_unknown(self) -> None:
        for name in self.unknown():
            if not self.entries[name].queue.requests:
                del self.entries[name]
                self.functions.discard(name)
        while len(self.removed) > _REMOVED_KEPT:
            del self.removed[name := next(iter(self.removed))]
            self.forgotten_outcomes += self.stats.pop(name).outcomes.total()

    def is_ready(self) -> bool:
        """Whether all that is configured is served; with no configuration, whether anything is."""
        if self.configured:
            return all(self.entries[name].served for name in self.configured)
        return any(model.served for model in self.entries.values())

    def status(self) -> list[ModelStatus]:
        return [self._status(name) for name in sorted(self.known - self.functions)]

    def _status(self, name: str) -> ModelStatus:
        model, stats = self.entries[name], self.stats[name]
        accuracy = tuple({each: None for replica in model.replicas for each in replica.info.accuracy})
        return ModelStatus(
            name=model.name,
            ready=model.served,
            workers=len(model.replicas),
            queued=sum(each.queue.requests for each in self.with_chains(model)),
            outcomes=dict(stats.outcomes),
            batches=sum(stats.batch_rows.counts),
            batch_rows=int(stats.batch_rows.total),
            largest_batch=stats.largest_batch,
            preferred_batch=max((replica.credit.batch for replica in model.replicas), default=None),
            info=model.info and replace(model.info, accuracy=accuracy),
            duration_s=stats.duration.total,
            loading=self.is_loading(model),
            chains=model.pipeline.chained_nodes() if model.pipeline else (),
        )
