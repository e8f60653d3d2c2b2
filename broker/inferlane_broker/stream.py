"""One producer's stream on one connection: from its runs to its outcomes, in order."""

from __future__ import annotations

import math
from bisect import bisect
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, islice

from msgspec.structs import replace

from inferlane_broker.admission import Admission, Usage
from inferlane_broker.dispatch import Dispatcher
from inferlane_broker.ordering import RUN_OVERHEAD_BYTES, Finished, ReorderBuffer, finished, meta_bytes
from inferlane_broker.outbox import Outbox
from inferlane_broker.pipelines.inlets import Inlet
from inferlane_broker.publishing import Topic
from inferlane_broker.queue import Flow
from inferlane_broker.stats import OK
from inferlane_broker.task import State, Task
from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import (
    CODES,
    DROPPED,
    INVALID_INPUT,
    OVERLOADED,
    TOO_LARGE,
    InferenceError,
    ProtocolError,
    quoted,
)
from inferlane_schemas.layout import check_run, description_bytes, is_joinable, package_sizes
from inferlane_schemas.messages import Answer, Failure, Limits, Open, Outcome, Pause, Resume, Run
from inferlane_schemas.segments import Segment

_FULL = "the broker's queues are full; send less, add workers, or raise max_queue_mb and max_queue_requests"
_MAX_ERROR_CHARACTERS = 4096


@dataclass(slots=True)
class Services:
    """What all streams share."""

    limits: Limits
    admission: Admission
    dispatcher: Dispatcher
    outbox: Outbox
    inlets: dict[str, Inlet] = field(default_factory=dict)
    # Paused streams in order of arrival, each with the requests and bytes that it wants room for.
    paused: dict[Stream, tuple[int, int]] = field(default_factory=dict)
    cancelling: dict[Stream, None] = field(default_factory=dict)
    received: int = 0
    pending: int = 0
    # Requests whose sender left, so that their outcome went to nobody.
    withdrawn: int = 0
    draining: bool = False


def _view_shared(run: Run, frames: Frames, segment: Segment | None, limits: Limits) -> None:
    """Put views of the client's shared memory in place of the frames that it left empty."""
    offsets = run.offsets or []
    if not segment or run.count != 1 or len(offsets) != len(frames):
        raise InferenceError(
            INVALID_INPUT, "offsets need an accepted segment, a count of 1, and one for each tensor"
        )
    for index, size in enumerate(package_sizes(run.tensors, limits)):
        if (offset := offsets[index]) is not None:
            spec = run.tensors[index]
            if not (is_joinable((spec,)) and size and (view := segment.read(offset, size))):
                raise InferenceError(
                    INVALID_INPUT, f"tensor {quoted(spec.name)} cannot lie at offset {offset}"
                )
            frames[index] = view


class Stream:
    def __init__(self, services: Services, peer: bytes, client: str, opening: Open) -> None:
        self.services = services
        self.peer: bytes | None = peer
        self.client = client
        self.opening = opening
        self.topic: Topic | None = None
        self.tasks: dict[Task, None] = {}
        self.usage = Usage()
        self.next_seq = opening.seq
        self.order = ReorderBuffer(opening.seq)
        # From a pause until the client's resume, runs are ignored: it will send them again.
        self.listening = True
        self.ending = False
        self.ended = False
        self._pending = 0
        self._cancelled: list[tuple[int, int]] = []
        self._keep = opening.max_pending if opening.overflow == "drop_oldest" else 0
        self._flow = Flow(opening.model, self._keep or math.inf, opening.name or opening.epoch or client)
        self._inlet = services.inlets.get(opening.model)
        self._droppable: deque[Task] = deque()
        # Of a named stream: where each run that is not yet released ends, and when it came.
        self._arrivals: deque[tuple[int, float]] = deque()

    @property
    def queued(self) -> int:
        return self._flow.queued

    def lag_s(self, now: float) -> float:
        """The age of a named stream's oldest request that is not yet released. Safe from any thread."""
        try:
            return max(0.0, now - self._arrivals[0][1])
        except IndexError:
            return 0.0

    def on_run(self, run: Run, frames: Frames, segment: Segment | None, now: float) -> None:
        if not self.listening:
            return
        services, count = self.services, run.count
        self._check_position(run)
        if run.end:
            self.ending = True
            if self.topic:
                self.topic.stats.ended(now)
            self.flush(now)
            self._finish(
                finished(Outcome(run.stream, run.seq, 0, epoch=self.opening.epoch, end=True), []), now
            )
            return
        size, failure = self._check_contents(run, frames, segment, now)
        size += meta_bytes(run.meta) + RUN_OVERHEAD_BYTES
        has_room = services.admission.has_room
        if services.draining or not has_room(self.usage, count, size):
            if not (services.draining or failure or run.skip):
                failure = self._overflow(count, size, now)
            if services.draining or not (
                self._may_wait(count) if failure else has_room(self.usage, count, size)
            ):
                self.pause(run.seq, (count, size))
                return
        self.next_seq = run.seq + count
        if self.topic:
            self.topic.stats.last_input = now
            self._arrivals.append((self.next_seq, now))
        unit_bytes = -(-size // count)
        deadline = math.inf if run.ttl_ms is None else now + run.ttl_ms / 1000
        task = Task(
            self,
            self._flow,
            run.seq,
            count,
            run.tensors,
            frames,
            run.meta,
            unit_bytes,
            run.priority,
            now,
            deadline,
        )
        services.admission.charge(self.usage, count, unit_bytes * count)
        services.received += count
        services.pending += count
        self._pending += count
        if failure or run.skip:
            self.settle(task, Answer(0, 0, count, error=failure), [], now)
            return
        task.top, task.key, task.timestamp, task.end_segment = (
            run.top,
            run.key,
            run.timestamp,
            run.end_segment,
        )
        if segment and run.offsets:
            task.shared = (segment, run.offsets)
        if self._inlet:
            self._inlet.add(self, task, now)
            return
        services.dispatcher.submit(task)
        if self._keep:
            self._droppable.append(task)
            while self._pending > self._keep and self._flow.queued > 1:
                if not self._drop_oldest(min(self._pending - self._keep, self._flow.queued - 1), now):
                    break
            while self._droppable and self._droppable[0].state is not State.QUEUED:
                self._droppable.popleft()

    def flush(self, now: float) -> None:
        if self._inlet:
            self._inlet.flush(self, now)

    def _check_position(self, run: Run) -> None:
        if self.ending:
            raise ProtocolError("a run came after the end of the stream")
        if run.seq != self.next_seq and (self.opening.ordered or run.seq < self.next_seq):
            raise ProtocolError(f"expected the run at seq {self.next_seq}, got {run.seq}")
        if run.end != (run.count == 0) or (run.end and not self.opening.ordered):
            raise ProtocolError("the run that ends an ordered stream has a count of 0, and no other run has")
        if run.seq + run.count > 2**53:
            raise ProtocolError("seq is too large")
        if run.meta is not None and len(run.meta) != run.count:
            raise ProtocolError(f"a run of {run.count} has {len(run.meta)} metadata entries")

    def _check_contents(
        self, run: Run, frames: Frames, segment: Segment | None, now: float
    ) -> tuple[int, Failure | None]:
        """The run's payload bytes, or why it will not reach the model."""
        limits = self.services.limits
        if run.meta and (longest := max(len(item or b"") for item in run.meta)) > limits.meta_bytes:
            return 0, Failure(TOO_LARGE, f"metadata has {longest} bytes; the limit is {limits.meta_bytes}")
        if error := run.error:
            if error.code not in CODES:
                return 0, Failure(INVALID_INPUT, f"{quoted(error.code)} is not an error code")
            return 0, Failure(error.code, error.message[:_MAX_ERROR_CHARACTERS])
        if run.skip:
            return 0, None
        try:
            if run.offsets is not None:
                _view_shared(run, frames, segment, limits)
            size = check_run(run.tensors, run.count, frames, limits) + description_bytes(run.tensors)
        except InferenceError as fault:
            return 0, Failure(fault.code, fault.message)
        refusal = self.refusal(now)
        return (0, refusal) if refusal else (size, None)

    def refusal(self, now: float) -> Failure | None:
        catalog = self.services.dispatcher.catalog
        if self.opening.served_before and self.opening.model not in catalog.functions:
            return None
        return catalog.refusal(self.opening.model, now)

    def _overflow(self, count: int, size: int, now: float) -> Failure | None:
        """Apply the stream's policy to a run that does not fit. A failure ends the run itself."""
        if self.opening.overflow == "block":
            return None
        if self.opening.overflow == "reject":
            return Failure(OVERLOADED, _FULL)
        while not self.services.admission.has_room(self.usage, count, size):
            if not self._drop_oldest(count, now):
                return Failure(DROPPED, _FULL)
        return None

    def _may_wait(self, count: int) -> bool:
        """Whether an error may pass a full broker: it leaves at once, or its stream has few waiting."""
        return not self.opening.ordered or not self.order.requests or self.order.requests + count <= 16

    def _drop_oldest(self, count: int, now: float) -> bool:
        while self._droppable and self._droppable[0].state is not State.QUEUED:
            self._droppable.popleft()
        # What a worker gave back is in the queue again, at its head, and no longer among the droppable.
        heads = [task for *_, task in self._flow.heap[:1] if task.owner is self]
        if oldest := min([*heads, *islice(self._droppable, 1)], key=lambda task: task.seq, default=None):
            failure = Failure(DROPPED, "dropped for a newer request, as the stream's overflow policy asks")
            self.services.dispatcher.fail(oldest, failure, now, count)
            return True
        return False

    def pause(self, seq: int, wanted: tuple[int, int] | None) -> None:
        """Refuse runs from `seq` on, until there is the wanted room or, without any, until `resume`."""
        self.listening = False
        if wanted:
            self.services.paused[self] = wanted
        if self.peer:
            self.services.outbox.to_client(self.peer, Pause(self.opening.stream, seq))

    def resume(self) -> None:
        self.services.paused.pop(self, None)
        if self.peer:
            self.services.outbox.to_client(self.peer, Resume(self.opening.stream))

    def fail_all(self, failure: Failure, now: float) -> None:
        for task in list(self.tasks):
            if task.state is not State.DONE:
                self.services.dispatcher.fail(task, failure, now)

    def cancel_soon(self, seq: int, count: int) -> None:
        """Note a client's cancellation. Many come together, and are then applied in one pass."""
        self._cancelled.append((seq, seq + count))
        self.services.cancelling[self] = None

    def apply_cancellations(self, failure: Failure, now: float) -> None:
        ranges, self._cancelled = sorted(self._cancelled), []
        starts, ends = [start for start, _ in ranges], list(accumulate((end for _, end in ranges), max))
        for task in list(self.tasks):
            index = bisect(starts, task.seq)
            if index and task.seq + task.count <= ends[index - 1] and task.state is not State.DONE:
                self.services.dispatcher.fail(task, failure, now)

    def settle(self, task: Task, answer: Answer, frames: Frames, now: float) -> None:
        services, opening, count = self.services, self.opening, task.count
        services.pending -= count
        self._pending -= count
        if self.peer is None and self.topic is None:
            services.withdrawn += count
        else:
            services.dispatcher.catalog.stats_for(opening.model).ended(
                answer.error.code if answer.error else OK, count, now - task.arrived
            )
        outcome = Outcome(
            opening.stream,
            task.seq,
            count,
            answer.tensors,
            answer.error,
            task.meta,
            answer.version,
            opening.epoch,
        )
        if not opening.ordered:
            services.admission.charge(self.usage, -count, -count * task.unit_bytes)
            self._answer(outcome, frames)
            return
        services.admission.charge(self.usage, 0, -count * task.unit_bytes)
        self._finish(finished(outcome, frames), now)

    def _finish(self, item: Finished, now: float) -> None:
        self.services.admission.charge(self.usage, 0, item.size)
        self.order.put(item)
        self.release(now)

    def release(self, now: float, force: bool = False) -> None:
        """Pass on the outcomes whose turn has come."""
        topic = self.topic
        while (force or not (topic and topic.blocked)) and (item := self.order.pop()):
            self.services.admission.charge(self.usage, -item.outcome.count, -item.size)
            self.ended = item.outcome.end
            self._answer(item.outcome, item.frames)
            if topic:
                topic.publish(item, now)
                if self._arrivals and self._arrivals[0][0] <= self.order.next_seq:
                    self._arrivals.popleft()

    def _answer(self, outcome: Outcome, frames: Frames) -> None:
        if self.peer is None:
            return
        if self.opening.results:
            self.services.outbox.outcome(self.peer, outcome, frames)
        else:
            self.services.outbox.outcome(self.peer, replace(outcome, tensors=(), meta=None), [])
