"""Hands tasks to workers as jobs, against their credit, and keeps the account of what each worker holds."""

import math
import random
from functools import partial
from itertools import count

from inferlane_broker.capacity.leases import hold_all
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.counters import FleetStats
from inferlane_broker.scheduling.answers import AnswerTaker
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.merging import merge_into
from inferlane_broker.scheduling.recovery import SUSPECT_AFTER_DEATHS, Recovery, is_final_retry
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import (
    all_fit,
    candidates,
    choose_replica,
    is_stale,
    portion,
)
from inferlane_broker.scheduling.worker_state import DispatchedJob, Replica, WorkerState, rows_in
from inferlane_schemas.errors import UNAVAILABLE
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import Answers, Job, Jobs, Recall, Register, Stuck

_JOBS_PER_MESSAGE = 256
_HELD = State.HELD
# The upper end of `WorkerState.bias`.
_MAX_BIAS = 1.25
# No caller sees it: a pipeline answers any failure of a chain by running its nodes one by one.
_UNCHAINED = Failure(UNAVAILABLE, "its models cannot run as a chain")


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
        self._answers = AnswerTaker(tracker, self._recovery, outbox)
        # The models whose requests linger, each with the time at which they must leave.
        self._lingering: dict[ModelState, float] = {}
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
                name: each
                for name, each in worker.replicas.items()
                if each.offered or each.links or each.rows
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
        # The record itself lasts until the next garbage collection, and must not keep the memory mapped.
        worker.segment = None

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
                self.catalog.stats_for(report.model).ran(report)
                worker.stats.busy_s += report.prepare_s + report.run_s
        for name, credit in (message.credits or {}).items():
            if replica := worker.replicas.get(name):
                replica.credit = credit
                self._tracker.mark_dirty(self.catalog.entries[name])
                self._tracker.mark_pipelines_dirty()
        position = 0
        for answer in message.answers:
            self._answers.take(
                worker, answer, parts[position : (position := position + len(answer.tensors))], now
            )

    def _recall(self, job: DispatchedJob, now: float) -> None:
        if job.subtasks and all(subtask.state is State.DONE for subtask in job.subtasks):
            self._outbox.to_worker(job.replica.worker.peer, Recall([job.id]))

    # Handing out

    def next_wake(self) -> float:
        return min(self._lingering.values()) if self._lingering else math.inf

    def dispatch(self, now: float) -> None:
        if self._lingering:
            for model in [model for model, until in self._lingering.items() if until <= now]:
                self._end_lingering(model)
                self._tracker.mark_dirty(model)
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
        while dirty := self._tracker.take_dirty(now):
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
        queue, lingering = model.queue, model.lingering
        if model.first and not model.replicas:
            for waiting in list(queue.tasks()):
                self._tracker.fail(waiting, _UNCHAINED, now)
        if lingering.is_possible and (until := lingering.review(queue, model.replicas, now)) > now:
            self._lingering[model] = until
            return
        # Order does not matter if all can leave now. That is judged by the first, and holds for its like.
        first = queue.first_arrival()
        alike = first.tensors if first and (queue.requests == 1 or all_fit(model, first, now)) else None
        while queue.requests:
            task = None if alike is None else queue.first_arrival()
            if not (any_order := task is not None and task.tensors == alike):
                task = queue.head()
            if not task:
                break
            if task.deaths >= SUSPECT_AFTER_DEATHS and model.first:
                # Only one model at a time can show which is to blame.
                self._tracker.fail(task, _UNCHAINED, now)
            elif task.deaths >= SUSPECT_AFTER_DEATHS:
                # A node's task inherits the deaths of a pipeline request that was started again.
                self._recovery.retry(model, task)
            elif replica := (lingering.tasks and lingering.replica_for(task)) or choose_replica(
                model, task, now
            ):
                self._dispatch_task(model, task, replica, now, any_order)
            elif task.affinity is not None and any(
                not each.rows or each.takes(task) for each in model.replicas
            ):
                # The worker for this task's key is full, but another could take the tasks behind it.
                self._tracker.move(task, State.PINNED)
                candidates(model, task)[0].pinned.append(task)
            else:
                break
        if lingering.tasks:
            self._end_lingering(model)

    def _end_lingering(self, model: ModelState) -> None:
        model.lingering.end()
        self._lingering.pop(model, None)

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
            if model.queue.requests:
                merge_into(job, model, self._tracker, result_bytes, any_order)
            self._hand_over(model, job, taken.reserved or result_bytes, now)

    def _run_alone(self, task: Task, replica: Replica, now: float) -> None:
        job = self._new_job(task, replica, rows_in(replica.info, task.tensors), alone=True)
        job.excused = replica.worker.registration.shared and is_final_retry(job)
        self._hand_over(self.catalog.entries[task.flow.model], job, task.reserved or task.covered, now)

    def _new_job(self, task: Task, replica: Replica, rows_each: int, alone: bool) -> DispatchedJob:
        job = DispatchedJob(next(self._job_ids), replica, rows_each, [task], alone, task.deadline)
        self._tracker.move(task, _HELD, partial(self._recall, job), task.count * rows_each)
        return job

    def _hand_over(self, model: ModelState, job: DispatchedJob, result_bytes: int, now: float) -> None:
        worker, tasks, first = job.replica.worker, job.subtasks, job.subtasks[0]
        worker.dispatched_jobs[job.id] = job
        worker.hold(job, tasks, 1, now)
        waits = self.catalog.stats[model.first or model.name].queued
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
        ttl_ms = (
            None if first.deadline == math.inf else max(0.0, first.deadline - first.unread_s - now) * 1000
        )
        waited_ms, overload = (now - first.arrived) * 1000, now < model.overloaded_until
        terms = (ttl_ms, first.priority, waited_ms, overload, first.reduction, places, first.caught)
        worker.jobs_out.append(
            Job(
                job.id,
                model.name,
                job.count,
                first.tensors,
                *terms,
                job.excused,
                result_bytes,
                job.may_lend,
                first.origin,
                job.alone,
                job.replica.links,
            )
        )
        worker.parts_out += parts
        self._with_jobs[worker] = None
        if len(worker.jobs_out) >= _JOBS_PER_MESSAGE:
            self._send_jobs(worker, now)

    def _send_jobs(self, worker: WorkerState, now: float) -> None:
        if worker.jobs_out:
            self._outbox.to_worker(worker.peer, Jobs(worker.jobs_out, now), worker.parts_out)
            worker.jobs_out, worker.parts_out, worker.told = [], [], now

    def validate(self) -> int:
        """Returns the bytes that are reserved for results."""
        tasks: list[Task] = []
        for model in self.catalog.entries.values():
            if model.queue.requests or model.queue.flows:
                model.queue.validate()
            tasks += model.waiting()
            assert bool(model.lingering.tasks) == (model in self._lingering), "requests linger with no end"
        for worker in self.workers.values():
            tasks += worker.validate()
        assert not any(task.reserved for task in self._backpressure.tasks()), "a parked task holds room"
        return sum(task.reserved * task.count * len(task.reserved_in) for task in tasks)
