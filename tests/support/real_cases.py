"""Real models with inputs for each, and the check of their served answers."""

from functools import partial

import numpy as np

from tests.support import real_models
from tests.support.graphs import assert_same, bare, normal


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
        client.wait_ready(path.stem, timeout_s=600)
        results = list(client.map(path.stem, feeds))
    alone = bare(path)
    for feed, result in zip(feeds, results, strict=True):
        assert result.error is None
        expected = alone(feed)
        assert result.outputs.keys() == expected.keys()
        for name, output in expected.items():
            assert_same(result.outputs[name], as_tensor(output), 1e-3)
