"""Models served as their makers publish them, from the files to the printed names and the frame's boxes."""

import hashlib
import json
import os
import signal

import numpy as np
from PIL import Image

from inferlane import Frame
from inferlane.detection import decode
from tests.support.detectors import frame_with, ultralytics_detector
from tests.support.graphs import parse
from tests.support.models import configure
from tests.support.service import fails, output, serve, until

PROCESSOR = {
    "image_processor_type": "ViTImageProcessor",
    "size": 8,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.25, 0.2, 0.1],
}
WHITE = np.full((20, 30, 3), 255, np.uint8)


def download(cache, name, content):
    """As huggingface_hub does: the content goes into `blobs`, and the snapshot has a link to it."""
    data = json.dumps(content).encode() if isinstance(content, dict) else content.SerializeToString()
    blob, link = cache / "blobs" / hashlib.sha256(data).hexdigest(), cache / "snapshots" / "main" / name
    for path in (blob, link):
        path.parent.mkdir(parents=True, exist_ok=True)
    blob.write_bytes(data)
    (draft := link.with_name(".draft")).symlink_to(os.path.relpath(blob, link.parent))
    draft.replace(link)


def test_a_downloaded_folder_keeps_its_preparation_and_names_through_an_edit_and_a_lost_worker(tmp_path):
    cache, copies = tmp_path / "cache", tmp_path / "copies"
    copies.mkdir()
    text = "(float[N,3,8,8] pixel_values) => (float[N,3] y) { y = ReduceMean<keepdims=0>(pixel_values, all) }"
    download(cache, "onnx/model.onnx", parse(text, all=[2, 3]))
    download(cache, "preprocessor_config.json", PROCESSOR)
    download(cache, "config.json", {"id2label": {"0": "red", "1": "green", "2": "blue"}})
    Image.fromarray(WHITE).save(photo := tmp_path / "white.png")
    environment = os.environ | {"TMPDIR": str(copies)}

    with serve(cache / "snapshots" / "main", env=environment) as service, service.client() as client:

        def scores():
            return client.infer("main", Frame.rgb(WHITE))["y"].round(3).tolist()

        assert scores() == [[2, 3, 7]]
        download(cache, "preprocessor_config.json", PROCESSOR | {"image_std": [0.05, 0.2, 0.1]})
        until(lambda: scores() == [[10, 3, 7]])

        info = service.model("main")["info"]
        os.kill(*service.worker_pids(), signal.SIGKILL)
        shown = output("send", "main", photo, "--top", 2, "--connect", service.endpoint)

        assert shown == f"{photo}: 0 red (10)  2 blue (7)\n"
        assert service.model("main")["info"] == info
        assert info["preparations"][0]["origin"] == "../preprocessor_config.json"
        assert str(copies) not in json.dumps(service.status())


def test_a_side_file_that_is_a_broken_link_refuses_frames_after_a_lost_worker_too(tmp_path):
    download(tmp_path, "model.onnx", parse("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }"))
    (tmp_path / "snapshots" / "main" / "preprocessor_config.json").symlink_to("gone")

    with serve(tmp_path / "snapshots" / "main") as service, service.client() as client:
        info = service.model("main")["info"]
        os.kill(*service.worker_pids(), signal.SIGKILL)

        with fails("invalid_input", "broken link"):
            client.infer("main", Frame.rgb(WHITE))
        assert service.model("main")["info"] == info


def test_boxes_of_a_detector_with_free_axes_map_back_to_the_frame(tmp_path):
    frame = frame_with((640, 40))
    # What is sent, the top bar of its letterbox, and where the square is.
    cases = [
        (frame, 12, [640, 40, 704, 104]),
        (frame_with((64, 296)), 12, [64, 296, 128, 360]),
        (frame.crop(0, 40, 1280, 640), 0, [640, 40, 704, 104]),
        (frame.crop(0, 10, 1280, 582), 14, [640, 46, 704, 110]),
    ]
    node = {"model": "yolo", "inputs": {"images": "frame"}}
    outputs = {"head": "find.output0", "transform": "find.transform"}
    pipelines = {"look": {"inputs": ["frame"], "outputs": outputs, "nodes": {"find": node}}}
    config = configure(tmp_path, {"yolo": ultralytics_detector()}, pipelines=pipelines)

    with serve(config) as service, service.client() as client:
        metadata = service.model("yolo")["info"]["metadata"]
        results = list(client.map("yolo", [sent for sent, _, _ in cases]))
        piped = client.infer("look", frame)

    for result, (_, bar, square) in zip(results, cases, strict=True):
        [transform] = result.transforms["images"]
        x, y, width, height = transform.target
        size = width + 2 * x, height + 2 * y
        [found] = decode("yolo-generic", result.outputs, *size, min_score=0.8, metadata=metadata)
        assert y == bar
        np.testing.assert_allclose(transform.to_source(found[:, :4]), [square], atol=0.01)
    assert piped["transform"].tolist() == [[0, 0, 1280, 720, 0, 12, 640, 360]]
    np.testing.assert_allclose(piped["head"], results[0].outputs["output0"], atol=1e-4)
