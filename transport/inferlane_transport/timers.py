"""A heap of timers with lazy deletion."""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class Timers(Generic[T]):
    """Items by due time. Those that fail `is_live` are skipped, and swept out when the heap has doubled."""

    def __init__(self, is_live: Callable[[T], bool]) -> None:
        self._is_live = is_live
        self._heap: list[tuple[float, int, T]] = []
        self._order = count()
        self._sweep_at = 64

    def add(self, when: float, item: T) -> None:
        if len(self._heap) >= self._sweep_at:
            self._heap = [entry for entry in self._heap if self._is_live(entry[2])]
            heapq.heapify(self._heap)
            self._sweep_at = 2 * len(self._heap) + 64
        heapq.heappush(self._heap, (when, next(self._order), item))

    def next_due(self) -> float:
        while self._heap and not self._is_live(self._heap[0][2]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> Iterator[T]:
        while self.next_due() <= now:
            yield heapq.heappop(self._heap)[2]
