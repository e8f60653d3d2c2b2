"""Hands tasks to workers against their credit, and sees that each task ends exactly once.

Every ending goes through `end`. A task that a worker still holds keeps its credit until the worker answers
or dies; such an answer is discarded.
"""

import math
from itertools import count

from inferlane_broker.models import Catalog, Model
from inferlane_broker.outbox import Outbox
from inferlane_broker.placement import candidates, choose_slot, is_stale, portion
from inferlane_broker.stats import FleetStats
from inferlane_broker.task import State, Task
from inferlane_broker.workers import Holding, Slot, Worker
from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import (
    CODES,
    DEADLINE_EXCEEDED,
    UNAVAILABLE,
    WORKER_LOST,
    ProtocolError,
    quoted,
)
from inferlane_schemas.messages import PYTHON, Answer, Answers, Failure, Job, Jobs, Recall, Register
from inferlane_schemas.timers import Timers

# A request ends as worker_lost once this many workers died holding it, the later ones holding nothing else.
MAX_DEATHS = 3
_JOBS_PER_MESSAGE = 256


def _is_last_chance(holding: Holding) -> bool:
    return holding.parts[0].deaths == MAX_DEATHS - 1


class Dispatcher:
    def __init__(self, catalog: Catalog, outbox: Outbox) -> None:
        self.catalog = catalog
        self.workers: dict[bytes, Worker] = {}
        self.fleet = FleetStats()
        self._outbox = outbox
        self._deadlines = Timers[Task](lambda task: task.state is not State.DONE)
        self._job_ids = count()
        self._stirred: dict[Model, None] = {}
        self._with_suspects: dict[Model, None] = {}
        self._with_jobs: dict[Worker, None] = {}

    # Tasks

    def submit(self, task: Task) -> None:
        model = self.catalog.entry(task.flow.model, task.arrived)
        self._track(task)
        model.queue.push(task)
        self._stirred[model] = None

    def hold(self, task: Task) -> None:
        """Watch the deadline of a task that waits somewhere other than in a queue."""
        task.state = State.INSIDE
        self._track(task)

    def stir(self, model: Model) -> None:
        self._stirred[model] = None

    def fail(self, task: Task, failure: Failure, now: float, count: int | None = None) -> None:
        """End a task wherever it is; or only the first `count` requests of a queued one."""
        if count is not None and count < task.count:
            task = self.split(task, count)
        if task.state is State.QUEUED:
            task.state = State.DONE
            self.catalog.entries[task.flow.model].queue.remove(task)
        elif task.state is State.HELD and (holding := task.holding):
            task.state = State.DONE
            if all(part.state is State.DONE for part in holding.parts):
                self._outbox.to_worker(holding.slot.worker.peer, Recall([holding.id]))
        elif task.withdraw:
            task.withdraw(now)
        self.end(task, Answer(0, 0, task.count, error=failure), [], now)

    def end(self, task: Task, answer: Answer, frames: Frames, now: float) -> None:
        task.state = State.DONE
        task.frames = []
        task.shared = task.withdraw = None
        del task.owner.tasks[task]
        task.owner.settle(task, answer, frames, now)

    def _track(self, task: Task) -> None:
        task.owner.tasks[task] = None
        if task.deadline < math.inf:
            self._deadlines.add(task.deadline, task)

    def split(self, task: Task, count: int) -> Task:
        head = task.take(count)
        if head.state is not State.DONE:
            self._track(head)
        return head

    def has_work(self) -> bool:
        queued = self._with_suspects or any(model.queue.requests for model in self.catalog.entries.values())
        return bool(queued) or any(worker.holdings for worker in self.workers.values())

    def next_deadline(self) -> float:
        return self._deadlines.next_due()

    def expire(self, now: float) -> None:
        for task in self._deadlines.pop_due(now):
            where = {State.HELD: "with a worker", State.INSIDE: "under way"}.get(task.state, "waiting")
            message = (
                f"model {quoted(task.flow.model)}: still {where} at its deadline; "
                "allow more time, send less, or add workers"
            )
            self.fail(task, Failure(DEADLINE_EXCEEDED, message), now)

    def give_up_unserved(self, patience_s: float, now: float) -> None:
        """End requests without a deadline whose model has had no worker for too long."""
        for model in [model for model in self.catalog.entries.values() if not model.slots]:
            if model.served:
                model.unserved_since = now
            elif now - model.unserved_since >= patience_s:
                failure = Failure(
                    UNAVAILABLE,
                    f"no worker has served model {quoted(model.name)} for {patience_s:g} s; "
                    "start one with `inferlane worker`, or look in the service's log for why it stopped",
                )
                for task in [*model.queue.tasks(), *(t for t in model.suspects if t.state is State.SUSPECT)]:
                    if (
                        task.state is not State.DONE
                        and task.deadline == math.inf
                        and now - task.arrived >= patience_s
                    ):
                        self.fail(task, failure, now)
            if model.name not in self.catalog.known and not model.queue.requests:
                del self.catalog.entries[model.name]

    # Workers

    def register(self, peer: bytes, registration: Register, now: float) -> None:
        if not (worker := self.workers.get(peer)):
            stats = self.fleet.joined(registration.name, {w.registration.name for w in self.workers.values()})
            worker = self.workers[peer] = Worker(peer, registration, heard=now, told=now, stats=stats)
        if registration.shared and not worker.registration.shared:
            for holding in worker.holdings.values():
                holding.excused = _is_last_chance(holding)
        worker.registration = registration
        for offer in registration.offers:
            model = self.catalog.learn(offer.info.name, now)
            model.info = offer.info
            if offer.info.provider == PYTHON:
                self.catalog.functions.add(model.name)
            model.devices.add(registration.device)
            if slot := worker.slots.get(model.name):
                slot.info, slot.credit = offer.info, offer.credit
            elif not worker.leaving:
                worker.slots[model.name] = Slot(worker, offer.info, offer.credit)
                model.slots.append(worker.slots[model.name])
            self._stirred[model] = None
        self._stirred.update((model, None) for model in self.catalog.entries.values() if model.pipeline)

    def retire(self, worker: Worker, now: float) -> None:
        """Give the worker nothing more."""
        if worker.leaving:
            return
        worker.leaving = True
        for name, slot in worker.slots.items():
            model = self.catalog.entries[name]
            model.slots.remove(slot)
            model.unserved_since = now

    def lose(self, worker: Worker, now: float) -> None:
        """Take back all that the worker held."""
        self.retire(worker, now)
        del self.workers[worker.peer]
        for holding in worker.holdings.values():
            model = self.catalog.entries[holding.slot.info.name]
            for task in holding.parts:
                self._release(holding, task)
                if task.state is State.DONE:
                    continue
                task.state = State.SUSPECT
                task.deaths += not holding.excused
                if task.deaths >= MAX_DEATHS:
                    message = (
                        f"model {quoted(model.name)}: {task.deaths} workers crashed or hung while they held "
                        "this request; it is probably the cause, so do not send it again"
                    )
                    self.fail(task, Failure(WORKER_LOST, message), now)
                else:
                    self.catalog.stats[model.name].redeliveries += task.count
                    model.suspects.append(task)
                    self._with_suspects[model] = None
        worker.holdings.clear()

    def on_answers(self, worker: Worker, message: Answers, frames: Frames, now: float) -> None:
        worker.progressed = now
        if worker.stalled != message.stalled:
            worker.stalled = message.stalled
            self._stirred.update((self.catalog.entries[name], None) for name in worker.slots)
        if message.trying is not None and message.trying in worker.holdings:
            worker.holdings[message.trying].excused = False
        for report in message.batches:
            if report.model in worker.slots:
                self.catalog.stats[report.model].ran(report)
                worker.stats.busy_s += report.prepare_s + report.run_s
        for name, credit in (message.credits or {}).items():
            if slot := worker.slots.get(name):
                slot.credit = credit
                self._stirred[self.catalog.entries[name]] = None
        position = 0
        for answer in message.answers:
            payload = frames[position : position + len(answer.tensors)]
            position += len(answer.tensors)
            if answer.error and answer.error.code not in CODES:
                raise ProtocolError(f"unknown error code {quoted(answer.error.code)}")
            task = self._answered_part(worker, answer)
            if task.state is State.DONE:
                continue
            if answer.returned:
                self.catalog.entries[task.flow.model].queue.push(task)
            elif answer.error and answer.error.code == DEADLINE_EXCEEDED and task.deadline < math.inf:
                task.state, task.frames = State.HOPELESS, []
            else:
                worker.answered += task.count
                self.end(task, answer, payload, now)

    def _answered_part(self, worker: Worker, answer: Answer) -> Task:
        if (holding := worker.holdings.get(answer.id)) and answer.count:
            seq = holding.first_seq + answer.first
            for part in holding.parts:
                if part.seq <= seq and seq + answer.count <= part.seq + part.count:
                    if part.seq < seq:
                        holding.parts.append(self.split(part, seq - part.seq))
                    if answer.count < part.count:
                        part = self.split(part, answer.count)
                    else:
                        holding.parts.remove(part)
                        if not holding.parts:
                            del worker.holdings[answer.id]
                    self._release(holding, part)
                    return part
        raise ProtocolError(f"it answered requests of job {answer.id} that it does not hold")

    def _release(self, holding: Holding, task: Task) -> None:
        slot, flow = holding.slot, task.flow
        model = self.catalog.entries[flow.model]
        slot.rows -= task.count * holding.rows_each
        slot.bytes -= task.count * task.unit_bytes
        task.holding = None
        was_stopped = flow.running >= flow.max_running
        flow.running -= task.count
        if was_stopped:
            model.queue.review(flow)
        self._stirred[model] = None

    # Handing out

    def dispatch(self, now: float) -> None:
        if self._with_suspects:
            self._dispatch_suspects(now)
        while self._stirred:
            stirred, self._stirred = self._stirred, {}
            for model in stirred:
                if model.pipeline:
                    model.pipeline.start_requests(now)
                else:
                    self._dispatch_queue(model, now)
        for worker in self._with_jobs:
            self._send_jobs(worker, now)
        self._with_jobs.clear()

    def _dispatch_queue(self, model: Model, now: float) -> None:
        queue = model.queue
        while (task := queue.head()) and (slot := choose_slot(model, task, now)):
            rows_each = slot.rows_in(task.tensors)
            count = portion(model, slot, task, rows_each)
            stale = is_stale(model, slot, task, now)
            if count < task.count:
                task = self.split(task, count)
            if stale:
                model.overloaded_until = now + 4 * slot.credit.batch_s
                task.state, task.frames = State.HOPELESS, []
                queue.remove(task)
            else:
                self._hand_over(task, slot, rows_each, now, alone=False)
                queue.remove(task, count * rows_each)

    def _dispatch_suspects(self, now: float) -> None:
        """Run each suspect on a worker that holds nothing else, so that a crash names its cause."""
        for worker in self.workers.values():
            worker.reserved = any(holding.alone for holding in worker.holdings.values())
            for name in worker.slots:
                self._stirred[self.catalog.entries[name]] = None
        for model in list(self._with_suspects):
            suspects = model.suspects
            while suspects and suspects[0].state is not State.SUSPECT:
                suspects.popleft()
            if any(slot.worker.reserved for slot in model.slots):
                continue
            if not suspects:
                del self._with_suspects[model]
            elif model.slots:
                slot = min(
                    candidates(model, suspects[0]),
                    key=lambda s: (bool(s.worker.holdings), s.worker.backlog_s()),
                )
                slot.worker.reserved = True
                if not slot.worker.holdings:
                    task = self.split(suspects[0], 1) if suspects[0].count > 1 else suspects.popleft()
                    self._hand_over(task, slot, slot.rows_in(task.tensors), now, alone=True)

    def _hand_over(self, task: Task, slot: Slot, rows_each: int, now: float, alone: bool) -> None:
        worker = slot.worker
        if not worker.holdings:
            worker.progressed = now
        holding = Holding(next(self._job_ids), slot, task.seq, rows_each, [task], alone)
        holding.excused = worker.registration.shared and _is_last_chance(holding)
        worker.holdings[holding.id] = task.holding = holding
        task.state = State.HELD
        task.flow.running += task.count
        slot.rows += task.count * rows_each
        slot.bytes += task.count * task.unit_bytes
        ttl_ms = None if task.deadline == math.inf else max(0.0, task.deadline - now) * 1000
        waited_s = now - task.arrived
        model = self.catalog.entries[task.flow.model]
        self.catalog.stats[model.name].queued.observe(waited_s, task.count)
        overload = now < model.overloaded_until
        frames, ref, offsets = task.frames, None, None
        if task.shared and worker.shares_memory:
            holding.segment, offsets = task.shared
            ref = holding.segment.ref
            frames = [frame if offset is None else b"" for frame, offset in zip(frames, offsets, strict=True)]
        terms = (ttl_ms, task.priority, waited_s * 1000, overload, task.top, ref, offsets, task.caught)
        worker.jobs_out.append(Job(holding.id, model.name, task.count, task.tensors, *terms, holding.excused))
        worker.frames_out += frames
        self._with_jobs[worker] = None
        if len(worker.jobs_out) >= _JOBS_PER_MESSAGE:
            self._send_jobs(worker, now)

    def _send_jobs(self, worker: Worker, now: float) -> None:
        if worker.jobs_out:
            self._outbox.to_worker(worker.peer, Jobs(worker.jobs_out), worker.frames_out)
            worker.jobs_out, worker.frames_out, worker.told = [], [], now
