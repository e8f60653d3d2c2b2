"""From an RTSP camera through DETR, a classifier and the tracker to MQTT and Valkey, by configuration."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack

import av
import numpy as np
import pytest

from inferlane import Frame
from tests.support import real_models
from tests.support.cameras import rtsp_camera
from tests.support.graphs import parse, save
from tests.support.programs import program
from tests.support.service import frozen, serve, until
from tests.support.sinks import Mosquitto, Valkey, free_port

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]

CONFIG = """
[models.detr]
path = "detr"
workers = 1
threads = 1
images.pixel_values = { width = 480 }
detect = { min_score = 0.5, classes = ["person", "bicycle", "car", "truck"] }

[models.colour]
path = "colour.onnx"

[pipelines.watch]
inputs = ["frame"]

[pipelines.watch.nodes.find]
model = "detr"
detect = true

[pipelines.watch.nodes.crop]
function = "inferlane.steps:crop"
inputs = ["frame", "find.boxes", "find.index", "find.row"]
outputs = ["crops", "which"]
frames = true

[pipelines.watch.nodes.classify]
model = "colour"
inputs = ["crop.crops"]

[pipelines.watch.nodes.track]
function = "inferlane.steps:track"
inputs = ["find.boxes", "find.score", "find.index", "find.row"]
outputs = ["id"]
state = true
request = true
# A loaded machine may take this long to replace a worker. DETR cannot decide whether the van is a truck.
options = { lost_s = 120, alike = [[3, 8]] }

[pipelines.watch.outputs]
boxes = "find.boxes"
index = "find.index"
which = "crop.which"
colour = "classify.y"
id = "track.id"

[sources.street]
url = "rtsp://me:${CAMERA_PASSWORD}@127.0.0.1:CAMERA_PORT/main"
model = "watch"
fps = 3

[sinks.events]
url = "MQTT_URL"
streams = ["street"]

[sinks.history]
url = "VALKEY_URL"
streams = ["street"]
"""
PASSWORD = "s3cret"
PERSON, BICYCLE, CAR, TRUCK = 1, 2, 3, 8
# Frames of bikes.mp4 in which a cyclist waits behind a van. The test plays them at twice the clip's size.
WAITING = "trim=start_frame=118:end_frame=123,setpts=5*(PTS-STARTPTS),scale=2*iw:2*ih"
# Model-labelled from a picture of frame 120, without DETR.
OBJECTS = {
    (PERSON,): 2 * np.array([351, 8, 485, 268]),
    (BICYCLE,): 2 * np.array([379, 175, 517, 272]),
    (CAR, TRUCK): 2 * np.array([0, 37, 293, 272]),
}
PATIENCE_S = 120


def overlap(a, b):
    """Intersection over union."""
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / (np.subtract(a[2:], a[:2]).prod() + np.subtract(b[2:], b[:2]).prod() - shared)


def ids_of_the_objects(outputs):
    """For each of OBJECTS, the id of the best box of its class that lies on it. None if any has no id."""
    found, ids = list(zip(outputs["boxes"], outputs["index"], outputs["id"], strict=True)), []
    for classes, place in OBJECTS.items():
        ids.append(
            next((id for box, index, id in found if index in classes and overlap(box, place) > 0.6), -1)
        )
    return ids if min(ids) > 0 else None


def kill_at_work(service, name):
    """Kill the one worker of this model or function, while it holds a request."""

    def workers():
        return [worker for worker in service.status()["workers"] if name in worker["providers"]]

    [pid] = (worker["pid"] for worker in workers())
    with frozen(pid):
        # The broker may take the frozen worker for dead before it has a request.
        until(lambda: all(worker["held"] for worker in workers() if worker["pid"] == pid), PATIENCE_S)
        os.kill(pid, signal.SIGKILL)
    until(lambda: any(worker["pid"] != pid for worker in workers()), PATIENCE_S)


def test_a_camera_becomes_tracked_objects_in_both_sinks_whatever_is_killed(tmp_path):
    (tmp_path / "detr").symlink_to(real_models.detr())
    mean = "(float[N,3,32,32] x) => (float[N,3] y) { y = ReduceMean<keepdims=0>(x, axes) }"
    save(parse(mean, axes=[2, 3]), tmp_path, "colour")
    clip, waiting, port = real_models.clip("bikes.mp4"), tmp_path / "waiting.mp4", free_port()
    encode = [program("ffmpeg"), "-v", "error", "-i", clip, "-vf", WAITING, "-r", "5", "-bf", "0", waiting]
    subprocess.run(encode, check=True)
    for name in ("mqtt", "valkey"):
        (tmp_path / name).mkdir()

    with ExitStack() as stack:
        mqtt = stack.enter_context(Mosquitto(tmp_path / "mqtt"))
        valkey = stack.enter_context(Valkey(tmp_path / "valkey"))
        text = CONFIG.replace("MQTT_URL", mqtt.url()).replace("VALKEY_URL", valkey.url())
        (config := tmp_path / "service.toml").write_text(text.replace("CAMERA_PORT", str(port)))
        service = stack.enter_context(serve(config, env=os.environ | {"CAMERA_PASSWORD": PASSWORD}))

        def published(since=0.0):
            """The successful results that MQTT has, of frames read since then."""
            return [r for r in mqtt.records("street") if not r["error"] and r["meta"]["time"] > since]

        def wait(condition):
            return until(condition, PATIENCE_S, lambda: mqtt.records("street")[-5:])

        def next_ids():
            since = time.time()
            return wait(lambda: [ids for r in published(since) if (ids := ids_of_the_objects(r["outputs"]))])[
                0
            ]

        with rtsp_camera(tmp_path, port, clip, PASSWORD):
            wait(lambda: {PERSON, BICYCLE, CAR} <= {i for r in published() for i in r["outputs"]["index"]})
        killed = time.time()
        wait(lambda: (last := mqtt.records("street")[-1])["error"] and last["meta"]["time"] > killed + 3)

        with rtsp_camera(tmp_path, port, waiting, PASSWORD):
            returned = time.time()
            first = wait(lambda: published(returned))[0]
            assert first["meta"]["time"] - returned < 10

            ids = next_ids()
            assert len(set(ids)) == len(OBJECTS)
            for name in ("watch/track", "detr"):
                kill_at_work(service, name)
                assert next_ids() == ids, name
            assert service.stop() == 0

        in_valkey = valkey.records("street")
        assert mqtt.until_seq("street", in_valkey[-1]["seq"]) == in_valkey

    assert [record["seq"] for record in in_valkey] == list(range(len(in_valkey)))
    assert len({record["epoch"] for record in in_valkey}) == 1
    # Frames give way to newer ones, and the camera was away. No kill of a worker failed a frame.
    assert {record["error"]["code"] for record in in_valkey if record["error"]} <= {"dropped", "upstream"}

    with av.open(str(waiting)) as container:
        pixels = np.mean([frame.to_ndarray(format="rgb24") for frame in container.decode()], axis=0) / 255
    outputs = first["outputs"]
    assert outputs["which"] == list(range(len(outputs["boxes"]))) != []
    for (x1, y1, x2, y2), colour in zip(np.array(outputs["boxes"], int), outputs["colour"], strict=True):
        np.testing.assert_allclose(colour, pixels[y1:y2, x1:x2].mean(axis=(0, 1)), atol=0.04)


def test_detr_with_no_configuration_gives_the_boxes_of_transformers():
    folder = real_models.detr()
    expected = json.loads((folder / "coffee.json").read_text())
    best_first = np.argsort(expected["scores"])[::-1]
    with serve(folder) as service, service.client() as client:
        client.wait_ready("detr", PATIENCE_S)
        found = client.infer("detr", Frame.encoded(real_models.photo("coffee.png").read_bytes()), detect=True)
        labels = json.loads((folder / "config.json").read_text())["id2label"]

    sure = found["score"] > 0.5
    assert [labels[str(index)] for index in found["index"][sure]] == ["cup", "dining table", "spoon"]
    assert found["index"][sure].tolist() == np.take(expected["labels"], best_first).tolist()
    np.testing.assert_allclose(found["score"][sure], np.take(expected["scores"], best_first), atol=1e-3)
    # Inferlane clips boxes to the photo, and transformers does not.
    boxes = np.take(expected["boxes"], best_first, axis=0).clip(0, [600, 400] * 2)
    np.testing.assert_allclose(found["boxes"][sure], boxes, atol=0.1)
