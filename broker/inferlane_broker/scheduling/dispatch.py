"""Hands tasks to workers against their credit, and takes their answers.

Small tasks that are alike, from any streams, are merged into one job. The worker then spends nothing on each
request, and its answer is cut into their shares here.

A task that ends while a worker holds it keeps its credit until the worker answers or dies. That answer is
discarded.
"""

import math
import random
from functools import partial
from itertools import count

from inferlane_broker.capacity.leases import Lease, hold_all, leased_at, read_shared
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.counters import FleetStats
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.recovery import SUSPECT_AFTER_DEATHS, Recovery, is_final_retry
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import (
    all_fit,
    candidates,
    choose_replica,
    is_stale,
    merge_room,
    portion,
)
from inferlane_broker.scheduling.worker_state import DispatchedJob, Replica, WorkerState, rows_in
from inferlane_schemas.errors import CODES, DEADLINE_EXCEEDED, InferenceError, ProtocolError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.worker import Answer, Answers, Job, Jobs, Recall, Register, Released, Stuck

_JOBS_PER_MESSAGE = 256
# Tasks share a job, and so the earliest of their deadlines, if those lie no further apart than this.
_SAME_DEADLINE_S = 0.001
_HELD, _DONE = State.HELD, State.DONE
# The upper end of `WorkerState.bias`.
_MAX_BIAS = 1.25


def _shares(tasks: list[Task], parts: Parts, count: int) -> list[Parts]:
    """Each task's bytes of an answer to `count` requests, copied so that none keeps the rest alive."""
    if len(tasks) == 1:
        return [parts]
    columns = []
    for part in map(bytes, parts):
        each, at = len(part) // count, 0
        columns.append([part[at : (at := at + each * task.count)] for task in tasks])
    return list(map(list, zip(*columns, strict=True))) if parts else [[] for _ in tasks]


class Dispatcher:
    def __init__(self, tracker: Tracker, outbox: Outbox, broker_name: str) -> None:
        self._broker_name = broker_name
        self.catalog = tracker.catalog
        self.workers: dict[bytes, WorkerState] = {}
        self.stats = FleetStats()
        self._tracker = tracker
        self._backpressure = tracker.backpressure
        self._outbox = outbox
        self._job_ids = count()
        self._recovery = Recovery(tracker, self._run_alone)
        self._with_jobs: dict[WorkerState, None] = {}

    def has_work(self) -> bool:
        queued = any(model.queue.requests for model in self.catalog.entries.values())
        held = any(worker.dispatched_jobs for worker in self.workers.values())
        return queued or held or bool(self._recovery.with_suspects)

    # Workers

    def register(self, peer: bytes, registration: Register, now: float) -> WorkerState:
        if not (worker := self.workers.get(peer)):
            stats = self.stats.joined(registration.name, {w.registration.name for w in self.workers.values()})
            worker = self.workers[peer] = WorkerState(peer, registration, heard=now, told=now, stats=stats)
        if registration.shared and not worker.registration.shared:
            for job in worker.dispatched_jobs.values():
                job.excused = is_final_retry(job)
        worker.registration = registration
        if registration.shared:
            worker.bias = random.Random(self._broker_name + registration.name).uniform(1, _MAX_BIAS)
        return worker

    def serve_with(self, model: ModelState, replicas: list[Replica], now: float) -> None:
        """From now on, only these replicas get the model's requests."""
        if set(replicas) != set(model.replicas):
            self._unpin_all(model)
            model.replicas, model.unserved_since = replicas, now
        self._tracker.mark_dirty(model)
        self._tracker.mark_pipelines_dirty()

    def pin_version(self, replica: Replica) -> None:
        """The replica's ports are changing. Accept answers to its present jobs only from the old version."""
        for job in replica.worker.dispatched_jobs.values():
            if job.replica is replica and job.only_version is None:
                job.only_version = replica.info.version

    def names_in_workers(self) -> set[str]:
        """The models that any worker offers, or still holds requests for. Drops all other replicas."""
        names: set[str] = set()
        for worker in self.workers.values():
            worker.replicas = {
                name: replica for name, replica in worker.replicas.items() if replica.offered or replica.rows
            }
            names.update(worker.replicas)
        return names

    def set_unresponsive(self, worker: WorkerState, unresponsive: bool) -> None:
        worker.unresponsive = unresponsive
        self._mark_models_dirty(worker)

    def _unpin_all(self, model: ModelState) -> None:
        """Queue pinned tasks again, because keys move when workers come or go."""
        for replica in model.replicas:
            while replica.pinned:
                if (task := replica.pinned.popleft()).state is State.PINNED:
                    self._tracker.submit(task)

    def _mark_models_dirty(self, worker: WorkerState) -> None:
        for name in worker.replicas:
            self._tracker.mark_dirty(self.catalog.entries[name])

    def lose(self, worker: WorkerState, now: float) -> None:
        """Retry all that a dead worker held. The caller must withdraw its offers next."""
        del self.workers[worker.peer]
        self._recovery.after_death(worker, now)
        worker.dispatched_jobs.clear()

    def on_stuck(self, worker: WorkerState, message: Stuck, now: float) -> None:
        held = worker.dispatched_jobs
        jobs = [held.pop(number) for number in message.ids if number in held]
        for job in jobs:
            worker.hold(job, job.subtasks, -1, now)
        self._recovery.after_hang(jobs, message.running, worker.registration.shared, now)
        self._mark_models_dirty(worker)

    def on_answers(self, worker: WorkerState, message: Answers, parts: Parts, now: float) -> None:
        if worker.stalled != message.stalled:
            worker.stalled = message.stalled
            for name, each in worker.replicas.items():
                each.stalled = name in message.stalled
            self._mark_models_dirty(worker)
        if message.starting_retry is not None and message.starting_retry in worker.dispatched_jobs:
            worker.dispatched_jobs[message.starting_retry].excused = False
        for report in message.batches:
            if report.model in worker.replicas:
                self.catalog.stats[report.model].ran(report)
                worker.stats.busy_s += report.prepare_s + report.run_s
        for name, credit in (message.credits or {}).items():
            if replica := worker.replicas.get(name):
                replica.credit = credit
                self._tracker.mark_dirty(self.catalog.entries[name])
                self._tracker.mark_pipelines_dirty()
        position = 0
        for answer in message.answers:
            payload = parts[position : position + len(answer.tensors)]
            position += len(answer.tensors)
            if answer.error and answer.error.code not in CODES:
                raise ProtocolError(f"unknown error code {quoted(answer.error.code)}")
            if not (job := worker.dispatched_jobs.get(answer.id)):
                raise ProtocolError(f"it answered job {answer.id}, which it does not hold")
            self._on_answer(job, answer, payload, now)

    def _on_answer(self, job: DispatchedJob, answer: Answer, parts: Parts, now: float) -> None:
        """Take the answered tasks out of their job, give the worker their credit back, and end them."""
        tracker, worker, model = (
            self._tracker,
            job.replica.worker,
            self.catalog.entries[job.replica.info.name],
        )
        lent = self._borrow(job, answer, parts) if answer.offsets else None
        tasks = job.take(answer.first, answer.count, tracker.split)
        if not job.subtasks:
            del worker.dispatched_jobs[job.id]
            for lease in job.leases:
                lease.let_go()
        worker.hold(job, tasks, -1, now)
        tracker.mark_dirty(model)
        if size := answer.result_bytes or (parts and sum(map(len, parts)) / answer.count):
            model.note_results(tasks, size / job.rows_each)
        is_returned = answer.returned or job.only_version not in (None, answer.version)
        is_late = answer.error and answer.error.code == DEADLINE_EXCEEDED
        for task, share in zip(tasks, _shares(tasks, parts, answer.count), strict=True):
            if task.state is _DONE:
                continue
            if is_returned:
                self._recovery.retry(model, task)
            elif is_late and task.deadline < math.inf:
                tracker.give_up(task, now)
            else:
                worker.answered += task.count
                if lent and answer.offsets:
                    task.result_places = leased_at(lent, answer.offsets)
                tracker.end(task, answer, share, now)
        if lent:
            tasks[0].result_places = ()
            lent.let_go()

    def _borrow(self, job: DispatchedJob, answer: Answer, parts: Parts) -> Lease:
        """Fill in the parts that lie in the worker's shared memory, and hold them. Raises ProtocolError."""
        worker, offsets = job.replica.worker, answer.offsets or []
        if not (job.may_lend and worker.segment and len(offsets) == len(parts)):
            raise ProtocolError(f"it answered job {job.id} from shared memory that it may not use")
        try:
            read_shared(answer.tensors, offsets, parts, worker.segment)
        except InferenceError as error:
            raise ProtocolError(error.message) from None

        def release(reusable: bool) -> None:
            self._outbox.to_worker(worker.peer, Released(answer.lease, reusable))

        return Lease(worker.segment, release)

    def _recall(self, job: DispatchedJob, now: float) -> None:
        if all(subtask.state is State.DONE for subtask in job.subtasks):
            self._outbox.to_worker(job.replica.worker.peer, Recall([job.id]))

    # Handing out

    def dispatch(self, now: float) -> None:
        if (recovery := self._recovery).with_suspects:
            recovery.run_suspects(self.workers.values(), now)
            self._dispatch_dirty(now)
            if recovery.end_pause():
                recovery.run_suspects(self.workers.values(), now)
        self._dispatch_dirty(now)
        for worker in self._with_jobs:
            self._send_jobs(worker, now)
        self._with_jobs.clear()

    def _dispatch_dirty(self, now: float) -> None:
        while dirty := self._tracker.take_dirty():
            for model in dirty:
                if model.pipeline:
                    model.pipeline.start_requests(now)
                else:
                    self._dispatch_queue(model, now)

    def _dispatch_queue(self, model: ModelState, now: float) -> None:
        for own in model.replicas:
            while own.pinned and (own.pinned[0].state is not State.PINNED or own.takes(own.pinned[0])):
                if (pinned := own.pinned.popleft()).state is State.PINNED:
                    self._dispatch_task(model, pinned, own, now, any_order=False)
        queue = model.queue
        any_order = queue.requests <= 1 or (
            (task := queue.first_arrival()) is not None and all_fit(model, task)
        )
        while queue.requests and (task := (any_order and queue.first_arrival()) or queue.head()):
            if task.deaths >= SUSPECT_AFTER_DEATHS:
                # A node's task inherits the deaths of a pipeline request that was started again.
                self._recovery.retry(model, task)
            elif replica := choose_replica(model, task, now):
                self._dispatch_task(model, task, replica, now, any_order)
            elif task.affinity is not None and any(
                not each.rows or each.takes(task) for each in model.replicas
            ):
                # The worker for this task's key is full, but another could take the tasks behind it.
                self._tracker.move(task, State.PINNED)
                candidates(model, task)[0].pinned.append(task)
            else:
                return

    def _dispatch_task(
        self, model: ModelState, task: Task, replica: Replica, now: float, any_order: bool
    ) -> None:
        rows_each = rows_in(replica.info, task.tensors)
        result_bytes = model.result_bytes(task, rows_each)
        count = portion(model, replica, task, rows_each)
        if is_stale(model, replica, task, now):
            model.overloaded_until = now + 4 * replica.credit.batch_s
            self._tracker.give_up(self._tracker.split(task, count), now)
        elif taken := self._tracker.take_next(model, task, count, result_bytes):
            self._backpressure.reserve(taken, result_bytes)
            job = self._new_job(taken, replica, rows_each, alone=False)
            if model.queue.requests and (room := merge_room(replica, taken, rows_each, result_bytes)) > 0:
                self._merge(model, job, room, result_bytes, any_order)
            self._hand_over(model, job, taken.reserved or result_bytes, now)

    def _run_alone(self, task: Task, replica: Replica, now: float) -> None:
        job = self._new_job(task, replica, rows_in(replica.info, task.tensors), alone=True)
        job.excused = replica.worker.registration.shared and is_final_retry(job)
        self._hand_over(self.catalog.entries[task.flow.model], job, task.reserved or task.covered, now)

    def _new_job(self, task: Task, replica: Replica, rows_each: int, alone: bool) -> DispatchedJob:
        job = DispatchedJob(next(self._job_ids), replica, rows_each, [task], alone)
        self._tracker.move(task, _HELD, partial(self._recall, job), task.count * rows_each)
        return job

    def _merge(
        self, model: ModelState, job: DispatchedJob, room: int, result_bytes: int, any_order: bool
    ) -> None:
        """Add the tasks whose turn comes next, while they are like the job's first and fit in `room`."""
        queue, move, first = model.queue, self._tracker.move, job.subtasks[0]
        earliest, latest = first.deadline, first.deadline + _SAME_DEADLINE_S
        while task := (any_order and queue.first_arrival()) or queue.head():
            flow, count = task.flow, task.count
            if (
                count > room
                or flow.running + count > flow.max_running
                or task.tensors != first.tensors
                or task.priority != first.priority
                or task.top != first.top
                or not earliest <= task.deadline <= latest
                or (task.leases or task.deaths or task.affinity is not None)
                or (
                    flow.row_bytes != first.flow.row_bytes
                    and model.result_bytes(task, job.rows_each) != result_bytes
                )
            ):
                return
            if result_bytes > task.covered:
                if self._backpressure.room_for(task, result_bytes) < count:
                    return
                self._backpressure.reserve(task, result_bytes)
            move(task, _HELD, first.withdraw, count * job.rows_each)
            job.subtasks.append(task)
            room -= count

    def _hand_over(self, model: ModelState, job: DispatchedJob, result_bytes: int, now: float) -> None:
        worker, tasks, first = job.replica.worker, job.subtasks, job.subtasks[0]
        worker.dispatched_jobs[job.id] = job
        worker.hold(job, tasks, 1, now)
        waits = self.catalog.stats[model.name].queued
        for task in tasks:
            task.started, task.place = now, job.count
            job.count += task.count
            waits.observe(now - task.arrived, task.count)
        parts, places = first.parts, None
        if len(tasks) > 1:
            parts = [b"".join([task.parts[index] for task in tasks]) for index in range(len(parts))]
        else:
            job.may_lend = first.root is not None and worker.shares_memory
        if first.leases:
            job.leases = hold_all(first.places)
            if worker.shares_memory:
                places = [at.place if at else None for at in first.places]
                parts = [b"" if at else part for part, at in zip(parts, places, strict=True)]
        ttl_ms = None if first.deadline == math.inf else max(0.0, first.deadline - now) * 1000
        waited_ms, overload = (now - first.arrived) * 1000, now < model.overloaded_until
        terms = (ttl_ms, first.priority, waited_ms, overload, first.top, places, first.caught, job.excused)
        worker.jobs_out.append(
            Job(job.id, model.name, job.count, first.tensors, *terms, result_bytes, job.may_lend)
        )
        worker.parts_out += parts
        self._with_jobs[worker] = None
        if len(worker.jobs_out) >= _JOBS_PER_MESSAGE:
            self._send_jobs(worker, now)

    def _send_jobs(self, worker: WorkerState, now: float) -> None:
        if worker.jobs_out:
            self._outbox.to_worker(worker.peer, Jobs(worker.jobs_out), worker.parts_out)
            worker.jobs_out, worker.parts_out, worker.told = [], [], now

    def validate(self) -> int:
        """Returns the bytes that are reserved for results."""
        tasks: list[Task] = []
        for model in self.catalog.entries.values():
            if model.queue.requests or model.queue.flows:
                model.queue.validate()
            tasks += model.waiting()
        for worker in self.workers.values():
            tasks += worker.validate()
        assert not any(task.reserved for task in self._backpressure.tasks()), "a parked task holds room"
        return sum(task.reserved * task.count * len(task.reserved_in) for task in tasks)
