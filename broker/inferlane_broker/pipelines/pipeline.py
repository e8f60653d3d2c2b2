"""A pipeline in service: it takes requests from its queue as a worker would, and starts their traversals."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from itertools import repeat

from inferlane_broker.capacity.admission import Admission
from inferlane_broker.counters import ModelStats
from inferlane_broker.pipelines.concurrency import ConcurrencyLimit
from inferlane_broker.pipelines.key_limit import KeyLimit
from inferlane_broker.pipelines.tensors import Ports, Tensor
from inferlane_broker.pipelines.time_slices import TimeSlices
from inferlane_broker.pipelines.traversal import PipelineContext, Traversal
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import Reader, State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_schemas.errors import INVALID_INPUT, NOT_ALIGNED, InferenceError, choices, quoted
from inferlane_schemas.pipelines.graph import Graph, Node
from inferlane_schemas.pipelines.wiring import Wiring, wire
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.model_info import ModelInfo

# No more requests are started while this many run.
MAX_RUNNING = 1024


def input_name(graph: Graph, name: str) -> str:
    """The pipeline's input that a tensor of this name is for. Raises InferenceError."""
    inputs = graph.config.inputs
    if name in inputs or (not name and len(inputs) == 1):
        return name or inputs[0]
    what = f"has no input {quoted(name)}" if name else f"has {len(inputs)} inputs, got an array with no name"
    raise InferenceError(INVALID_INPUT, f"pipeline {quoted(graph.name)} {what}; {choices(name, inputs)}")


def _traversals_of(task: Task) -> Iterator[Traversal]:
    """The traversal that a node's task belongs to, and the traversals that enclose that one."""
    while isinstance(task.owner, Traversal):
        yield task.owner
        task = task.owner.request


class Pipeline:
    def __init__(
        self, graph: Graph, tracker: Tracker, admission: Admission, slices: TimeSlices, max_bytes: int
    ) -> None:
        self.graph = graph
        self._tracker = tracker
        self.stats = {name: ModelStats() for name in graph.nodes}
        catalog = tracker.catalog
        self._model = catalog.set_pipeline(graph.name, self)
        self._queued = catalog.stats[graph.name].queued
        self._targets = {node.target: catalog.entries[node.target] for node in graph.nodes.values()}
        self.targets = list(self._targets.values())
        self._called = [catalog.entries[name] for node in graph.nodes.values() for name in node.config.calls]
        self._concurrency = ConcurrencyLimit(graph, self._target_of)
        self._key_limit = KeyLimit(tracker)
        own = (graph, self._model, self._targets, self.stats, self._concurrency)
        self._context = PipelineContext(*own, tracker, admission, slices, max_bytes, self._on_stop)
        # The targets' ports when the graph was last wired.
        self._wired_to: list[Hashable] = []
        self.wiring: Wiring | None = None
        self.traversals: dict[Traversal, tuple[Reader, ...]] = {}
        self._by_readers: Counter[tuple[Reader, ...]] = Counter()

    @property
    def ready(self) -> bool:
        return self.wiring is not None and all(model.served for model in self.targets)

    def try_wiring(self, instead: Mapping[str, ModelInfo]) -> Wiring | None:
        """None while some target's ports are not known. Raises SetupError."""
        infos = {name: info for name, each in self._targets.items() if (info := instead.get(name, each.info))}
        # The models that its functions call count in its version.
        called = {model.name: model.info for model in self._called if model.info}
        return wire(self.graph, called | infos) if len(infos) == len(self._targets) else None

    def rewire(self, now: float) -> None:
        """Wire the graph to its targets' present ports. After a SetupError the pipeline starts nothing."""
        if (ports := [model.ports for model in self.targets]) != self._wired_to:
            self._wired_to = ports
            self.restart_requests(now)
        keyed = [
            self._targets[node.target] for node in self.graph.nodes.values() if node.config.scatter == "key"
        ]
        keyed += (model for target in self.targets if target.pipeline for model in target.pipeline.keyed)
        # Keys move when workers come or go, so the requests that are held back are queued again.
        self._key_limit.reset(keyed)
        self.wiring = None
        self.wiring = self.try_wiring({})
        if self.wiring:
            self._model.describe(self.wiring.info)
            self._tracker.mark_dirty(self._model)

    def restart_requests(self, now: float) -> None:
        """Put the running requests back in the queue. None may be answered partly by an earlier graph."""
        self._key_limit.release_all()
        for traversal in list(self.traversals):
            traversal.stop(now)
            self._tracker.submit(traversal.request)

    @property
    def keyed(self) -> list[ModelState]:
        return self._key_limit.keyed

    @property
    def waiting_for_turn(self) -> int:
        return self._context.waiting_for_turn

    def _target_of(self, node: Node) -> ModelState:
        """The chain that begins with this node, if it is in use, or else the node's own target."""
        chain = self.wiring and self.wiring.chains.get(node.name)
        return (chain and self._tracker.catalog.chain_in_use(chain.name)) or self._targets[node.target]

    def chained_nodes(self) -> tuple[tuple[str, ...], ...]:
        chains = self.wiring.chains.items() if self.wiring else ()
        return tuple(chain.nodes for first, chain in chains if self._target_of(self.graph.nodes[first]).first)

    def chain_names(self) -> set[str]:
        """The chains of its wiring, and of any earlier wiring that a request still runs by."""
        wirings = (self.wiring, *(each.wiring for each in self.traversals))
        return {chain.name for wiring in wirings if wiring for chain in wiring.chains.values()}

    def held_back(self) -> list[Task]:
        return self._key_limit.requests()

    def interval_s(self) -> float:
        return self._concurrency.interval_s()

    @property
    def step_s(self) -> float:
        return self._concurrency.step_s

    @property
    def stream_limit(self) -> float:
        return self._concurrency.stream_limit

    def capacity(self) -> int:
        """Enough requests at once to give every node's workers their fill; the rest wait in the queue."""
        total = 0
        for model in {self._target_of(node): None for node in self.graph.nodes.values()}:
            # A worker that takes one request at a time should have the next waiting for it.
            rows = (max(2, replica.credit.rows) for replica in model.replicas)
            total += model.pipeline.capacity() if model.pipeline else sum(rows)
        return min(MAX_RUNNING, total or 1)

    def _blocked(self) -> int:
        """How many traversals wait for a slow reader, a turn or a key's worker. The limits ignore those."""
        count = self.waiting_for_turn
        if parked := self._tracker.backpressure.parked:
            count += sum(n for readers, n in self._by_readers.items() if any(r in parked for r in readers))
        if self.keyed:
            nested = (task for each in self.targets if each.pipeline for task in each.pipeline.held_back())
            owners = {
                each for task in (*self._key_limit.pinned_tasks(), *nested) for each in _traversals_of(task)
            }
            count += len(owners & self.traversals.keys())
        return min(count, len(self.traversals))

    def _is_full_for(self, request: Task, capacity: int, blocked: int) -> bool:
        if len(self.traversals) - blocked >= capacity:
            return True
        if request.deadline == math.inf:
            return False
        # With a tight deadline, a stream's requests may never be waiting when a place comes free.
        concurrency = self._concurrency
        extra = concurrency.has_spare_room and self._model.queue.is_owed(request.flow)
        return concurrency.running - blocked >= concurrency.limit + extra

    def _next_request(self) -> tuple[Task, int] | None:
        """The request whose turn it is, and how many wait behind it."""
        queue = self._model.queue
        if self.keyed and (waited := self._key_limit.next_request()):
            return waited
        while head := queue.head():
            if not self._key_limit.holds(head):
                # A stream that has been losing requests does not give way to fresher ones.
                return head, 0 if queue.is_owed(head.flow) else queue.requests - 1 + head.followers
        return None

    def is_idling(self) -> bool:
        """Whether requests wait although there is room for them. Only checks call this."""
        head, capacity, blocked = self._model.queue.head(), self.capacity(), self._blocked()
        waiting = [*self._key_limit.free_to_go(), *filter(None, [head])]
        return (
            self.ready
            and bool(waiting)
            and not any(self._is_full_for(each, capacity, blocked) for each in waiting)
        )

    def start_requests(self, now: float) -> None:
        model, tracker = self._model, self._tracker
        if not ((model.queue.requests or self.keyed) and self.wiring and self.ready):
            return
        capacity, blocked = self.capacity(), self._blocked()
        while (turn := self._next_request()) and not self._is_full_for(turn[0], capacity, blocked):
            head, waiting_behind = turn
            if self._concurrency.is_stale(head, waiting_behind, now):
                tracker.give_up(tracker.split(head, 1), now)
                continue
            if not (request := tracker.take_next(model, head, 1, model.result_bytes(head))):
                continue
            self._queued.observe(now - request.arrived)
            try:
                inputs, absent = self._inputs(request)
            except InferenceError as error:
                tracker.fail(request, Failure(error.code, error.message), now, self.wiring.info.version)
                continue
            traversal = Traversal(self._context, self.wiring, request)
            readers = self.traversals[traversal] = tuple(each for each, _ in request.owner.readers(request))
            self._by_readers[readers] += 1
            tracker.move(request, State.EXECUTING, traversal.stop, served_rows=1)
            traversal.start(inputs, absent, now)

    def _inputs(self, task: Task) -> tuple[Ports, Failure | None]:
        name, wanted = quoted(self.graph.name), self.graph.config.inputs
        tensors = map(Tensor, task.tensors, task.parts, task.places or repeat(None))
        inputs = {input_name(self.graph, tensor.spec.name): [tensor.plain()] for tensor in tensors}
        if isinstance(task.reduction, Detect):
            advice = "set detect = true on its model's node instead"
            raise InferenceError(INVALID_INPUT, f"pipeline {name} does not take detect; {advice}")
        if task.reduction:
            raise InferenceError(INVALID_INPUT, f"pipeline {name} does not take top; rank in a function node")
        if not (missing := ", ".join(quoted(port) for port in wanted if port not in inputs)):
            return inputs, None
        if self.graph.config.join:
            return inputs, Failure(NOT_ALIGNED, f"pipeline {name}: {missing} did not come in time")
        raise InferenceError(
            INVALID_INPUT, f"pipeline {name} is missing input {missing}; send every input by name"
        )

    def _on_stop(self, traversal: Traversal) -> None:
        readers = self.traversals.pop(traversal)
        self._by_readers[readers] -= 1
        if not self._by_readers[readers]:
            del self._by_readers[readers]

    def validate(self) -> int:
        """Returns the bytes that its traversals hold."""
        assert len(self.traversals) == self._by_readers.total()
        assert self.waiting_for_turn == sum(each.waits_for_turn for each in self.traversals)
        assert self._concurrency.running == sum(each.request.deadline < math.inf for each in self.traversals)
        return sum(traversal.validate() for traversal in self.traversals)
