"""Decides which of the pipelines' chains run as one job, and on which workers.

A chain has a queue and credit of its own, as a model has, so its waiting requests hold up none of its models'
other callers. It is in use while its models are served by exactly the same workers, and none of those has
refused it. Otherwise, and whenever a chained job fails, its nodes run one by one.
"""

from collections.abc import Collection

from msgspec.structs import replace

from inferlane_broker.pipelines.registry import PipelineRegistry
from inferlane_broker.scheduling.dispatch import Dispatcher
from inferlane_broker.scheduling.worker_state import Replica
from inferlane_schemas.pipelines.chains import Chain
from inferlane_schemas.wire.worker import Credit


class Chains:
    def __init__(self, dispatcher: Dispatcher, pipelines: PipelineRegistry) -> None:
        self._dispatcher, self._pipelines, self._catalog = dispatcher, pipelines, dispatcher.catalog

    def review(self, now: float) -> None:
        """Call this after any change to the pipelines' wiring, or to which offers get requests."""
        wirings = (each.wiring for each in self._pipelines.by_name.values() if each.wiring)
        wanted = {chain.name: chain for wiring in wirings for chain in wiring.chains.values()}
        for name, chain in wanted.items():
            self._catalog.add_chain(name, chain.links[0].model, now)
        for name, state in self._catalog.chains.items():
            replicas = self._replicas(wanted[name]) if name in wanted else []
            for worker in self._dispatcher.workers.values():
                if (unused := worker.replicas.get(name)) and unused not in replicas:
                    unused.links = ()
            if replicas:
                state.describe(replicas[-1].info)
            self._dispatcher.serve_with(
                state, [] if any(each.standby for each in replicas) else replicas, now
            )

    def _replicas(self, chain: Chain) -> list[Replica]:
        entries = self._catalog.entries
        served = [{each.worker: each for each in entries[link.model].replicas} for link in chain.links]
        if any(each.keys() != served[0].keys() for each in served):
            return []
        return [_replica(chain, [each[worker] for each in served]) for worker in served[0]]

    def forget_unused(self, held: Collection[str]) -> None:
        """`held` are the names that workers have, or still hold requests for."""
        if unused := self._catalog.chains.keys() - held:
            for pipeline in self._pipelines.by_name.values():
                unused -= pipeline.chain_names()
            for name in unused:
                self._catalog.remove_chain(name)


def _replica(chain: Chain, members: list[Replica]) -> Replica:
    """The chain on the worker that has these replicas of its models."""
    first, worker = members[0], members[0].worker
    info = replace(first.info, name=chain.name, outputs=members[-1].info.outputs, text=None)
    if not (replica := worker.replicas.get(chain.name)):
        # Until the worker has measured the chain itself.
        batch = min(each.credit.batch for each in members)
        credit = Credit(2 * batch, first.credit.bytes, batch, batch * sum(each.row_s for each in members))
        replica = worker.replicas[chain.name] = Replica(worker, info, credit, offered=False)
        replica.stalled = chain.name in worker.stalled
    versions = tuple((each.info, each.generation) for each in members)
    if versions != replica.ports:
        # A refusal holds only for the versions that were refused.
        replica.info, replica.ports, replica.standby = info, versions, None
    pairs = zip(chain.links, members, strict=True)
    replica.links = tuple(replace(link, version=each.info.version) for link, each in pairs)
    return replica
