"""Bound buffers, with the CPU as their device, and OpenVINO as a worker loads it."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from inferlane_worker.devices import binding
from inferlane_worker.devices.binding import BoundExecute
from inferlane_worker.models.model import ExecutionError
from tests.support.graphs import assert_same, bare, mlp, normal, parse, save
from tests.support.real_models import runtime_environment

ON_DEVICE = """
import sys
from inferlane_worker.devices.names import prepare_process
prepare_process(sys.argv[1])
from pathlib import Path
import numpy as np
from inferlane_schemas.config.tables import ModelConfig
from inferlane_worker.loading.load import load_model
folder = Path(sys.argv[2])
model = load_model("model", ModelConfig(path=folder / "model.onnx"), sys.argv[1], 1)
np.savez(folder / "got.npz", *[model.run({"x": x})[0] for x in np.load(folder / "sent.npz").values()])
print(model.provider, model.accelerated, model.verdict.batched)
"""
INPUTS = [normal(rows, 8, seed=seed) for seed, rows in enumerate([2, 2, 5, 2, 1, 5])]


def bound(graph, steady=True):
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    return BoundExecute(session, "cpu", 0, steady)


@pytest.mark.parametrize("limit", [1, 64])
def test_results_survive_later_executions_and_changes_of_size(limit, monkeypatch):
    monkeypatch.setattr(binding, "_MAX_BINDINGS", limit)
    run, inputs = bound(mlp()), [*INPUTS, np.asfortranarray(normal(5, 8)), normal(0, 8)]
    for x, [y] in zip(inputs, [run({"x": x}) for x in inputs], strict=True):
        assert_same(y, bare(mlp())({"x": x})["y"])
    assert len(run._recent) == min(limit, 3)


def test_outputs_may_change_size_with_the_data():
    run = bound(parse("(float[3] x) => (int64[1,K] y) { y = NonZero(x) }"), steady=False)
    answers = [run({"x": np.float32(x)})[0].tolist() for x in ([1, 0, 1], [0, 0, 0], [1, 1, 1])]
    assert answers == [[[0, 2]], [[]], [[0, 1, 2]]]


def test_a_failed_execution_does_not_spoil_the_next():
    run = bound(parse("(int64 i) => (float y) { y = Gather(table, i) }", table=[5.0, 6.0]))
    assert run({"i": np.array(0)})[0] == 5
    with pytest.raises(ExecutionError):
        run({"i": np.array(9)})
    assert run({"i": np.array(1)})[0] == 6


@pytest.mark.external
@pytest.mark.timeout(900)
def test_openvino_answers_as_the_cpu_does(tmp_path):
    save(mlp(), tmp_path)
    np.savez(tmp_path / "sent.npz", *INPUTS)
    options = {"env": runtime_environment("openvino"), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", ON_DEVICE, "openvino:CPU", tmp_path], **options)
    assert (done.stdout.split(), done.stderr) == (["OpenVINOExecutionProvider", "False", "True"], "")
    for x, y in zip(INPUTS, np.load(tmp_path / "got.npz").values(), strict=True):
        assert_same(y, bare(mlp())({"x": x})["y"])

    absent = subprocess.run([sys.executable, "-c", ON_DEVICE, "openvino:GPU.9", tmp_path], **options)
    assert 'device "openvino:GPU.9" is not available' in absent.stderr


@pytest.mark.external
@pytest.mark.timeout(900)
def test_a_model_that_openvino_leaves_to_the_cpu_needs_a_fallback(tmp_path):
    save(parse("(float[N,8] x) => (float[N,8] y) { y = ai.onnx.ml.Normalizer(x) }"), tmp_path)
    np.savez(tmp_path / "sent.npz", *INPUTS)
    options = {"env": runtime_environment("openvino"), "capture_output": True, "text": True}
    alone, with_cpu = (
        subprocess.run([sys.executable, "-c", ON_DEVICE, device, tmp_path], **options)
        for device in ("openvino:CPU", "openvino:CPU|cpu")
    )
    assert "OpenVINOExecutionProvider runs none of its operators" in alone.stderr
    assert with_cpu.stdout.split()[0] == "CPUExecutionProvider"
