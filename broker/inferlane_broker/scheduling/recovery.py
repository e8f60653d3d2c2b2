"""Retries the requests that a worker held when it died or hung, and finds a request that kills workers.

1. Most deaths have nothing to do with the requests. So after its first, a task goes back to its queue, and
   runs in batches on any worker.
2. After a second death each of its requests is a suspect. A worker is emptied and runs one suspect alone, so
   that a further death shows the cause. Between two suspects, the worker takes other work once.
3. A request ends as `worker_lost` once `MAX_DEATHS` workers have died with it, and `_LONE_DEATHS` of those
   ran nothing else. So deaths beside neighbours are never enough to fail a request.
"""

from collections.abc import Callable, Collection

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import candidates
from inferlane_broker.scheduling.worker_state import DispatchedJob, Replica, WorkerState, requests_in
from inferlane_schemas.errors import WORKER_LOST, quoted
from inferlane_schemas.wire.common import Failure

MAX_DEATHS = 3
_LONE_DEATHS = 2
SUSPECT_AFTER_DEATHS = 2


def is_final_retry(job: DispatchedJob) -> bool:
    """Whether a crash would now end the request. A request that hung before ends only by hanging again."""
    task = job.subtasks[0]
    is_last = task.deaths + 1 >= MAX_DEATHS and task.lone_deaths + 1 >= _LONE_DEATHS
    return is_last and job.alone and not task.hung


class Recovery:
    def __init__(self, tracker: Tracker, run_alone: Callable[[Task, Replica, float], None]) -> None:
        self.with_suspects: dict[ModelState, None] = {}
        self._tracker = tracker
        self._catalog = tracker.catalog
        self._run_alone = run_alone
        # The workers that run a suspect. When one finishes, retries pause so that it can take other work.
        self._given_suspects: set[WorkerState] = set()
        self._paused = False

    def after_death(self, worker: WorkerState, now: float) -> None:
        self._given_suspects.discard(worker)
        jobs = list(worker.dispatched_jobs.values())
        lone = requests_in(jobs) == 1 and not worker.registration.shared
        for job in jobs:
            # A request that hung before ran beside other models, and any of them may have crashed the worker.
            beside_others = job.alone and job.subtasks[0].hung and not lone
            self._take_back(job, not (job.excused or beside_others), lone or job.alone, False, now)

    def after_hang(
        self, jobs: list[DispatchedJob], running: Collection[int], shared: bool, now: float
    ) -> None:
        """Only the jobs in `running` were in the execution that hung."""
        lone = requests_in(job for job in jobs if job.id in running) == 1 and not shared
        for job in jobs:
            blamed = job.id in running and not job.excused
            self._take_back(job, blamed, lone or job.alone, blamed, now)

    def _take_back(self, job: DispatchedJob, blamed: bool, lone: bool, hung: bool, now: float) -> None:
        model = self._catalog.entries[job.replica.info.name]
        for lease in job.leases:
            lease.forfeit()
        for task in job.subtasks:
            # A node's task is withdrawn when its request starts again, and its deaths must still count.
            request = task.root if task.state is State.DONE else task
            if not request or request.state is State.DONE:
                continue
            task.deaths += blamed
            task.lone_deaths += blamed and lone
            task.hung = hung
            if task.deaths >= MAX_DEATHS and task.lone_deaths >= _LONE_DEATHS:
                message = (
                    f"model {quoted(model.name)}: {task.deaths} workers crashed or hung while they held "
                    "this request; it is probably the cause, so do not send it again"
                )
                self._tracker.on_withdrawal(task, None)
                self._tracker.fail(request, Failure(WORKER_LOST, message), now)
            elif request is task:
                self._catalog.stats_for(model.first or model.name).redeliveries += task.count
                self.retry(model, task)
            else:
                request.inherit_deaths(task)

    def retry(self, model: ModelState, task: Task) -> None:
        """Queue a task that a worker did not finish, or set it aside if it is a suspect.

        The dispatcher takes a suspect's chain apart first.
        """
        if task.deaths < SUSPECT_AFTER_DEATHS or model.first:
            self._tracker.submit(task)
        else:
            self._tracker.move(task, State.SUSPECT)
            model.suspects.append(task)
            self.with_suspects[model] = None

    def run_suspects(self, workers: Collection[WorkerState], now: float) -> None:
        """Run each model's next suspect on a worker that holds nothing else.

        A worker reports which execution hung. So the suspect of a hang needs only its own model to be idle
        on that worker, and holds up no other model if it hangs again.
        """
        for worker in workers:
            worker.reserved = False
            for replica in worker.replicas.values():
                replica.reserved = False
                self._tracker.mark_dirty(self._catalog.entries[replica.info.name])
            for job in worker.dispatched_jobs.values():
                if job.alone:
                    _reserve(job.replica, job.subtasks[0])
        if finished := {worker for worker in self._given_suspects if not worker.dispatched_jobs}:
            self._given_suspects -= finished
            self._paused = True
            return
        for model in list(self.with_suspects):
            suspects = model.suspects
            while suspects and suspects[0].state is not State.SUSPECT:
                suspects.popleft()
            if any(replica.reserved or replica.worker.reserved for replica in model.replicas):
                continue
            if suspects and model.replicas:
                self._retry_next(model, now)
            elif not suspects:
                jobs = (job for worker in workers for job in worker.dispatched_jobs.values())
                if not any(job.alone and job.replica.info.name == model.name for job in jobs):
                    del self.with_suspects[model]

    def end_pause(self) -> bool:
        """Whether retries paused to let a worker take other work. If so, call `run_suspects` again."""
        paused, self._paused = self._paused, False
        return paused

    def _retry_next(self, model: ModelState, now: float) -> None:
        task = model.suspects[0]

        def is_occupied(replica: Replica) -> bool:
            return bool(replica.rows if task.hung else replica.worker.dispatched_jobs)

        replica = min(
            candidates(model, task), key=lambda s: (s.worker.unresponsive, is_occupied(s), s.backlog(now)[0])
        )
        _reserve(replica, task)
        if not is_occupied(replica):
            self._given_suspects.add(replica.worker)
            suspect = self._tracker.split(task, 1) if task.count > 1 else model.suspects.popleft()
            self._run_alone(suspect, replica, now)


def _reserve(replica: Replica, suspect: Task) -> None:
    if suspect.hung:
        replica.reserved = True
    else:
        replica.worker.reserved = True
