"""Chains in a worker's core, with real graphs. Each answer equals that of the models run in turn."""

import gc
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from inferlane_schemas.arrays.tensors import pack, unpack
from inferlane_schemas.config.tables import PaddingConfig
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.worker import Job, Jobs, Link
from inferlane_worker.batching.batch import BatchResult
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.devices.resident import Resident, resident_execute
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.worker import Worker
from tests.support.graphs import assert_same, bare, load, mlp, normal, parse
from tests.support.models import affine, lookup, requantised, scaled, tokens


class Chained:
    """Each model's `y` is the next one's `x`. Executions are recorded as the model's place and its feed."""

    def __init__(self, folder, *models, given=(), on_device=False):
        self.worker, self.executions, self.links = Worker("w", 1, "cpu", 1), [], []
        for place, (graph, settings) in enumerate(m if isinstance(m, tuple) else (m, {}) for m in models):
            model = load(graph, folder, **settings)
            execute = model.run
            if on_device:
                session = onnxruntime.InferenceSession(graph.SerializeToString())
                execute = resident_execute(session, "cpu", 0)
            recorded = self._recording(place, execute)
            changes = {"run_on_device": recorded} if on_device else {"run": recorded}
            self.worker.serve(ModelReplica(replace(model, name=f"m{place}", **changes)))
            handed = ((model.inputs[0].name, "y"),) if place else ()
            self.links.append(Link(f"m{place}", handed, given if place else (), model.version))
        self.executions.clear()
        self.broker = self.worker.add_broker()

    def _recording(self, place, execute):
        def recorded(feed):
            self.executions.append((place, dict(feed)))
            return execute(feed)

        return recorded

    def rows(self, place):
        return [feed["x"].shape[0] for each, feed in self.executions if each == place]

    def answers(self, *feeds):
        """For each feed: its `y`, or the answer if that has none."""
        packed = [[pack(*item) for item in (f if isinstance(f, dict) else {"x": f}).items()] for f in feeds]
        specs = [tuple(spec for spec, _ in each) for each in packed]
        jobs = [Job(number, "chain", 1, each, links=tuple(self.links)) for number, each in enumerate(specs)]
        self.worker.on_jobs(self.broker, Jobs(jobs), [part for each in packed for _, part in each], 0.0)
        while batch := self.worker.next_batch(0.0, hurry=True):
            self.worker.finish(batch, run(assemble(batch, float), float), 0.0)
        found, self.reports = {}, []
        for message, payload in map(codec.from_worker().decode, self.worker.outgoing(self.broker)):
            self.reports += getattr(message, "batches", ())
            parts = iter(payload)
            for answer in getattr(message, "answers", ()):
                arrays = {spec.name: unpack(spec, 1, next(parts))[0] for spec in answer.tensors}
                found[answer.id] = arrays.get("y", answer)
        return [found[number] for number in range(len(feeds))]


def in_turn(x, *graphs):
    for graph in graphs:
        x = bare(graph)({"x": x})["y"]
    return x


def check(chain, inputs, *graphs):
    for x, y in zip(inputs, chain.answers(*inputs), strict=True):
        assert_same(y, in_turn(x, *graphs))


INPUTS = [normal(rows, 8, seed=seed) for seed, rows in enumerate([1, 2, 1, 300, 1])]


@pytest.mark.parametrize("on_device", [False, True])
def test_requests_share_one_batch_through_every_model(tmp_path, on_device):
    graphs = (mlp(), affine(), affine(3.0))
    chain = Chained(tmp_path, *graphs, on_device=on_device)
    check(chain, INPUTS, *graphs)
    assert chain.rows(0)[0] == 4 and chain.rows(0) == chain.rows(1) == chain.rows(2)
    assert [(report.model, report.rows) for report in chain.reports[:3]] == [("m0", 4), ("m1", 4), ("m2", 4)]


def test_what_lies_between_models_on_a_device_is_never_copied_to_the_host(tmp_path, monkeypatch):
    chain, copied, copy = Chained(tmp_path, mlp(), affine(), on_device=True), [], Resident.__array__
    monkeypatch.setattr(Resident, "__array__", lambda self, **_: copied.append(self) or copy(self))
    check(chain, INPUTS[:1], mlp(), affine())
    handed = chain.executions[1][1]["x"]
    assert isinstance(handed.value, onnxruntime.OrtValue)
    assert len(copied) == 1 and copied[0] is not handed


def test_an_output_on_the_device_outlives_its_execution():
    execute = resident_execute(onnxruntime.InferenceSession(mlp().SerializeToString()), "cpu", 0)
    outputs = [execute({"x": np.asfortranarray(x)})[0] for x in INPUTS]
    gc.collect()
    for x, y in zip(INPUTS, outputs, strict=True):
        assert (y.shape, y.dtype) == ((len(x), 3), np.float32)
        assert_same(np.asarray(y), in_turn(x, mlp()))


@pytest.mark.parametrize(
    ("first", "second", "sizes"),
    [
        ((mlp(), {"max_batch": 2}), affine(), {1, 2}),
        ((mlp(), {"batch_sizes": [2, 3, 16]}), (affine(), {"max_batch": 4}), {2, 3}),
        ((mlp(), {"batch_sizes": [2, 3]}), (affine(), {"batch_sizes": [3, 4]}), {3}),
        (mlp(), affine(rows=4), {4}),
    ],
)
def test_batches_are_of_sizes_that_both_models_allow(tmp_path, first, second, sizes):
    chain = Chained(tmp_path, first, second)
    check(chain, INPUTS, mlp(), affine())
    assert set(chain.rows(1)) <= sizes and max(chain.rows(1)) == max(sizes)


def test_models_that_are_not_batched_run_each_request_alone(tmp_path):
    chain, inputs = Chained(tmp_path, requantised(), requantised()), [normal(2, 3) * n for n in (1, 50)]
    check(chain, inputs, requantised(), requantised())
    assert chain.rows(1) == [2, 2]


def test_a_later_model_s_input_without_rows_keeps_requests_apart(tmp_path):
    chain = Chained(tmp_path, mlp(), scaled(), given=(("factor", "f"),))
    factors = np.float32([2, 3, 2])
    for factor, y in zip(factors, chain.answers(*({"x": INPUTS[0], "f": f} for f in factors)), strict=True):
        assert_same(y, in_turn(INPUTS[0], mlp()) * factor)
    assert sorted(chain.rows(1)) == [1, 2]


def test_a_request_that_fails_in_the_second_model_fails_no_other(tmp_path):
    doubled = parse("(int64[N] x) => (int64[N] y) { y = Add(x, x) }")
    inputs = [np.array([value]) for value in (1, 7, 2)]
    first, bad, last = Chained(tmp_path, doubled, lookup()).answers(*inputs)
    assert bad.error.code == "model_failed"
    assert_same(np.stack([first, last]), np.stack([in_turn(x, doubled, lookup()) for x in inputs[::2]]))


TRANSPOSED = parse("(float[N,8] x) => (float[8,N] y) { y = Transpose(x) }")
BY_FIRST_AXIS = parse("(float[A,B] x) => (float[A,B] y) { y = Softmax(x) }")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (mlp(), requantised()),
        ((mlp(), {"batch_sizes": [2]}), (affine(), {"batch_sizes": [3]})),
        (TRANSPOSED, BY_FIRST_AXIS),
        ((tokens(), {"padding": PaddingConfig()}), affine()),
    ],
    ids=["one is unbatched", "no common size", "rows on another axis", "padding"],
)
def test_a_chain_that_would_change_a_model_s_batches_is_refused(tmp_path, first, second):
    chain = Chained(tmp_path, first, second)
    [answer] = chain.answers(INPUTS[0])
    assert (answer.returned, answer.no_chain, chain.executions) == (True, True, [])


def test_a_job_for_another_version_goes_back_and_the_new_version_is_then_used(tmp_path):
    chain = Chained(tmp_path, mlp(), affine())
    check(chain, INPUTS[:1], mlp(), affine())
    chain.worker.serve(ModelReplica(new := replace(load(affine(5.0), tmp_path), name="m1")))
    [answer] = chain.answers(INPUTS[0])
    assert (answer.returned, answer.no_chain) == (True, False)
    chain.links[1] = Link("m1", (("x", "y"),), (), new.version)
    check(chain, INPUTS[:1], mlp(), affine(5.0))


def test_a_model_that_stops_batching_ends_its_chain_and_not_its_worker(tmp_path):
    rig, x = Chained(tmp_path, affine(), affine()), normal(2, 3)
    rig.answers(x)
    member = rig.worker.models["m1"]
    spec, part = pack("x", x)
    rig.worker.on_jobs(rig.broker, Jobs([Job(9, "m1", 1, (spec,))]), [part], 0.0)
    rig.worker.on_jobs(rig.broker, Jobs([Job(1, "chain", 1, (spec,), links=tuple(rig.links))]), [part], 0.0)
    rig.worker.finish(rig.worker.next_batch(0.0, hurry=True), BatchResult(misshapen="why"), 0.0)
    assert not member.batched
    later, waiting = rig.answers(x, x)
    assert later.no_chain and (waiting.error or waiting.no_chain)


@pytest.mark.parametrize("graph", [(affine(), {"max_batch": 1}), (mlp(rows=1), {})])
def test_a_limit_of_one_row_holds_in_a_chain(tmp_path, graph):
    x = normal(5, 3 if graph[1] else 8)
    rig = Chained(tmp_path, graph, (affine(), {"max_batch": 1}))
    [y] = rig.answers(x)
    assert rig.rows(0) == rig.rows(1) == [1] * 5
    assert_same(y, np.concatenate([in_turn(row[None], graph[0], affine()) for row in x]))


@pytest.mark.parametrize(("running", "starts"), [("m0", "m1"), ("m1", "m0")])
def test_a_slow_chain_holds_up_only_the_model_that_it_is_running(tmp_path, running, starts):
    rig, (spec, part) = Chained(tmp_path, affine(), affine()), pack("x", normal(1, 3))
    worker = rig.worker
    worker.on_jobs(rig.broker, Jobs([Job(0, "chain", 1, (spec,), links=tuple(rig.links))]), [part], 0.0)
    worker.begin(batch := worker.next_batch(0.0, hurry=True), 0.0)
    batch.replica.model.run.running = running
    worker.on_jobs(
        rig.broker, Jobs([Job(1, running, 1, (spec,)), Job(2, starts, 1, (spec,))]), [part] * 2, 0.0
    )
    assert worker.next_batch(1.0, hurry=True).replica.model.name == starts
    assert not worker.next_batch(1.0, hurry=True)
    worker.watch_executions(1.0)
    message, _ = codec.from_worker().decode(worker.outgoing(rig.broker)[-1])
    assert [(each.id, each.returned) for each in message.answers] == [(1, True)]
    assert set(message.stalled) == {"chain", running}
