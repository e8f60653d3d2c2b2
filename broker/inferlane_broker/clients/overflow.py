"""The `drop_oldest` policy: keeps a stream's requests in order of age, and drops those past `max_pending`.

A request counts once it could run: at once, or when its window or join is complete. It can be dropped while
it, or the task that carries it, waits for a worker, but not while it lingers beside an idle one. Dropping it
never fails its join partners.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from inferlane_broker.scheduling.task import State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_transport.overflow import OVERTAKEN, drop_oldest

_WAITING = (State.AWAITING, State.QUEUED, State.PARKED, State.PINNED)
_seq = attrgetter("seq")
# A task's requests up to a seq.
_Span = tuple[Task, int]


class Backlog:
    def __init__(self, tracker: Tracker, max_pending: int) -> None:
        self._tracker = tracker
        self._max_pending = max_pending
        self._tasks: list[Task] = []
        self._requests = 0

    def add(self, task: Task, now: float) -> None:
        insort(self._tasks, task, key=_seq)
        self._requests += task.count
        task.flow.on_live_request(now)
        if model := self._tracker.catalog.entries.get(task.flow.model):
            model.lingering.on_live_request(now)
        if self._requests > self._max_pending:
            self._drop(
                self._spans(model.lingering.tasks if model else ()),
                lambda: self._requests - self._max_pending,
                now,
            )

    def make_room(self, shortfall: Callable[[], int], now: float) -> None:
        """Drop requests for a run that does not fit. That run is the newest, so any other may go."""
        self._drop(chain(self._spans(), [None]), shortfall, now)

    def _drop(self, spans: Iterable[_Span | None], excess: Callable[[], int], now: float) -> None:
        def drop(span: _Span | None) -> None:
            assert span
            task, end = span
            while task.state is not State.DONE and (count := min(excess(), end - task.seq)) > 0:
                self._tracker.fail(self._tracker.split(task, count), OVERTAKEN, now)

        drop_oldest(spans, lambda _: excess() > 0, drop)

    def _spans(self, spared: Container[Task] = ()) -> Iterator[_Span]:
        """The waiting requests, oldest first. A task's last is a span of its own: it may be the newest."""
        tasks, index = self._tasks, 0
        while index < len(tasks):
            task = tasks[index]
            end = task.seq + task.count
            if (runner := task.carrier or task).state in _WAITING and runner not in spared:
                if task.count > 1:
                    yield task, end - 1
                yield task, end
            # Tasks may have been dropped meanwhile.
            index = bisect_left(tasks, end, key=_seq)

    def adopt(self, subtask: Task) -> None:
        if subtask.state is not State.GATHERING:
            insort(self._tasks, subtask, key=_seq)

    def remove(self, task: Task) -> None:
        index = bisect_left(self._tasks, task.seq, key=_seq)
        if self._tasks[index : index + 1] == [task]:
            del self._tasks[index]
            self._requests -= task.count

    def validate(self) -> None:
        assert self._requests == sum(task.count for task in self._tasks), "a backlog has lost count"
        assert self._tasks == sorted(self._tasks, key=_seq)
