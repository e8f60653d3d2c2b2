import os
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.loading.load import load_model
from inferlane_worker.models.files.reading import model_files
from inferlane_worker.models.files.side_files import side_paths
from inferlane_worker.models.model import ExecutionError
from tests.support import graphs
from tests.support.graphs import assert_same, bare, by_name, load, mlp, normal, parse, save

WHOLE = mlp().SerializeToString()


def load_path(path, threads=1):
    return load_model("model", ModelConfig(path=path), "cpu", threads)


def test_a_model_answers_as_bare_onnxruntime(tmp_path):
    model, feed = load(mlp(), tmp_path), {"x": normal(5, 8)}
    assert (model.device, model.provider, model.accelerated) == ("cpu", "CPUExecutionProvider", False)
    assert (model.inputs, model.outputs) == (
        (Port("x", "float32", ("N", 8)),),
        (Port("y", "float32", ("N", 3)),),
    )
    assert_same(model.run(feed)[0], bare(mlp())(feed)["y"])


def test_the_version_follows_the_content(tmp_path):
    first, again, other = (load(mlp(seed=seed), tmp_path).version for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 12


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "partly copied"),
        (b"just some text", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "PyTorch"),
        (b"<!DOCTYPE html>", "web page"),
        (parse("(float[1] x) => (float[1] y) { y = Relu(x) }", opset=99).SerializeToString(), "older opset"),
        (parse("(float[1] x) => (float[1] y) { y = Frobnicate(x) }").SerializeToString(), "Frobnicate"),
        (parse("(float[1] x) => (float[1] y) { y = Add(x, absent) }").SerializeToString(), "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_quietly_with_its_cause(content, message, tmp_path, capfd):
    (path := tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(SetupError, match=message) as refusal:
        load_path(path)
    assert str(path) in str(refusal.value)
    assert capfd.readouterr() == ("", "")
    assert model_files(path) == [path, *side_paths(path)]


def test_every_truncation_is_refused(tmp_path):
    whole = parse("(float[N] x) => (float[N] y) { y = Add(x, w) }", w=[1.0])
    del whole.opset_import[1:]
    data, path = whole.SerializeToString(), tmp_path / "half.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(SetupError):
            load_path(path)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(SetupError, match="does not exist"):
        load_path(tmp_path / "absent.onnx")
    inside = save(mlp(), tmp_path)
    with pytest.raises(SetupError, match=f"is a folder.*such as {inside}"):
        load_path(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SetupError, match="not a regular file"):
        load_path(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }", 'input "x" has type bfloat16'),
        ("(float[2] x) => (float8e4m3fn[2] y) { y = Cast<to=17>(x) }", 'output "y" has type float8e4m3fn'),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", 'output "y" is a sequence'),
        ("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }", 'input "x" is an optional'),
        ("(map(int64, float) x) => (float[1,2] y) { y = ai.onnx.ml.CastMap(x) }", 'input "x" is a map'),
    ],
)
def test_types_that_cannot_travel_are_refused_by_name(text, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(parse(text), tmp_path)


def test_unknown_rank_is_not_a_scalar(tmp_path):
    model = load(parse("(float[] x, float k) => (float[] y, float z) { y = Mul(x, k) z = Neg(k) }"), tmp_path)
    assert [port.shape for port in (*model.inputs, *model.outputs)] == [None, (), None, ()]


def test_an_input_with_a_default_is_optional(tmp_path):
    model = load(parse("(float[N,1] x, float[1] k) => (float[N,1] y) { y = Mul(x, k) }", k=[2.0]), tmp_path)
    assert [port.optional for port in model.inputs] == [False, True]
    assert model.verdict.row_inputs == ("x",)
    x = np.ones((1, 1), np.float32)
    assert [model.run(feed)[0].item() for feed in ({"x": x}, {"x": x, "k": 5 * x[0]})] == [2, 5]


def test_external_weights_are_loaded_versioned_and_checked(tmp_path):
    def write(seed):
        (tmp_path / "weights").unlink(missing_ok=True)
        return save(
            mlp(seed=seed), tmp_path, save_as_external_data=True, location="weights", size_threshold=0
        )

    path, weights, feed = write(0), tmp_path / "weights", {"x": normal(2, 8)}
    model = load_path(path)
    assert model.verdict.batched
    assert model_files(path) == [path, weights, *side_paths(path)]
    assert_same(model.run(feed)[0], bare(mlp())(feed)["y"])
    assert load_path(write(1)).version != model.version

    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(SetupError, match="has 100 bytes but the model needs"):
        load_path(path)
    weights.unlink()
    with pytest.raises(SetupError, match="weights, which is missing"):
        load_path(path)


@pytest.mark.parametrize("width", [4096, 1 << 18])
def test_overwriting_external_weights_leaves_the_loaded_model_alone(width, tmp_path):
    text = f"(float[N,{width}] x) => (float[N,{width}] y) {{ y = Add(x, w) }}"
    path = save(parse(text, w=normal(width)), tmp_path, save_as_external_data=True, location="weights")
    model, feed = load_path(path), {"x": np.zeros((1, width), np.float32)}
    with (tmp_path / "weights").open("r+b") as file:
        file.write(bytes(width * 4))
    assert_same(model.run(feed)[0][0], normal(width))


def test_weights_may_be_linked_only_to_where_the_model_is(tmp_path):
    store, linked = tmp_path / "store", tmp_path / "linked"
    store.mkdir()
    linked.mkdir()
    path = save(mlp(), store, save_as_external_data=True, location="weights", size_threshold=0)
    (linked / "weights").symlink_to(store / "weights")
    (linked / "link.onnx").symlink_to(path)
    (linked / "copy.onnx").write_bytes(path.read_bytes())
    assert load_path(linked / "link.onnx").version == load_path(path).version
    with pytest.raises(SetupError, match="outside its folder"):
        load_path(linked / "copy.onnx")


def test_zipmap_becomes_a_probability_tensor(tmp_path):
    model, feed = load(graphs.zipmap_classifier(), tmp_path), {"x": normal(6, 4)}
    assert model.verdict.row_outputs == ("label", "probability")
    expected, got = bare(graphs.zipmap_classifier())(feed), by_name(model)(feed)
    assert_same(got["label"], expected["label"])
    assert_same(got["probability"], np.float32([list(row.values()) for row in expected["probability"]]))


def test_image_sizes_give_a_sample_each(tmp_path):
    model = load(graphs.image_model(), tmp_path, image_sizes=[(8, 12), (20, 10)])
    assert [feed["x"].shape for feed in model.samples] == [(1, 3, 8, 12), (1, 3, 20, 10)]
    with pytest.raises(SetupError, match=r"fails at 1x1.*remove it from image_sizes"):
        load(graphs.image_model(), tmp_path, image_sizes=[(8, 12), (1, 1)])
    with pytest.raises(SetupError, match="no input has a free height and width"):
        load(mlp(), tmp_path, image_sizes=[(8, 12)])


def test_a_model_that_takes_no_made_up_input_still_loads(tmp_path):
    model = load(parse("(float[N,K] x) => (float[N,2] y) { y = MatMul(x, w) }", w=normal(37, 2)), tmp_path)
    assert model.samples == ()
    assert not model.verdict.batched
    assert 'set batching = "on"' in model.verdict.reason
    assert model.run({"x": normal(1, 37)})[0].shape == (1, 2)


def test_an_endless_loop_does_not_hang_the_load(tmp_path):
    text = """(bool go, float[1] x) => (float[1] y) { y = Loop("", go, x)
        <body = b (int64 i, bool c, float[1] h) => (bool d, float[1] k) { d = Identity(c) k = Neg(h) }> }"""
    assert load(parse(text), tmp_path, run_timeout_s=0.1).samples == ()


def test_a_failed_execution_gives_a_plain_reason_and_no_log(tmp_path, capfd):
    model = load(parse("(float[N,K] x) => (float[] y) { y = Reshape(x, s) }", s=[4]), tmp_path)
    with pytest.raises(ExecutionError, match="cannot be reshaped") as failure:
        model.run({"x": normal(1, 5)})
    assert not any(noise in str(failure.value) for noise in ("onnxruntime::", ".h:", "ONNXRuntimeError"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("body", ["y = Identity(x)", "y = Reshape(x, s)", None])
def test_outputs_do_not_share_memory_with_inputs_or_later_executions(body, tmp_path):
    text = f"(float[N,4] x) => (float[N,4] {'y' if body else 'x'}) {{ {body or ''} }}"
    model, x = load(parse(text, s=[-1, 4]), tmp_path), normal(2, 4)
    [first] = model.run({"x": x})
    x[:] = 0
    model.run({"x": x})
    assert_same(first, normal(2, 4))


def test_threads_sleep_between_executions(tmp_path):
    graph = parse("(float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=normal(256, 256))
    model, feed = load_path(save(graph, tmp_path), threads=2), {"x": normal(64, 256)}
    idle = 0
    for _ in range(10):
        model.run(feed)
        before = time.process_time()
        time.sleep(0.02)
        idle += time.process_time() - before
    assert idle < 0.05


def test_the_memory_of_one_large_request_is_given_back(tmp_path):
    model = load(
        parse("(float[N,K] x) => (float[N,1] y) { a = Exp(x) y = ReduceSum(a, k) }", k=[1]), tmp_path
    )
    large, process = np.zeros((1, 32 << 20), np.float32), psutil.Process()
    model.run({"x": large})
    held = process.memory_info().rss
    for _ in range(40):
        model.run({"x": large[:, :8]})
    assert held - process.memory_info().rss > 100 << 20


def test_old_files_list_weights_as_inputs_that_cannot_be_sent(tmp_path):
    graph = parse("(float[N,1] x, float[1] k) => (float[N,1] y) { y = Mul(x, k) }", opset=8, k=[2.0])
    graph.ir_version = onnx.IR_VERSION_2017_11_3
    assert [port.name for port in load(graph, tmp_path).inputs] == ["x"]


def test_loading_does_without_the_slow_import_of_onnx(tmp_path):
    code = f"""
import sys
from pathlib import Path
from inferlane_schemas.config.tables import ModelConfig
from inferlane_worker.loading import load
from inferlane_worker.models.files import protos
load.load_model("model", ModelConfig(path=Path({str(save(mlp(), tmp_path))!r})), "cpu", 1)
print("onnx" in sys.modules)
import onnx
print(onnx.ModelProto is protos.ModelProto)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]
