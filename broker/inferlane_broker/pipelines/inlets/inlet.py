"""The way in to a model or pipeline that has windows or a join: what all of its senders share."""

import math
from collections.abc import Callable, Collection

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_broker.pipelines.inlets.combined_request import run_together
from inferlane_broker.pipelines.inlets.joins import Join
from inferlane_broker.pipelines.inlets.packages import ByInput, Package
from inferlane_broker.pipelines.inlets.retained_inputs import RetainedInputs
from inferlane_broker.pipelines.inlets.windows import Window
from inferlane_broker.pipelines.pipeline import input_name
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_schemas.config.tables import BrokerConfig, JoinConfig, WindowConfig
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, choices, quoted
from inferlane_schemas.pipelines.graph import Graph
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Signature, TensorSpec
from inferlane_transport.timers import Timers

Action = Callable[[float], None]


def terms_of(graph: Graph | None, join: JoinConfig | None) -> object:
    """The settings that an inlet's open streams depend on. If they change, the streams must be closed."""
    return join, graph and (graph.config.inputs, graph.config.windows)


class Inlet:
    def __init__(
        self,
        name: str,
        graph: Graph | None,
        join: JoinConfig | None,
        tracker: Tracker,
        admission: Admission,
        config: BrokerConfig,
    ) -> None:
        """The inlet has no room until `resize` is called."""
        self.name = name
        self.tracker = tracker
        self.windows: dict[str, WindowConfig] = graph.config.windows if graph else {}
        self.max_window_bytes = config.limits().request_bytes
        self.window_room = self._window_bytes = 0
        self.terms = terms_of(graph, join)
        self._graph = graph
        self._admission = admission
        self._delivers = join is not None and join.incomplete == "deliver"
        # Long enough for a client that timed out to notice that, and reconnect.
        retained = RetainedInputs(admission, 3 * config.client_timeout_s)
        self.join = Join(name, join, tracker, retained, self._required) if join else None
        self._timeouts = Timers[tuple[Window, float, Action]](lambda entry: entry[0].flush_at == entry[1])
        self._retries: list[Action] = []

    def resize(self, window_bytes: int, retained_bytes: int) -> None:
        """Set the limits for all open windows together, and for the inputs that the join retains."""
        self.window_room += window_bytes - self._window_bytes
        self._window_bytes = window_bytes
        if self.join:
            self.join.retained.resize(retained_bytes)

    def _required(self) -> Collection[str] | None:
        if self._graph:
            return self._graph.config.inputs
        info = self.tracker.catalog.entries[self.name].info
        # Waiting for an optional input is harmless only where the group runs without it in the end.
        return [port.name for port in info.inputs if self._delivers or not port.optional] if info else None

    def by_input(self, tensors: Signature, parts: Parts) -> ByInput:
        """Copy the tensors, which may outlive the request and its shared memory. Raises InferenceError."""
        by_input = {}
        for spec, part in zip(tensors, parts, strict=True):
            name = self._input_name(spec.name)
            by_input[name] = (TensorSpec(name, spec.dtype, spec.shape, spec.image), bytes(part))
        return by_input

    def _input_name(self, name: str) -> str:
        if self._graph:
            return input_name(self._graph, name)
        info = self.tracker.catalog.entries[self.name].info
        known = [port.name for port in info.inputs] if info else [name]
        if not name or name not in known:
            advice = choices(name, known) if info else "send each input by name"
            raise InferenceError(
                INVALID_INPUT, f"model {quoted(self.name)} has no input {quoted(name)}; {advice}"
            )
        return name

    def pass_on(self, package: Package, now: float) -> None:
        if self.join:
            self.join.add(package, now)
        else:
            run_together(self.tracker, [package], None, now)

    def charge_window(self, usage: Usage, size: int) -> None:
        self._admission.charge(usage, 0, size)
        self.window_room -= size

    def at_timeout(self, window: Window, action: Action) -> None:
        self._timeouts.add(window.flush_at, (window, window.flush_at, action))

    def retry(self, action: Action) -> None:
        """Call `action` at the broker's next turn."""
        self._retries.append(action)

    def next_wake(self) -> float:
        return min(self._timeouts.next_due(), self.join.next_wake() if self.join else math.inf)

    def on_time(self, now: float) -> None:
        for _, _, action in self._timeouts.pop_due(now):
            action(now)
        if self.join:
            self.join.on_time(now)
        retries, self._retries = self._retries, []
        for action in retries:
            action(now)
