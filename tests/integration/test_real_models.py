"""Real models, served with no configuration, against their lone answers on bare onnxruntime."""

import json

import numpy as np
import onnxruntime
import pytest

from inferlane_cli.commands._shared.bf16_advice import bf16_advice
from inferlane_schemas.config.tables import ModelConfig, PaddingConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.load import load_model
from inferlane_worker.models.padding.resolve import padding_for
from inferlane_worker.models.rounding import FULL_PRECISION, relative_error, same
from tests.support import real_models
from tests.support.graphs import bare, normal, parse, save
from tests.support.models import configure
from tests.support.real_cases import MODELS, check_answers, images
from tests.support.service import cli, output, serve

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_gives_its_lone_answers(name):
    fetch, feeds, batched = MODELS[name]
    with serve(path := fetch()) as service:
        check_answers(service, path, feeds())
        [model] = (entry["info"] for entry in service.status()["models"])
    assert model["batched"] == batched
    assert batched or "DynamicQuantizeLinear" in model["batching_reason"]


def test_minilm_is_padded_only_with_a_value_that_its_mask_hides():
    def padding(value):
        config = ModelConfig(path=real_models.minilm(), padding=PaddingConfig(value=value))
        return padding_for(load_model("minilm", config, "cpu", 1))

    assert padding(0).trim == {"last_hidden_state": 1}
    with pytest.raises(SetupError, match="attention_mask = 0"):
        padding(1)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "minilm", "ocr_det", "ocr_cls", "ocr_rec"])
def test_other_kernels_for_a_real_model_count_as_rounding(name):
    """An unoptimised graph adds in another order, as a device may for another batch size."""
    fetch, feeds, _ = MODELS[name]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain = onnxruntime.InferenceSession(fetch(), options, providers=["CPUExecutionProvider"])
    optimised = bare(fetch())
    for feed in feeds()[:3]:
        for expected, got in zip(optimised(feed).values(), plain.run(None, feed), strict=True):
            assert same(expected, got, FULL_PRECISION)


@pytest.mark.parametrize("devices", [["openvino:CPU"], ["openvino:CPU", "cpu"]], ids="+".join)
def test_openvino_serves_alone_and_beside_the_cpu_provider(devices):
    path, flags = real_models.resnet(), [word for device in devices for word in ("--device", device)]
    with serve(path, *flags, workers=None, env=real_models.runtime_environment("openvino")) as service:
        check_answers(service, path, images((224, 224)))
        assert all(service.metric("inferlane_workers", device=device) >= 1 for device in devices)
        assert "OpenVINOExecutionProvider" in str(service.status())


@pytest.fixture
def openvino():
    return real_models.runtime_environment("openvino")


def test_minilm_in_bf16_is_close_for_padded_texts_or_is_refused_by_name(openvino):
    folder, flags = real_models.minilm_folder(), ("--device", "openvino:CPU", "--precision", "bf16")
    if not bf16_advice(""):
        done = cli("check", folder, *flags, env=openvino)
        # OpenVINO emulates bf16 on some CPUs that lack it.
        assert '"openvino:CPU" cannot compute in bf16' in done.stderr or "in bf16: error" in done.stdout
        return
    texts = [" ".join(["the quick brown fox"] * 10 + ["runs"] * extra) for extra in range(5)]
    answers = []
    for arguments in ((), flags):
        with serve(folder, *arguments, env=openvino) as service, service.client() as client:
            answers.append(client.infer(folder.name, {"text": texts})["embedding"])
            info = service.model(folder.name)["info"]
    assert 1e-4 < relative_error(*answers) < 0.02
    [accuracy] = info["accuracy"]
    assert info["batched"] and accuracy["precision"] == "bf16" and 1e-4 < accuracy["error"] < 0.02


def test_optimize_prints_settings_that_load(openvino, tmp_path):
    np.save(samples := tmp_path / "x.npy", normal(24, 256))
    graph = parse("(float[N,256] x) => (float[N,2048] y) { y = MatMul(x, w) }", w=normal(256, 2048))
    done = cli("optimize", save(graph, tmp_path), "--samples", samples, "--json", env=openvino, timeout=600)
    report = json.loads(done.stdout)
    tried = {each["name"]: each for each in report["candidates"]}
    for name in ("bf16", "fp16"):
        assert (
            f"cannot compute in {name}" in (tried[name]["rejected"] or "")
            or 0 < tried[name]["errors"]["y"] < 0.02
        )
    assert bool(report["settings"]) == any(not tried[name]["rejected"] for name in ("bf16", "fp16"))
    if settings := report["settings"]:
        config = configure(tmp_path, {"m": (graph, settings)})
        assert f"in {settings['precision']}: error" in output("check", config, env=openvino)
