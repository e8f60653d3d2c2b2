"""Turns a worker's answer into the end, or the retry, of each task that it covers.

A task that ends while a worker holds it keeps its credit until the worker answers or dies. That answer is
discarded.
"""

import math
from collections.abc import Iterable
from itertools import repeat

from msgspec.structs import replace

from inferlane_broker.capacity.leases import Lease, leased_at, read_shared
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.recovery import Recovery
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_state import DispatchedJob, WorkerState
from inferlane_schemas.errors import CODES, DEADLINE_EXCEEDED, InferenceError, ProtocolError, quoted
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_schemas.wire.common import STATE
from inferlane_schemas.wire.worker import Answer, Released

_DONE = State.DONE


def _shares(tasks: list[Task], part: Buffer, count: int) -> list[bytes]:
    """Each task's bytes of one tensor for `count` requests, copied so that none keeps the rest alive."""
    data, each, at = bytes(part), len(part) // count, 0
    if count == len(tasks) and each:
        return [data[start : start + each] for start in range(0, count * each, each)]
    return [data[at : (at := at + each * task.count)] for task in tasks]


def _check_passed(job: DispatchedJob, answer: Answer) -> None:
    """The frames that a function passes on must be ones that it was given. Raises ProtocolError."""
    task, passed = job.subtasks[0], answer.passed or []
    given = {index: spec.shape for index, spec in enumerate(task.tensors) if spec.image}
    pairs = zip(passed, answer.tensors, strict=False)
    if len(passed) != len(answer.tensors) or any(
        index is not None and given.get(index) != spec.shape for index, spec in pairs
    ):
        raise ProtocolError(f"it answered job {job.id} with a frame that the job does not have")


class AnswerTaker:
    def __init__(self, tracker: Tracker, recovery: Recovery, outbox: Outbox) -> None:
        self._tracker = tracker
        self._recovery = recovery
        self._outbox = outbox

    def take(self, worker: WorkerState, answer: Answer, parts: Parts, now: float) -> None:
        """Take the tasks out of their job, give the worker their credit back, and end them.

        Raises ProtocolError.
        """
        if answer.error and answer.error.code not in CODES:
            raise ProtocolError(f"unknown error code {quoted(answer.error.code)}")
        if not (job := worker.dispatched_jobs.get(answer.id)):
            raise ProtocolError(f"it answered job {answer.id}, which it does not hold")
        tracker = self._tracker
        model = tracker.catalog.entries[job.replica.info.name]
        if answer.passed:
            _check_passed(job, answer)
        if model.first and answer.no_chain:
            job.replica.standby = "the worker cannot run it"
            model.stop_serving(now)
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
        if lent:
            # Only a job of one task may lend.
            tasks[0].result_places = leased_at(lent, answer.offsets or ())
        is_returned = answer.returned or job.only_version not in (None, answer.version)
        if is_returned or (
            answer.error and answer.error.code == DEADLINE_EXCEEDED and job.deadline < math.inf
        ):
            self._take_back(model, tasks, -math.inf if is_returned else job.deadline, now)
        else:
            self._end(worker, tasks, answer, parts, now)
        if lent:
            tasks[0].result_places = ()
            lent.let_go()

    def _take_back(self, model: ModelState, tasks: list[Task], missed: float, now: float) -> None:
        """A merged job has its earliest task's deadline. If that was `missed`, it must not end the others."""
        for task in tasks:
            if task.state is _DONE:
                continue
            if task.deadline > missed:
                self._recovery.retry(model, task)
            else:
                self._tracker.give_up(task, now)

    def _end(self, worker: WorkerState, tasks: list[Task], answer: Answer, parts: Parts, now: float) -> None:
        end, error, count = self._tracker.end, answer.error, answer.count
        states: Iterable[bytes | None] = repeat(None)
        if parts and answer.tensors[-1].role == STATE:
            # As a copy, the state outlives the message or the shared memory that it came in.
            states, parts = _shares(tasks, parts[-1], count), parts[:-1]
            answer = replace(answer, tensors=answer.tensors[:-1])
        shares: Iterable[Parts] = repeat(parts)
        if len(tasks) > 1 and parts:
            shares = map(list, zip(*[_shares(tasks, part, count) for part in parts], strict=True))
        for task, share, state in zip(tasks, shares, states, strict=False):
            if task.state is _DONE:
                count -= task.count
            elif (turn := task.turn) and (refusal := turn.order.on_answer(turn, task.site, error, state)):
                end(task, Answer(0, 0, 1, error=refusal), [], now)
            else:
                end(task, answer, share, now)
        worker.answered += count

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
