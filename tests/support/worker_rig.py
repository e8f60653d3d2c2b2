"""A `Worker` on a fake clock, with the broker played by the test."""

import numpy as np

from inferlane_schemas.arrays.tensors import pack, unpack
from inferlane_schemas.config.tables import NodeConfig
from inferlane_schemas.pipelines.graph import FunctionSpec
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.worker import Job, Jobs, Register
from inferlane_worker.functions.function import Function
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.running.warmup import warm_up
from inferlane_worker.worker import Worker
from tests.support.fake_models import answer_to, doubler, fake_model
from tests.support.paths import ROOT

WARM = ({"x": np.ones((1, 2), np.int64)},)


def rows(*values, width=2):
    """One row for each value."""
    return np.repeat(np.array(values, np.int64)[:, None], width, axis=1)


def function_of(step, name="f", **keys):
    """A function of `pipeline_steps.py` that takes `x` and gives `y`."""
    node = NodeConfig(function=f"tests.support.pipeline_steps:{step}", inputs=["x"], outputs=["y"], **keys)
    return Function(name, FunctionSpec(node, ROOT, ["x"]), "cpu")


class WorkerRig:
    """`cost` gives the seconds that an execution of so many rows takes."""

    def __init__(self, model=doubler, cost=lambda rows: 0.001, **options):
        self.now = 0.0
        self.cost = cost
        # The feed of every execution; and by job, each package's outputs or error code.
        self.feeds, self.results = [], {}
        self._model = model
        self._jobs = 0
        self.replica = warm_up(fake_model(self._run, **options), self.clock)
        self.warm_up_sizes, self.feeds = self.sizes, []
        self.worker = Worker("w", 1, "cpu", 1)
        self.worker.serve(self.replica)
        self.broker = self.worker.add_broker()
        self._collect()

    def clock(self):
        return self.now

    def _run(self, feed):
        self.feeds.append(feed)
        self.now += self.cost(len(feed["x"]))
        return self._model(feed)

    @property
    def sizes(self):
        return [len(feed["x"]) for feed in self.feeds]

    @property
    def batches(self):
        """The first value of each row of each batch."""
        return [feed["x"][:, 0].tolist() for feed in self.feeds]

    def give(self, *packages, **terms):
        """One job, of arrays for `x` or of whole feeds. Returns its id."""
        feeds = [package if isinstance(package, dict) else {"x": package} for package in packages]
        tensors = tuple(pack(name, value)[0] for name, value in feeds[0].items())
        parts = [b"".join(pack(name, feed[name])[1] for feed in feeds) for name in feeds[0]]
        self._jobs += 1
        self.worker.on_jobs(
            self.broker, Jobs([Job(self._jobs, "m", len(feeds), tensors, **terms)]), parts, self.now
        )
        return self._jobs

    def give_each(self, values, **terms):
        return [self.give(rows(value), **terms) for value in values]

    def run(self, batch):
        self.worker.finish(batch, run(assemble(batch, self.clock), self.clock), self.now)
        self._collect()

    def work(self, at=None):
        """Run all that is due."""
        self.now = self.now if at is None else at
        while batch := self.worker.next_batch(self.now):
            self.run(batch)
        self._collect()

    def _collect(self):
        for parts in self.worker.outgoing(self.broker):
            message, payload = codec.from_worker().decode(parts)
            if isinstance(message, Register):
                self.offer = message.offers[0]
                continue
            parts = iter(payload)
            for answer in message.answers:
                arrays = {spec.name: unpack(spec, answer.count, next(parts)) for spec in answer.tensors}
                results = self.results.setdefault(answer.id, {})
                for index in range(answer.count):
                    assert answer.first + index not in results, "a package was answered twice"
                    outputs = {name: array[index].tolist() for name, array in arrays.items()}
                    results[answer.first + index] = answer.error.code if answer.error else outputs


def answered(*packages):
    """What `results` holds for a job of these packages, when all went well."""
    return {index: {"y": answer_to(x).tolist()} for index, x in enumerate(packages)}
