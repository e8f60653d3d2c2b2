"""Runs what a window or a join has put together, for the requests that wait for its outcome.

What one sender asks for applies to that sender alone. Each request keeps its own deadline and overflow
policy. The shared task takes the latest deadline and the highest priority, which can harm none of them.
"""

from collections.abc import Collection

from inferlane_broker.outcomes.ordering import RUN_OVERHEAD_BYTES
from inferlane_broker.pipelines.inlets.packages import Package
from inferlane_broker.scheduling.task import Readers, State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_schemas.errors import DROPPED
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import Answer, Origin

_UNWANTED = Failure(DROPPED, "every request that it was made of has ended")


def run_together(tracker: Tracker, packages: Collection[Package], remark: Failure | None, now: float) -> None:
    """Submit the packages as one request. `remark` is an error to report beside any outputs."""
    waiting = [(package, request) for package in packages if (request := package.waiting)]
    # Only a worker can reduce outputs, so senders who differ in `top` or `detect` need a task each.
    for reduction in dict.fromkeys(request.reduction for _, request in waiting):
        alike = [request for _, request in waiting if request.reduction == reduction]
        waiting[0][0].party.source.submit(CombinedRequest(tracker, packages, alike, remark, now).task, now)
    for package, request in waiting:
        if package.waiting:
            package.party.source.on_runnable(request, now)


class CombinedRequest:
    """Owns the one task that carries several requests, and gives each of them its outcome."""

    def __init__(
        self,
        tracker: Tracker,
        packages: Collection[Package],
        requests: list[Task],
        remark: Failure | None,
        now: float,
    ) -> None:
        self._tracker = tracker
        self._requests = requests
        self._remark = remark
        by_input = [tensor for package in packages for tensor in package.by_input.values()]
        tensors, parts = tuple(spec for spec, _ in by_input), Parts(data for _, data in by_input)
        # The least limited flow, so that one sender's `drop_oldest` does not slow the others.
        flow = max((each.flow for each in requests), key=lambda flow: (flow.max_running, flow.stream))
        size = sum(map(len, parts)) + RUN_OVERHEAD_BYTES
        priority, deadline = max(each.priority for each in requests), max(each.deadline for each in requests)
        self.task = task = Task(
            self, flow, requests[0].seq, 1, tensors, parts, None, size, priority, now, deadline
        )
        task.reduction = requests[0].reduction
        task.key = next((each.key for each in requests if each.key is not None), None)
        for request in requests:
            tracker.carry(request, task, self._on_withdrawal)

    def _waiting(self) -> list[Task]:
        return [request for request in self._requests if request.state is not State.DONE]

    def _on_withdrawal(self, now: float) -> None:
        if not self._waiting():
            self._tracker.fail(self.task, _UNWANTED, now)

    def adopt(self, task: Task) -> None:
        raise AssertionError("a combined request is never split")

    def readers(self, task: Task) -> Readers:
        return [reader for request in self._waiting() for reader in request.owner.readers(request)]

    def origin(self, task: Task) -> Origin:
        return self._requests[0].owner.origin(self._requests[0])

    def settle(self, task: Task, answer: Answer, parts: Parts, now: float) -> None:
        answer = Answer(0, 0, 1, answer.tensors, self._remark or answer.error, answer.version)
        waiting, self._requests = self._waiting(), []
        del self.task
        for request in waiting:
            self._tracker.end(request, answer, parts, now)
