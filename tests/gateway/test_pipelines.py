"""Pipelines are models to every protocol."""

import json
from contextlib import closing

import imagezmq
import numpy as np
import pytest

from tests.support.gateway import EVERYTHING, FrigateDetector, call, serve_with_gateway
from tests.support.graphs import assert_same, normal

CONFIG = """
gateway.imagezmq_model = "each"
models.mlp.path = "{models}/mlp.onnx"
models.yolo.path = "{models}/yolo.onnx"

[pipelines.each]
inputs = ["x"]
outputs = {{ y = "score.y" }}
nodes.split = {{ function = "steps:split", inputs = {{ x = "x" }}, outputs = ["row"], fan_out = true }}
nodes.score = {{ model = "mlp", inputs = {{ x = "split.row" }} }}

[pipelines.find]
inputs = ["x"]
outputs = {{ rows = "boxes.rows" }}
nodes.look = {{ model = "yolo", inputs = {{ x = "x" }} }}
nodes.boxes = {{ function = "steps:boxes", inputs = {{ y = "look.y" }}, outputs = ["rows"] }}
"""
STEPS = """
from inferlane.detection import decode

def split(x):
    return [{"row": row[None]} for row in x]

def boxes(y):
    [found] = decode("yolo-generic", y, 64, 32, per_class=False)
    return {"rows": found[:, [5, 4, 1, 0, 3, 2]] / [1, 1, 32, 64, 32, 64]}
"""


@pytest.fixture(scope="module")
def at(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "config.toml").write_text(CONFIG.format(models=models))
    (folder / "steps.py").write_text(STEPS)
    with serve_with_gateway(folder / "config.toml", *EVERYTHING) as service:
        yield service.at


def test_a_list_is_stacked(at, mlp):
    index = call(at["http"], "POST", "/v2/repository/index")[1]
    assert [model["name"] for model in index] == ["each", "find", "mlp", "yolo"]
    assert call(at["http"], "GET", "/v2/models/each")[1]["outputs"][0]["shape"] == [-1, -1, 3]
    x = normal(4, 8)
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}
    [y] = call(at["http"], "POST", "/v2/models/each/infer", body)[1]["outputs"]
    assert_same(np.float32(y["data"]).reshape(y["shape"]), mlp(x)[:, None])


def test_a_list_reaches_an_imagezmq_sender(at, mlp):
    with closing(imagezmq.ImageSender(at["imagezmq"])) as sender:
        reply = json.loads(sender.send_image("rows", normal(2, 8)))
    assert_same(np.float32(reply["outputs"]["y"]), mlp(normal(2, 8))[:, None])


def test_a_pipeline_decodes_for_frigate(at):
    with FrigateDetector(at["frigate"]) as frigate:
        assert frigate.ask("find")["model_loaded"]
        rows = frigate.detect(np.ones((1, 3, 32, 64), np.float32), "ssd")
    assert_same(rows[:3, :2], np.float32([[1, 0.9], [0, 0.7], [0, 0]]))
