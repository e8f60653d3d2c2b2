from importlib.resources import files

import numpy as np
import onnxruntime

from tests.support.paths import ROOT

DATA = files("inferlane_cli") / "data"


def test_the_bundled_model_is_small_and_reads_held_out_digits():
    model = (DATA / "digits.onnx").read_bytes()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    with np.load(DATA / "digits.npz") as digits:
        images, labels = digits["images"], digits["labels"]

    (probabilities,) = session.run(["probabilities"], {"x": images[:, None].astype(np.float32) / 255})

    assert len(model) < 300_000
    assert (images.dtype, images.shape, labels.dtype) == (np.uint8, (500, 28, 28), np.uint8)
    assert (probabilities.argmax(1) == labels).mean() >= 0.96
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)


def test_the_example_file_holds_the_first_held_out_digits():
    example = np.load(ROOT / "cli/inferlane_cli/data/sample.npy")
    with np.load(DATA / "digits.npz") as digits:
        expected = digits["images"][:8, None].astype(np.float32) / 255

    np.testing.assert_array_equal(example, expected, strict=True)
