"""Serves a pipeline's chain: several models as one, whose tensors pass between them in place.

The chain is a replica of its own, with its own batches and costs. Its batches are of sizes that every one of
its models allows. It need not explain a failure, since the broker then runs the models one by one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import InferenceError, quoted
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.worker import Answer, BatchReport, Job, Link
from inferlane_worker.batching.batch import AnyReplica, BatchResult
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.models.model import ExecutionError, Model
from inferlane_worker.models.verdict import Verdict

_SECONDS = Port("", "float32", ("models",))


class Chains:
    """The chains that brokers have sent jobs for. Each is made at its first job."""

    def __init__(self, served: Mapping[str, AnyReplica], clock: Callable[[], float]) -> None:
        self._served, self._clock = served, clock
        # Each chain's models, and its replica if they can be chained.
        self._made: dict[str, tuple[tuple[str, ...], ModelReplica | None]] = {}

    def replica_for(self, job: Job, broker: BrokerState) -> ModelReplica | None:
        """For a job that is not for one of the worker's models. If there is none, the job is given back."""
        members = [
            each
            for link in job.links
            if isinstance(each := self._served.get(link.model), ModelReplica)
            and each.model.version == link.version
        ]
        if not members or len(members) < len(job.links):
            broker.add_answer(Answer(job.id, 0, job.count, returned=True))
            return None
        if job.model not in self._made:
            model = chained(job.model, members, job.links, self._clock)
            names = tuple(link.model for link in job.links)
            self._made[job.model] = (names, ModelReplica(model, members) if model else None)
        if not (replica := self._made[job.model][1]):
            broker.add_answer(Answer(job.id, 0, job.count, returned=True, no_chain=True))
        return replica

    def replicas(self) -> list[ModelReplica]:
        return [replica for _, replica in self._made.values() if replica]

    def has(self, replica: AnyReplica) -> bool:
        return self._made.get(replica.model.name, ((), None))[1] is replica

    def forget(self, name: str) -> None:
        """Drop the chains that have this model. If the name is a chain's, refuse that chain from now on."""
        self._made = {
            chain: (models, None if chain == name else replica)
            for chain, (models, replica) in self._made.items()
            if name not in models
        }


def by_model(report: BatchReport, chain: AnyReplica, result: BatchResult) -> list[BatchReport]:
    """A chain's report as one for each of its models. Only the first has waited and been prepared."""
    first_s, *later_s = result.outputs[0][len(chain.model.outputs) - 1][0].tolist()
    first, *later = chain.members
    return [structs.replace(report, model=first, run_s=first_s)] + [
        structs.replace(report, model=name, wait_s=0.0, prepare_s=0.0, run_s=seconds)
        for name, seconds in zip(later, later_s, strict=True)
    ]


def chained(
    name: str, members: Sequence[ModelReplica], links: Sequence[Link], clock: Callable[[], float]
) -> Model | None:
    """The models as one, or None if that would change how any of them is run or batched."""
    first, last = members[0].model, members[-1].model
    if any(each.padding or each.model.slots or each.model.device != first.device for each in members):
        return None
    inputs = list(first.inputs)
    for member, link in zip(members, links, strict=True):
        ports = {port.name: port for port in member.model.inputs}
        if any(own not in ports for own, _ in link.given):
            return None
        inputs += (structs.replace(ports[own], name=sent_as) for own, sent_as in link.given)
    batched, takes_many = all(each.batched for each in members), {_takes_many(each) for each in members}
    sizes, most = _sizes(members)
    verdict = _verdict(members, links) if batched else Verdict(False, "one of its models is not batched")
    if not verdict or len(takes_many) > 1 or (verdict.batched and sizes == []):
        return None
    configs = [each.model.config for each in members]
    is_fixed = verdict.batched and any(each.model.verdict.fixed_rows for each in members)
    is_limited = any(each.steady or each.model.config.max_batch for each in members)
    config = structs.replace(
        first.config,
        batch_sizes=sizes if verdict.batched and not is_fixed else None,
        max_batch=most if is_limited else None,
        max_wait_ms=max((each.max_wait_ms for each in configs if each.max_wait_ms is not None), default=None),
        run_timeout_s=sum(each.run_timeout_s for each in configs),
    )
    return replace(
        first,
        name=name,
        inputs=tuple(inputs),
        outputs=(*last.outputs, _SECONDS),
        config=config,
        verdict=replace(verdict, fixed_rows=sizes[0]) if is_fixed and sizes else verdict,
        run=ChainExecute(members, links, verdict.batched, clock),
        samples=(),
        text=None,
        replans=any(each.model.replans for each in members),
    )


def _takes_many(member: ModelReplica) -> bool:
    return member.batched and member.max_rows > 1


def _sizes(members: Sequence[ModelReplica]) -> tuple[list[int] | None, int]:
    """The only sizes that all allow, or None if any size will do; and the most real rows in a batch."""
    most = min(each.max_rows for each in members)
    allowed = [each.sizes if each.sizes and not each.steady else range(each.max_rows + 1) for each in members]
    listed = next((each for each in allowed if isinstance(each, list)), None)
    return listed and [size for size in listed if all(size in each for each in allowed)], most


def _verdict(members: Sequence[ModelReplica], links: Sequence[Link]) -> Verdict | None:
    """None unless each model takes its rows where the one before has them."""
    inputs, outputs = dict(members[0].row_axes), dict[str, int]()
    for position, (member, link) in enumerate(zip(members, links, strict=True)):
        axes, verdict = member.row_axes, member.model.verdict
        if position and not axes.keys() <= dict((*link.handed, *link.given)).keys():
            return None
        if any(axes.get(own) != outputs.get(source) for own, source in link.handed):
            return None
        inputs |= {sent_as: axes[own] for own, sent_as in link.given if own in axes}
        outputs = verdict.axes(verdict.row_outputs)
    # A verdict knows one axis for each name, be it an input's or an output's.
    if any(outputs.get(name, axis) != axis for name, axis in inputs.items()):
        return None
    other_axes = {name: axis for name, axis in (inputs | outputs).items() if axis}
    return Verdict(True, "all of its models are batched", tuple(inputs), tuple(outputs), None, other_axes)


class ChainExecute:
    def __init__(
        self,
        members: Sequence[ModelReplica],
        links: Sequence[Link],
        batched: bool,
        clock: Callable[[], float],
    ) -> None:
        self._steps = list(zip(members, links, strict=True))
        self._later_inputs = {sent_as for link in links for _, sent_as in link.given}
        self._batched, self._clock = batched, clock
        # The model that is executing, or that will be first. The worker's other thread reads it.
        self.running = members[0].model.name

    def __call__(self, feed: Mapping[str, Array]) -> list[Array]:
        try:
            return self._in_turn(feed)
        finally:
            self.running = self._steps[0][0].model.name

    def _in_turn(self, feed: Mapping[str, Array]) -> list[Array]:
        own = {name: array for name, array in feed.items() if name not in self._later_inputs}
        outputs: dict[str, Array] = {}
        seconds, rows = [], 0
        for member, link in self._steps:
            started, model, self.running = self._clock(), member.model, member.model.name
            if link.handed:
                if any(source not in outputs for _, source in link.handed):
                    raise ExecutionError(f"model {quoted(model.name)} lacks an input")
                own = {name: outputs[source] for name, source in link.handed}
                own |= {name: feed[sent_as] for name, sent_as in link.given}
            rows = self._check(member, own, rows)
            if model.run_on_device:
                results = model.run_on_device(own)
            else:
                results = model.run({name: np.asarray(each) for name, each in own.items()})
            outputs = {port.name: result for port, result in zip(model.outputs, results, strict=True)}
            seconds.append(self._clock() - started)
        return [*map(np.asarray, outputs.values()), np.array(seconds, np.float32)]

    def _check(self, member: ModelReplica, feed: Mapping[str, Array], rows: int) -> int:
        """Refuse what the model would refuse, or would not batch, as a request. Returns the batch's rows."""
        try:
            layout = member.layout(
                tuple(TensorSpec(n, dtype_name(a), a.shape) for n, a in sorted(feed.items()))
            )
        except InferenceError as error:
            raise ExecutionError(error.message) from None
        is_whole = layout.batch_class.batched and rows in (0, layout.rows)
        if layout.rows > member.filled(member.max_rows) or (self._batched and not is_whole):
            raise ExecutionError(f"model {quoted(member.model.name)} cannot take this batch's rows")
        return layout.rows
