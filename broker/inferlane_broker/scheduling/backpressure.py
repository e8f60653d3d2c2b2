"""Holds work back while there is no room for its results.

Before a task runs, the expected size of its results is reserved with each stream that will get them. A task
that does not fit is parked, so that it blocks nobody in its model's queue. A stream's parked tasks return
oldest first, as room comes free. Small results that replace larger inputs need no room.

A stream may be full of results that only wait for an earlier one. That earlier request then runs in spite of
the stream's limit, one task at a time. A pipeline's request may need many such tasks, and keeps all of their
outputs. So only one stream at a time may grow in that way: several could fill the broker and deadlock.
"""

import heapq
from collections.abc import Iterator
from itertools import count

from inferlane_broker.capacity.admission import Admission
from inferlane_broker.scheduling.task import Reader, State, Task

# A job's results travel as one outcome, which cannot be held back in part. So jobs are cut to this size.
_JOB_RESULT_BYTES = 8 << 20


class Backpressure:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        # For each stream, a heap of its parked tasks. Entries that are no longer parked are dropped lazily.
        self.parked: dict[Reader, list[tuple[int, int, int, Task]]] = {}
        self._order = count()
        # The pipeline request that is growing past its stream's limit, and that stream.
        self._growing: tuple[Task, Reader] | None = None

    def room_for(self, task: Task, result_bytes: int) -> int:
        """How many of a queued task's requests may run now."""
        if result_bytes <= task.covered or result_bytes <= task.reserved:
            return _JOB_RESULT_BYTES // result_bytes or 1
        self.release(task)
        if self.parked and any(reader in self.parked for reader, _ in task.owner.readers(task)):
            return 0
        return self.room_in_turn(task, result_bytes)

    def room_in_turn(self, task: Task, result_bytes: int) -> int:
        """Like `room_for`, for a task that no parked task precedes."""
        admission, readers = self._admission, task.owner.readers(task)
        room, must_wait = _JOB_RESULT_BYTES // result_bytes or 1, False
        for reader, _ in readers:
            fitting = admission.result_room(reader.usage, reader.behind) // result_bytes
            if fitting < room:
                room = fitting
            if fitting <= 0 and (reader.behind or reader.usage.reserved):
                must_wait = True
        if room > 0:
            return room
        if must_wait or not (waiting := next((each for each, seq in readers if each.is_next(seq)), None)):
            return 0
        size = result_bytes * len(readers)
        if not task.root or waiting.usage.results + size <= admission.modest_bytes:
            return int(admission.can_spare(size, admission.spare_bytes))
        return int(self._may_grow(task.root, waiting) and admission.can_spare(size, admission.max_bytes // 2))

    def _may_grow(self, request: Task, reader: Reader) -> bool:
        if self._growing and self._growing[0].state is State.EXECUTING and not self._growing[1].behind:
            return self._growing[1] is reader or self._growing[0] is request
        self._growing = (request, reader)
        return True

    def reserve(self, task: Task, result_bytes: int) -> None:
        if not task.reserved and result_bytes > task.covered:
            task.reserved = result_bytes
            task.reserved_in = [reader.usage for reader, _ in task.owner.readers(task)]
            for usage in task.reserved_in:
                self._admission.reserve(usage, result_bytes * task.count)

    def reserve_whole(self, task: Task, result_bytes: int) -> bool:
        """Reserve room for all of a queued task's results, if there is that much."""
        if result_bytes > task.covered:
            if self.room_for(task, result_bytes) < task.count:
                return False
            self.reserve(task, result_bytes)
        return True

    def release(self, task: Task) -> None:
        if task.reserved:
            for usage in task.reserved_in:
                self._admission.reserve(usage, -task.reserved * task.count)
            task.reserved = 0

    def park(self, task: Task) -> None:
        for reader, seq in task.owner.readers(task):
            rank = 0 if reader.ordered else -task.priority
            heapq.heappush(self.parked.setdefault(reader, []), (rank, seq, next(self._order), task))

    def first_parked(self, reader: Reader) -> Task | None:
        heap = self.parked.get(reader)
        while heap:
            rank, parked_at, order, task = heap[0]
            readers = task.owner.readers(task) if task.state is State.PARKED else ()
            if (seq := next((seq for each, seq in readers if each is reader), None)) is None:
                heapq.heappop(heap)
            elif seq == parked_at:
                return task
            else:
                # The task was split, and its first requests have gone ahead.
                heapq.heapreplace(heap, (rank, seq, order, task))
        self.parked.pop(reader, None)
        return None

    def tasks(self) -> Iterator[Task]:
        return (entry[3] for heap in self.parked.values() for entry in heap if entry[3].state is State.PARKED)
