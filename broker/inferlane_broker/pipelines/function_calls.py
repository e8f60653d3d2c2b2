"""The models and pipelines that a worker's functions call while they run."""

import math

from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.outcomes.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.scheduling.task import Flow, Readers, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_schemas.errors import DROPPED, UNKNOWN_MODEL, InferenceError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Limits
from inferlane_schemas.wire.sizes import check_run
from inferlane_schemas.wire.worker import Answer, Call, Origin, Reply

_CALLER_GONE = Failure(DROPPED, "the worker that asked for it is gone")


class Caller:
    """Owns the tasks that one worker's functions have asked for, and replies with their outcomes."""

    def __init__(self, peer: bytes, tracker: Tracker, outbox: Outbox, limits: Limits) -> None:
        self._tasks: dict[Task, None] = {}
        self._peer: bytes | None = peer
        self._tracker = tracker
        self._outbox = outbox
        self._limits = limits
        self._flow = Flow("", stream=peer.hex())

    def on_call(self, call: Call, parts: Parts, now: float) -> None:
        try:
            if call.model not in self._tracker.catalog.known:
                raise InferenceError(UNKNOWN_MODEL, f"the broker knows no model {quoted(call.model)}")
            size = check_run(call.tensors, 1, parts, self._limits) + RUN_OVERHEAD_BYTES
        except InferenceError as error:
            self._reply(Reply(call.id, error=Failure(error.code, error.message)), [])
            return
        deadline = math.inf if call.ttl_ms is None else now + call.ttl_ms / 1000
        flow = self._flow.toward(call.model)
        task = Task(self, flow, call.id, 1, call.tensors, parts, None, size, call.priority, now, deadline)
        task.reduction = call.reduction
        self.adopt(task)
        self._tracker.submit(task)

    def adopt(self, task: Task) -> None:
        self._tasks[task] = None

    def readers(self, task: Task) -> Readers:
        """No readers: the function is waiting for this result, and takes it at once."""
        return ()

    def origin(self, task: Task) -> Origin:
        return Origin(None, 0, None, None)

    def settle(self, task: Task, answer: Answer, parts: Parts, now: float) -> None:
        del self._tasks[task]
        self._reply(Reply(task.seq, answer.tensors, answer.error), parts)

    def _reply(self, reply: Reply, parts: Parts) -> None:
        if self._peer:
            self._outbox.to_worker(self._peer, reply, parts)

    def fail_calls_to(self, model: str, failure: Failure, now: float) -> None:
        for task in [task for task in self._tasks if task.flow.model == model]:
            self._tracker.fail(task, failure, now)

    def leave(self, now: float) -> None:
        self._peer = None
        for task in list(self._tasks):
            self._tracker.fail(task, _CALLER_GONE, now)
