"""One stream's window on a pipeline's input.

A window is empty until an item opens it. While open it keeps every item but only the newest request, which
gets the window's outcome. Each earlier request ends with no outputs. The window closes when it is full, when
an item belongs to a later one, at the end of a segment, or at a timeout or flush. After `resume` it is
restoring, and takes the items that its producer kept. If any is missing, its outcome is `not_aligned`.

Windows are numbered from `seq` or from the timestamps, so that two producers agree on the numbers. A window
ends no request itself. It lists in `decided` what is to become of each, so that its state is consistent by
the time that an outcome, and with it a snapshot, goes to the producer.
"""

import math
import zlib
from collections import deque
from typing import NamedTuple

from inferlane_broker.pipelines.inlets.packages import ByInput, Package
from inferlane_broker.pipelines.inlets.snapshots import Span, WindowState, encode
from inferlane_broker.pipelines.inlets.stacking import check_item, stack
from inferlane_schemas.config.tables import WindowConfig
from inferlane_schemas.errors import INVALID_INPUT, NOT_ALIGNED, TOO_LARGE, InferenceError
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.sizes import tensor_bytes

_ITEM_OVERHEAD_BYTES = 512
_INTERRUPTED = "this window began before its producer reconnected, and its earlier items are gone"


class Item(NamedTuple):
    seq: int
    by_input: ByInput
    size: int


class Decision(NamedTuple):
    """The package runs, now holding its whole window; or its request ends, with this error or none."""

    package: Package
    runs: bool = False
    failure: Failure | None = None


class Window:
    def __init__(
        self, config: WindowConfig, inputs: tuple[str, ...], max_bytes: int, intact_from: int, segments: int
    ) -> None:
        """Items before the seq `intact_from` are lost, and `segments` have ended so far."""
        self.config = config
        self.bytes = 0
        self.flush_at = math.inf
        self.decided: list[Decision] = []
        # The newest request, with those of its inputs that have no window.
        self.newest: Package | None = None
        self._inputs = inputs
        self._settings = zlib.crc32(encode(config))
        self._max_bytes = max_bytes
        self._items: deque[Item] = deque()
        self._intact_from = intact_from
        # Segments can only be counted. If the count is lost, their numbers must match nobody's.
        self._number = segments - (intact_from << 20) if config.segment else None
        # A count window's number, and the seq where it starts.
        self._origin = (0, 0)
        # While restoring: the items that the snapshot lists, and the seq that they precede.
        self._expected: tuple[Span, int] | None = None

    def add(self, package: Package, timestamp: float | None, limit: int, now: float) -> None:
        """Raises InferenceError for a bad item, or one past `limit` bytes."""
        self._finish_restoring()
        config, seq = self.config, package.seq
        number = self._number_for(seq, timestamp)
        if number != self._number:
            if self.newest:
                self._close(complete=True)
            elif self._number is not None and not config.size:
                self._intact_from = 0
        self._forget_before(number)
        item = self._item(package)
        self._check(item, self._items[-1] if self._items else None)
        if self.bytes + item.size > min(limit, self._max_bytes):
            advice = "close windows sooner, or raise max_queue_mb"
            raise InferenceError(TOO_LARGE, f"its window holds {self.bytes} bytes and is full; {advice}")
        self._number = number
        if config.size and seq < self._start_of(number):
            self.decided.append(Decision(package))
            return
        self._items.append(item)
        self.bytes += item.size
        previous, self.newest = self.newest, package
        if previous:
            self.decided.append(Decision(previous))
        elif config.timeout_ms is not None:
            self.flush_at = now + config.timeout_ms / 1000
        if config.size and seq == self._start_of(number) + config.size - 1:
            self._close(complete=True)
            self._forget_before(number + 1)

    def _item(self, package: Package) -> Item:
        by_input = {name: package.by_input[name] for name in self._inputs}
        return Item(
            package.seq, by_input, sum(len(data) for _, data in by_input.values()) + _ITEM_OVERHEAD_BYTES
        )

    def _check(self, item: Item, like: Item | None) -> None:
        for name, (spec, _) in item.by_input.items():
            check_item(spec, like.by_input[name][0] if like else None, self.config.axis)

    def end_segments(self, count: int) -> None:
        self._finish_restoring()
        if not self.config.size:
            if self.newest:
                self._close(complete=self.config.segment)
            self._forget_before(None)
            self._intact_from = 0
            if self.config.segment:
                self._number = (self._number or 0) + count

    def flush(self, timed_out: bool = False) -> None:
        """Close the open window early. The next one starts with the next item."""
        self._finish_restoring()
        if self.newest:
            next_seq = self.newest.seq + 1
            self._close(complete=timed_out)
            self._origin = ((self._number or 0) + 1, next_seq)
        self._forget_before(None)

    def discard(self, failure: Failure) -> None:
        if self.newest:
            self.decided.append(Decision(self.newest, failure=failure))
        self.newest, self.flush_at, self._expected = None, math.inf, None
        self._drop_items_before(math.inf)

    def _number_for(self, seq: int, timestamp: float | None) -> int:
        """The number of the first window that has not ended before this item."""
        config = self.config
        if config.size:
            number, start = self._origin
            return number + max(0, -((start + config.size - 1 - seq) // (config.stride or config.size)))
        if config.duration_s is None:
            return self._number or 0
        if timestamp is None:
            raise InferenceError(
                INVALID_INPUT, "this input has a time window; send each item with a timestamp"
            )
        # The small addition keeps 0.3 / 0.1 from falling into window 2.
        windows = timestamp / config.duration_s
        number = math.floor(windows + max(1e-9, 2 * math.ulp(windows)))
        if self._number is not None and number < self._number:
            raise InferenceError(INVALID_INPUT, f"timestamp {timestamp} lies in a window that has closed")
        return number

    def _start_of(self, number: int) -> int:
        return self._origin[1] + (number - self._origin[0]) * (self.config.stride or self.config.size or 1)

    def _forget_before(self, number: int | None) -> None:
        """Drop the items that window `number` does not hold; with None, all."""
        if number is not None and self.config.size:
            self._drop_items_before(self._start_of(number))
        elif number is None or number != self._number:
            self._drop_items_before(math.inf)

    def _drop_items_before(self, seq: float) -> None:
        while self._items and self._items[0].seq < seq:
            self.bytes -= self._items.popleft().size

    def _close(self, complete: bool) -> None:
        package, self.newest, self.flush_at = self.newest, None, math.inf
        assert package and self._number is not None
        config = self.config
        began_at = self._start_of(self._number) if config.size else 0
        interrupted = began_at < self._intact_from
        if not config.size:
            self._intact_from = 0
        if config.drop_remainder and not complete:
            self.decided.append(Decision(package))
            return
        try:
            if interrupted:
                raise InferenceError(NOT_ALIGNED, _INTERRUPTED)
            self._fill(package, began_at)
        except InferenceError as error:
            self.decided.append(Decision(package, failure=Failure(error.code, error.message)))
            return
        if package.by_seq:
            package.key, package.by_seq = self._number, config.duration_s is None
        self.decided.append(Decision(package, runs=True))

    def _fill(self, package: Package, began_at: int) -> None:
        """Replace the package's inputs with the stacked items. Raises InferenceError."""
        config, items = self.config, self._items
        for name, (spec, _) in items[-1].by_input.items():
            column = [item.by_input[name] for item in items]
            if config.size and config.padding and len(items) < config.size:
                by_seq = {item.seq: item.by_input[name] for item in items}
                zeros = (spec, bytes(tensor_bytes(spec)))
                column = [by_seq.get(began_at + index, zeros) for index in range(config.size)]
            package.by_input[name] = stack(column, config.axis, self._max_bytes)
        package.rows, package.span = None, Span(items[0].seq, len(items), began_at)

    # Rebuilding

    def state(self) -> WindowState:
        span = Span(self._items[0].seq if self._items else 0, len(self._items))
        span = self._expected[0] if self._expected else span
        return WindowState(self._inputs, self._settings, self._number, self._origin, self._intact_from, span)

    def resume(self, state: WindowState, ended_segments: int, seq: int) -> None:
        """Go on from a snapshot, at `seq`. Its items follow through `restore`."""
        if state.settings != self._settings:
            self._intact_from, self._expected = seq, (Span(0, 0), seq)
            return
        self._number, self._origin, self._intact_from = state.number, state.origin, state.intact_from
        span = state.span
        if ended_segments and not self.config.size:
            self.end_segments(ended_segments)
            span = Span(0, 0)
        self._expected = (span, seq)

    def restore(self, package: Package, closed: Span | None, limit: int) -> bool:
        """Take a kept item. Returns whether the package now holds all of the window that it `closed`."""
        if not self._expected or (self._items and self._items[-1].seq >= package.seq):
            return False
        if closed:
            self._drop_items_before(closed.first_seq)
        item = self._item(package)
        if self.bytes + item.size > limit:
            return False
        self._items.append(item)
        self.bytes += item.size
        if not (closed and closed.items == len(self._items) and self._items_fit()):
            return False
        try:
            self._fill(package, closed.began_at)
        except InferenceError:
            return False
        return True

    def _items_fit(self) -> bool:
        try:
            for item in self._items:
                self._check(item, self._items[0])
        except InferenceError:
            return False
        return True

    def _finish_restoring(self) -> None:
        if self._expected:
            (span, seq), self._expected = self._expected, None
            self._drop_items_before(span.first_seq if span.items else math.inf)
            if len(self._items) != span.items or not self._items_fit():
                self._drop_items_before(math.inf)
                self._intact_from = seq
