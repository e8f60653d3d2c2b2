"""Pipelines on the fake-clock broker, with the real functions run in this process when the test says so."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from inferlane._common.inbox import results_of
from inferlane._received import ReceivedOutcome
from inferlane_broker.broker import Broker
from inferlane_broker.capacity.admission import Usage
from inferlane_schemas.arrays.values import pack_values
from inferlane_schemas.config.tables import Config
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.pipelines.graph import compile_graphs, function_specs
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.worker import Answer, Answers, Credit, Offer
from inferlane_transport import shared_memory
from inferlane_worker.functions.function import Function
from tests.support.broker_rig import BrokerRig, FakeClient, Peer, registration
from tests.support.paths import ROOT


def step(name, *inputs, outputs=("y",), **keys):
    """A node that runs a function of `pipeline_steps.py`."""
    mapped = {"inputs": list(inputs)} if inputs else {}
    return {"function": f"tests.support.pipeline_steps:{name}", "outputs": list(outputs), **mapped, **keys}


def pipeline(nodes, inputs=("x",), outputs=None, **keys):
    """By default its output `y` is that of the last node."""
    outputs = outputs or {"y": f"{list(nodes)[-1]}.y"}
    return {"inputs": list(inputs), "outputs": outputs, "nodes": nodes, "folder": str(ROOT), **keys}


def model_info(name, inputs, outputs):
    return ModelInfo(name, "v1", "fake", tuple(inputs), tuple(outputs), True, "", 8, None)


def config_of(pipelines, models=(), **tables):
    models = {name: {"path": "unread.onnx", **keys} for name, keys in dict(models).items()}
    table = {"pipelines": pipelines, "models": models, **tables}
    return msgspec.convert(table, Config, dec_hook=lambda _, value: Path(value))


def functions_of(graphs):
    return {name: Function(name, spec, "cpu") for name, spec in function_specs(graphs).items()}


def plain(value):
    return [plain(member) for member in value] if isinstance(value, list) else value.tolist()


class Runner(Peer):
    """A worker. Its models answer with their inputs."""

    def __init__(self, rig, rows=64):
        super().__init__(rig, rig.broker.on_worker)
        self._answered, self._rows = set(), rows
        self.offer(rig.infos)

    def offer(self, infos):
        """These models, and the functions of the rig's present configuration."""
        self._functions = functions_of(compile_graphs(self.rig.config))
        credit = Credit(self._rows, 1 << 30, self._rows, 0.0005)
        offers = [Offer(info, credit) for info in infos]
        offers += (replace(function.offer(), credit=credit) for function in self._functions.values())
        self.say(registration(self.peer.decode(), offers))

    @property
    def held(self):
        jobs = []
        for message, payload in self.rig.mail[self.peer]:
            parts = iter(payload)
            jobs += [(job, [next(parts) for _ in job.tensors]) for job in getattr(message, "jobs", ())]
        return [(job, parts) for job, parts in jobs if job.id not in self._answered]

    @property
    def holding(self):
        return [job.model for job, _ in self.held]

    def answer(self, job, parts):
        self._answered.add(job.id)
        answer = Answer(job.id, 0, job.count, job.tensors)
        try:
            if function := self._functions.get(job.model):
                answer, parts = function.apply(job, parts, float("inf"))
        except InferenceError as error:
            answer, parts = Answer(job.id, 0, job.count, error=Failure(error.code, error.message)), []
        self.say(Answers([answer], []), parts)

    def run(self, only=None):
        """Until nothing is left. The newest job goes first, so that order is never kept by luck."""
        while held := [pair for pair in self.held if only in (None, pair[0].model)]:
            for pair in reversed(held):
                self.answer(*pair)


class Sender(FakeClient):
    def put(self, x=None, port="x", **terms):
        feed = x if isinstance(x, dict) else {port: x}
        self.send_raw(*pack_values({name: np.asarray(value) for name, value in feed.items()}), **terms)

    def put_all(self, values, **terms):
        for value in values:
            self.put(value, **terms)

    def skip(self):
        self.send_raw((), [], skip=True)

    def end(self):
        self.send_raw((), [], count=0, end=True)

    @property
    def results(self):
        results = []
        for message, payload in self.rig.mail[self.peer]:
            parts = iter(payload)
            for outcome in getattr(message, "outcomes", ()):
                results += results_of(ReceivedOutcome(None, outcome, [next(parts) for _ in outcome.tensors]))
        return results

    def got(self, name="y"):
        """For each request so far: its error code, that output, or None."""
        results = self.results
        assert [r.seq for r in results] == sorted({r.seq for r in results})
        return [r.error.code if r.error else plain(r.outputs[name]) if r.outputs else None for r in results]


class PipelineRig(BrokerRig):
    def __init__(self, pipelines, models=(), infos=(), rows=64, **broker):
        super().__init__()
        self.config, self.infos = config_of(pipelines, models, broker=broker), infos
        self.broker = Broker(self.config.broker, self.config.models, self.now, self.config)
        self.broker.attach = shared_memory.attach
        self.worker = Runner(self, rows)
        assert [event.detail for event in self.broker.fleet.events if event.kind == "misfit"] == []

    def configure(self, pipelines, models=()):
        self.config = config_of(pipelines, models)
        self.broker.configure(self.config, self.now)
        self.step()

    def sender(self, model="p", **opening):
        return Sender(self, model, **opening)

    def through(self, *values, **terms):
        """A stream that has sent these values, ended, and been answered."""
        sender = self.sender()
        sender.put_all(values, **terms)
        sender.end()
        self.worker.run()
        return sender

    def assert_empty(self):
        broker, pipelines = self.broker, self.broker.pipelines
        broker.validate()
        assert (broker.admission.total, broker.counts.pending) == (Usage(), 0)
        assert not any(each.traversals for each in pipelines.by_name.values())
        assert not any(inlet.join.groups for inlet in pipelines.inlets.values() if inlet.join)
        assert not any(
            model.queue.requests or model.queue.bytes for model in self.broker.catalog.entries.values()
        )
