"""What becomes of the requests that a worker held when it died or hung.

Most deaths have nothing to do with the requests. So after the first, they all go back to their queue and run
in batches on every worker. After a second, each is a suspect, and runs with no neighbours so that a further
death names its cause. A request ends as `worker_lost` once `MAX_DEATHS` workers have died with it, and
`_LONE_DEATHS` of those ran nothing else.
"""

from collections.abc import Callable, Collection

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import candidates
from inferlane_broker.scheduling.worker_state import DispatchedJob, Replica, WorkerState
from inferlane_schemas.errors import WORKER_LOST, quoted
from inferlane_schemas.wire.common import Failure

MAX_DEATHS = 3
_LONE_DEATHS = 2
SUSPECT_AFTER_DEATHS = 2


def is_last_chance(dispatched: DispatchedJob) -> bool:
    """Whether a crash would end the request. One that hung before ends only by hanging again."""
    task = dispatched.subtasks[0]
    is_last = task.deaths + 1 >= MAX_DEATHS and task.lone_deaths + 1 >= _LONE_DEATHS
    return is_last and dispatched.alone and not task.hung


def _is_one_request(dispatched_jobs: Collection[DispatchedJob]) -> bool:
    return sum(subtask.count for dispatched in dispatched_jobs for subtask in dispatched.subtasks) == 1


class Recovery:
    def __init__(self, tracker: Tracker, run_alone: Callable[[Task, Replica, float], None]) -> None:
        self.with_suspects: dict[ModelState, None] = {}
        self._tracker = tracker
        self._catalog = tracker.catalog
        self._run_alone = run_alone
        # The workers that were last given a suspect; and whether one of them has just finished it.
        self._trying: set[WorkerState] = set()
        self._paused = False

    def after_death(self, worker: WorkerState, now: float) -> None:
        self._trying.discard(worker)
        dispatched_jobs = list(worker.dispatched_jobs.values())
        lone = _is_one_request(dispatched_jobs) and not worker.registration.shared
        for dispatched in dispatched_jobs:
            # A request that hung before ran beside other models, and any of them may have crashed the worker.
            beside_others = dispatched.alone and dispatched.subtasks[0].hung and not lone
            self._take_back(
                dispatched, not (dispatched.excused or beside_others), lone or dispatched.alone, False, now
            )

    def after_hang(
        self, dispatched_jobs: list[DispatchedJob], running: Collection[int], shared: bool, now: float
    ) -> None:
        """Only the jobs in `running` were in the run that hung."""
        lone = (
            _is_one_request([dispatched for dispatched in dispatched_jobs if dispatched.id in running])
            and not shared
        )
        for dispatched in dispatched_jobs:
            blamed = dispatched.id in running and not dispatched.excused
            self._take_back(dispatched, blamed, lone or dispatched.alone, blamed, now)

    def _take_back(self, dispatched: DispatchedJob, blamed: bool, lone: bool, hung: bool, now: float) -> None:
        model = self._catalog.entries[dispatched.replica.info.name]
        if dispatched.lease:
            dispatched.lease.forfeit()
        for task in dispatched.subtasks:
            # A node's task is withdrawn when its request starts again, and that must not clear its record.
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
                self._catalog.stats[model.name].redeliveries += task.count
                self.retry(model, task)
            else:
                request.inherit_deaths(task)

    def retry(self, model: ModelState, task: Task) -> None:
        """For a task that a worker held and did not run to its end."""
        if task.deaths < SUSPECT_AFTER_DEATHS:
            self._tracker.submit(task)
        else:
            self._tracker.move(task, State.SUSPECT)
            model.suspects.append(task)
            self.with_suspects[model] = None

    def run_suspects(self, workers: Collection[WorkerState], now: float) -> None:
        """Run each model's next suspect on a worker that holds nothing else.

        A worker names a run that hangs. So a suspect of a hang needs only its own model to be free there, and
        holds up no other model while it hangs again.
        """
        for worker in workers:
            worker.reserved = False
            for replica in worker.replicas.values():
                replica.reserved = False
                self._tracker.stir(self._catalog.entries[replica.info.name])
            for dispatched in worker.dispatched_jobs.values():
                if dispatched.alone:
                    _reserve(dispatched.replica, dispatched.subtasks[0])
        if finished := {worker for worker in self._trying if not worker.dispatched_jobs}:
            self._trying -= finished
            self._paused = True
            return
        for model in list(self.with_suspects):
            suspects = model.suspects
            while suspects and suspects[0].state is not State.SUSPECT:
                suspects.popleft()
            if any(replica.reserved or replica.worker.reserved for replica in model.replicas):
                continue
            if suspects and model.replicas:
                self._try_next(model, now)
            elif not suspects and not any(_holds_suspect(worker, model) for worker in workers):
                del self.with_suspects[model]

    def end_pause(self) -> bool:
        """Between two suspects, a worker takes other work once. Then `run_suspects` must be called again."""
        paused, self._paused = self._paused, False
        return paused

    def _try_next(self, model: ModelState, now: float) -> None:
        task = model.suspects[0]

        def is_occupied(replica: Replica) -> bool:
            return bool(replica.rows if task.hung else replica.worker.dispatched_jobs)

        replica = min(
            candidates(model, task), key=lambda s: (s.worker.mute, is_occupied(s), s.backlog(now)[0])
        )
        _reserve(replica, task)
        if not is_occupied(replica):
            self._trying.add(replica.worker)
            self._run_alone(
                self._tracker.split(task, 1) if task.count > 1 else model.suspects.popleft(), replica, now
            )


def _reserve(replica: Replica, suspect: Task) -> None:
    if suspect.hung:
        replica.reserved = True
    else:
        replica.worker.reserved = True


def _holds_suspect(worker: WorkerState, model: ModelState) -> bool:
    return any(
        each.alone and each.replica.info.name == model.name for each in worker.dispatched_jobs.values()
    )
