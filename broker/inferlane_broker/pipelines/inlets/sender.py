"""One stream's way through an inlet: its requests become packages, pass its windows, and go on to the join.

If the producer opened with `rebuilds`, each outcome carries the windows' state after that request, and says
which requests the producer must keep. From those, a new `Sender` on any broker goes on where this one was.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from inferlane_broker.pipelines.inlets import snapshots
from inferlane_broker.pipelines.inlets.inlet import Inlet
from inferlane_broker.pipelines.inlets.packages import Package, Party, Source
from inferlane_broker.pipelines.inlets.snapshots import Note, Snapshot, WindowState
from inferlane_broker.pipelines.inlets.windows import Window
from inferlane_broker.scheduling.task import State, Task
from inferlane_schemas.errors import INVALID_INPUT, NOT_ALIGNED, InferenceError, quoted
from inferlane_schemas.wire.client import Outcome, Restore
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Signature
from inferlane_schemas.wire.images import image_rows
from inferlane_schemas.wire.worker import Answer

_ITEM = snapshots.encode(Note(item=True))
_OVERRUN = Failure(NOT_ALIGNED, "its window was still open when the requests behind it had filled the stream")
# Where the windows stand, and how many segments ended outside them.
_Position = tuple[tuple[WindowState, ...], int]


class Sender:
    def __init__(self, inlet: Inlet, source: Source) -> None:
        """Raises InferenceError if the stream's snapshot cannot be read."""
        opening = source.opening
        snapshot = snapshots.decode(opening.snapshot, Snapshot) if opening.snapshot else Snapshot()
        self._inlet = inlet
        self._tracker = inlet.tracker
        self._source = source
        self._party = Party(source, snapshot)
        self._windows: dict[tuple[str, ...], Window] = {}
        self._segments = snapshot.segments + opening.ended_segments
        # The rest of a run whose windows do not all fit in the broker at once; and a flush that follows it.
        self._rest: Task | None = None
        self._flush_due = False
        # For requests whose outcome has yet to leave: the position before each, and which are in a window.
        self._before: deque[tuple[int, _Position]] = deque()
        self._items: set[int] = set()
        self._told = b""
        for state in snapshot.windows:
            if state.inputs and inlet.windows.keys() >= set(state.inputs):
                self._window(state.inputs).resume(state, opening.ended_segments, opening.seq)
        if inlet.join:
            inlet.join.retained.enter(self._party)

    @property
    def busy(self) -> bool:
        """Whether part of the last run still waits for room. `Source.on_caught_up` follows."""
        return self._rest is not None

    def add(self, task: Task, now: float) -> None:
        self._tracker.move(task, State.GATHERING)
        self._take(task, now)

    def _take(self, task: Task, now: float) -> None:
        source, resumed = self._source, self._rest is not None
        while task.state is State.GATHERING:
            # Each item may close a window that is many times its own size.
            size = sum(window.bytes for window in self._windows.values())
            if size and not (source.is_next(task.seq) or source.has_room_for(size)):
                self._rest = task
                self._tracker.on_withdrawal(task, partial(self._on_rest_failed, task))
                self._inlet.retry(partial(self._take, task))
                return
            self._tracker.on_withdrawal(task, None)
            request = self._tracker.split(task, 1)
            try:
                self._add(request, now)
            except InferenceError as error:
                self._tracker.fail(request, Failure(error.code, error.message), now)
            if request is task:
                break
        if resumed:
            self._rest = None
            if self._flush_due:
                self.flush(now)
            source.on_caught_up()

    def _on_rest_failed(self, task: Task, now: float) -> None:
        if task.end_segment:
            self.end_segments(task.seq, task.count, now)

    def _add(self, request: Task, now: float) -> None:
        inlet, ordered = self._inlet, self._source.opening.ordered
        self._mark(request.seq)
        try:
            package = self._package(request.seq, request.tensors, request.parts, request.key, request)
            window = self._window_for(package)
        except InferenceError:
            self._end_segments(request.end_segment, now)
            raise
        finally:
            request.drop_payload()
        if window:
            self._add_item(window, package, request, now)
            return
        if inlet.join and package.by_seq and not ordered:
            if inlet.join.missing([package]):
                message = "joins inputs by key, and only a stream has a seq to use; pass key"
                raise InferenceError(INVALID_INPUT, f"{quoted(inlet.name)} {message}")
            # The package is complete, or the model is not known yet. Either way it must match nothing.
            package.key, package.by_seq = f"call {id(package)}", False
        inlet.pass_on(package, now)

    def _package(
        self, seq: int, tensors: Signature, parts: Parts, key: str | int | None, request: Task | None
    ) -> Package:
        by_input = self._inlet.by_input(tensors, parts)
        rows = (image_rows(spec.image) if spec.image else spec.shape[0] for spec in tensors if spec.shape)
        return Package(
            self._party, seq, by_input, request, seq if key is None else key, key is None, next(rows, None)
        )

    # Windows

    def _window_for(self, package: Package) -> Window | None:
        tables = self._inlet.windows
        if not (inputs := tuple(sorted(package.by_input.keys() & tables.keys()))):
            return None
        if not self._source.opening.ordered:
            raise InferenceError(
                INVALID_INPUT, f"pipeline {quoted(self._inlet.name)} has windows; use a stream or map"
            )
        if any(tables[name] != tables[inputs[0]] for name in inputs):
            raise InferenceError(
                INVALID_INPUT, "inputs with different windows must come in different streams"
            )
        return self._window(inputs)

    def _window(self, inputs: tuple[str, ...]) -> Window:
        if not (window := self._windows.get(inputs)):
            inlet, opening = self._inlet, self._source.opening
            intact_from = 0 if opening.rebuilds else opening.seq
            window = self._windows[inputs] = Window(
                inlet.windows[inputs[0]], inputs, inlet.max_window_bytes, intact_from, self._segments
            )
        return window

    def _add_item(self, window: Window, package: Package, request: Task, now: float) -> None:
        """Raises InferenceError for a bad item. It still ends its segment."""
        size, flush_at = window.bytes, window.flush_at
        try:
            window.add(package, request.timestamp, size + self._inlet.window_room, now)
            if self._source.opening.rebuilds and (window.newest is package or package.span):
                self._items.add(package.seq)
        finally:
            if request.end_segment:
                window.end_segments(1)
            if flush_at != window.flush_at < math.inf:
                self._inlet.at_timeout(window, partial(self._on_timeout, window))
            self._act_on({window: size}, now)

    def _act_on(self, sizes: dict[Window, int], now: float) -> None:
        """Do what these windows have decided since they had these sizes."""
        for window, size in sizes.items():
            self._inlet.charge_window(self._source.usage, window.bytes - size)
            decided, window.decided = window.decided, []
            for package, runs, failure in decided:
                request = package.waiting
                if runs:
                    if request:
                        self._source.charge_for(request, package.size)
                    self._inlet.pass_on(package, now)
                elif request:
                    self._tracker.end(request, Answer(0, 0, 1, error=failure), [], now)

    def _for_all_windows(self, action: Callable[[Window], None], now: float) -> None:
        sizes = {window: window.bytes for window in self._windows.values()}
        for window in sizes:
            action(window)
        self._act_on(sizes, now)

    def _on_timeout(self, window: Window, now: float) -> None:
        size = window.bytes
        window.flush(timed_out=True)
        self._act_on({window: size}, now)

    def end_segments(self, seq: int, count: int, now: float) -> None:
        """End the segments of requests that failed before they reached a window."""
        self._mark(seq)
        self._end_segments(count, now)

    def _end_segments(self, count: int, now: float) -> None:
        if count:
            self._segments += count
            self._for_all_windows(lambda window: window.end_segments(count), now)

    def flush(self, now: float) -> None:
        """Run the open windows, and free their items."""
        self._flush_due = self._rest is not None and self._rest.state is State.GATHERING
        if not self._flush_due:
            # A request that was refused here may be taken by the next broker, and finds its window as it was.
            if any(window.newest for window in self._windows.values()):
                self._mark(self._source.next_seq)
            self._for_all_windows(Window.flush, now)

    def discard(self, failure: Failure, now: float) -> None:
        """Free the open windows without running them. A partner must not be given a part of one."""
        self._for_all_windows(lambda window: window.discard(failure), now)

    def stop_waiting(self, failure: Failure, now: float) -> None:
        """The producer has been gone so long that its open windows will probably get no more."""
        if self._inlet.join:
            self.discard(failure, now)
        else:
            self.flush(now)

    def blocked_request(self) -> Task | None:
        """The stream's oldest request, if that waits in a window for later ones."""
        for window in self._windows.values():
            if window.newest and (request := window.newest.waiting) and self._source.is_next(request.seq):
                return request
        return None

    def is_awaited(self) -> bool:
        """Whether waiting requests may need this stream's next request, so that it must be admitted."""
        join, is_empty = self._inlet.join, not self._source.usage.requests
        return bool(self.blocked_request() or (join and is_empty and join.holds_up_a_stream()))

    def give_up_waiting(self, is_overrun: Callable[[int], bool], now: float) -> None:
        """Fail the oldest request if those behind it have filled the stream without closing its window."""
        request = self.blocked_request()
        if request and is_overrun(request.unit_bytes + sum(each.bytes for each in self._windows.values())):
            self._tracker.fail(request, _OVERRUN, now)

    # What the producer keeps

    def _position(self) -> _Position:
        return tuple(window.state() for window in self._windows.values()), self._segments

    def _mark(self, seq: int) -> None:
        if self._inlet.windows and self._source.opening.rebuilds and self._source.opening.ordered:
            self._before.append((seq, self._position()))

    def annotate(self, outcome: Outcome) -> Outcome:
        """Add what the producer must keep once it has this outcome."""
        party, end = self._party, outcome.seq + outcome.count
        while self._before and self._before[0][0] < end:
            self._before.popleft()
        windows, segments = self._before[0][1] if self._before else self._position()
        needed = [state.span.first_seq for state in windows if state.span.items]
        if (retained := party.first_retained()) is not None:
            needed.append(retained)
        keep_from = min([end, *needed])
        note = self._take_note(outcome.seq, keep_from) if outcome.count else None
        snapshot = snapshots.encode(Snapshot(windows, segments, party.partners, party.misaligned))
        told, self._told = self._told, snapshot
        return replace(
            outcome, note=note, keep_from=keep_from, snapshot=snapshot if snapshot != told else None
        )

    def _take_note(self, seq: int, keep_from: int) -> bytes | None:
        is_item = seq in self._items
        self._items.discard(seq)
        if note := self._party.take_note(seq):
            return snapshots.encode(note)
        return _ITEM if is_item and seq >= keep_from else None

    def restore(self, kept: Restore, parts: Parts, now: float) -> None:
        """Take a request that the producer kept. It is ignored if it is of no more use."""
        try:
            note = snapshots.decode(kept.note, Note)
            package = self._package(kept.seq, kept.tensors, parts, note.key, None)
            window = self._window_for(package)
        except InferenceError:
            return
        package.by_seq, is_whole = note.by_seq, not note.item
        if window and note.item:
            size = window.bytes
            is_whole = window.restore(package, note.span, size + self._inlet.window_room)
            self._inlet.charge_window(self._source.usage, window.bytes - size)
        if is_whole and note.partners and self._inlet.join:
            self._inlet.join.restore(package, note.partners, now)

    def confirm(self, before_seq: int, others: Iterable[int]) -> None:
        if self._inlet.join:
            self._inlet.join.retained.confirm(self._party, before_seq, others)

    def leave(self, may_return: bool, now: float) -> None:
        if self._inlet.join:
            self._inlet.join.retained.leave(self._party, may_return, now)

    def validate(self) -> int:
        """Returns the bytes that its windows hold."""
        assert not any(window.decided for window in self._windows.values()), "a decision was not acted on"
        return sum(window.bytes for window in self._windows.values())
