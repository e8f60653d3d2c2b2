"""When live streams' requests linger in a model's queue, so that they share a batch.

Cameras are not in step, so each frame would wake a worker and run alone, on cold caches. That costs about a
millisecond, which is much beside a light model's row. So where live requests come close together, the first
waits briefly for the next few, and then an idle worker gets them all. That would hold up an urgent request,
so nothing lingers for a model that has lately had any other kind.
"""

import math
from operator import attrgetter

from inferlane_broker.scheduling.queue import ModelQueue
from inferlane_broker.scheduling.task import Task
from inferlane_broker.scheduling.worker_state import Replica, rows_in

# The longest wait, and the longest that the rows which leave together may take. It is one frame at 30 a
# second, and gathers four frames from twelve cameras at 10 a second.
MOST_S = 1 / 30
# The wait is also so small a share of the stream's period that jitter seldom brings its next request, and of
# the time that the request is allowed that the batcher's own margin covers it.
_OF_PERIOD, _OF_DEADLINE = 1 / 3, 0.1
# A request waits only if about this many others should come meanwhile. The loop cannot time a briefer wait.
_OTHERS, _LEAST_S = 2.5, 0.002
# The mean gap is over about so many requests. A pause counts as one long gap, so it is soon forgotten.
_GAPS, _LONGEST_GAP_S = 32, 0.1
_PAUSE_S = 60.0
# A longer queue is not looked at.
_MOST_REQUESTS = 256
_row_s = attrgetter("row_s")


def _allowed_s(task: Task) -> float:
    return min(MOST_S, _OF_DEADLINE * (task.deadline - task.arrived))


class Lingering:
    """For one model. The dispatcher calls `review` before it hands out the queue, and `end` after."""

    def __init__(self) -> None:
        self.tasks: set[Task] = set()
        # While they linger: when they will probably leave. A request that comes meanwhile waits as long.
        self.likely_end = -math.inf
        # While they leave: the worker that they go to together.
        self._replica: Replica | None = None
        # Whether live requests come close enough together.
        self.is_possible = False
        self._gap_s, self._last_at = _LONGEST_GAP_S, -math.inf
        self._paused_until = -math.inf

    def on_live_request(self, now: float) -> None:
        self._gap_s += (min(_LONGEST_GAP_S, now - self._last_at) - self._gap_s) / _GAPS
        self._last_at, self.is_possible = now, _OTHERS * self._gap_s <= MOST_S

    def review(self, queue: ModelQueue, replicas: list[Replica], now: float) -> float:
        """Returns when the queue's requests must leave."""
        if not 0 < queue.requests <= _MOST_REQUESTS:
            return now
        tasks, least_s = list(queue.tasks()), max(_LEAST_S, _OTHERS * self._gap_s)
        if not all(
            task.flow.is_live and task.priority <= 0 and _allowed_s(task) >= least_s for task in tasks
        ):
            self._paused_until = now + _PAUSE_S
        idle = [each for each in replicas if not (each.worker.dispatched_jobs or each.is_closed)]
        if now < self._paused_until or not idle or not queue.first_arrival():
            return now
        replica = min(idle, key=_row_s)
        # While a quick worker is busy with a whole group, others' requests would spill over to a slow one.
        are_quick = replica.row_s and _OTHERS * max(map(_row_s, replicas)) <= MOST_S
        if not are_quick or replica.credit.max_wait_s is not None:
            return now
        until, room = math.inf, MOST_S // replica.row_s
        if room < queue.requests or queue.bytes > replica.credit.bytes:
            return now
        for task in tasks:
            if (wait_s := min(_allowed_s(task), _OF_PERIOD * task.flow.period_s)) < least_s:
                return now
            # The stream's next request is here already.
            if task.flow.queued + task.flow.running > task.flow.max_running:
                return now
            self.tasks.add(task)
            until = min(until, task.arrived + wait_s)
            room -= task.count * rows_in(replica.info, task.tensors)
        if room > 0 and until > now:
            self.likely_end = min(until, now + room * self._gap_s)
            return until
        self._replica = replica
        return now

    def replica_for(self, task: Task) -> Replica | None:
        """The worker that this task has lingered for. Its credit in rows does not count, as all are brief."""
        return self._replica if task in self.tasks else None

    def end(self) -> None:
        self.tasks.clear()
        self._replica, self.likely_end = None, -math.inf
