"""Which worker gets the next requests, how many, and which are too stale to send."""

import hashlib
import math

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import Task
from inferlane_broker.scheduling.worker_state import Replica, rows_in

# Work shorter than this is not worth dividing between idle workers.
WORTH_SHARING_S = 0.001
# For batches quicker than this, a task is not split to fit a worker's remaining credit.
_WORTH_CUTTING_S = 0.005
# A live stream's request waits for no longer batch than this in a worker, where no newer one can replace it.
# The worker then idles for a round trip after each such batch, which is brief beside it.
_LIVE_AHEAD_S = 0.04
# A tie-breaker that prefers an idle worker to one that would run the task beside another model.
_BESIDE_S = 1e-6
# With fresher requests waiting, a request is sent only if it has this many times the time that it needs.
_MARGIN = 1.2
# Under overload, a request is given up if less than this share of a full batch's time is left for it.
_SMALLEST_SHARE = 0.3


def replica_for(model: ModelState, affinity: str) -> Replica:
    """The replica for a key, by rendezvous hashing: a worker that comes or goes moves only its own keys."""

    def weight(replica: Replica) -> bytes:
        return hashlib.sha256(f"{replica.worker.registration.name} {affinity}".encode()).digest()

    return min(model.replicas, key=weight)


def candidates(model: ModelState, task: Task) -> list[Replica]:
    if task.affinity is None or not model.replicas:
        return model.replicas
    return [replica_for(model, task.affinity)]


def _most_rows(replica: Replica, task: Task, now: float) -> int:
    """How many rows the replica may hold when it is given this task.

    A live request does not wait behind a long batch, unless another request waits there. It could then share
    that one's batch, or go ahead of it. Among live requests alone that would never end, so there it takes a
    deadline, which limits the wait.
    """
    credit = replica.credit
    if not task.flow.is_live or credit.batch_s <= _LIVE_AHEAD_S or credit.max_wait_s:
        return credit.rows
    if (replica.has_next or replica.rows > credit.batch) and (replica.lasting or task.deadline < math.inf):
        return credit.rows
    if replica.rows and replica.woken != now:
        return replica.rows
    return max(credit.live_batch or credit.batch, replica.rows)


def choose_replica(model: ModelState, task: Task, now: float) -> Replica | None:
    """Of the workers with credit for this task, the one that should finish it first."""
    best, best_s = None, math.inf
    for replica in candidates(model, task):
        if not replica.takes(task):
            continue
        credit = replica.credit
        if credit.max_wait_s and replica.rows % credit.batch:
            return replica
        may_wait = task.flow.is_live and replica.rows
        if may_wait and replica.rows + rows_in(model.info, task.tensors) > _most_rows(replica, task, now):
            continue
        finish_s = replica.row_s * replica.worker.bias
        if replica.worker.dispatched_jobs:
            # A worker that is overdue will probably stay busy for as long again.
            finish_s += max(*replica.backlog(now), _BESIDE_S)
        if finish_s < best_s:
            best, best_s = replica, finish_s
    return best


def portion(model: ModelState, replica: Replica, task: Task, rows_each: int) -> int:
    """How many of the task's requests to send now; at least one."""
    if task.count == 1:
        return 1
    credit = replica.credit
    # Cutting a run to fit the credit costs more than a brief batch, and leaves gaps that cut the next run.
    taken = 0 if credit.batch_s < _WORTH_CUTTING_S else replica.rows
    rows = min(credit.rows - taken, credit.batch)
    if len(model.replicas) > 1 and not credit.max_wait_s and rows * replica.row_s > WORTH_SHARING_S:
        idle = sum(not other.worker.dispatched_jobs for other in model.replicas)
        if idle > 1:
            rows = min(rows, -(-model.queue.requests // idle) * rows_each)
    room = task.flow.max_running - task.flow.running
    return max(
        1, int(min(task.count, rows // rows_each, (credit.bytes - replica.bytes) // task.unit_bytes, room))
    )


def all_fit(model: ModelState, task: Task, now: float) -> bool:
    """Whether the workers have credit for the whole queue, if all its requests are like this task's."""
    rows = size = 0
    for replica in model.replicas:
        if not replica.is_closed:
            rows += _most_rows(replica, task, now) - replica.rows
            size += replica.credit.bytes - replica.bytes
    return model.queue.requests * rows_in(model.info, task.tensors) <= rows and model.queue.bytes <= size


def is_stale(model: ModelState, replica: Replica, task: Task, now: float) -> bool:
    """Whether the task waited so long that it would miss a full batch, which others are waiting to fill.

    Sending it would make the worker choose between a small batch and a late answer; under overload that
    choice, made every time, costs most of the capacity.
    """
    if task.deadline == math.inf:
        return False
    if model.queue.requests <= replica.credit.rows - replica.rows and (task.root or not task.followers):
        return False
    backlog_s, spent_s = replica.backlog(now)
    busy_s = max(0.0, backlog_s - spent_s)
    left_s = task.deadline - task.tail_s - now
    if (
        now < model.overloaded_until
        and task.priority <= 0
        and left_s < busy_s + replica.credit.batch_s * _SMALLEST_SHARE
    ):
        return True
    needed_s = (busy_s + replica.credit.batch_s) * _MARGIN
    return left_s < needed_s <= task.deadline - task.tail_s - (task.root or task).arrived
