"""A package that a window or a join has put together, and the requests that wait for its outcome."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from inferlane_broker.dispatch import Dispatcher
from inferlane_broker.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.queue import Flow
from inferlane_broker.task import State, Task
from inferlane_schemas.codec import Buffer, Frames
from inferlane_schemas.errors import DROPPED
from inferlane_schemas.messages import Answer, Failure, TensorSpec

_UNWANTED = Failure(DROPPED, "every request that it was made of has ended")
_OVERTAKEN = Failure(DROPPED, "dropped for a newer request, as the stream's overflow policy asks")


@dataclass(eq=False, slots=True)
class Composite:
    key: str | int
    parts: dict[str, tuple[TensorSpec, Buffer]]
    requests: list[Task]
    # The rows that its unwindowed inputs have, which a join compares.
    rows: int | None = None
    # Given to the requests beside whatever outputs there are.
    remark: Failure | None = None
    tasks: dict[Task, None] = field(default_factory=dict)
    dispatcher: Dispatcher | None = None

    def waiting(self) -> list[Task]:
        return [request for request in self.requests if request.state is not State.DONE]

    def on_withdrawal(self, action: Callable[[float], None]) -> None:
        """`action` happens when the last of the requests ends without an answer from here."""
        for request in self.requests:
            request.withdraw = partial(self._withdraw, request, action)

    def _withdraw(self, request: Task, action: Callable[[float], None], now: float) -> None:
        if all(other is request for other in self.waiting()):
            action(now)

    def submit(self, dispatcher: Dispatcher, now: float) -> None:
        if not (waiting := self.waiting()):
            return
        self.dispatcher = dispatcher
        tensors, frames = tuple(spec for spec, _ in self.parts.values()), [f for _, f in self.parts.values()]
        size, last = sum(map(len, frames)) + RUN_OVERHEAD_BYTES, waiting[-1]
        priority, deadline = max(t.priority for t in waiting), max(t.deadline for t in waiting)
        task = Task(self, last.flow, 0, 1, tensors, frames, None, size, priority, now, deadline)
        task.key, task.top = last.key, last.top
        self.on_withdrawal(partial(self._cancel, task))
        self.parts = {}
        dispatcher.submit(task)
        _drop_overtaken(last.flow, dispatcher, now)

    def _cancel(self, task: Task, now: float) -> None:
        self.requests = []
        if self.dispatcher:
            self.dispatcher.fail(task, _UNWANTED, now)

    def settle(self, task: Task, answer: Answer, frames: Frames, now: float) -> None:
        assert self.dispatcher
        answer = Answer(0, 0, 1, answer.tensors, self.remark or answer.error, answer.version)
        self.end(self.dispatcher, answer, frames, now)

    def end(self, dispatcher: Dispatcher, answer: Answer, frames: Frames, now: float) -> None:
        waiting, self.requests, self.parts = self.waiting(), [], {}
        for request in waiting:
            dispatcher.end(request, answer, frames, now)


def _drop_overtaken(flow: Flow, dispatcher: Dispatcher, now: float) -> None:
    """Apply `drop_oldest`, which is what limits a flow, to composites whose senders all asked for it."""
    if flow.queued + flow.running <= flow.max_running:
        return
    *older, _newest = sorted((order, task) for _, _, order, task in flow.heap if task.state is State.QUEUED)
    for _, task in older[: int(flow.queued + flow.running - flow.max_running)]:
        senders = task.owner.waiting() if isinstance(task.owner, Composite) else []
        if all(sender.flow.max_running < math.inf for sender in senders):
            dispatcher.fail(task, _OVERTAKEN, now)
