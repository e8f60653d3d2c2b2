"""A new configuration that must wait, because the workers do not fit its pipelines yet.

Taking it at once would stop a pipeline that works. So the broker keeps the present one until the new one
would work too, or the present one works no longer. Workers and broker can then be changed in either order.
"""

from collections.abc import Mapping

from inferlane_broker.scheduling.catalog import Catalog
from inferlane_schemas.config.tables import Config
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.pipelines.graph import Graph, compile_graphs, contract, function_specs
from inferlane_schemas.pipelines.wiring import wire
from inferlane_schemas.wire.model_info import ModelInfo


class PendingEdit:
    def __init__(self, config: Config) -> None:
        """Raises SetupError for a graph that is wrong whatever its models look like."""
        self.config = config
        self.graphs = compile_graphs(config)
        specs = function_specs(self.graphs)
        self.contracts = {name: contract(spec.node, spec.inputs) for name, spec in specs.items()}

    def obstacle(self, catalog: Catalog, instead: Mapping[str, ModelInfo]) -> str | None:
        """Why this edit would break a working pipeline, if it would. `instead` overrides models' ports."""
        infos: dict[str, ModelInfo] = {}
        for name in (*self.config.models, *self.contracts):
            if info := instead.get(name) or self._to_be_served(catalog, name):
                infos[name] = info
        for name, graph in self.graphs.items():
            try:
                infos[name] = _wired(graph, infos)
            except SetupError as error:
                if (model := catalog.entries.get(name)) and model.pipeline and model.served:
                    return str(error)
        return None

    def _to_be_served(self, catalog: Catalog, name: str) -> ModelInfo | None:
        if not (model := catalog.entries.get(name)):
            return None
        wanted = self.contracts.get(name, "")
        for replicas in (model.replicas, model.offers):
            if usable := [replica for replica in replicas if replica.contract == wanted]:
                return usable[-1].info
        return None


def _wired(graph: Graph, infos: Mapping[str, ModelInfo]) -> ModelInfo:
    for node in graph.nodes.values():
        if node.target not in infos:
            raise graph.fault(f"no worker offers {quoted(node.target)} as it is now configured", node.name)
    return wire(graph, infos).info
