"""A pipeline in service: it takes requests from its queue as a worker would, and starts their executions."""

from __future__ import annotations

from inferlane_broker.dispatch import Dispatcher
from inferlane_broker.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.pipelines.execution import Execution, Part, Ports
from inferlane_broker.stats import ModelStats
from inferlane_broker.task import State, Task
from inferlane_schemas.errors import INVALID_INPUT, NOT_ALIGNED, InferenceError, choices, quoted
from inferlane_schemas.graph import Graph, Node, Scope
from inferlane_schemas.messages import Failure
from inferlane_schemas.wiring import Wiring, wire

# No more requests are started while this many run, or while their nodes' outputs take this much.
MAX_RUNNING = 1024
MAX_BYTES = 256 << 20


def input_name(graph: Graph, name: str) -> str:
    """The pipeline's input that a tensor of this name is for. Raises InferenceError."""
    inputs = graph.config.inputs
    if name in inputs or (not name and len(inputs) == 1):
        return name or inputs[0]
    what = f"has no input {quoted(name)}" if name else f"has {len(inputs)} inputs, got an array with no name"
    raise InferenceError(INVALID_INPUT, f"pipeline {quoted(graph.name)} {what}; {choices(name, inputs)}")


class Pipeline:
    def __init__(self, graph: Graph, dispatcher: Dispatcher, now: float) -> None:
        self.graph = graph
        self.dispatcher = dispatcher
        self.stats = {name: ModelStats() for name in graph.nodes}
        self.bytes = 0
        self.by_scope: dict[Scope, list[Node]] = {}
        self.by_output_scope: dict[Scope, list[str]] = {}
        for node in graph.nodes.values():
            self.by_scope.setdefault(node.scope, []).append(node)
            self.by_output_scope.setdefault(node.output_scope, []).append(node.name)
        catalog = dispatcher.catalog
        self._model = catalog.learn(graph.name, now)
        self._model.pipeline = self
        self._queued = catalog.stats[graph.name].queued
        self._targets = {node.target: catalog.learn(node.target, now) for node in graph.nodes.values()}
        catalog.functions.update(node.target for node in graph.nodes.values() if node.config.function)
        self._wiring: Wiring | None = None
        self.running = 0

    @property
    def ready(self) -> bool:
        return self._wiring is not None and all(model.served for model in self._targets.values())

    def rewire(self) -> None:
        """Take in what workers have said of their ports. Raises SetupError, and then keeps the old wiring."""
        infos = {name: model.info for name, model in self._targets.items() if model.info}
        if len(infos) == len(self._targets):
            self._wiring = wire(self.graph, infos)
            self._model.info = self._wiring.info
            self.dispatcher.stir(self._model)

    def capacity(self) -> int:
        """Enough requests at once to give every node's workers their fill; the rest wait in the queue."""
        total = 0
        for model in self._targets.values():
            total += model.pipeline.capacity() if model.pipeline else sum(s.credit.rows for s in model.slots)
        return min(MAX_RUNNING, total or 1)

    def start_requests(self, now: float) -> None:
        queue = self._model.queue
        if not (queue.requests and self._wiring and self.ready):
            return
        capacity = self.capacity()
        while self.running < capacity and self.bytes < MAX_BYTES and (task := queue.head()):
            task = self.dispatcher.split(task, 1) if task.count > 1 else task
            task.state = State.INSIDE
            task.flow.running += 1
            self.running += 1
            queue.remove(task, 1)
            self._queued.observe(now - task.arrived)
            try:
                inputs, absent = self._inputs(task)
            except InferenceError as error:
                self.finished(task)
                self.dispatcher.fail(task, Failure(error.code, error.message), now)
            else:
                Execution(self, self._wiring, task).start(inputs, absent, now)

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
        task.key, task.caught = request.key, failure
        if node.config.scatter == "key":
            task.affinity = flow.stream if request.key is None else repr(request.key)
        if request.shared and any(part.offset is not None for part in parts):
            task.shared = (request.shared[0], [part.offset for part in parts])
        self.dispatcher.submit(task)
        return task

    def finished(self, request: Task) -> None:
        request.withdraw = None
        self.running -= 1
        request.flow.running -= 1
        self._model.queue.review(request.flow)
        self.dispatcher.stir(self._model)
