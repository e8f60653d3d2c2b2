"""Keeps the requests of a busy key from filling a pipeline that scatters by key.

Such a request can use only one worker. While tasks are already waiting for that worker, further requests for
it wait here and take no place in the pipeline, so that requests for other workers pass them.
"""

from collections import deque
from collections.abc import Iterator

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_choice import replica_for
from inferlane_broker.scheduling.worker_state import Replica


def affinity_of(request: Task) -> str:
    return request.flow.stream if request.key is None else repr(request.key)


def _first_live(tasks: deque[Task]) -> Task | None:
    while tasks and tasks[0].state is not State.PINNED:
        tasks.popleft()
    return tasks[0] if tasks else None


class KeyLimit:
    def __init__(self, tracker: Tracker) -> None:
        # The models and functions that the pipeline scatters by key, also within its nested pipelines.
        self.keyed: list[ModelState] = []
        self._tracker = tracker
        # For each busy worker, each key's requests. Keys take turns.
        self._waiting: dict[Replica, dict[str, deque[Task]]] = {}

    def pinned_tasks(self) -> Iterator[Task]:
        """The nodes' tasks that wait for their key's worker."""
        replicas = (replica for model in self.keyed for replica in model.replicas)
        return (task for replica in replicas for task in replica.pinned if task.state is State.PINNED)

    def holds(self, request: Task) -> bool:
        """Hold a queued request back if its key's worker is busy. Returns whether it did."""
        for model in self.keyed:
            if any(replica.pinned for replica in model.replicas):
                replica = replica_for(model, affinity := affinity_of(request))
                if _first_live(replica.pinned):
                    self._tracker.move(request, State.PINNED)
                    self._waiting.setdefault(replica, {}).setdefault(affinity, deque()).append(request)
                    return True
        return False

    def next_request(self) -> tuple[Task, int] | None:
        """A held request whose worker is free, and how many wait behind it. The caller must move it."""
        for replica, lanes in list(self._waiting.items()):
            while lanes and not _first_live(replica.pinned):
                lane = lanes[affinity := next(iter(lanes))]
                first = lane[0]
                if (request := _first_live(lane)) is first:
                    return first, len(lane) + len(lanes) - 2
                # The key's first request has gone, so the key has had its turn.
                del lanes[affinity]
                if request:
                    lanes[affinity] = lane
            if not lanes:
                del self._waiting[replica]
        return None

    def free_to_go(self) -> list[Task]:
        """The held requests whose worker is no longer busy."""
        free = (each for each in self._waiting if not any(t.state is State.PINNED for t in each.pinned))
        lanes = (lane for replica in free for lane in self._waiting[replica].values())
        return [task for lane in lanes for task in lane if task.state is State.PINNED]

    def requests(self) -> list[Task]:
        lanes = (lane for each in self._waiting.values() for lane in each.values())
        return [task for lane in lanes for task in lane if task.state is State.PINNED]

    def reset(self, keyed: list[ModelState]) -> None:
        self.keyed = list(dict.fromkeys(keyed))
        self.release_all()

    def release_all(self) -> None:
        requests, self._waiting = self.requests(), {}
        for request in dict.fromkeys(requests):
            self._tracker.submit(request)
