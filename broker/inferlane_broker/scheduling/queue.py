"""One model's waiting requests: by priority, then fairly between streams, then by earliest deadline.

Fairness is start-time fair queueing: each stream counts the rows that it was served, and the lowest count
goes next. A stream that was idle starts level with the one served last, so it saves nothing up. Of streams
that are level, live ones without a deadline go last, and the freshest of those first. Three rules keep that
fair:

- A stream whose last request left the queue unserved keeps a lead of up to `_MOST_ROWS_OWED`. Otherwise, when
  requests expire before their stream's next one comes, chance alone would decide which streams lose.
- A live stream that has missed a round keeps a lead of one row, so that its deadline need not last a round.
- If ever new streams keep the level from rising, it rises by their mean share. Otherwise they would always
  go before a stream that has been served once.

A live request without a deadline counts as one row further back once it has aged, if its successor would
replace it. That one then goes first. So under overload, results are not as old as a whole period.

Order matters only among tasks that must wait. So a new task is first only an *arrival*, and gets its place
when somebody asks whose turn it is. If workers can take all arrivals at once, they leave as they came.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, count

from inferlane_broker.scheduling.task import Flow, Place, State, Task

# A request without a deadline ranks as if it had this one, so that those with deadlines cannot starve it.
PATIENCE_S = 5.0
_MOST_ROWS_OWED = 8
# A live request is aged after this share of its stream's period, and after a few executions of a light model.
_AGED_S, _AGED_SHARE = 0.08, 0.25
_order = count()


class ModelQueue:
    """A heap of flows, each with a heap of its tasks. Stale entries are skipped when they reach the top."""

    def __init__(self) -> None:
        self.requests = 0
        self.bytes = 0
        self.flows: dict[Flow, None] = {}
        self._turns: list[Place] = []
        # The level for each priority; and the turns and rows that have been served since one last rose.
        self._served: dict[int, int] = {}
        self._at_level = (0, 0)
        self._newest = -math.inf
        self._arrivals: OrderedDict[Task, None] = OrderedDict()

    def push(self, task: Task) -> None:
        flow = task.flow
        self.requests += task.count
        self.bytes += task.count * task.unit_bytes
        flow.queued += task.count
        self.flows[flow] = self._arrivals[task] = None
        if task.priority:
            self._sort()

    def _sort(self) -> None:
        for task in self._arrivals:
            flow, self._newest = task.flow, max(self._newest, task.arrived)
            due = task.deadline if task.deadline < math.inf else task.arrived + PATIENCE_S
            heapq.heappush(flow.heap, (-task.priority, due, next(_order), task))
            if flow.heap[0][3] is task:
                self._review(flow)
        self._arrivals.clear()

    def first_arrival(self) -> Task | None:
        """The oldest arrival, if it may start and no task has a turn before it."""
        if not self._turns:
            for task in self._arrivals:
                return task if not task.flow.heap and task.flow.running < task.flow.max_running else None
        return None

    def head(self) -> Task | None:
        """The task whose turn it is."""
        if self._arrivals:
            self._sort()
        while self._turns:
            rank, served, urgency, order, flow = entry = self._turns[0]
            if flow.entry is not entry:
                heapq.heappop(self._turns)
            elif flow.is_live and served == flow.served and self._is_aged(flow.heap[0][3]):
                flow.entry = (rank, served + 1, urgency, order, flow)
                heapq.heapreplace(self._turns, flow.entry)
            else:
                return flow.heap[0][3]
        return None

    def _is_aged(self, task: Task) -> bool:
        flow, waited_s = task.flow, self._newest - task.arrived
        is_replaceable = task.deadline == math.inf and flow.queued >= flow.max_running and flow.period_s > 0
        return is_replaceable and waited_s > max(_AGED_S, _AGED_SHARE * flow.period_s)

    def remove(self, task: Task, served_rows: int, starts: bool) -> None:
        """Stop counting a task or subtask that is no longer QUEUED. Its heap entry is dropped lazily."""
        flow = task.flow
        self.requests -= task.count
        self.bytes -= task.count * task.unit_bytes
        flow.queued -= task.count
        flow.passed_over = not starts
        if starts:
            flow.running += task.count
        if not flow.queued:
            del self.flows[flow]
        if task in self._arrivals:
            del self._arrivals[task]
            if not flow.heap:
                return
        if served_rows:
            self._serve(flow, served_rows)
        if len(flow.heap) > 2 * flow.queued + 64:
            flow.heap = [entry for entry in flow.heap if entry[3].state is State.QUEUED]
            heapq.heapify(flow.heap)
        if not self.requests:
            self._served[flow.priority] = max(flow.served, self._served.get(flow.priority, 0))
            self._turns.clear()
        self._review(flow)

    def _serve(self, flow: Flow, rows: int) -> None:
        if len(self._served) > 256:
            self._served.clear()
        level, (turns, level_rows) = self._served.get(flow.priority, 0), self._at_level
        self._at_level = (turns + 1, level_rows + rows)
        if flow.served > level:
            level, self._at_level = flow.served, (0, 0)
        elif turns > 2 * len(self.flows) + _MOST_ROWS_OWED:
            level, self._at_level = level + level_rows // (len(self.flows) + 1), (0, 0)
        self._served[flow.priority] = level
        flow.served += rows

    def is_owed(self, flow: Flow) -> bool:
        """Whether the stream has lost requests here while others were served."""
        return flow.passed_over and flow.served + 1 < self._served.get(flow.priority, 0)

    def count_running(self, flow: Flow, requests: int) -> None:
        flow.running += requests
        if flow.heap and (flow.running - requests >= flow.max_running) != (flow.running >= flow.max_running):
            self._review(flow)

    def _review(self, flow: Flow) -> None:
        """Give a flow its place among the others, after its first task or its running count changed."""
        heap = flow.heap
        while heap and heap[0][3].state is not State.QUEUED:
            heapq.heappop(heap)
        if not heap or flow.running >= flow.max_running:
            flow.entry = None
            return
        rank, due, _, task = heap[0]
        urgency = (math.inf, -task.arrived) if flow.is_live and task.deadline == math.inf else (due, 0.0)
        level = self._served.get(-rank, 0)
        least = level - (_MOST_ROWS_OWED if flow.passed_over else flow.is_live)
        flow.served = max(flow.served, least) if flow.priority == -rank else level
        flow.priority = -rank
        if len(self._turns) > 2 * len(self.flows) + 64:
            self._turns = [entry for entry in self._turns if entry[4].entry is entry]
            heapq.heapify(self._turns)
        flow.entry = (rank, flow.served, urgency, next(_order), flow)
        heapq.heappush(self._turns, flow.entry)

    def tasks(self) -> Iterator[Task]:
        entries = (entry for flow in list(self.flows) for entry in flow.heap.copy())
        tasks = chain((entry[3] for entry in entries), list(self._arrivals))
        return (task for task in tasks if task.state is State.QUEUED)

    def validate(self) -> None:
        requests = size = 0
        for flow in self.flows:
            tasks = {entry[3] for entry in flow.heap if entry[3].state is State.QUEUED}
            has_turn = bool(tasks) and flow.running < flow.max_running
            assert has_turn == (flow.entry is not None), "a flow has lost its turn"
            tasks.update(task for task in self._arrivals if task.flow is flow)
            assert flow.queued == sum(task.count for task in tasks) > 0, "a flow has lost count"
            requests += flow.queued
            size += sum(task.count * task.unit_bytes for task in tasks)
        assert (requests, size) == (self.requests, self.bytes), "a queue has lost count"
