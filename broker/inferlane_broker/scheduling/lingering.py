"""When live streams' requests linger in the queue, so that they share a batch.

Cameras are not in step, so each frame would wake a worker and run alone, on cold caches. That costs as much
as a light model's row. So where live requests come close together, the first waits briefly for the next few.
The wait is short beside its stream's period and its deadline, and ends once any other request waits too.
"""

import math
from operator import attrgetter

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.worker_state import rows_in

# The longest wait: in all, as a share of the stream's period, and as a share of the time that it is allowed.
# The first also limits the time for the rows that leave together.
_MOST_S, _OF_PERIOD, _OF_DEADLINE = 0.02, 0.2, 0.1
# A request waits only if about this many others should come meanwhile. The loop cannot time a briefer wait.
_OTHERS, _LEAST_S = 1.5, 0.002
_row_s = attrgetter("row_s")


def linger(model: ModelState, now: float) -> float:
    """Mark the queue's requests as lingering if they may. Returns when they must leave."""
    least_s = max(_LEAST_S, _OTHERS * model.live_pace.gap_s)
    if least_s > _MOST_S or not model.replicas:
        return now
    replica = min(model.replicas, key=_row_s)
    room = min(replica.credit.rows, _MOST_S // (replica.row_s or math.inf))
    if not replica.credit.lingers or room < max(2, model.queue.requests):
        return now
    until = math.inf
    for task in model.queue.tasks():
        wait_s = min(_MOST_S, _OF_PERIOD * task.flow.period_s, _OF_DEADLINE * (task.deadline - task.arrived))
        if wait_s < least_s or task.priority > 0:
            return now
        task.lingers_until = task.arrived + wait_s
        until = min(until, task.lingers_until)
        room -= task.count * rows_in(model.info, task.tensors)
    return until if room > 0 else now
