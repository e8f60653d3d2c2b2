"""An execution that OpenVINO cannot compute ends in an error, and spoils no other."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from inferlane import InferenceError
from inferlane_worker.devices.openvino import SmallInputGuard, renewed_after_failure
from inferlane_worker.devices.session import plain_execute
from inferlane_worker.models.model import ExecutionError
from tests.support import models, real_models
from tests.support.graphs import assert_same, bare, normal, parse, save
from tests.support.service import fails, serve


def image(height, width, rows=1):
    return {"x": np.zeros((rows, 1, height, width), np.float32)}


def test_a_session_that_has_failed_is_never_run_again():
    first, second = Mock(side_effect=[["one"], ExecutionError("no")]), Mock(return_value=["two"])
    run = renewed_after_failure(first, Mock(side_effect=[second]))
    assert run({}) == ["one"]
    with pytest.raises(ExecutionError, match="no"):
        run({})
    assert [run({}), run({})] == [["two"], ["two"]]


def test_only_a_new_smallest_size_is_tried_on_the_cpu_provider():
    device, cpu = Mock(), Mock()
    run, tried = SmallInputGuard(device, cpu), []
    for size in [(8, 8), (8, 8), (9, 20, 4), (4, 30), (5, 30), (5, 9), (4, 4), (4, 9)]:
        cpu.reset_mock()
        assert run(image(*size)) is device.return_value
        tried += [size] * cpu.call_count
    assert tried == [(8, 8), (4, 30), (5, 9), (4, 4)]


def test_a_size_that_either_provider_refuses_reaches_openvino_once_at_most():
    for cpu, runs in ((Mock(side_effect=ExecutionError("small")), 0), (Mock(), 1)):
        device = Mock(side_effect=ExecutionError("small"))
        run = SmallInputGuard(device, cpu)
        for _ in range(3):
            with pytest.raises(ExecutionError, match="small"):
                run(image(1, 1))
        assert device.call_count == runs


def test_an_output_that_is_an_input_keeps_its_values_when_that_memory_is_reused():
    """onnxruntime 1.24, which the OpenVINO build has, returns the input's own memory for it."""
    x, y = SimpleNamespace(name="x"), SimpleNamespace(name="y")
    session = Mock(get_inputs=lambda: [x], get_outputs=lambda: [y, x], get_overridable_initializers=list)
    session._sess.run = lambda names, feed, options: [-feed["x"], feed["x"][:]]
    slot = np.float32([1, 2])

    outputs = plain_execute(session)({"x": slot})
    slot[:] = 0

    assert [output.tolist() for output in outputs] == [[-1, -2], [1, 2]]


def graph(nodes, **weights):
    model = parse(f"(float[N,3,H,W] x) => (float[N,C,P,Q] y) {{ {nodes} }}", opset=17, **weights)
    return lambda folder: save(model, folder)


# Each has a good size, and sizes that OpenVINO, left alone, answers with an earlier output.
FAULTS = {
    "rapidocr": (lambda _: real_models.ocr("cls"), (48, 192), [(32, 32), (8, 8), (48, 1)]),
    "pool": (graph("y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"), (2, 2), [(1, 3)]),
    "broadcast": (graph("t = Transpose<perm=[0,1,3,2]>(x) y = Add(x, t)"), (4, 4), [(3, 2), (70, 80)]),
    "reshape": (graph("r = Relu(x) y = Reshape(r, s)", s=[0, 3, -1, 4]), (2, 2), [(3, 2), (65, 65)]),
    "convolution": (
        graph("c = Conv(x, w) y = Resize(c, , , s)", w=normal(3, 3, 2, 2), s=[1, 3, 2, 2]),
        (2, 2),
        [(1, 3)],
    ),
}


@pytest.mark.external
@pytest.mark.timeout(900)
@pytest.mark.parametrize("threads", [1, 2])
def test_openvino_gives_the_cpu_providers_answer_or_an_error(threads, tmp_path):
    paths = {}
    for name, (make, _, _) in FAULTS.items():
        (tmp_path / name).mkdir()
        paths[name] = tmp_path / f"{name}.onnx"
        paths[name].write_bytes(make(tmp_path / name).read_bytes())
    flags = ["--device", f"openvino:CPU,num_of_threads={threads}"]
    environment = real_models.runtime_environment("openvino")
    with serve(*paths.values(), *flags, env=environment) as service, service.client() as client:
        workers = service.worker_pids()
        for name, (_, good, bad) in FAULTS.items():
            alone = bare(paths[name])
            for seed, size in enumerate(size for fault in bad for size in (good, fault, fault, good)):
                feed = {"x": normal(1, 3, *size, seed=seed)}
                if size in bad:
                    with pytest.raises(InferenceError) as caught:
                        client.infer(name, feed)
                    assert caught.value.code == "model_failed"
                    continue
                outputs = client.infer(name, feed)
                for output, expected in alone(feed).items():
                    assert_same(outputs[output], expected)
        assert service.worker_pids() == workers


@pytest.mark.external
@pytest.mark.timeout(900)
def test_openvino_refuses_a_token_id_that_is_out_of_range(tmp_path):
    path, environment = save(models.tokens(), tmp_path), real_models.runtime_environment("openvino")
    good = {"ids": np.int64([[0, 49, -50]]), "mask": np.ones((1, 3), np.float32)}
    with serve(path, "--device", "openvino:CPU", env=environment) as service, service.client() as client:
        for index in (50, -51, 2**32 + 1):
            with fails("model_failed", f"the index {index}, which is out of bounds"):
                client.infer("model", good | {"ids": np.int64([[0, index, 1]])})
            models.assert_outputs(client.infer("model", good), bare(path)(good))
