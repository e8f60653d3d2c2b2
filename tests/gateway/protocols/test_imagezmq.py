"""The real imagezmq package. The model gives an image's mean red, green and blue."""

import json
import os
import signal
from contextlib import closing
from itertools import islice

import cv2
import imagezmq
import numpy as np
import pytest

from tests.support.gateway import addresses
from tests.support.graphs import parse
from tests.support.models import configure
from tests.support.service import ANY_PORT, Process, serve, until

BGR = np.full((48, 64, 3), (255, 102, 0), np.uint8)
JPEG = cv2.imencode(".jpg", BGR)[1]
RGB = [[0, 0.4, 1]]


@pytest.fixture
def sender(gateway):
    with closing(imagezmq.ImageSender(gateway.at["imagezmq"])) as sender:
        yield sender


def test_raw_and_jpeg_images_are_answered_and_published(gateway, sender):
    with gateway.client() as client:
        subscription = client.subscribe("porch", timeout_s=30)
        replies = [sender.send_image("porch", BGR), sender.send_jpg("porch", JPEG)]
        replies.append(sender.send_image("porch", np.dstack([BGR, BGR[..., 0]])))
        for seq, (reply, result) in enumerate(zip(map(json.loads, replies), subscription, strict=False)):
            assert (reply["stream"], reply["seq"], reply["error"], result.seq) == ("porch", seq, None, seq)
            np.testing.assert_allclose([reply["outputs"]["y"], result.outputs["y"]], [RGB, RGB], atol=0.02)


@pytest.mark.parametrize(
    ("image", "expected"),
    [(BGR[..., 1], 0.4), (np.full((1, 3, 8, 8), 7, np.float32), 7)],
    ids=["gray", "tensor"],
)
def test_other_arrays_and_any_message(sender, image, expected):
    reply = json.loads(sender.send_image({"any": "thing"}, image))
    assert reply["stream"] is None
    np.testing.assert_allclose(reply["outputs"]["y"], [[expected] * 3], atol=0.01)


def test_every_bad_image_gets_its_one_reply(sender):
    def raw(*parts):
        sender.zmq_socket.send_multipart(parts)
        return sender.zmq_socket.recv()

    replies = [
        sender.send_jpg("yard", b"not a picture"),
        sender.send_jpg("yard", JPEG[:40]),
        sender.send_image("yard", np.zeros((5, 5), np.float64)),
        sender.send_image("yard", np.zeros((1200, 1200, 3), np.uint8)),
        sender.send_image("y" * 999, BGR),
        raw(b'{"msg":"yard","dtype":"uint8","shape":[9,9]}', b"short"),
        raw(b"nonsense"),
        raw(b""),
    ]
    codes = [json.loads(reply)["error"]["code"] for reply in replies]
    assert codes == ["invalid_input"] * 3 + ["too_large"] * 2 + ["invalid_input"] * 3
    assert json.loads(sender.send_image("yard", BGR))["seq"] == 5


def test_a_publisher_is_followed(gateway, tmp_path):
    config = tmp_path / "config.toml"
    with closing(imagezmq.ImageSender(ANY_PORT, REQ_REP=False)) as sender, gateway.client() as client:
        endpoint = sender.zmq_socket.last_endpoint.decode()
        config.write_text(f'[gateway]\nimagezmq_model = "colour"\nimagezmq_publishers = ["{endpoint}"]')
        with Process("gateway", config, "--connect", gateway.endpoint) as process:
            process.expect("imagezmq from")
            subscription = client.subscribe("roof", timeout_s=30)

            def published():
                sender.send_image("roof", BGR)
                sender.send_jpg("roof", JPEG)
                return any(s["name"] == "roof" and s["published"] > 3 for s in client.status()["streams"])

            until(published)
            assert process.stop() == 0 and not addresses(process)
        results = list(subscription)
    assert [result.seq for result in results] == list(range(len(results)))
    seen = [result.outputs["y"] for result in results if not result.error]
    np.testing.assert_allclose(seen, [RGB] * max(len(seen), 1), atol=0.02)


def test_the_newest_images_win_behind_a_stalled_worker(tmp_path):
    with closing(imagezmq.ImageSender(ANY_PORT, REQ_REP=False)) as sender:
        endpoint = sender.zmq_socket.last_endpoint.decode()
        settings = {"imagezmq_publishers": [endpoint], "max_request_mb": 1, "max_pending_mb": 4}
        model = parse("(float[N,M] x) => (float[N,M] y) { y = Relu(x) }")
        config = configure(tmp_path, {"m": model}, gateway=settings, broker={"worker_timeout_s": 60})
        with serve(config) as service, service.client() as client:
            until(lambda: sender.send_image("probe", np.zeros((1, 1))) or client.status()["received"])
            subscription = client.subscribe("roof", timeout_s=30)
            [worker] = service.worker_pids()
            os.kill(worker, signal.SIGSTOP)
            try:
                for number in range(40):
                    sender.send_image("roof", np.full((1, 50_000), number, np.float32))
                    until(lambda n=number: any(s["pending"] > n for s in client.status()["streams"]))
            finally:
                os.kill(worker, signal.SIGCONT)
            results = list(islice(subscription, 40))
    assert {result.error.code for result in results if result.error} == {"dropped"}
    assert results[-1].outputs["y"].max() == 39
