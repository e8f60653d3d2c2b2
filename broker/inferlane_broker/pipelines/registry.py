"""Keeps a broker's pipelines and inlets in step with the configuration and with what workers serve."""

import math
from collections.abc import Collection, Mapping

from inferlane_broker.capacity.admission import Admission
from inferlane_broker.pipelines.inlets.inlet import Inlet, terms_of
from inferlane_broker.pipelines.pipeline import Pipeline
from inferlane_broker.pipelines.time_slices import TimeSlices
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_schemas.config.tables import BrokerConfig, Config, JoinConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.pipelines.graph import Graph
from inferlane_schemas.wire.model_info import ModelInfo


def _inlets_in(config: Config) -> dict[str, JoinConfig | None]:
    """The models and pipelines that have windows or a join, each with its join."""
    joins: dict[str, JoinConfig | None] = {
        name: each.join for name, each in config.models.items() if each.join
    }
    return joins | {name: each.join for name, each in config.pipelines.items() if each.join or each.windows}


class PipelineRegistry:
    def __init__(self, settings: BrokerConfig, tracker: Tracker, admission: Admission) -> None:
        # Each pipeline comes after the pipelines that it uses.
        self.by_name: dict[str, Pipeline] = {}
        self.inlets: dict[str, Inlet] = {}
        self.joined: tuple[str, ...] = ()
        self.windowed: tuple[str, ...] = ()
        self.slices = TimeSlices()
        self._settings = settings
        self._tracker = tracker
        self._admission = admission
        self._faults: set[str] = set()

    def reshaped_by(self, config: Config, graphs: Mapping[str, Graph]) -> set[str]:
        """The names whose open streams cannot go on under this configuration."""
        before = {name: inlet.terms for name, inlet in self.inlets.items()}
        after = {name: terms_of(graphs.get(name), join) for name, join in _inlets_in(config).items()}
        inlets = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
        models = self._tracker.catalog.known - self.by_name.keys()
        return inlets | (self.by_name.keys() & config.models) | (graphs.keys() & models)

    def configure(self, config: Config, graphs: Mapping[str, Graph], now: float) -> set[str]:
        """Returns the pipelines that are new or changed.

        The streams that `reshaped_by` names must have been closed. `rewire` must follow.
        """
        tracker, kept = self._tracker, {}
        for name, pipeline in self.by_name.items():
            if name in graphs and graphs[name].config == pipeline.graph.config:
                kept[name] = pipeline
            else:
                pipeline.restart_requests(now)
                if name not in graphs:
                    tracker.catalog.set_pipeline(name, None)
        terms = (tracker, self._admission, self.slices, self._settings.limits().request_bytes)
        self.by_name = {name: kept.get(name) or Pipeline(graph, *terms) for name, graph in graphs.items()}
        self._configure_inlets(_inlets_in(config), graphs)
        return self.by_name.keys() - kept.keys()

    def _configure_inlets(self, joins: Mapping[str, JoinConfig | None], graphs: Mapping[str, Graph]) -> None:
        earlier, self.inlets = self.inlets, {}
        for name, join in joins.items():
            if name in earlier and earlier[name].terms == terms_of(graphs.get(name), join):
                self.inlets[name] = earlier.pop(name)
            else:
                self.inlets[name] = Inlet(
                    name, graphs.get(name), join, self._tracker, self._admission, self._settings
                )
        for inlet in earlier.values():
            if inlet.join:
                inlet.join.retained.release_all()
        self.joined = tuple(name for name, inlet in self.inlets.items() if inlet.join)
        self.windowed = tuple(name for name, inlet in self.inlets.items() if inlet.windows)
        # Only further items close a window, so open windows must never be what keeps items out.
        quarter = self._admission.max_bytes // 4
        for inlet in self.inlets.values():
            inlet.resize(quarter // max(1, len(self.windowed)), quarter // max(1, len(self.joined)))

    def restart_if_mixed(self, changed: Collection[str], now: float) -> set[str]:
        """Restart the pipelines that use several `changed` names, so that no request mixes old and new.

        Returns those names, which must switch versions together.
        """
        causes, together = {name: {name} for name in changed}, set[str]()
        for name, pipeline in self.by_name.items():
            used = (
                each for node in pipeline.graph.nodes.values() for each in (node.target, *node.config.calls)
            )
            causes[name] = {cause for each in (name, *used) for cause in causes.get(each, ())}
            if len(causes[name]) > 1:
                pipeline.restart_requests(now)
                together |= causes[name]
        return together

    def misfits(self, proposed: Mapping[str, ModelInfo]) -> dict[str, str]:
        """The models whose proposed ports would break a working pipeline, each with the reason."""
        refused: dict[str, str] = {}
        while rest := {name: info for name, info in proposed.items() if name not in refused}:
            if not (more := self._first_misfit(rest)):
                break
            refused |= more
        return refused

    def _first_misfit(self, proposed: Mapping[str, ModelInfo]) -> dict[str, str]:
        infos, causes = dict(proposed), {name: {name} for name in proposed}
        for name, pipeline in self.by_name.items():
            changed = {cause for target in pipeline.targets for cause in causes.get(target.name, ())}
            if changed and pipeline.wiring:
                try:
                    if wiring := pipeline.try_wiring(infos):
                        infos[name], causes[name] = wiring.info, changed
                except SetupError as error:
                    return dict.fromkeys(changed, f"it does not fit {error}")
        return {}

    def rewire(self, now: float) -> list[str]:
        """Check each pipeline against what is served now, and return the faults that are new."""
        faults = []
        for pipeline in self.by_name.values():
            try:
                pipeline.rewire(now)
            except SetupError as error:
                faults.append(str(error))
        for inlet in self.inlets.values():
            if inlet.join:
                inlet.join.review(now)
        known, self._faults = self._faults, set(faults)
        return [fault for fault in faults if fault not in known]

    def next_wake(self) -> float:
        if self.slices.unfinished:
            return 0.0
        return min(inlet.next_wake() for inlet in self.inlets.values()) if self.inlets else math.inf

    def on_time(self, now: float) -> None:
        self.slices.take_turn(now)
        for inlet in self.inlets.values():
            inlet.on_time(now)

    def validate(self) -> int:
        """Returns the bytes that traversals and joins hold."""
        size = sum(pipeline.validate() for pipeline in self.by_name.values())
        return size + sum(inlet.join.validate() for inlet in self.inlets.values() if inlet.join)
