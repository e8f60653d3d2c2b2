"""The way in to a model or pipeline that has windows or a join: requests become composites, then tasks."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

from inferlane_broker.admission import Admission, Usage
from inferlane_broker.dispatch import Dispatcher
from inferlane_broker.pipelines.composite import Composite
from inferlane_broker.pipelines.joins import Join
from inferlane_broker.pipelines.pipeline import input_name
from inferlane_broker.pipelines.windows import Window
from inferlane_broker.task import Task
from inferlane_schemas.config import JoinConfig
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, choices, quoted
from inferlane_schemas.graph import Graph
from inferlane_schemas.images import image_rows
from inferlane_schemas.messages import Failure, Open, TensorSpec
from inferlane_schemas.timers import Timers


class Source(Protocol):
    opening: Open
    usage: Usage


class Inlet:
    def __init__(
        self,
        name: str,
        graph: Graph | None,
        join: JoinConfig | None,
        dispatcher: Dispatcher,
        admission: Admission,
        max_bytes: int,
        window_bytes: int,
    ) -> None:
        """`max_bytes` is for one closed window, `window_bytes` for all open ones together."""
        self._name = name
        self._graph = graph
        self._dispatcher = dispatcher
        self._admission = admission
        self._max_bytes = max_bytes
        self._room = window_bytes
        self._delivers = join is not None and join.incomplete == "deliver"
        self.join = Join(name, join, dispatcher, self._required) if join else None
        self._windows: dict[Source, dict[tuple[str, ...], Window]] = {}
        self._timeouts = Timers[tuple[Source, Window, float]](lambda entry: entry[1].flush_at == entry[2])

    def _required(self) -> Collection[str] | None:
        if self._graph:
            return self._graph.config.inputs
        info = self._dispatcher.catalog.entries[self._name].info
        # Waiting for an optional input is harmless only where the group runs without it in the end.
        return [port.name for port in info.inputs if self._delivers or not port.optional] if info else None

    def add(self, source: Source, task: Task, now: float) -> None:
        self._dispatcher.hold(task)
        for _ in range(task.count):
            request = self._dispatcher.split(task, 1) if task.count > 1 else task
            request.end_segment = task.end_segment
            try:
                self._add(source, request, now)
            except InferenceError as error:
                self._dispatcher.fail(request, Failure(error.code, error.message), now)

    def _add(self, source: Source, request: Task, now: float) -> None:
        # Copies: a composite may outlive this request, and with it the sender's shared memory.
        parts = {}
        for spec, frame in zip(request.tensors, request.frames, strict=True):
            name = self._input_name(spec.name)
            parts[name] = (TensorSpec(name, spec.dtype, spec.shape, spec.image), bytes(frame))
        request.frames, request.shared = [], None
        rows = (
            image_rows(spec.image) if spec.image else spec.shape[0]
            for spec, _ in parts.values()
            if spec.shape
        )
        key = request.seq if request.key is None else request.key
        package = Composite(key, {**parts}, [request], next(rows, None))
        tables = self._graph.config.windows if self._graph else {}
        if not (windowed := sorted(parts.keys() & tables.keys())):
            if self.join and request.key is None and not source.opening.ordered:
                if self.join.missing(package):
                    message = "joins inputs by key, and only a stream has a seq to use; pass key"
                    raise InferenceError(INVALID_INPUT, f"{quoted(self._name)} {message}")
                # It may have to wait until the model is known, and must match nothing meanwhile.
                package.key = f"call {id(package)}"
            self._pass_on(package, now)
            return
        if not source.opening.ordered:
            raise InferenceError(
                INVALID_INPUT, f"pipeline {quoted(self._name)} has windows; use a stream or map"
            )
        if any(tables[name] != tables[windowed[0]] for name in windowed):
            raise InferenceError(
                INVALID_INPUT, "inputs with different windows must come in different streams"
            )
        windows = self._windows.setdefault(source, {})
        if not (window := windows.get(tuple(windowed))):
            emit = partial(self._on_window, source)
            window = Window(tables[windowed[0]], source.opening.seq, self._max_bytes, self._dispatcher, emit)
            windows[tuple(windowed)] = window
        limit = window.bytes + self._room
        self._change(source, window, partial(window.add, request, package, windowed, limit, now))

    def _input_name(self, name: str) -> str:
        if self._graph:
            return input_name(self._graph, name)
        info = self._dispatcher.catalog.entries[self._name].info
        known = [port.name for port in info.inputs] if info else [name]
        if not name or name not in known:
            advice = choices(name, known) if info else "send each input by name"
            raise InferenceError(
                INVALID_INPUT, f"model {quoted(self._name)} has no input {quoted(name)}; {advice}"
            )
        return name

    def _change(self, source: Source, window: Window, action: Callable[[], None]) -> None:
        size, flush_at = window.bytes, window.flush_at
        try:
            action()
        finally:
            self._admission.charge(source.usage, 0, window.bytes - size)
            self._room -= window.bytes - size
            if flush_at != window.flush_at < math.inf:
                self._timeouts.add(window.flush_at, (source, window, window.flush_at))

    def _on_window(self, source: Source, package: Composite, now: float) -> None:
        """The window's one request is charged for all of it, and gives that back when it ends."""
        for request in package.waiting():
            size = sum(len(frame) for _, frame in package.parts.values())
            request.unit_bytes += size
            self._admission.charge(source.usage, 0, size)
        self._pass_on(package, now)

    def _pass_on(self, package: Composite, now: float) -> None:
        if self.join:
            self.join.add(package, now)
        else:
            package.submit(self._dispatcher, now)

    def flush(self, source: Source, now: float) -> None:
        """The stream will send no more."""
        for window in self._windows.pop(source, {}).values():
            self._change(source, window, partial(window.flush, now))

    def next_wake(self) -> float:
        return min(self._timeouts.next_due(), self.join.next_wake() if self.join else math.inf)

    def on_time(self, now: float) -> None:
        for source, window, _ in self._timeouts.pop_due(now):
            self._change(source, window, partial(window.flush, now, timed_out=True))
        if self.join:
            self.join.on_time(now)
