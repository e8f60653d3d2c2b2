"""Hands tasks to workers against their credit, and takes their answers.

A task that ends while a worker holds it keeps its credit until the worker answers or dies; such an answer is
discarded.
"""

import math
import random
from functools import partial
from itertools import count

from inferlane_broker.models import Model
from inferlane_broker.outbox import Outbox
from inferlane_broker.placement import candidates, choose_slot, is_stale, portion
from inferlane_broker.stats import FleetStats
from inferlane_broker.task import State, Task
from inferlane_broker.tracker import Tracker
from inferlane_broker.workers import Holding, Slot, Worker, rows_in
from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import CODES, DEADLINE_EXCEEDED, WORKER_LOST, ProtocolError, quoted
from inferlane_schemas.messages import Answer, Answers, Failure, Job, Jobs, Recall, Register

# A request ends as worker_lost once this many workers died holding it, the later ones holding nothing else.
MAX_DEATHS = 3
_JOBS_PER_MESSAGE = 256
_MAX_BIAS = 1.25


def _is_last_chance(holding: Holding) -> bool:
    return holding.parts[0].deaths == MAX_DEATHS - 1


class Dispatcher:
    def __init__(self, tracker: Tracker, outbox: Outbox, broker_name: str) -> None:
        self._broker_name = broker_name
        self.catalog = tracker.catalog
        self.workers: dict[bytes, Worker] = {}
        self.fleet = FleetStats()
        self._tracker = tracker
        self._backpressure = tracker.backpressure
        self._outbox = outbox
        self._job_ids = count()
        self._with_suspects: dict[Model, None] = {}
        self._with_jobs: dict[Worker, None] = {}

    def has_work(self) -> bool:
        queued = self._with_suspects or any(model.queue.requests for model in self.catalog.entries.values())
        return bool(queued) or any(worker.holdings for worker in self.workers.values())

    # Workers

    def register(self, peer: bytes, registration: Register, now: float) -> None:
        if not (worker := self.workers.get(peer)):
            stats = self.fleet.joined(registration.name, {w.registration.name for w in self.workers.values()})
            worker = self.workers[peer] = Worker(peer, registration, heard=now, told=now, stats=stats)
        if registration.shared and not worker.registration.shared:
            for holding in worker.holdings.values():
                holding.excused = _is_last_chance(holding)
        worker.registration = registration
        if registration.shared:
            worker.bias = random.Random(self._broker_name + registration.name).uniform(1, _MAX_BIAS)
        for offer in registration.offers:
            model = self.catalog.on_offer(offer.info, registration.device, now)
            if slot := worker.slots.get(model.name):
                slot.info, slot.credit = offer.info, offer.credit
            elif not worker.leaving:
                self._unpin_all(model)
                worker.slots[model.name] = Slot(worker, offer.info, offer.credit)
                model.slots.append(worker.slots[model.name])
            self._tracker.stir(model)
        self._stir_pipelines()

    def _stir_pipelines(self) -> None:
        """Their capacity follows that of their nodes' workers."""
        for model in self.catalog.pipelines:
            self._tracker.stir(model)

    def retire(self, worker: Worker, now: float) -> None:
        """Give the worker nothing more."""
        if worker.leaving:
            return
        worker.leaving = True
        for name, slot in worker.slots.items():
            model = self.catalog.entries[name]
            self._unpin_all(model)
            model.remove_slot(slot, now)
            self._tracker.stir(model)

    def _unpin_all(self, model: Model) -> None:
        """Keys move when workers come or go."""
        for slot in model.slots:
            while slot.pinned:
                if (task := slot.pinned.popleft()).state is State.PINNED:
                    self._tracker.submit(task)

    def _stir_models_of(self, worker: Worker) -> None:
        for name in worker.slots:
            self._tracker.stir(self.catalog.entries[name])

    def lose(self, worker: Worker, now: float) -> None:
        """Take back all that the worker held."""
        # A worker's further connections have its name, a slash and more. They are lost along with it.
        if (worker.holdings or not worker.leaving) and "/" not in worker.registration.name:
            self.fleet.count_restart()
        self.retire(worker, now)
        del self.workers[worker.peer]
        for holding in worker.holdings.values():
            model = self.catalog.entries[holding.slot.info.name]
            if holding.lease:
                holding.lease.forfeit()
            for task in holding.parts:
                if task.state is State.DONE:
                    continue
                self._tracker.move(task, State.SUSPECT)
                task.deaths += not holding.excused
                if task.deaths >= MAX_DEATHS:
                    message = (
                        f"model {quoted(model.name)}: {task.deaths} workers crashed or hung while they held "
                        "this request; it is probably the cause, so do not send it again"
                    )
                    self._tracker.fail(task, Failure(WORKER_LOST, message), now)
                else:
                    self.catalog.stats[model.name].redeliveries += task.count
                    model.suspects.append(task)
                    self._with_suspects[model] = None
        worker.holdings.clear()

    def on_answers(self, worker: Worker, message: Answers, frames: Frames, now: float) -> None:
        worker.progressed = now
        if worker.stalled != message.stalled:
            worker.stalled = message.stalled
            self._stir_models_of(worker)
        if message.trying is not None and message.trying in worker.holdings:
            worker.holdings[message.trying].excused = False
        for report in message.batches:
            if report.model in worker.slots:
                self.catalog.stats[report.model].ran(report)
                worker.stats.busy_s += report.prepare_s + report.run_s
        for name, credit in (message.credits or {}).items():
            if slot := worker.slots.get(name):
                slot.credit = credit
                self._tracker.stir(self.catalog.entries[name])
                self._stir_pipelines()
        position = 0
        for answer in message.answers:
            payload = frames[position : position + len(answer.tensors)]
            position += len(answer.tensors)
            if answer.error and answer.error.code not in CODES:
                raise ProtocolError(f"unknown error code {quoted(answer.error.code)}")
            task = self._answered_part(worker, answer)
            if task.state is not State.DONE:
                self._on_answer(worker, task, answer, payload, now)

    def _on_answer(self, worker: Worker, task: Task, answer: Answer, frames: Frames, now: float) -> None:
        if size := answer.result_bytes or (answer.tensors and sum(map(len, frames)) / task.count):
            self.catalog.entries[task.flow.model].note_result(task, size)
        if answer.returned:
            self._tracker.submit(task)
        elif answer.error and answer.error.code == DEADLINE_EXCEEDED and task.deadline < math.inf:
            self._tracker.move(task, State.HOPELESS)
        else:
            worker.answered += task.count
            self._tracker.end(task, answer, frames, now)

    def _answered_part(self, worker: Worker, answer: Answer) -> Task:
        """Take the requests that an answer is for out of their job, and give the worker their credit back."""
        if (holding := worker.holdings.get(answer.id)) and answer.count:
            seq, slot = holding.first_seq + answer.first, holding.slot
            for part in holding.parts:
                if part.seq <= seq and seq + answer.count <= part.seq + part.count:
                    if part.seq < seq:
                        holding.parts.append(self._tracker.split(part, seq - part.seq))
                    if answer.count < part.count:
                        part = self._tracker.split(part, answer.count)
                    else:
                        holding.parts.remove(part)
                    if not holding.parts:
                        del worker.holdings[answer.id]
                        if holding.lease:
                            holding.lease.let_go()
                    slot.rows -= part.count * holding.rows_each
                    slot.bytes -= part.count * part.unit_bytes
                    self._tracker.stir(self.catalog.entries[slot.info.name])
                    return part
        raise ProtocolError(f"it answered requests of job {answer.id} that it does not hold")

    def _recall(self, holding: Holding, now: float) -> None:
        if all(part.state is State.DONE for part in holding.parts):
            self._outbox.to_worker(holding.slot.worker.peer, Recall([holding.id]))

    # Handing out

    def dispatch(self, now: float) -> None:
        if self._with_suspects:
            self._dispatch_suspects(now)
        while stirred := self._tracker.take_stirred():
            for model in stirred:
                if model.pipeline:
                    model.pipeline.start_requests(now)
                else:
                    self._dispatch_queue(model, now)
        for worker in self._with_jobs:
            self._send_jobs(worker, now)
        self._with_jobs.clear()

    def _dispatch_queue(self, model: Model, now: float) -> None:
        for own in model.slots:
            while own.pinned and (own.pinned[0].state is not State.PINNED or own.takes(own.pinned[0])):
                if (pinned := own.pinned.popleft()).state is State.PINNED:
                    self._dispatch_task(model, pinned, own, now)
        while task := model.queue.head():
            if slot := choose_slot(model, task, now):
                self._dispatch_task(model, task, slot, now)
            elif task.affinity is not None and any(not each.rows or each.takes(task) for each in model.slots):
                # Its own worker is full, but another could take what waits behind it.
                self._tracker.move(task, State.PINNED)
                candidates(model, task)[0].pinned.append(task)
            else:
                return

    def _dispatch_task(self, model: Model, task: Task, slot: Slot, now: float) -> None:
        rows_each, result_bytes = rows_in(slot.info, task.tensors), model.result_bytes(task)
        count, stale = portion(model, slot, task, rows_each), is_stale(model, slot, task, now)
        if stale:
            model.overloaded_until = now + 4 * slot.credit.batch_s
            self._tracker.move(self._tracker.split(task, count), State.HOPELESS)
        elif taken := self._tracker.take_next(model, task, count, result_bytes):
            self._backpressure.reserve(taken, result_bytes)
            self._hand_over(taken, slot, rows_each, now, alone=False)

    def _dispatch_suspects(self, now: float) -> None:
        """Run each suspect on a worker that holds nothing else, so that a crash names its cause."""
        for worker in self.workers.values():
            worker.reserved = any(holding.alone for holding in worker.holdings.values())
            self._stir_models_of(worker)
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
                    task = (
                        self._tracker.split(suspects[0], 1) if suspects[0].count > 1 else suspects.popleft()
                    )
                    self._hand_over(task, slot, rows_in(slot.info, task.tensors), now, alone=True)

    def _hand_over(self, task: Task, slot: Slot, rows_each: int, now: float, alone: bool) -> None:
        worker = slot.worker
        if not worker.holdings:
            worker.progressed = now
        holding = Holding(next(self._job_ids), slot, task.seq, rows_each, [task], alone)
        holding.excused = worker.registration.shared and _is_last_chance(holding)
        worker.holdings[holding.id] = holding
        self._tracker.move(task, State.HELD, partial(self._recall, holding), task.count * rows_each)
        slot.rows += task.count * rows_each
        slot.bytes += task.count * task.unit_bytes
        ttl_ms = None if task.deadline == math.inf else max(0.0, task.deadline - now) * 1000
        waited_s = now - task.arrived
        model = self.catalog.entries[task.flow.model]
        self.catalog.stats[model.name].queued.observe(waited_s, task.count)
        overload = now < model.overloaded_until
        frames, ref, offsets = task.frames, None, None
        if task.shared:
            holding.lease = lease = task.shared[0]
            lease.hold()
            if worker.shares_memory and lease.segment:
                ref, offsets = lease.segment.ref, task.shared[1]
                frames = [frame if at is None else b"" for frame, at in zip(frames, offsets, strict=True)]
        terms = (ttl_ms, task.priority, waited_s * 1000, overload, task.top, ref, offsets, task.caught)
        worker.jobs_out.append(
            Job(holding.id, model.name, task.count, task.tensors, *terms, holding.excused, task.reserved)
        )
        worker.frames_out += frames
        self._with_jobs[worker] = None
        if len(worker.jobs_out) >= _JOBS_PER_MESSAGE:
            self._send_jobs(worker, now)

    def _send_jobs(self, worker: Worker, now: float) -> None:
        if worker.jobs_out:
            self._outbox.to_worker(worker.peer, Jobs(worker.jobs_out), worker.frames_out)
            worker.jobs_out, worker.frames_out, worker.told = [], [], now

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
