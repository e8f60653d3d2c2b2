"""All of a broker's pipelines, windows and joins, as the broker's core drives them."""

import math

from inferlane_broker.admission import Admission
from inferlane_broker.pipelines.inlets import Inlet
from inferlane_broker.pipelines.pipeline import Pipeline
from inferlane_broker.tracker import Tracker
from inferlane_schemas.config import BrokerConfig, Config
from inferlane_schemas.errors import SetupError
from inferlane_schemas.graph import compile_graphs


class Pipelines:
    def __init__(
        self, config: Config, settings: BrokerConfig, tracker: Tracker, admission: Admission, now: float
    ) -> None:
        """Raises SetupError for a graph that is wrong whatever its models look like."""
        graphs, max_bytes = compile_graphs(config), settings.limits().request_bytes
        self.by_name = {
            name: Pipeline(graph, tracker, admission, max_bytes, now) for name, graph in graphs.items()
        }
        joins = {name: model.join for name, model in config.models.items()}
        joins |= {name: pipeline.join for name, pipeline in config.pipelines.items()}
        self.joined = tuple(name for name, join in joins.items() if join)
        self.windowed = tuple(name for name, graph in graphs.items() if graph.config.windows)
        # Only further items close a window, so open windows must never be what keeps items out.
        window_bytes = admission.max_bytes // (4 * max(1, len(self.windowed)))
        loan_bytes = admission.max_bytes // (4 * max(1, len(self.joined)))
        self.inlets = {
            name: Inlet(name, graphs.get(name), join, tracker, admission, settings, window_bytes, loan_bytes)
            for name, join in joins.items()
            if join or name in self.windowed
        }

    def on_offers(self, now: float) -> list[str]:
        """Check each pipeline against what the workers now offer, and return the faults."""
        faults = []
        for pipeline in self.by_name.values():
            try:
                pipeline.rewire()
            except SetupError as error:
                faults.append(str(error))
        for inlet in self.inlets.values():
            if inlet.join:
                inlet.join.review(now)
        return faults

    def next_wake(self) -> float:
        return min((inlet.next_wake() for inlet in self.inlets.values()), default=math.inf)

    def on_time(self, now: float) -> None:
        for inlet in self.inlets.values():
            inlet.on_time(now)

    def validate(self) -> int:
        """Returns the bytes that executions and joins hold."""
        size = sum(pipeline.validate() for pipeline in self.by_name.values())
        return size + sum(inlet.join.validate() for inlet in self.inlets.values() if inlet.join)
