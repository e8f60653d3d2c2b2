"""`detect`, frames in functions, and the `crop` step, through a real service."""

import asyncio
import io
import os
import signal

import numpy as np
import pytest
from PIL import Image

from inferlane import AsyncClient, Frame
from tests.support.detectors import frame_with, ultralytics_detector
from tests.support.graphs import parse
from tests.support.models import configure, echo
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import cli, fails, serve, until

# It answers with the mean of each channel, after its own mean and std.
COLOURS = parse(
    "(float[N,3,8,8] x) => (float[N,3] y) { y = ReduceMean<keepdims=0>(x, pixels) }", pixels=[2, 3]
)
COLOURS_TABLE = {"images": {"x": {"mean": 127.5, "std": 63.75}}}
SURE = {"detect": {"min_score": 0.8}}
SQUARES = [[640, 40, 704, 104], [64, 296, 128, 360]]
TWO = frame_with((640, 40), (64, 296))
FIND = {"model": "yolo", "inputs": ["x"], "detect": True}
CROP = {
    "function": "inferlane.steps:crop",
    "inputs": ["x", "find.boxes", "find.index", "find.row"],
    "outputs": ["crops", "which"],
    "frames": True,
}
PIPELINES = {
    "look": pipeline(
        {"find": FIND, "crop": CROP, "colour": {"model": "colours", "inputs": ["crop.crops"]}},
        outputs={
            "boxes": "find.boxes",
            "index": "find.index",
            "which": "crop.which",
            "y": "colour.y",
            "places": "colour.transform",
        },
    ),
    "relay": pipeline(
        {"same": step("same", "x", frames=True), "find": FIND | {"inputs": ["same.y"]}},
        outputs={"boxes": "find.boxes", "row": "find.row"},
    ),
    "asking": pipeline({"n": step("find_in_right_half", "x", frames=True, calls=["yolo"])}),
    "made": pipeline({"n": step("as_frame", "x"), "colour": {"model": "colours", "inputs": ["n.y"]}}),
    "leaking": pipeline({"n": step("same", "x", frames=True)}),
    "keeping": pipeline({"n": step("last_frame", "x", frames=True, workers=1)}),
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    models = {"yolo": (ultralytics_detector(), SURE), "colours": (COLOURS, COLOURS_TABLE), "echo": echo()}
    config = configure(tmp_path_factory.mktemp("detect"), models, pipelines=PIPELINES)
    with serve(config) as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with service.client() as client:
        yield client


def boxes_of(outputs):
    return sorted(outputs["boxes"].round(2).tolist(), reverse=True)


def as_png(frame):
    Image.fromarray(frame.to_planes()[0][0]).save(file := io.BytesIO(), "png")
    return Frame.encoded(file.getvalue())


@pytest.mark.parametrize("frame", [TWO, as_png(TWO), TWO.crop(0, 40, 1280, 640)], ids=["raw", "png", "crop"])
def test_boxes_are_in_the_pixels_of_the_whole_frame(client, frame):
    found = client.infer("yolo", frame, detect=True)
    assert boxes_of(found) == SQUARES
    assert {name: (each.dtype.name, each.shape) for name, each in found.items()} == {
        "boxes": ("float32", (2, 4)),
        "score": ("float32", (2,)),
        "index": ("int64", (2,)),
        "row": ("int64", (2,)),
    }
    assert boxes_of(client.infer("relay", frame)) == SQUARES


def test_each_row_has_its_own_boxes_and_a_tensor_s_are_in_its_own_pixels(client):
    frames = [frame_with((64, 296)), frame_with(), frame_with((640, 40))]
    for found in (client.infer("yolo", frames, detect=True), client.infer("relay", frames)):
        assert (found["row"].tolist(), found["boxes"].round(2).tolist()) == ([0, 2], SQUARES[::-1])
    tensor = np.zeros((1, 3, 64, 96), np.float32)
    tensor[..., 32:, 64:] = 1
    assert boxes_of(client.infer("yolo", tensor, detect=True)) == [[64, 32, 96, 64]]


def test_requests_that_share_a_batch_each_get_what_they_asked_for(client):
    tensor = np.ones((1, 3, 64, 64), np.float32)
    asked = [
        False,
        True,
        {"limit": np.int64(3)},
        {"min_score": 0.4, "max_iou": 1},
        {"classes": ["Square"]},
    ] * 4
    futures = [client.submit("yolo", tensor, detect=each) for each in asked]
    counts = [len(each.result().get("score", ())) for each in futures]
    assert counts == [0, 4, 3, 20, 4] * 4
    assert [
        len(each.outputs["row"]) for each in client.map("yolo", [tensor, 0 * tensor] * 9, detect=True)
    ] == [4, 0] * 9


def test_streams_their_consumers_and_the_asyncio_client_get_boxes(service, client):
    with client.subscribe("door") as consumer, client.stream("yolo", "door", detect=True) as stream:
        stream.send(TWO, priority=1)
        assert boxes_of(next(iter(consumer)).outputs) == SQUARES

    async def ask():
        async with AsyncClient(service.endpoint) as other:
            return await other.infer("yolo", TWO, detect=True)

    assert boxes_of(asyncio.run(ask())) == SQUARES


@pytest.mark.parametrize(
    ("model", "detect", "cause"),
    [
        ("colours", True, "set detect.kind"),
        ("colours", {"kind": "yolox"}, "a yolox model gives"),
        ("yolo", {"classes": ["sqare"]}, 'did you mean "square"'),
        ("yolo", {"classes": [1]}, "its classes are 0 to 0"),
        ("look", True, "set detect = true on its model's node"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(client, model, detect, cause):
    with fails("invalid_input", cause):
        client.infer(model, TWO, detect=detect)


@pytest.mark.parametrize(
    "keywords",
    [
        {"detect": "detr"},
        {"detect": 0.9},
        {"detect": {"kind": "yolov8"}},
        {"detect": {"score": 1}},
        {"detect": {"min_score": 2}},
        {"detect": True, "top": 1},
    ],
)
def test_bad_keywords_are_refused_before_anything_is_sent(client, keywords):
    with pytest.raises(ValueError, match="detect"):
        client.infer("yolo", TWO, **keywords)


@pytest.mark.parametrize(
    ("frame", "count"),
    [
        (TWO, 2),
        (as_png(TWO), 2),
        (frame_with((64, 296)), 1),
        (frame_with(), 0),
        ([TWO, frame_with(), TWO], 4),
    ],
    ids=["spread", "png", "small", "none", "list"],
)
def test_the_next_model_prepares_crops_by_its_own_settings(client, frame, count):
    found = client.infer("look", frame)
    assert found["which"].tolist() == list(range(count))
    assert found["places"].shape == (count, 8)
    np.testing.assert_allclose(found["y"], np.full((count, 3), 2.0), atol=1e-5)


def test_a_pipeline_has_the_names_of_its_detector(client):
    infos = {model["name"]: model["info"] for model in client.status()["models"]}
    assert [list(infos[name].get("labels", ())) for name in ("look", "relay")] == [["square"], []]
    assert infos["look"]["detector"] == infos["yolo"]["detector"] == "yolo-generic"


def test_a_function_may_call_with_a_crop_and_make_a_frame(client):
    quarters = client.infer("asking", TWO.crop(0, 40, 1280, 640))["y"]
    assert sorted(quarters[:, :2].round(2).tolist()) == [[640, 40], [640, 72], [672, 40], [672, 72]]
    assert client.infer("made", np.zeros((4, 4, 3), np.uint8))["y"].tolist() == [[-2, -2, -2]]
    with fails("invalid_input", "send Frame.rgb"):
        client.infer("colours", np.zeros((1, 8, 8, 3), np.uint8))


def test_a_frame_is_no_result_and_cannot_be_kept_for_a_later_request(client):
    with fails("model_failed", 'output "y" is a Frame'):
        client.infer("leaking", TWO)
    assert client.infer("keeping", TWO)["y"] == 255
    with fails("invalid_input", "last only until it returns"):
        client.infer("keeping", frame_with())


def test_a_labels_file_is_followed_and_outlives_its_deletion(tmp_path):
    (names := tmp_path / "coco.names").write_text("tile\n")
    table = {"labels": names.name, "detect": {"min_score": 0.8, "classes": [0]}}
    with (
        serve(configure(tmp_path, {"yolo": (ultralytics_detector(), table)})) as service,
        service.client() as client,
    ):
        first = service.model("yolo")["info"]
        names.write_text("patch\n")
        until(lambda: list(service.model("yolo")["info"]["labels"]) == ["patch"])
        assert service.model("yolo")["info"]["version"] != first["version"]
        names.unlink()
        for pid in service.worker_pids():
            os.kill(pid, signal.SIGKILL)
        assert boxes_of(client.infer("yolo", TWO, detect={"classes": ["patch"]})) == SQUARES


@pytest.mark.parametrize(
    ("model", "table", "nodes", "cause"),
    [
        (ultralytics_detector(), {"labels": "three.txt"}, None, "have 3 names, but the model has 1 classes"),
        (ultralytics_detector(), {"labels": "from_one.txt"}, None, "number them from 0"),
        (ultralytics_detector(), {"detect": {"kind": "detr"}}, None, "a detr model gives"),
        (
            ultralytics_detector(),
            {},
            {"find": FIND | {"detect": {"classes": ["car"]}}},
            "no class has that name",
        ),
        (ultralytics_detector(), {}, {"find": FIND | {"detect": False}}, "set detect = true on it"),
        (ultralytics_detector(), {}, {"find": FIND, "cut": CROP | {"frames": False}}, "needs frames = true"),
        (ultralytics_detector(), {"labels": "absent.txt"}, None, "cannot read labels"),
        (ultralytics_detector(), {"detect": {"classes": ["car"]}}, None, "no class has that name"),
        (ultralytics_detector(), {"detect": {"min_scor": 1}}, None, 'did you mean "min_score"'),
        (COLOURS, {"detect": {"min_score": 0.5}}, None, "set detect.kind"),
        (COLOURS, {}, {"find": FIND}, "set detect.kind"),
    ],
)
def test_check_refuses_settings_that_do_not_fit_the_model(tmp_path, model, table, nodes, cause):
    (tmp_path / "three.txt").write_text("a\nb\nc\n")
    (tmp_path / "from_one.txt").write_text('{"1": "tile"}')
    outputs = {"y": "cut.which" if nodes and "cut" in nodes else "find.boxes"}
    pipelines = {"p": pipeline(nodes, outputs=outputs)} if nodes else {}
    done = cli("check", configure(tmp_path, {"yolo": (model, table)}, pipelines=pipelines))
    assert done.returncode and cause in done.stdout + done.stderr
