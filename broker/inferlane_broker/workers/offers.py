"""Decides which of the workers' offers get requests.

All workers that serve a model have the same ports. An offer with other ports is on standby, and takes
over once no worker with the present ports is left. So a new signature is rolled out by starting new workers
and then stopping the old. An offer that would no longer fit a running pipeline stays on standby until the
pipeline changes.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.pipelines.registry import PipelineRegistry
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_broker.scheduling.dispatch import Dispatcher
from inferlane_broker.scheduling.worker_state import Replica, WorkerState
from inferlane_broker.workers.chains import Chains
from inferlane_schemas.errors import quoted
from inferlane_schemas.pipelines.wiring import ports_of
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.worker import Offer, Register, Standby

# Whether an edit of the configuration is waiting that these new signatures would fit.
EditFits = Callable[[Mapping[str, ModelInfo]], bool]
_OTHER_PORTS = (
    "its inputs or outputs differ from those of the workers that serve it, and it takes over once those have "
    "stopped"
)


@dataclass(eq=False, repr=False)
class Offers:
    _dispatcher: Dispatcher
    _pipelines: PipelineRegistry
    _outbox: Outbox
    _edit_fits: EditFits
    # Takes the kind of a `WorkerEvent`, its worker if it has one, and its detail.
    _announce: Callable[[str, Register | None, str], None]

    def __post_init__(self) -> None:
        self._catalog = self._dispatcher.catalog
        self._with_standby: list[ModelState] = []
        self.chains = Chains(self._dispatcher, self._pipelines)

    def replace(self, worker: WorkerState, offers: list[Offer], remove_at: float, now: float) -> None:
        """Replace the worker's offers. An unconfigured model left with none is removed at `remove_at`."""
        catalog, touched = self._catalog, []
        new = {offer.info.name: (offer, ports_of(offer.info)) for offer in offers}
        for name, replica in worker.replicas.items():
            offer, ports = new.get(name, (None, None))
            if replica.offered and not (
                offer and (ports, offer.contract) == (replica.ports, replica.contract)
            ):
                replica.offered, replica.standby = False, None
                touched.append(catalog.on_withdrawal(replica, remove_at))
        for name, (offer, ports) in new.items():
            if not (known := worker.replicas.get(name)):
                known = worker.replicas[name] = Replica(worker, offer.info, offer.credit, offered=False)
            elif (ports, offer.contract) != (known.ports, known.contract):
                self._dispatcher.pin_version(known)
            is_newer = not known.offered or known.info != offer.info
            known.info, known.credit, known.generation = offer.info, offer.credit, offer.generation
            if not known.offered:
                known.ports, known.contract, known.offered = ports, offer.contract, True
                catalog.on_offer(known, worker.registration.device, now)
            touched.append(model := catalog.entries[name])
            if is_newer:
                model.offers.remove(known)
                model.offers.append(known)
        self.review(touched, now)

    def withdraw_all(self, worker: WorkerState, remove_at: float, now: float) -> None:
        if not worker.leaving:
            worker.leaving = True
            self.replace(worker, [], remove_at, now)

    def review(self, touched: Iterable[ModelState], now: float) -> None:
        """Decide again for these models, and for all that have offers on standby."""
        usable = {
            model: [replica for replica in model.offers if not self._objection(model, replica)]
            for model in (*touched, *self._with_standby)
        }
        others = {
            model.name: replica.info
            for model, replicas in usable.items()
            for replica in replicas
            if replica.ports != model.ports
        }
        # New ports can take over only if no worker has the present ones any more.
        proposed = {
            model.name: others[model.name]
            for model, replicas in usable.items()
            if replicas and all(replica.ports != model.ports for replica in replicas)
        }
        blocked = self._pipelines.misfits(proposed)
        misfits = self._pipelines.misfits(others)
        if misfits and self._edit_fits(others):
            misfits = {}
        news: dict[WorkerState, dict[str, str]] = {}
        for model, replicas in usable.items():
            if model.name in proposed and model.name not in blocked:
                model.describe(proposed[model.name])
            if serving := [replica for replica in replicas if replica.ports == model.ports]:
                model.describe(serving[-1].info)
            for replica in model.offers:
                why = None
                if replica not in serving:
                    why = self._objection(model, replica) or misfits.get(model.name, _OTHER_PORTS)
                if why and why != replica.standby:
                    news.setdefault(replica.worker, {})[model.name] = why
                replica.standby = why
            self._dispatcher.serve_with(model, serving, now)
        self._with_standby = [model for model in usable if len(model.offers) > len(model.replicas)]
        for worker, reasons in news.items():
            for name, reason in reasons.items():
                self._announce("standby", worker.registration, f"{quoted(name)}: {reason}")
            misfitting = tuple(name for name in reasons if name in misfits)
            self._outbox.to_worker(worker.peer, Standby(reasons, misfitting))
        for fault in self._pipelines.rewire(now):
            self._announce("misfit", None, fault)
        self.chains.review(now)
        self._catalog.review_sites()

    def _objection(self, model: ModelState, replica: Replica) -> str | None:
        """Why the offer cannot be used, whatever other workers offer."""
        if model.pipeline:
            return "that is the name of a pipeline in the broker's configuration"
        if not self._catalog.is_in_service(model.name, replica.generation):
            return "that version is not in service"
        if replica.info.stateful and model.name in self._pipelines.joined:
            return "it has state, which belongs to one stream, and the broker's configuration gives it a join"
        wanted = self._catalog.contracts.get(model.name, "")
        if model.name in self._catalog.configured and replica.contract != wanted:
            return (
                f"the broker's configuration has it as {quoted(wanted) if wanted else 'a model'}, and the "
                f"worker's as {quoted(replica.contract) if replica.contract else 'a model'}"
            )
        return None
