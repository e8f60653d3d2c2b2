"""Moves tasks between the states in `task.py`, and sees that each task ends exactly once.

Admission, dispatch, answers, lost workers, cancellations and deadlines all act through `move`, the only place
where a state changes. It checks the step against `TRANSITIONS`, takes the task out of what its old state was
counted in (a queue, a flow's running requests, reserved room), and enters it in the new one. `end` and `fail`
move a task to DONE and then give its owner the outcome.
"""

import math
from collections.abc import Callable
from functools import lru_cache

from inferlane_broker.scheduling.backpressure import Backpressure
from inferlane_broker.scheduling.catalog import Catalog, ModelState
from inferlane_broker.scheduling.task import TRANSITIONS, State, Task
from inferlane_schemas.errors import DEADLINE_EXCEEDED, UNAVAILABLE, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import Answer
from inferlane_transport.timers import Timers

Withdraw = Callable[[float], None]

# Reading a member from its enum costs more than most of what `move` does with it.
_NEW, _QUEUED, _PARKED, _PINNED = State.NEW, State.QUEUED, State.PARKED, State.PINNED
_HELD, _HOPELESS, _DONE = State.HELD, State.HOPELESS, State.DONE
_RUNNING = (State.HELD, State.EXECUTING)
# In these states a task keeps the room that was reserved for its results.
_RESERVING = (State.QUEUED, State.PINNED, State.HELD, State.SUSPECT)
_WHERE = {
    State.HELD: "with a worker",
    State.AWAITING: "waiting for its stream's earlier requests",
    State.PARKED: "waiting for earlier results to be read",
    **dict.fromkeys((State.GATHERING, State.CARRIED, State.EXECUTING), "under way"),
}


@lru_cache(maxsize=256)
def _too_late(model: str, state: State) -> Failure:
    advice = "allow more time, send less, or add workers"
    if state is State.AWAITING:
        advice = "they run one at a time, so allow more time or send less"
    where = _WHERE.get(state, "waiting")
    return Failure(DEADLINE_EXCEEDED, f"model {quoted(model)}: still {where} at its deadline; {advice}")


class Tracker:
    def __init__(self, catalog: Catalog, backpressure: Backpressure) -> None:
        self.catalog = catalog
        self.backpressure = backpressure
        self._models = catalog.entries
        self._deadlines = Timers[Task](lambda task: task.state is not _DONE)
        self._dirty: dict[ModelState, None] = {}
        self._soon: dict[Callable[[float], None], None] = {}

    def move(self, task: Task, state: State, withdraw: Withdraw | None = None, served_rows: int = 0) -> None:
        """`withdraw` is called if the task is failed while it is in the new state."""
        was = task.state
        if state not in TRANSITIONS[was]:
            raise AssertionError(f"a task cannot go from {was.name} to {state.name}")
        task.state, task.withdraw = state, withdraw
        flow = task.flow
        if was is _NEW:
            if task.deadline < math.inf and state is not _DONE:
                self._deadlines.add(task.deadline, task)
        elif was is _QUEUED:
            model = self._models[flow.model]
            model.queue.remove(task, served_rows, state in _RUNNING)
            if state is _HELD:
                return
            if state is _DONE and model.pipeline:
                # The request behind it may be one that the pipeline can start.
                self._dirty[model] = None
        elif was in _RUNNING:
            model = self._models[flow.model]
            model.queue.count_running(flow, -task.count)
            self._dirty[model] = None
        else:
            if state in _RUNNING:
                self._models[flow.model].queue.count_running(flow, task.count)
            if was is _PINNED:
                self.mark_pipelines_dirty()
        if task.reserved and state not in _RESERVING:
            self.backpressure.release(task)
        if state is _QUEUED:
            model = self._models.get(flow.model) or self.catalog.entry(flow.model, task.arrived)
            model.queue.push(task)
            self._dirty[model] = None
        elif state is _DONE or state is _HOPELESS:
            task.drop_payload()
            if (turn := task.turn) and turn.request is task:
                turn.order.on_end(turn)
        elif state is _PARKED:
            self.backpressure.park(task)
        elif state is _PINNED:
            # Pipelines keep back the requests of a key whose worker has tasks waiting.
            self.mark_pipelines_dirty()

    def submit(self, task: Task) -> None:
        self.move(task, _QUEUED)

    def carry(self, request: Task, carrier: Task, withdraw: Withdraw) -> None:
        request.carrier = carrier
        self.move(request, State.CARRIED, withdraw)

    def on_withdrawal(self, task: Task, withdraw: Withdraw | None) -> None:
        task.withdraw = withdraw

    def end(self, task: Task, answer: Answer, parts: Parts, now: float) -> None:
        self.move(task, _DONE)
        task.owner.settle(task, answer, parts, now)

    def fail(self, task: Task, failure: Failure, now: float, version: str = "") -> None:
        """End a task wherever it is, unless it has ended. `version` is that of the model that refuses it."""
        if task.state is not State.DONE:
            withdraw = task.withdraw
            self.move(task, State.DONE)
            if withdraw:
                withdraw(now)
            task.owner.settle(task, Answer(0, 0, task.count, (), failure, version), [], now)

    def give_up(self, task: Task, now: float) -> None:
        """The task cannot be answered in time. It will not run, and ends at its deadline."""
        self.move(task, State.HOPELESS)
        if task.on_hopeless:
            task.on_hopeless(now)

    def split(self, task: Task, count: int) -> Task:
        """The first `count` requests as a task of their own. If queued, it must be moved at once."""
        if count >= task.count:
            return task
        head = task.take(count)
        if head.state is not State.DONE:
            if head.deadline < math.inf:
                self._deadlines.add(head.deadline, head)
            head.owner.adopt(head)
        return head

    def take_next(self, model: ModelState, task: Task, count: int, result_bytes: int) -> Task | None:
        """Up to `count` requests of the task at the head of the queue; or None, if it had to be parked."""
        if room := self.backpressure.room_for(task, result_bytes):
            return self.split(task, min(count, room))
        self.move(task, State.PARKED)
        # A pipeline starts other streams' requests in the place of those that wait.
        self.mark_pipelines_dirty()
        self._dirty[model] = None
        return None

    def unpark(self) -> None:
        """Queue again the parked tasks whose results now have room, and reserve that room."""
        backpressure = self.backpressure
        for reader in list(backpressure.parked):
            while task := backpressure.first_parked(reader):
                result_bytes = self.catalog.entries[task.flow.model].result_bytes(task)
                if not (room := backpressure.room_in_turn(task, result_bytes)):
                    break
                task = self.split(task, room)
                backpressure.reserve(task, result_bytes)
                self.move(task, State.QUEUED)

    # Dirty models: those whose queue the dispatcher must look at again

    def mark_dirty(self, model: ModelState) -> None:
        self._dirty[model] = None

    def mark_pipelines_dirty(self) -> None:
        self._dirty.update((each, None) for each in self.catalog.pipelines)

    def soon(self, action: Callable[[float], None]) -> None:
        """Call `action` once before the next dispatch, when no task is in the middle of ending."""
        self._soon[action] = None

    def is_soon(self, action: Callable[[float], None]) -> bool:
        return action in self._soon

    def take_dirty(self, now: float) -> dict[ModelState, None]:
        """The models that were marked since the last call."""
        while self._soon:
            actions, self._soon = self._soon, {}
            for action in actions:
                action(now)
        if self.backpressure.parked:
            self.unpark()
        dirty, self._dirty = self._dirty, {}
        return dirty

    # Time

    def next_deadline(self) -> float:
        return self._deadlines.next_due()

    def expire(self, now: float) -> None:
        for task in self._deadlines.pop_due(now):
            chain = self.catalog.chains.get(task.flow.model)
            self.fail(task, _too_late(chain.first if chain else task.flow.model, task.state), now)

    def give_up_unserved(self, patience_s: float, now: float) -> None:
        """End requests without a deadline whose model has had no worker for too long."""
        for model in self.catalog.unserved_for(patience_s, now):
            failure = Failure(
                UNAVAILABLE,
                f"no worker has served model {quoted(model.name)} for {patience_s:g} s; "
                "start one with `inferlane worker`, or look for the cause in `inferlane status` and the log",
            )
            waiting = list(model.waiting())
            # Later requests of a stream with state have waited for the same worker, outside the queue.
            orders = {task.turn.order: None for task in waiting if task.turn and not task.root}
            for task in (*waiting, *(each for order in orders for each in order.behind())):
                if task.deadline == math.inf and now - task.arrived >= patience_s:
                    self.fail(task, failure, now)
