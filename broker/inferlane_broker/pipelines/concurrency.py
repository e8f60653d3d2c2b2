"""How many requests with deadlines a pipeline runs at once, and which have waited too long to start.

Under overload, requests must wait at the entrance and not between nodes. There the queue is fair between
streams, and a request that is given up has cost nothing. So the pipeline lets in only enough to keep its
slowest node busy: by Little's law, the time that one request takes, divided by the interval between results.
Both come from what the nodes have cost lately.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from statistics import median_low

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.task import Task
from inferlane_schemas.pipelines.graph import Graph, Node

# Estimates rest on this many recent samples. Their median ignores an outlier, and soon follows a change.
_RECENT = 9
_REVIEW_EVERY_S = 0.01
# A request may take this many times its time in an empty pipeline, so that uneven costs leave no worker idle.
_STRETCH = 1.5
# The shares of a request's time to its deadline that it may spend in the pipeline, at least and at most.
_LEAST_INSIDE, _MOST_INSIDE = 0.25, 0.6
# Measured times are a little above the costs, and that alone must not raise the limit.
_ROUNDING = 0.1
# With others waiting, a request starts only with this many times the time that it needs.
_MARGIN = 1.2
# Lasting overload always has fresher requests, so the margin rises, up to this share of the allowed time.
_OVERLOAD_MARGIN, _OVERLOAD_MOST = 2.0, 0.75
# A request that has this share of its time left is always tried, which also corrects a wrong estimate.
_FRESH = 0.9


class ConcurrencyLimit:
    def __init__(self, graph: Graph, target_of: Callable[[Node], ModelState]) -> None:
        """`target_of` gives where a node's tasks go at present, which may be a chain's queue."""
        # The requests with deadlines that run now, and how many may.
        self.running = 0
        self.limit = math.inf
        # The same limit for one stream, whose steps at a node with state run singly; and such a step's time.
        self.stream_limit, self.step_s = math.inf, 0.0
        # One request more than the limit would be on time too.
        self.has_spare_room = False
        # For each node, how long the nodes after it take.
        self.tails = dict.fromkeys(graph.nodes, 0.0)
        self._graph = graph
        self._target_of = target_of
        self._execution_s = {name: deque([0.0], _RECENT) for name in graph.nodes}
        self._rows: deque[Counter[str]] = deque(maxlen=_RECENT)
        self._durations: deque[float] = deque([0.0], _RECENT)
        self._mean_rows = dict.fromkeys(graph.nodes, 1.0)
        self._needed_s = 0.0
        self._review_at = self._overloaded_until = -math.inf

    def is_stale(self, request: Task, waiting_behind: int, now: float) -> bool:
        """Whether to give the request up. `waiting_behind` others could run in its place."""
        if request.deadline == math.inf or not (self.running or waiting_behind):
            return False
        allowed_s = request.deadline - request.tail_s - (request.root or request).arrived
        needed_s = self._needed_s * (_MARGIN if waiting_behind else 1)
        if waiting_behind > 1 and now < self._overloaded_until:
            needed_s = max(needed_s, min(self._needed_s * _OVERLOAD_MARGIN, allowed_s * _OVERLOAD_MOST))
        if is_stale := request.deadline - request.tail_s - now < min(needed_s, allowed_s * _FRESH):
            self._overloaded_until = now + min(allowed_s, 4 * self._needed_s)
        return is_stale

    def interval_s(self) -> float:
        """The time between results when the slowest model or function is kept busy."""
        loads = defaultdict[ModelState, float](float)
        for name, node in self._graph.nodes.items():
            loads[self._target_of(node)] += self._mean_rows[name]
        return max((rows * target.interval_s() for target, rows in loads.items()), default=0.0)

    def note_start(self) -> None:
        self.running += 1

    def note_execution(self, node: str, seconds: float) -> None:
        self._execution_s[node].append(seconds)

    def note_end(self, request: Task, rows: Counter[str] | None, now: float) -> None:
        """`rows` has the rows that the request gave each node, or is None if it did not succeed."""
        self.running -= 1
        if rows is not None:
            self._rows.append(rows)
            self._durations.append(now - request.started)
        if now >= self._review_at:
            self._review_at = now + _REVIEW_EVERY_S
            self._review(request.deadline - (request.root or request).arrived)

    def _review(self, allowed_s: float) -> None:
        tails, path_s = dict.fromkeys(self.tails, 0.0), 0.0
        for name, node in reversed(self._graph.nodes.items()):
            if self._rows:
                self._mean_rows[name] = sum(rows[name] for rows in self._rows) / len(self._rows)
            spread_s = self._mean_rows[name] * self._target_of(node).interval_s()
            from_here_s = max(median_low(self._execution_s[name]), spread_s) + tails[name]
            path_s = max(path_s, from_here_s)
            for ref in node.inputs.values():
                if ref.node:
                    tails[ref.node] = max(tails[ref.node], from_here_s)
        self.tails = tails
        # The second longest, so that most requests are quicker and one outlier does not count.
        self._needed_s = max(path_s, sorted(self._durations)[-2:][0])
        interval_s = self.interval_s()
        inside_s = max(path_s * _STRETCH + interval_s, allowed_s * _LEAST_INSIDE)
        inside_s = min(inside_s, max(path_s, allowed_s * _MOST_INSIDE))
        self.limit = max(1, math.ceil(inside_s / interval_s - _ROUNDING)) if interval_s else math.inf
        self.has_spare_room = (self.limit + 1) * interval_s < allowed_s
        self.step_s = max(map(self._step_s, self._graph.nodes.values()), default=0.0)
        self.stream_limit = math.ceil(inside_s / self.step_s - _ROUNDING) if self.step_s else math.inf

    def _step_s(self, node: Node) -> float:
        target = self._target_of(node)
        if target.pipeline:
            return target.pipeline.step_s
        return median_low(self._execution_s[node.name]) if target.info and target.info.stateful else 0.0
