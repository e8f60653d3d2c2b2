"""One stream's window on a pipeline's input.

A window keeps copies of its items and only the newest request, which gets the window's outcome; the others
end with no outputs as soon as a newer one comes. Windows are numbered from `seq` or from the timestamps, not
by counting them, so that two producers agree on the numbers even after one has reconnected.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from inferlane_broker.dispatch import Dispatcher
from inferlane_broker.pipelines.composite import Composite
from inferlane_broker.pipelines.stacking import check_item, stack, zeros_like
from inferlane_broker.task import Task
from inferlane_schemas.config import WindowConfig
from inferlane_schemas.errors import INVALID_INPUT, NOT_ALIGNED, TOO_LARGE, InferenceError
from inferlane_schemas.messages import Answer, Failure, TensorSpec

_ITEM_OVERHEAD_BYTES = 512
_NO_OUTPUTS = Answer(0, 0, 1)
_INTERRUPTED = "this window began before its producer reconnected, and its earlier items are gone"


class Item(NamedTuple):
    seq: int
    parts: dict[str, tuple[TensorSpec, bytes]]
    size: int


class Window:
    def __init__(
        self,
        config: WindowConfig,
        first_seq: int,
        max_bytes: int,
        dispatcher: Dispatcher,
        emit: Callable[[Composite, float], None],
    ) -> None:
        self.config = config
        self.bytes = 0
        self.flush_at = math.inf
        self._max_bytes = max_bytes
        self._dispatcher = dispatcher
        self._emit = emit
        self._items: deque[Item] = deque()
        # The newest request, with those of its inputs that have no window.
        self._newest: Composite | None = None
        self._number: int | None = None
        # Where this connection's stream began; and a count window's number and the seq where it starts.
        self._first_seq = first_seq
        self._origin = (0, 0)

    def add(self, request: Task, package: Composite, windowed: list[str], limit: int, now: float) -> None:
        """Raises InferenceError for a bad item, or one past `limit` bytes. It still ends its segment."""
        try:
            self._add(request, package, windowed, min(limit, self._max_bytes), now)
        finally:
            if request.end_segment and not self.config.size:
                self._end_segment(now)

    def _add(self, request: Task, package: Composite, windowed: list[str], limit: int, now: float) -> None:
        config = self.config
        number = self._number_for(request)
        if number != self._number and self._newest:
            self._close(now, complete=True)
        self._forget_before(number)
        parts = {name: (package.parts[name][0], bytes(package.parts[name][1])) for name in windowed}
        for name, (spec, _) in parts.items():
            check_item(spec, self._items[-1].parts[name][0] if self._items else None, config.axis)
        size = sum(len(data) for _, data in parts.values()) + _ITEM_OVERHEAD_BYTES
        if self.bytes + size > limit:
            advice = "close windows sooner, or raise max_queue_mb"
            raise InferenceError(TOO_LARGE, f"its window holds {self.bytes} bytes and is full; {advice}")
        self._number = number
        if config.size and request.seq < self._start_of(number):
            package.end(self._dispatcher, _NO_OUTPUTS, [], now)
            return
        self._items.append(Item(request.seq, parts, size))
        self.bytes += size
        previous, self._newest = self._newest, package
        if previous:
            previous.end(self._dispatcher, _NO_OUTPUTS, [], now)
        elif config.timeout_ms is not None:
            self.flush_at = now + config.timeout_ms / 1000
        if config.size and request.seq == self._start_of(number) + config.size - 1:
            self._close(now, complete=True)
            self._forget_before(number + 1)

    def _end_segment(self, now: float) -> None:
        if self._newest:
            self._close(now, complete=self.config.segment)
        self._forget_before(None)
        if self.config.segment:
            self._number = self._segment_number() + 1

    def _segment_number(self) -> int:
        """Segments can only be counted. After a reconnection the count is lost, so match nobody's."""
        return -(self._first_seq << 20) if self._number is None else self._number

    def _number_for(self, request: Task) -> int:
        """The first window that is not yet past when this item comes."""
        config = self.config
        if config.size:
            number, start = self._origin
            return number + max(
                0, -((start + config.size - 1 - request.seq) // (config.stride or config.size))
            )
        if config.duration_s is None:
            return self._segment_number()
        if request.timestamp is None:
            raise InferenceError(
                INVALID_INPUT, "this input has a time window; send each item with a timestamp"
            )
        # The small addition keeps 0.3 / 0.1 from falling into window 2.
        windows = request.timestamp / config.duration_s
        number = math.floor(windows + max(1e-9, 2 * math.ulp(windows)))
        if self._number is not None and number < self._number:
            raise InferenceError(
                INVALID_INPUT, f"timestamp {request.timestamp} lies in a window that has closed"
            )
        return number

    def _start_of(self, number: int) -> int:
        return self._origin[1] + (number - self._origin[0]) * (self.config.stride or self.config.size or 1)

    def _forget_before(self, number: int | None) -> None:
        """Drop the items that window `number` does not hold; with None, all."""
        if number is not None and self.config.size:
            start: float = self._start_of(number)
        else:
            start = -1 if number is not None and number == self._number else math.inf
        while self._items and self._items[0].seq < start:
            self.bytes -= self._items.popleft().size

    def flush(self, now: float, timed_out: bool = False) -> None:
        """Close the open window early. After a timeout, the next one starts with the next item."""
        if self._newest:
            next_seq = self._items[-1].seq + 1
            self._close(now, complete=timed_out)
            self._origin = ((self._number or 0) + 1, next_seq)
        self._forget_before(None)

    def _close(self, now: float, complete: bool) -> None:
        package, self._newest, self.flush_at = self._newest, None, math.inf
        assert package and self._number is not None
        config, items = self.config, self._items
        began_at = self._start_of(self._number) if config.size else 0
        interrupted, self._first_seq = began_at < self._first_seq, self._first_seq if config.size else 0
        try:
            if config.drop_remainder and not complete:
                package.end(self._dispatcher, _NO_OUTPUTS, [], now)
                return
            if interrupted:
                raise InferenceError(NOT_ALIGNED, _INTERRUPTED)
            for name, (spec, _) in items[-1].parts.items():
                column = [item.parts[name] for item in items]
                if config.size and config.padding and len(items) < config.size:
                    by_seq, zeros = {item.seq: item.parts[name] for item in items}, zeros_like(spec)
                    column = [by_seq.get(began_at + index, zeros) for index in range(config.size)]
                package.parts[name] = stack(column, config.axis, self._max_bytes)
        except InferenceError as error:
            package.end(self._dispatcher, Answer(0, 0, 1, error=Failure(error.code, error.message)), [], now)
            return
        explicit = package.requests[0].key
        package.key, package.rows = self._number if explicit is None else explicit, None
        self._emit(package, now)
