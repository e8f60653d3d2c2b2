"""One request's way through a pipeline. Payloads are passed on as they are, never decoded.

Each node has an instance, or one for each member if it lies after a fan-out. A path holds an instance's
member indexes. An instance is waiting until its inputs' results are recorded under their node and path. One
that gathers a fan-out waits for all members, under their parent's path. The instance is then ready, and next
running as a task, whose answer is recorded in turn.

The first node of a chain may run as one task with the others, whose instances then never run. If that task
fails, they all run one by one after all, which gives the right node its own error.

The traversal stops when the outputs are ready, when a failure is fatal, or when its request ends or restarts.
Until then it always has a task running or a step to come. Work that grows with the number of members is
written as generators, and advances a step at a time as `TimeSlices` allows.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, repeat

from msgspec.structs import replace

from inferlane_broker.capacity.admission import Admission
from inferlane_broker.capacity.leases import Lease, hold_all
from inferlane_broker.counters import OK, ModelStats
from inferlane_broker.outcomes.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.pipelines.chain_results import SECONDS, by_node
from inferlane_broker.pipelines.concurrency import ConcurrencyLimit
from inferlane_broker.pipelines.frame_sizes import Size, frame_size
from inferlane_broker.pipelines.key_limit import affinity_of
from inferlane_broker.pipelines.tensors import Bundle, Ports, Tensor
from inferlane_broker.pipelines.time_slices import TENSORS_PER_STEP, TimeSlices
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import Readers, State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_state import rows_in
from inferlane_schemas.errors import (
    DEADLINE_EXCEEDED,
    DROPPED,
    INVALID_INPUT,
    MODEL_FAILED,
    STATE_LOST,
    TOO_LARGE,
    quoted,
)
from inferlane_schemas.pipelines.chains import Chain
from inferlane_schemas.pipelines.graph import Graph, Node, Ref, Scope
from inferlane_schemas.pipelines.wiring import Wiring
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import FAILED_MEMBER, LIST, MEMBER, TIMING, TRANSFORM, Failure, TensorSpec
from inferlane_schemas.wire.detection import asked_by
from inferlane_schemas.wire.worker import Answer, Origin

Path = tuple[int, ...]
Key = tuple[str, Path]
# The limit for all of one request's fan-outs together, since nested ones multiply.
MAX_MEMBERS = 1 << 17
# One request has at most this many tasks at once: enough for the workers' credit, and quick to withdraw.
MAX_TASKS = 2048
_PART_OVERHEAD_BYTES = 256
_SECONDS_SPEC = TensorSpec("", "float32", (), None, TIMING)
_UNWANTED = Failure(DROPPED, "the request that it was part of has ended")
_NEVER_CAUGHT = (DEADLINE_EXCEEDED, STATE_LOST)


Result = Ports | Failure
# Work that yields after each step.
Work = Iterator[None]


def _ends_step(index: int) -> bool:
    return index % TENSORS_PER_STEP == TENSORS_PER_STEP - 1


# Stands for the start of a list, or for a member that failed.
_MARKER = Tensor(TensorSpec("", "uint8", (0,)), b"")


def _members_in(ports: Ports) -> int:
    """Each of a fan-out's ports is a list: its marker, then the members."""
    return min(map(len, ports.values()), default=1) - 1


@dataclass(eq=False, slots=True)
class Instance:
    """One node for one member path, with the count of results that it lacks. No node means the outputs."""

    node: Node | None
    path: Path
    inputs: dict[str, Ref]
    missing: int = 0
    # What it was given, while it runs.
    given: Bundle | None = None
    # The chain that it is running as the first node of; or a chain's task that has failed to run it.
    chain: Chain | None = None
    tried: Task | None = None


@dataclass(slots=True)
class Members:
    """One node's results for all members of a fan-out."""

    left: int
    results: list[Result] = field(default_factory=list)


@dataclass(slots=True)
class PipelineContext:
    """What all traversals of one pipeline share."""

    graph: Graph
    model: ModelState
    targets: dict[str, ModelState]
    node_stats: dict[str, ModelStats]
    concurrency: ConcurrencyLimit
    tracker: Tracker
    admission: Admission
    slices: TimeSlices
    # The limit on the outputs of all of one request's nodes.
    max_bytes: int
    on_stop: Callable[[Traversal], None]
    by_scope: dict[Scope, list[Node]] = field(default_factory=dict)
    by_output_scope: dict[Scope, list[str]] = field(default_factory=dict)
    # The traversals that have a step waiting for its stream's earlier requests.
    waiting_for_turn: int = 0
    has_request_nodes: bool = False

    def __post_init__(self) -> None:
        self.has_request_nodes = any(node.config.request for node in self.graph.nodes.values())
        for node in self.graph.nodes.values():
            self.by_scope.setdefault(node.scope, []).append(node)
            self.by_output_scope.setdefault(node.output_scope, []).append(node.name)


class Traversal:
    def __init__(self, context: PipelineContext, wiring: Wiring, request: Task) -> None:
        self._context = context
        self._graph = context.graph
        self.wiring = wiring
        self.request = request
        self._results: dict[Key, Result] = {}
        self._members: dict[Key, Members] = {}
        self._gathered: set[Key] = set()
        self._waiting: dict[Key, list[Instance]] = {}
        self._work: list[Work] = []
        self._ready: deque[Instance] = deque()
        # With a deadline: the rows that this traversal has given each node.
        self._rows: Counter[str] = Counter()
        self._running: dict[Task, Instance] = {}
        # Each node's first start and last end; and what its answers said of time and images.
        self._spans: dict[str, tuple[float, float]] = {}
        self._notes: dict[tuple[str, str], Tensor] = {}
        self._frame_sizes: dict[Key, Size] = {}
        self._absent: Failure | None = None
        self._member_count = self._steps_waiting = 0
        # The nodes' outputs are charged to the streams that wait for the request.
        self._usages = [reader.usage for reader, _ in request.owner.readers(request)]
        self._bytes = 0
        # On the nodes' outputs that lie in their workers' shared memory.
        self._leases: list[Lease] = []
        self._over = False
        self._now = 0.0

    def start(self, inputs: Ports, absent: Failure | None, now: float) -> None:
        """`absent` stands in for the inputs that an incomplete join lacks."""
        self._absent, self.request.started = absent, now
        if self.request.deadline < math.inf:
            self._context.concurrency.note_start()
        self._results["", ()] = inputs
        self._enter((), ())
        self._add(Instance(None, (), self.wiring.outputs))
        self._advance(now)

    def _enter(self, scope: Scope, path: Path) -> None:
        for node in self._context.by_scope.get(scope, ()):
            self._add(Instance(node, path, self.wiring.inputs[node.name]))

    def _key(self, instance: Instance, ref: Ref) -> Key:
        return ref.node, instance.path[: len(self._graph.scope_of(ref))]

    def _add(self, instance: Instance) -> None:
        for key in {self._key(instance, ref) for ref in instance.inputs.values()}:
            if key not in self._results and key not in self._gathered:
                self._waiting.setdefault(key, []).append(instance)
                instance.missing += 1
        if not instance.missing:
            self._ready.append(instance)

    def _announce(self, key: Key) -> None:
        for instance in self._waiting.pop(key, ()):
            instance.missing -= 1
            if not instance.missing:
                self._ready.append(instance)

    def _record(self, name: str, path: Path, result: Result) -> None:
        self._results[name, path] = result
        self._announce((name, path))
        if path and (members := self._members.get((name, path[:-1]))):
            members.results[path[-1]] = result
            members.left -= 1
            if not members.left:
                self._gathered.add((name, path[:-1]))
                self._announce((name, path[:-1]))

    def _resolve(self, node: Node, path: Path, result: Result) -> None:
        if not node.config.fan_out:
            self._record(node.name, path, result)
            return
        within = self._context.by_output_scope[node.output_scope]
        if isinstance(result, Failure):
            for name in within:
                self._results[name, path] = result
                self._announce((name, path))
            return
        count = _members_in(result)
        for name in within:
            self._members[name, path] = Members(count, [{}] * count)
            if not count:
                self._gathered.add((name, path))
                self._announce((name, path))
        self._work.append(self._make_members(node, path, result))

    def _make_members(self, node: Node, path: Path, lists: Ports) -> Work:
        for index in range(_members_in(lists)):
            member = {port: [tensors[index + 1].plain()] for port, tensors in lists.items()}
            self._record(node.name, (*path, index), member)
            self._enter(node.output_scope, (*path, index))
            yield

    def _run(self, instance: Instance) -> Work:
        """Collect the instance's inputs, less those that failed, and act on them."""
        bundle = Bundle()
        failures: list[Failure] = []

        def value(result: Result, ref: Ref) -> list[Tensor] | None:
            if not isinstance(result, Failure) and ref.port in result:
                return result[ref.port]
            message = f"pipeline {quoted(self._graph.name)}: {ref} has no value; only frames have a transform"
            lacking = (not ref.node and self._absent) or Failure(INVALID_INPUT, message)
            failures.append(result if isinstance(result, Failure) else lacking)
            return None

        for name, ref in instance.inputs.items():
            if (key := self._key(instance, ref)) in self._gathered:
                bundle.add(_MARKER, name, LIST)
                for index, result in enumerate(self._members[key].results):
                    found = value(result, ref)
                    bundle.add(found[0] if found else _MARKER, name, MEMBER if found else FAILED_MEMBER)
                    if _ends_step(index):
                        yield
            else:
                for index, tensor in enumerate(value(self._results[key], ref) or ()):
                    bundle.add(tensor, name)
                    if _ends_step(index):
                        yield
        failure, now = failures[0] if failures else None, self._now
        # Frames that were passed on by reference are charged once, but each member's would now be copied.
        if bundle.frame_bytes > self._context.max_bytes:
            self._finish(Bundle(), self._too_large("the frames of a fan-out's members", instance.node), now)
        elif not (node := instance.node):
            self._finish(bundle, failure or self._refusal_of_frames(bundle), now)
        elif failure and not node.config.catch:
            self._fail(node, instance.path, failure, now)
        else:
            instance.given = bundle
            if node.name in self.wiring.chains and not instance.tried:
                instance.chain = self._join_chain(self.wiring.chains[node.name], instance, bundle)
            self._running[self._submit(node, instance, bundle, failure, now)] = instance

    def _join_chain(self, chain: Chain, first: Instance, bundle: Bundle) -> Chain | None:
        """Add what the later nodes take from elsewhere, if the chain can run now."""
        # A request without rows takes its shapes from each model's own samples.
        if not self._context.tracker.catalog.chain_in_use(chain.name) or any(
            0 in s.shape for s in bundle.specs
        ):
            return None
        extras = {}
        for name, ref in chain.extras.items():
            result = self._results.get(self._key(first, ref))
            if not (isinstance(result, dict) and ref.port in result) or result[ref.port][0].spec.image:
                return None
            extras[name] = result[ref.port][0]
        for name, tensor in extras.items():
            bundle.add(tensor, name)
        return chain

    def _followers(self, chain: Chain, path: Path) -> Iterator[tuple[list[Instance], Instance]]:
        """Each later node's instance, and the list in which it waits for the node before it."""
        for before, name in pairwise(chain.nodes):
            waiting = self._waiting[before, path]
            yield waiting, next(each for each in waiting if each.node and each.node.name == name)

    def _refusal_of_frames(self, outputs: Bundle) -> Failure | None:
        """Only another pipeline can take a node's frames, since their bytes mean nothing as an array."""
        for spec in outputs.specs:
            if spec.image and not self.request.root and self.wiring.outputs[spec.name].node:
                advice = "return an array instead, or pass it through a function without frames = true"
                where = f"pipeline {quoted(self._graph.name)} output {quoted(spec.name)}"
                return Failure(MODEL_FAILED, f"{where} is a Frame, which a result cannot hold; {advice}")
        return None

    def _submit(
        self, node: Node, instance: Instance, bundle: Bundle, caught: Failure | None, now: float
    ) -> Task:
        context, request, parts, chain = self._context, self.request, bundle.parts, instance.chain
        flow = request.flow.toward(chain.name if chain else node.target)
        size = sum(map(len, parts)) + RUN_OVERHEAD_BYTES
        tensors = tuple(bundle.specs)
        task = Task(self, flow, 0, 1, tensors, parts, None, size, request.priority, now, request.deadline)
        task.key, task.caught, task.root = request.key, caught, request.root or request
        if request.deaths or task.root.deaths:
            # A death that is reported after a nested pipeline has restarted is counted at the root.
            task.inherit_deaths(request)
            task.inherit_deaths(task.root)
        if instance.tried:
            task.inherit_deaths(instance.tried)
        if request.deadline < math.inf:
            task.tail_s = request.tail_s + context.concurrency.tails[chain.nodes[-1] if chain else node.name]
            task.on_hopeless, task.unread_s = self._give_up, request.unread_s
            self._rows[node.name] += rows_in(context.targets[node.target].info, tensors)
        if node.config.scatter == "key":
            task.affinity = affinity_of(request)
        if any(bundle.places):
            task.share(bundle.places)
        task.reduction = asked_by(node.config.detect) or 0
        if context.has_request_nodes:
            before = (self._frame_sizes.get(self._key(instance, ref)) for ref in instance.inputs.values())
            if pixels := frame_size(node, tensors, before):
                self._frame_sizes[node.name, instance.path] = pixels
            if node.config.request:
                task.origin = replace(self.origin(task), frame_size=pixels)
        if request.turn and (site := self.wiring.sites.get(node.name)):
            task.turn, task.site = request.turn, request.site + site
        if not task.turn or node.config.pipeline:
            context.tracker.submit(task)
        elif not task.turn.order.start(task.turn, task, self._on_wait_over):
            self._count_waiting(1)
        return task

    @property
    def waits_for_turn(self) -> bool:
        return self._steps_waiting > 0

    def _on_wait_over(self, now: float) -> None:
        self._count_waiting(-1)

    def _count_waiting(self, change: int) -> None:
        """Count the steps that wait for their turn, here and in the traversals around this one."""
        was_waiting, self._steps_waiting = self.waits_for_turn, self._steps_waiting + change
        if was_waiting != self.waits_for_turn:
            self._context.waiting_for_turn += change
            self._context.tracker.mark_dirty(self._context.model)
            if isinstance(self.request.owner, Traversal):
                self.request.owner._count_waiting(change)

    def _begin(self, steps: Work) -> None:
        """Do the first step, which for most work is the only one. Further steps wait in `_work`."""
        for _ in steps:
            self._work.append(steps)
            break

    def _advance(self, now: float) -> None:
        self._now, ready, work, slices = now, self._ready, self._work, self._context.slices
        while (ready or work) and len(self._running) < MAX_TASKS and not self._over:
            if (not ready or ready[0].path) and not slices.take_step(self._advance):
                return
            if ready:
                self._begin(self._run(ready.popleft()))
            else:
                # The latest work goes first, so that members finish before more of them are made.
                self._begin(work.pop())

    def _fail(self, node: Node, path: Path, failure: Failure, now: float) -> None:
        if node.fatal or failure.code in _NEVER_CAUGHT:
            self._finish(Bundle(), failure, now)
        else:
            self._resolve(node, path, failure)

    def adopt(self, task: Task) -> None:
        raise AssertionError("a node's task is one request, and is never split")

    def readers(self, task: Task) -> Readers:
        return self.request.owner.readers(self.request)

    def origin(self, task: Task) -> Origin:
        return self.request.owner.origin(self.request)

    def _give_up(self, now: float) -> None:
        """One node cannot be on time, so the others need not run."""
        self.stop(now)
        self._context.tracker.give_up(self.request, now)

    def settle(self, task: Task, answer: Answer, parts: Parts, now: float) -> None:
        instance = self._running.pop(task)
        if self._over or not (node := instance.node):
            return
        if instance.chain and answer.error and answer.error.code != DEADLINE_EXCEEDED:
            for _, follower in self._followers(instance.chain, instance.path):
                follower.tried = task
            instance.chain, instance.tried = None, task
            self._ready.appendleft(instance)
            self._advance(now)
            return
        self._charge(sum(map(len, parts)) + len(parts) * _PART_OVERHEAD_BYTES)
        if self._bytes > self._context.max_bytes:
            self._finish(Bundle(), self._too_large("the outputs of one request's nodes", node), now)
            return
        self._now = now
        self._leases += hold_all(task.result_places)
        tensors: Iterator[Tensor] = map(Tensor, answer.tensors, parts, task.result_places or repeat(None))
        if answer.passed and (given := instance.given):
            tensors = given.passed_on(tensors, answer.passed)
        if instance.chain and not answer.error:
            self._take_chain(instance.chain, instance.path, task, list(tensors))
        else:
            if task.deadline < math.inf and not answer.error:
                self._context.concurrency.note_execution(node.name, now - task.started)
            self._begin(self._take(node, instance.path, tensors, answer.error, task.arrived, now))
        self._advance(now)

    def _take_chain(self, chain: Chain, path: Path, task: Task, tensors: list[Tensor]) -> None:
        for waiting, follower in self._followers(chain, path):
            waiting.remove(follower)
        for name, own, began, ended in by_node(chain, task, tensors, self._now):
            if task.deadline < math.inf:
                self._context.concurrency.note_execution(name, ended - max(began, task.started))
            self._begin(self._take(self._graph.nodes[name], path, iter(own), None, began, ended))

    def _too_large(self, what: str, node: Node | None) -> Failure:
        where = f"node {quoted(node.name)}" if node else "its outputs"
        return Failure(
            TOO_LARGE,
            f"pipeline {quoted(self._graph.name)}: {what} passed {self._context.max_bytes} bytes at {where}; "
            "send less in one request, or raise max_request_mb in the broker's configuration",
        )

    def _take(
        self,
        node: Node,
        path: Path,
        tensors: Iterator[Tensor],
        error: Failure | None,
        began: float,
        ended: float,
    ) -> Work:
        self._spans[node.name] = (min(began, self._spans.get(node.name, (ended,))[0]), ended)
        ports: Ports = {}
        for index, tensor in enumerate(tensors):
            name, role = tensor.spec.name, tensor.spec.role
            if role not in (TIMING, TRANSFORM):
                ports.setdefault(name, []).append(tensor)
            elif not path:
                self._notes[f"{node.name}/{name}", role] = tensor
            if role == TRANSFORM:
                ports.setdefault(TRANSFORM, [tensor.plain()])
            if _ends_step(index):
                yield
        if node.config.fan_out and not error:
            self._member_count += _members_in(ports)
            if self._member_count > MAX_MEMBERS:
                error = Failure(TOO_LARGE, f"one request's fan-outs may have {MAX_MEMBERS} members in all")
        self._context.node_stats[node.name].ended(error.code if error else OK, 1, ended - began)
        if error:
            member = "".join(f" member {index}" for index in path)
            where = f"pipeline {quoted(self._graph.name)} node {quoted(node.name)}{member}"
            self._fail(node, path, Failure(error.code, f"{where}: {error.message}"), self._now)
        else:
            self._resolve(node, path, ports)

    def _charge(self, size: int) -> None:
        self._bytes += size
        for usage in self._usages:
            self._context.admission.charge_results(usage, size)

    def _finish(self, bundle: Bundle, failure: Failure | None, now: float) -> None:
        if failure:
            bundle = Bundle()
        for (name, _), tensor in self._notes.items():
            bundle.add(tensor, name)
        for name, (started, ended) in self._spans.items():
            bundle.add(Tensor(_SECONDS_SPEC, SECONDS.pack(ended - started)), name)
        parts = bundle.parts
        if any(bundle.places):
            # An outcome may wait for long, and must not point into memory that its owner reuses.
            parts = [bytes(each) if at else each for each, at in zip(parts, bundle.places, strict=True)]
        if not failure:
            model = self._context.model
            model.note_results(
                [self.request], sum(map(len, parts)) / rows_in(model.info, self.request.tensors)
            )
        self.stop(now, answered=not failure)
        answer = Answer(0, 0, 1, tuple(bundle.specs), failure, self.wiring.info.version)
        self._context.tracker.end(self.request, answer, parts, now)

    def stop(self, now: float, answered: bool = False) -> None:
        self._over = True
        for task in list(self._running):
            self._context.tracker.fail(task, _UNWANTED, now)
            # If the request starts again, the deaths of its tasks must still count.
            self.request.inherit_deaths(task)
        for held in (self._members, self._work, self._ready, self._notes):
            held.clear()
        if self._member_count > MAX_TASKS:
            self._context.slices.free_later((self._results, self._waiting))
        self._results, self._waiting = {}, {}
        self._charge(-self._bytes)
        while self._leases:
            self._leases.pop().let_go()
        if self.request.deadline < math.inf:
            self._context.concurrency.note_end(self.request, self._rows if answered else None, now)
        self._context.on_stop(self)

    def validate(self) -> int:
        """Returns the bytes that it has charged."""
        assert self.request.state is State.EXECUTING, f"a traversal's request is {self.request.state!r}"
        has_turn_to_come = (self._work or self._ready) and self._context.slices.unfinished
        assert self._running or has_turn_to_come, "a traversal waits for nothing"
        return self._bytes * len(self._usages)
