"""Real models, served with no configuration, against their lone answers on bare onnxruntime."""

from functools import partial

import numpy as np
import onnxruntime
import pytest

from inferlane_schemas.config.tables import ModelConfig, PaddingConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.loading.load import load_model
from inferlane_worker.models.padding.resolve import padding_for
from inferlane_worker.models.rounding import FULL_PRECISION, same
from tests.support import real_models
from tests.support.graphs import assert_same, bare, normal
from tests.support.service import serve

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]


def images(*sizes):
    """Of several sizes, row counts and scales, so that a neighbour's influence would show."""
    return [
        {"x": normal(1 + seed % 2, 3, *sizes[seed % len(sizes)], seed=seed) * np.float32(1 + seed % 3)}
        for seed in range(9)
    ]


def sentences():
    rng = np.random.default_rng(0)
    feeds = []
    for length in (5, 7, 40) * 6:
        ids = rng.integers(1000, 30_000, (1, length))
        mask = (np.arange(length) < rng.integers(2, length + 1))[None].astype(np.int64)
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    return feeds


def flowers():
    return [{"X": np.abs(normal(1 + seed % 3, 4, seed=seed)) * 3} for seed in range(30)]


MODELS = {
    "resnet18": (real_models.resnet, partial(images, (224, 224)), True),
    "resnet50": (partial(real_models.resnet, 50), partial(images, (224, 224)), True),
    "minilm": (real_models.minilm, sentences, True),
    "minilm_quantized": (partial(real_models.minilm, quantized=True), sentences, False),
    "ocr_det": (partial(real_models.ocr, "det"), partial(images, (64, 96), (128, 64), (64, 96)), True),
    "ocr_cls": (partial(real_models.ocr, "cls"), partial(images, (48, 192)), True),
    "ocr_rec": (partial(real_models.ocr, "rec"), partial(images, (48, 160), (48, 320), (48, 160)), True),
    "iris": (real_models.sklearn_export, flowers, True),
}


def as_tensor(output):
    """Bare onnxruntime gives a ZipMap's output as a list of dicts."""
    return np.float32([list(row.values()) for row in output]) if isinstance(output, list) else output


def check_answers(service, path, feeds):
    with service.client() as client:
        client.wait_ready(path.stem, timeout_s=120)
        results = list(client.map(path.stem, feeds))
    alone = bare(path)
    for feed, result in zip(feeds, results, strict=True):
        assert result.error is None
        expected = alone(feed)
        assert result.outputs.keys() == expected.keys()
        for name, output in expected.items():
            assert_same(result.outputs[name], as_tensor(output), 1e-3)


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
