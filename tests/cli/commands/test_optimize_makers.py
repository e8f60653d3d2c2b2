"""The file that `inferlane optimize` writes prepares frames as the original does."""

import json

import numpy as np
import onnx
import pytest

from inferlane_cli.commands.optimize import judging
from tests.support.graphs import normal, parse, save
from tests.support.tuning import error_of, invoke


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        judging, "execution_seconds", lambda model, _: 1 if model.config.path.stem == "model" else 0.5
    )
    monkeypatch.chdir(tmp_path)
    np.save("images.npy", normal(12, 3, 8, 8))
    text = "(float[N,3,8,8] x) => (float[N,4,6,6] y) { c = Conv(x, w) y = Relu(c) }"
    return parse(text, 17, w=normal(4, 3, 3, 3))


def test_the_metadata_is_kept(model, tmp_path):
    metadata = {"author": "Ultralytics", "task": "detect", "imgsz": "[8, 8]"}
    onnx.helper.set_model_props(model, metadata)

    assert invoke("optimize", save(model, tmp_path), "--samples", "images.npy").exit_code == 0

    assert {entry.key: entry.value for entry in onnx.load("model.optimized.onnx").metadata_props} == metadata


def test_it_is_not_written_away_from_the_files_that_it_needs(model, tmp_path):
    settings = json.dumps({"image_processor_type": "ViTImageProcessor", "size": 8})
    (tmp_path / "preprocessor_config.json").write_text(settings)
    (tmp_path / "other").mkdir()
    arguments = ("optimize", save(model, tmp_path), "--samples", "images.npy", "--output", "other/new.onnx")

    assert "as the model's preprocessor_config.json says" in error_of(*arguments)
    (tmp_path / "other" / "preprocessor_config.json").write_text(settings)
    assert invoke(*arguments).exit_code == 0
