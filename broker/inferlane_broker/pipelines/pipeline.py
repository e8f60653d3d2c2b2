"""A pipeline in service: it takes requests from its queue as a worker would, and starts their executions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from inferlane_broker.admission import Admission
from inferlane_broker.models import Model
from inferlane_broker.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.pipelines.execution import Execution, Part, Ports
from inferlane_broker.pipelines.pace import Pace
from inferlane_broker.pipelines.slices import Slices
from inferlane_broker.stats import ModelStats
from inferlane_broker.task import Reader, State, Task
from inferlane_broker.tracker import Tracker
from inferlane_broker.workers import rows_in
from inferlane_schemas.errors import INVALID_INPUT, NOT_ALIGNED, InferenceError, choices, quoted
from inferlane_schemas.graph import Graph, Node, Scope
from inferlane_schemas.messages import Failure
from inferlane_schemas.model_info import ModelInfo
from inferlane_schemas.wiring import Wiring, wire

# No more requests are started while this many run.
MAX_RUNNING = 1024


def input_name(graph: Graph, name: str) -> str:
    """The pipeline's input that a tensor of this name is for. Raises InferenceError."""
    inputs = graph.config.inputs
    if name in inputs or (not name and len(inputs) == 1):
        return name or inputs[0]
    what = f"has no input {quoted(name)}" if name else f"has {len(inputs)} inputs, got an array with no name"
    raise InferenceError(INVALID_INPUT, f"pipeline {quoted(graph.name)} {what}; {choices(name, inputs)}")


class Pipeline:
    def __init__(
        self, graph: Graph, tracker: Tracker, admission: Admission, slices: Slices, max_bytes: int
    ) -> None:
        """`max_bytes` is for the outputs of all of one request's nodes."""
        self.graph = graph
        self.tracker = tracker
        self.admission = admission
        self.slices = slices
        self.max_bytes = max_bytes
        self.stats = {name: ModelStats() for name in graph.nodes}
        self.by_scope: dict[Scope, list[Node]] = {}
        self.by_output_scope: dict[Scope, list[str]] = {}
        for node in graph.nodes.values():
            self.by_scope.setdefault(node.scope, []).append(node)
            self.by_output_scope.setdefault(node.output_scope, []).append(node.name)
        catalog = tracker.catalog
        self._model = catalog.set_pipeline(graph.name, self)
        self._queued = catalog.stats[graph.name].queued
        self._targets = {node.target: catalog.entries[node.target] for node in graph.nodes.values()}
        self.pace = Pace(graph, self._targets)
        # The ports of its targets when it was last wired.
        self._wired_to: list[object] = []
        self._wiring: Wiring | None = None
        self.executions: dict[Execution, tuple[Reader, ...]] = {}
        self._by_readers: Counter[tuple[Reader, ...]] = Counter()

    @property
    def ready(self) -> bool:
        return self._wiring is not None and all(model.served for model in self._targets.values())

    @property
    def targets(self) -> Collection[Model]:
        return self._targets.values()

    @property
    def is_wired(self) -> bool:
        return self._wiring is not None

    def try_wiring(self, instead: Mapping[str, ModelInfo]) -> Wiring | None:
        """None while some target's ports are not known. Raises SetupError."""
        infos = {name: info for name, each in self._targets.items() if (info := instead.get(name, each.info))}
        return wire(self.graph, infos) if len(infos) == len(self._targets) else None

    def rewire(self, now: float) -> None:
        """Take in its targets' present ports. Raises SetupError, and then runs nothing."""
        if (ports := [model.ports for model in self.targets]) != self._wired_to:
            self._wired_to = [*ports]
            self.restart_requests(now)
        self._wiring = None
        self._wiring = self.try_wiring({})
        if self._wiring:
            self._model.describe(self._wiring.info)
            self.tracker.stir(self._model)

    def restart_requests(self, now: float) -> None:
        """Put the running requests back in the queue. None may be answered partly by an earlier graph."""
        for execution in list(self.executions):
            execution.stop(now)
            self.tracker.submit(execution.request)

    def interval_s(self) -> float:
        return self.pace.interval_s()

    def capacity(self) -> int:
        """Enough requests at once to give every node's workers their fill; the rest wait in the queue."""
        total = 0
        for model in self._targets.values():
            # A worker that takes one request at a time should have the next waiting for it.
            rows = (max(2, slot.credit.rows) for slot in model.slots)
            total += model.pipeline.capacity() if model.pipeline else sum(rows)
        return min(MAX_RUNNING, total or 1)

    def advancing(self) -> int:
        """The executions that can use workers. Those that wait for a slow reader must keep out no others."""
        count = len(self.executions)
        if parked := self.tracker.backpressure.parked:
            count -= sum(n for readers, n in self._by_readers.items() if any(r in parked for r in readers))
        return count

    def holds_back(self, request: Task) -> bool:
        """Whether as many requests with deadlines are advancing as its slowest node has use for."""
        if request.deadline == math.inf:
            return False
        # With a tight deadline, a stream's requests may never be waiting at the moment when a place comes
        # free.
        limit = self.pace.limit + (self.pace.has_spare_place and self._model.queue.is_owed(request.flow))
        return self.pace.running - (len(self.executions) - self.advancing()) >= limit

    def start_requests(self, now: float) -> None:
        model, tracker = self._model, self.tracker
        if not (model.queue.requests and self._wiring and self.ready):
            return
        capacity = self.capacity()
        while self.advancing() < capacity and (head := model.queue.head()):
            if self.holds_back(head):
                return
            # A stream that has been losing requests does not give way to fresher ones.
            rivals = 0 if model.queue.is_owed(head.flow) else model.queue.requests - 1
            if self.pace.is_stale(head, rivals, now):
                tracker.give_up(tracker.split(head, 1), now)
                continue
            if not (request := tracker.take_next(model, head, 1, model.result_bytes(head))):
                continue
            self._queued.observe(now - request.arrived)
            try:
                inputs, absent = self._inputs(request)
            except InferenceError as error:
                tracker.fail(request, Failure(error.code, error.message), now)
                continue
            execution = Execution(self, self._wiring, request)
            readers = self.executions[execution] = tuple(each for each, _ in request.owner.readers(request))
            self._by_readers[readers] += 1
            tracker.move(request, State.EXECUTING, execution.stop, served_rows=1)
            request.started = now
            self.pace.running += request.deadline < math.inf
            execution.start(inputs, absent, now)

    def _inputs(self, task: Task) -> tuple[Ports, Failure | None]:
        name, wanted = quoted(self.graph.name), self.graph.config.inputs
        offsets = task.shared[1] if task.shared else [None] * len(task.frames)
        parts = map(Part, task.tensors, task.frames, offsets)
        inputs = {(port := input_name(self.graph, part.spec.name)): [part.named(port, "")] for part in parts}
        if task.top:
            raise InferenceError(INVALID_INPUT, f"pipeline {name} does not take top; rank in a function node")
        if not (missing := ", ".join(quoted(port) for port in wanted if port not in inputs)):
            return inputs, None
        if self.graph.config.join:
            return inputs, Failure(NOT_ALIGNED, f"pipeline {name}: {missing} did not come in time")
        raise InferenceError(
            INVALID_INPUT, f"pipeline {name} is missing input {missing}; send every input by name"
        )

    def submit(
        self,
        owner: Execution,
        request: Task,
        node: Node,
        parts: list[Part],
        failure: Failure | None,
        now: float,
    ) -> Task:
        frames = [part.frame for part in parts]
        flow, size = request.flow.toward(node.target), sum(map(len, frames)) + RUN_OVERHEAD_BYTES
        tensors = tuple(part.spec for part in parts)
        task = Task(owner, flow, 0, 1, tensors, frames, None, size, request.priority, now, request.deadline)
        task.key, task.caught, task.root = request.key, failure, request.root or request
        if request.deadline < math.inf:
            task.tail_s, task.on_hopeless = request.tail_s + self.pace.tails[node.name], owner.give_up
            owner.rows[node.name] += rows_in(self._targets[node.target].info, tensors)
        if node.config.scatter == "key":
            task.affinity = flow.stream if request.key is None else repr(request.key)
        if request.shared and any(part.offset is not None for part in parts):
            task.share(request.shared[0], [part.offset for part in parts])
        self.tracker.submit(task)
        return task

    def finished(self, execution: Execution, answered: bool, now: float) -> None:
        if execution.request.deadline < math.inf:
            self.pace.note_end(execution.request, execution.rows if answered else None, now)
        readers = self.executions.pop(execution)
        self._by_readers[readers] -= 1
        if not self._by_readers[readers]:
            del self._by_readers[readers]

    def note_result(self, request: Task, size: int) -> None:
        self._model.note_result(request, size)

    def validate(self) -> int:
        """Returns the bytes that its executions hold."""
        assert len(self.executions) == self._by_readers.total()
        assert self.pace.running == sum(each.request.deadline < math.inf for each in self.executions)
        return sum(execution.validate() for execution in self.executions)
