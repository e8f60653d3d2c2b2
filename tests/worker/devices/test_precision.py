"""Every device is compared with the CPU provider, and computes at the precision asked for or not at all."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices import precision
from inferlane_worker.devices.lowering import lowered
from inferlane_worker.devices.names import CPU, CUDA, OPENVINO, parse_devices
from inferlane_worker.devices.resident import Resident
from inferlane_worker.loading.inspection import inspect_model
from inferlane_worker.models.rounding import relative_error
from tests.support.gpus import Gpus
from tests.support.graphs import bare, image_model, load, mlp, normal, parse, save
from tests.support.nvidia_driver import T4

LOWEST = float(np.finfo(np.float32).min)


def masked(mask="mask"):
    """Attends to the tokens that the mask keeps, as exporters write that."""
    text = f"""(int64[N,L] ids, int64[N,L] {mask}) => (float[N,L] y) {{
        scores = Gather(table, ids) kept = Cast<to = 1>({mask}) hidden = Sub(one, kept)
        penalty = Mul(hidden, lowest) sum = Add(scores, penalty) y = Softmax(sum) }}"""
    return parse(text, table=normal(200), one=1.0, lowest=LOWEST)


def changing(name, change):
    """A device that gets one constant wrong."""

    def spoil(data):
        proto = onnx.load_from_string(data)
        for tensor in proto.graph.initializer:
            if tensor.name == name:
                tensor.CopyFrom(
                    numpy_helper.from_array(np.float32(change(numpy_helper.to_array(tensor))), name)
                )
        return proto.SerializeToString()

    return spoil


def test_a_device_that_agrees_starts_with_its_error_measured(monkeypatch, tmp_path):
    Gpus(monkeypatch, spoil=changing("v", lambda v: v * (1 + 1e-5)))
    accuracy = load(mlp(), tmp_path, "cuda:0").accuracy
    assert (accuracy.device, accuracy.max_error) == ("cuda:0", None)
    assert accuracy.error == pytest.approx(1e-5, rel=0.3)
    assert load(mlp(), tmp_path).accuracy is None


def test_the_error_of_an_integer_output_can_be_sent(monkeypatch, tmp_path):
    Gpus(monkeypatch)
    accuracy = load(
        parse("(float[N,4] x) => (int64[N,1] y) { y = ArgMax<axis = 1>(x) }"), tmp_path, "cuda:0"
    ).accuracy
    assert msgspec.json.encode(accuracy) == b'{"device":"cuda:0","error":0.0}'


def test_a_device_that_is_one_per_cent_off_starts_only_if_that_is_allowed(monkeypatch, tmp_path):
    Gpus(monkeypatch, spoil=changing("v", lambda v: v * 1.01))
    with pytest.raises(
        SetupError, match=r'"y" differs from the CPU provider.s by 0.01, .* than float rounding'
    ):
        load(mlp(), tmp_path, "cuda:0")
    with pytest.raises(SetupError, match=r"more than its max_error of 0\.005"):
        load(mlp(), tmp_path, "cuda:0", max_error=0.005)
    assert load(mlp(), tmp_path, "cuda:0|cpu").device == "cpu"
    assert load(mlp(), tmp_path, "cuda:0,use_tf32=1").accuracy.max_error == 0.02
    assert load(mlp(), tmp_path, "cuda:0", check_outputs=False).accuracy.error is None


@pytest.mark.parametrize("mask", ["mask", "m"])
def test_a_device_that_is_wrong_only_where_a_mask_is_padded_does_not_start(monkeypatch, tmp_path, mask):
    Gpus(monkeypatch, spoil=changing("lowest", lambda _: 0))
    with pytest.raises(SetupError, match=f'with "{mask}" padded'):
        load(masked(mask), tmp_path, "cuda:0")


def test_a_model_that_draws_random_numbers_is_judged_by_its_other_outputs(monkeypatch, tmp_path):
    text = "(float[N,64] x) => (float[N,64] y, float[N,64] z) { y = Mul(x, w) z = RandomNormalLike(x) }"
    Gpus(monkeypatch)
    assert load(parse(text, w=2.0), tmp_path, "cuda:0").accuracy.error == 0
    monkeypatch.undo()
    Gpus(monkeypatch, spoil=changing("w", lambda w: w + 1))
    with pytest.raises(SetupError, match='output "y" differs'):
        load(parse(text, w=2.0), tmp_path, "cuda:0")


def test_a_model_that_takes_no_trial_input_starts_only_unchecked(monkeypatch, tmp_path):
    Gpus(monkeypatch)
    graph = parse("(float[N] x) => (float[37,13] y) { y = Reshape(x, shape) }", shape=[37, 13])
    with pytest.raises(SetupError, match=r"no trial input .* set check_outputs = false"):
        load(graph, tmp_path, "cuda:0")
    assert load(graph, tmp_path, "cuda:0", check_outputs=False).device == "cuda:0"


def test_large_coordinates_do_not_hide_wrong_scores():
    right = np.stack([np.full(100, 600.0), np.full(100, 0.5)])[None]
    assert relative_error(right, right * [[1], [1.2]]) == pytest.approx(0.1, rel=1e-3)
    assert relative_error(right, right + np.array([[1], [0]])) == pytest.approx(1 / 600, rel=1e-3)
    assert relative_error(right, right * [[1], [np.nan]]) == np.inf
    assert relative_error(np.arange(4), np.array([0, 1, 2, 9])) == 0.25


def test_fp16_on_cuda_converts_the_graph_and_keeps_its_ports_and_its_mask(monkeypatch, tmp_path):
    gpus = Gpus(monkeypatch)
    model, plain = load(masked(), tmp_path, "cuda:0", precision="fp16"), load(masked(), tmp_path)
    assert (model.inputs, model.outputs, model.verdict) == (plain.inputs, plain.outputs, plain.verdict)
    assert 1e-5 < model.accuracy.error < 0.002 and model.version != plain.version
    weights = onnx.load_from_string(gpus.graphs[0]).graph.initializer
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(("graph", "shape"), [(mlp(), (4, 8)), (image_model(), (1, 3, 6, 6))])
def test_bf16_on_cuda_lowers_the_layers_even_with_weights_in_another_file(
    tmp_path, monkeypatch, graph, shape
):
    """The CPU provider has no such kernels, so ONNX's reference runs it."""
    monkeypatch.setattr("inferlane_worker.models.files.reading._INLINE_BYTES", 0)
    feed = {"x": normal(*shape)}
    expected = bare(graph)(feed)["y"]
    path = save(
        onnx.load_from_string(graph.SerializeToString()),
        tmp_path,
        save_as_external_data=True,
        size_threshold=0,
    )
    proto = onnx.load_from_string(lowered(inspect_model(ModelConfig(path)).source, CUDA, "bf16").data)
    onnx.checker.check_model(proto, full_check=True)
    [y] = ReferenceEvaluator(proto).run(None, feed)
    assert y.dtype == np.float32 and 1e-4 < relative_error(expected, y) < 0.02


@pytest.mark.parametrize(("name", "size"), [("bf16", 1e30), ("fp16", 3e4)])
def test_constants_that_would_overflow_are_clamped_wherever_they_are(tmp_path, name, size):
    text = f"""(bool c) => (float a, float b, float[2] d, float[3] e) {{
        a = Constant<value_float = {LOWEST}>() b = If(c) <
            then_branch = yes () => (float p) {{ p = Constant<value = float {{3.4e38}}>() }},
            else_branch = no () => (float q) {{ q = Identity(a) }}>
        d = ConstantOfShape<value = float[1] {{{LOWEST}}}>(two) e = Identity(kept) }}"""
    path = save(parse(text, two=[2], kept=[1.5, -np.inf, 6e4]), tmp_path)
    source = lowered(inspect_model(ModelConfig(path)).source, OPENVINO, name)
    outputs = bare(source.data)({"c": np.array(True)})
    assert np.hstack(list(outputs.values())) == pytest.approx([-size, size, -size, -size, 1.5, -np.inf, 6e4])


def test_fp16_keeps_a_bound_as_wide_as_it_can_and_refuses_a_factor_that_it_cannot_hold(tmp_path):
    def in_fp16(node):
        path = save(parse(f"(float[N] x) => (float[N] y) {{ y = {node} }}", zero=0.0, big=1e5), tmp_path)
        return bare(lowered(inspect_model(ModelConfig(path)).source, OPENVINO, "fp16").data)

    assert in_fp16("Clip(x, zero, big)")({"x": np.float32([5e4])})["y"] == 5e4
    with pytest.raises(SetupError, match='constant "big" has 100000, which fp16 cannot hold'):
        in_fp16("Div(x, big)")


def test_bf16_on_cuda_folds_batch_normalisation_first(tmp_path):
    text = "(float[N,3,4,4] x) => (float[N,2,4,4] y) { c = Conv(x, w) y = BatchNormalization(c, v, v, v, v) }"
    path = save(parse(text, w=normal(2, 3, 1, 1), v=[1.0, 2.0]), tmp_path)
    proto = onnx.load_from_string(lowered(inspect_model(ModelConfig(path)).source, CUDA, "bf16").data)
    assert {node.op_type for node in proto.graph.node} == {"Cast", "Conv"}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_an_output_comes_to_the_host_in_memory_of_its_own(device):
    values = normal(2, 3)
    given = {"shape": (2, 3), "data_type": "tensor(float)", "device_name": device, "numpy": values}
    value = SimpleNamespace(**{name: lambda each=each: each for name, each in given.items()})
    array = np.asarray(Resident(value, None))
    assert (array == values).all() and np.shares_memory(array, values) == (device == "cuda")


def test_tensorrt_is_given_the_precision_as_an_option(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    gpus = Gpus(monkeypatch)
    assert load(mlp(), tmp_path, "tensorrt:0", precision="bf16").accuracy.precision == "bf16"
    assert gpus.options[0]["trt_bf16_enable"] == "True"


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("cpu", '"cpu" cannot compute in bf16: onnxruntime\'s CPU provider has no such setting'),
        (
            "cuda:0",
            '"cuda:0" cannot compute in bf16: it has compute capability 7.5, and that needs 8.0',
        ),
        ("tensorrt:0", '"tensorrt:0" cannot compute in bf16'),
    ],
)
def test_a_device_without_the_precision_refuses_by_name(monkeypatch, tmp_path, device, cause):
    Gpus(monkeypatch, T4)
    with pytest.raises(SetupError, match=cause):
        load(mlp(), tmp_path, device, precision="bf16")


def on_openvino(which, asked, **options):
    providers = [(OPENVINO, {"device_type": which, **options}), (CPU, {})]
    [(_, options), _] = precision.at_precision(parse_devices(f"openvino:{which}")[0], providers, asked)
    return json.loads(options.get("load_config", "{}"))


def test_openvino_is_told_the_precision_and_is_not_taken_at_its_word(monkeypatch):
    hint = "INFERENCE_PRECISION_HINT"
    monkeypatch.setattr(precision, "_fraction_bits", lambda _: 7)
    assert on_openvino("GPU.1", None) == {"GPU": {hint: "f32"}}
    assert on_openvino("GPU", None, precision="FP16") == {}
    assert on_openvino("CPU", "bf16", load_config='{"CPU": {"A": "b"}}') == {"CPU": {"A": "b", hint: "bf16"}}
    with pytest.raises(SetupError, match="cannot compute in fp16: OpenVINO would use bf16"):
        on_openvino("CPU", "fp16")


def test_the_trial_of_a_precision_finds_float32_on_the_cpu_provider():
    assert precision._fraction_bits([(CPU, {})]) == 23
