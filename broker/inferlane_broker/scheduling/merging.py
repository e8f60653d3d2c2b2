"""Merges small tasks that are alike, from any streams, into one job.

A job costs broker and worker more than a row of a small model does. Merging copies the tensors, and the tasks
are then recalled and blamed together. So it is only for small packages, and for jobs that stay brief.
"""

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import WORTH_SHARING_S
from inferlane_broker.scheduling.worker_state import DispatchedJob
from inferlane_schemas.wire.sizes import is_joinable

# The most that a request's inputs and results may take, and the longest that a merged job may be.
_MAX_BYTES = 32 << 10
_MAX_S = 0.01
# Tasks share a job, and so the earliest of their deadlines, if those lie no further apart than this.
_SAME_DEADLINE_S = 0.001
_HELD = State.HELD


def _may_join(task: Task, first: Task) -> bool:
    return (
        task.tensors == first.tensors
        and task.priority == first.priority
        and task.reduction == first.reduction
        and first.deadline <= task.deadline <= first.deadline + _SAME_DEADLINE_S
        and not (task.leases or task.deaths or task.affinity is not None)
    )


def _room(job: DispatchedJob, model: ModelState, result_bytes: int) -> int:
    """How many requests may follow the job's first task."""
    replica, first = job.replica, job.subtasks[0]
    credit, is_small = replica.credit, first.unit_bytes + result_bytes <= _MAX_BYTES
    if not (is_small and credit.batch_s and replica.info.batched and _may_join(first, first)):
        return 0
    # The other workers are left their share, unless that is not worth dividing.
    share = -(-(model.queue.requests + first.count) // len(model.replicas)) * job.rows_each
    longest_s = min(_MAX_S, max(WORTH_SHARING_S, share * replica.row_s))
    rows = min(credit.batch, credit.rows - replica.rows, round(longest_s / replica.row_s))
    requests = min(rows // job.rows_each, (credit.bytes - replica.bytes) // first.unit_bytes)
    return requests - first.count if is_joinable(first.tensors) else 0


def merge_into(
    job: DispatchedJob, model: ModelState, tracker: Tracker, result_bytes: int, any_order: bool
) -> None:
    """Add the tasks whose turn comes next, while they are like the job's first and there is room."""
    queue, first, room = model.queue, job.subtasks[0], _room(job, model, result_bytes)
    while room > 0 and (task := (any_order and queue.first_arrival()) or queue.head()):
        flow, count = task.flow, task.count
        if count > room or flow.running + count > flow.max_running or not _may_join(task, first):
            return
        if flow.row_bytes != first.flow.row_bytes and model.result_bytes(task, job.rows_each) != result_bytes:
            return
        if not tracker.backpressure.reserve_whole(task, result_bytes):
            return
        tracker.move(task, _HELD, first.withdraw, count * job.rows_each)
        job.subtasks.append(task)
        room -= count
