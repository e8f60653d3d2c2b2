"""Hands tasks to workers against their credit, and takes their answers.

A task that ends while a worker holds it keeps its credit until the worker answers or dies; such an answer is
discarded.
"""

import math
import random
from functools import partial
from itertools import count

from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.counters import FleetStats
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.recovery import SUSPECT_AFTER_DEATHS, Recovery, is_last_chance
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import candidates, choose_replica, is_stale, portion
from inferlane_broker.scheduling.worker_state import DispatchedJob, Replica, WorkerState, rows_in
from inferlane_schemas.errors import CODES, DEADLINE_EXCEEDED, ProtocolError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.worker import Answer, Answers, Job, Jobs, Recall, Register, Stuck

_JOBS_PER_MESSAGE = 256
_MAX_BIAS = 1.25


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
        return (
            queued
            or bool(self._recovery.with_suspects)
            or any(w.dispatched_jobs for w in self.workers.values())
        )

    # Workers

    def register(self, peer: bytes, registration: Register, now: float) -> WorkerState:
        if not (worker := self.workers.get(peer)):
            stats = self.stats.joined(registration.name, {w.registration.name for w in self.workers.values()})
            worker = self.workers[peer] = WorkerState(peer, registration, heard=now, told=now, stats=stats)
        if registration.shared and not worker.registration.shared:
            for dispatched in worker.dispatched_jobs.values():
                dispatched.excused = is_last_chance(dispatched)
        worker.registration = registration
        if registration.shared:
            worker.bias = random.Random(self._broker_name + registration.name).uniform(1, _MAX_BIAS)
        return worker

    def serve_with(self, model: ModelState, replicas: list[Replica], now: float) -> None:
        """From now on, only these get the model's requests."""
        if set(replicas) != set(model.replicas):
            self._unpin_all(model)
            model.replicas, model.unserved_since = replicas, now
        self._tracker.stir(model)
        self._tracker.stir_pipelines()

    def pin_version(self, replica: Replica) -> None:
        """The replica's ports are changing. Jobs on their way may meet a version that they do not fit."""
        for dispatched in replica.worker.dispatched_jobs.values():
            if dispatched.replica is replica and dispatched.only_version is None:
                dispatched.only_version = replica.info.version

    def names_in_workers(self) -> set[str]:
        """The models that any worker offers, or still holds requests for. Other replicas are let go."""
        names: set[str] = set()
        for worker in self.workers.values():
            worker.replicas = {
                name: replica for name, replica in worker.replicas.items() if replica.offered or replica.rows
            }
            names.update(worker.replicas)
        return names

    def set_mute(self, worker: WorkerState, mute: bool) -> None:
        worker.mute = mute
        self._stir_models_of(worker)

    def _unpin_all(self, model: ModelState) -> None:
        """Keys move when workers come or go."""
        for replica in model.replicas:
            while replica.pinned:
                if (task := replica.pinned.popleft()).state is State.PINNED:
                    self._tracker.submit(task)

    def _stir_models_of(self, worker: WorkerState) -> None:
        for name in worker.replicas:
            self._tracker.stir(self.catalog.entries[name])

    def lose(self, worker: WorkerState, now: float) -> None:
        """Take back all that the worker held. Its offers must be withdrawn next."""
        del self.workers[worker.peer]
        self._recovery.after_death(worker, now)
        worker.dispatched_jobs.clear()

    def on_stuck(self, worker: WorkerState, message: Stuck, now: float) -> None:
        dispatched_jobs = [
            worker.dispatched_jobs.pop(number) for number in message.ids if number in worker.dispatched_jobs
        ]
        for dispatched in dispatched_jobs:
            for subtask in dispatched.subtasks:
                worker.hold(
                    dispatched.replica,
                    -subtask.count * dispatched.rows_each,
                    -subtask.count * subtask.unit_bytes,
                    now,
                )
        self._recovery.after_hang(dispatched_jobs, message.running, worker.registration.shared, now)
        self._stir_models_of(worker)

    def on_answers(self, worker: WorkerState, message: Answers, parts: Parts, now: float) -> None:
        if worker.stalled != message.stalled:
            worker.stalled = message.stalled
            for name, each in worker.replicas.items():
                each.stalled = name in message.stalled
            self._stir_models_of(worker)
        if message.trying is not None and message.trying in worker.dispatched_jobs:
            worker.dispatched_jobs[message.trying].excused = False
        for report in message.batches:
            if report.model in worker.replicas:
                self.catalog.stats[report.model].ran(report)
                worker.stats.busy_s += report.prepare_s + report.run_s
        for name, credit in (message.credits or {}).items():
            if replica := worker.replicas.get(name):
                replica.credit = credit
                self._tracker.stir(self.catalog.entries[name])
                self._tracker.stir_pipelines()
        position = 0
        for answer in message.answers:
            payload = parts[position : position + len(answer.tensors)]
            position += len(answer.tensors)
            if answer.error and answer.error.code not in CODES:
                raise ProtocolError(f"unknown error code {quoted(answer.error.code)}")
            dispatched, task = self._answered_part(worker, answer, now)
            if task.state is not State.DONE:
                self._on_answer(dispatched, task, answer, payload, now)

    def _on_answer(
        self, dispatched: DispatchedJob, task: Task, answer: Answer, parts: Parts, now: float
    ) -> None:
        model = self.catalog.entries[task.flow.model]
        if size := answer.result_bytes or (answer.tensors and sum(map(len, parts)) / task.count):
            model.note_result(task, size)
        if answer.returned or dispatched.only_version not in (None, answer.version):
            self._recovery.retry(model, task)
        elif answer.error and answer.error.code == DEADLINE_EXCEEDED and task.deadline < math.inf:
            self._tracker.give_up(task, now)
        else:
            dispatched.replica.worker.answered += task.count
            self._tracker.end(task, answer, parts, now)

    def _answered_part(self, worker: WorkerState, answer: Answer, now: float) -> tuple[DispatchedJob, Task]:
        """Take the requests that an answer is for out of their job, and give the worker their credit back."""
        if (dispatched := worker.dispatched_jobs.get(answer.id)) and answer.count:
            seq, replica = dispatched.first_seq + answer.first, dispatched.replica
            for subtask in dispatched.subtasks:
                if subtask.seq <= seq and seq + answer.count <= subtask.seq + subtask.count:
                    if subtask.seq < seq:
                        dispatched.subtasks.append(self._tracker.split(subtask, seq - subtask.seq))
                    if answer.count < subtask.count:
                        subtask = self._tracker.split(subtask, answer.count)
                    else:
                        dispatched.subtasks.remove(subtask)
                    if not dispatched.subtasks:
                        del worker.dispatched_jobs[answer.id]
                        if dispatched.lease:
                            dispatched.lease.let_go()
                    worker.hold(
                        replica,
                        -subtask.count * dispatched.rows_each,
                        -subtask.count * subtask.unit_bytes,
                        now,
                    )
                    self._tracker.stir(self.catalog.entries[replica.info.name])
                    return dispatched, subtask
        raise ProtocolError(f"it answered requests of job {answer.id} that it does not hold")

    def _recall(self, dispatched: DispatchedJob, now: float) -> None:
        if all(subtask.state is State.DONE for subtask in dispatched.subtasks):
            self._outbox.to_worker(dispatched.replica.worker.peer, Recall([dispatched.id]))

    # Handing out

    def dispatch(self, now: float) -> None:
        recovery = self._recovery
        if recovery.with_suspects:
            recovery.run_suspects(self.workers.values(), now)
        self._dispatch_stirred(now)
        if recovery.end_pause():
            recovery.run_suspects(self.workers.values(), now)
            self._dispatch_stirred(now)
        for worker in self._with_jobs:
            self._send_jobs(worker, now)
        self._with_jobs.clear()

    def _dispatch_stirred(self, now: float) -> None:
        while stirred := self._tracker.take_stirred():
            for model in stirred:
                if model.pipeline:
                    model.pipeline.start_requests(now)
                else:
                    self._dispatch_queue(model, now)

    def _dispatch_queue(self, model: ModelState, now: float) -> None:
        for own in model.replicas:
            while own.pinned and (own.pinned[0].state is not State.PINNED or own.takes(own.pinned[0])):
                if (pinned := own.pinned.popleft()).state is State.PINNED:
                    self._dispatch_task(model, pinned, own, now)
        while task := model.queue.head():
            if task.deaths >= SUSPECT_AFTER_DEATHS:
                # Its pipeline's request was a suspect before it started again.
                self._recovery.retry(model, task)
            elif replica := choose_replica(model, task, now):
                self._dispatch_task(model, task, replica, now)
            elif task.affinity is not None and any(
                not each.rows or each.takes(task) for each in model.replicas
            ):
                # Its own worker is full, but another could take what waits behind it.
                self._tracker.move(task, State.PINNED)
                candidates(model, task)[0].pinned.append(task)
            else:
                return

    def _dispatch_task(self, model: ModelState, task: Task, replica: Replica, now: float) -> None:
        rows_each, result_bytes = rows_in(replica.info, task.tensors), model.result_bytes(task)
        count, stale = portion(model, replica, task, rows_each), is_stale(model, replica, task, now)
        if stale:
            model.overloaded_until = now + 4 * replica.credit.batch_s
            self._tracker.give_up(self._tracker.split(task, count), now)
        elif taken := self._tracker.take_next(model, task, count, result_bytes):
            self._backpressure.reserve(taken, result_bytes)
            self._hand_over(taken, replica, rows_each, now, alone=False)

    def _run_alone(self, task: Task, replica: Replica, now: float) -> None:
        self._hand_over(task, replica, rows_in(replica.info, task.tensors), now, alone=True)

    def _hand_over(self, task: Task, replica: Replica, rows_each: int, now: float, alone: bool) -> None:
        worker = replica.worker
        dispatched = DispatchedJob(next(self._job_ids), replica, task.seq, rows_each, [task], alone)
        dispatched.excused = worker.registration.shared and is_last_chance(dispatched)
        worker.dispatched_jobs[dispatched.id] = dispatched
        self._tracker.move(task, State.HELD, partial(self._recall, dispatched), task.count * rows_each)
        worker.hold(replica, task.count * rows_each, task.count * task.unit_bytes, now)
        task.started = now
        ttl_ms = None if task.deadline == math.inf else max(0.0, task.deadline - now) * 1000
        waited_s = now - task.arrived
        model = self.catalog.entries[task.flow.model]
        self.catalog.stats[model.name].queued.observe(waited_s, task.count)
        overload = now < model.overloaded_until
        parts, ref, offsets = task.parts, None, None
        if task.shared:
            dispatched.lease = lease = task.shared[0]
            lease.hold()
            if worker.shares_memory and lease.segment:
                ref, offsets = lease.segment.ref, task.shared[1]
                parts = [part if at is None else b"" for part, at in zip(parts, offsets, strict=True)]
        terms = (ttl_ms, task.priority, waited_s * 1000, overload, task.top, ref, offsets, task.caught)
        worker.jobs_out.append(
            Job(
                dispatched.id, model.name, task.count, task.tensors, *terms, dispatched.excused, task.reserved
            )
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
