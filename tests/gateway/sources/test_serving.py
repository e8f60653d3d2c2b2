"""Sources in real processes, reading files and an MJPEG camera."""

import json
import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, pairwise

import psutil
import pytest
from PIL import Image

from inferlane import Client
from inferlane_gateway.sinks.labels import Labels
from inferlane_gateway.sinks.messages import message_of
from inferlane_gateway.sources.run import run_source
from inferlane_schemas.config.tables import SourceConfig
from tests.support import forked_workers
from tests.support.cameras import (
    PASSWORD,
    HttpCamera,
    measuring,
    next_frame,
    rtsp_camera,
    write_video,
)
from tests.support.detectors import ultralytics_detector
from tests.support.keys import Keys
from tests.support.models import configure, write_config
from tests.support.service import Process, frozen, is_running, output, refusal, serve, until
from tests.support.sinks import Valkey, free_port, ranges

ENV = os.environ | {"CAMERA_PASSWORD": PASSWORD, "no_proxy": "*"}
MODELS = {"m": {"path": "m.onnx"}}
STAMPING = {
    "inputs": ["x"],
    "outputs": {"timestamp": "stamp.timestamp", "level": "m.level"},
    "nodes": {
        "m": {"model": "m"},
        "stamp": {
            "function": "stamps:stamp",
            "inputs": ["m.level"],
            "outputs": ["timestamp"],
            "request": True,
        },
    },
}


def stream_status(client, name):
    return next((stream for stream in client.status()["streams"] if stream["name"] == name), {})


def only_connector(parent, client):
    """Waits until `parent` has one child that is not a worker, and gives its process id."""

    def others():
        with suppress(psutil.NoSuchProcess):
            children = {
                c.pid for c in psutil.Process(parent.pid).children() if c.name() != forked_workers.NAME
            }
            return children - {worker["pid"] for worker in client.status()["workers"]}
        return set()

    return until(lambda: len(pids := others()) == 1 and pids.pop())


def test_each_source_goes_its_own_way(tmp_path):
    write_video(tmp_path / "clip.mp4")
    (tmp_path / "stamps.py").write_text("def stamp(level, request): return {'timestamp': request.timestamp}")
    with HttpCamera() as camera:
        sources = {
            "clip": {"url": "clip.mp4", "model": "stamped"},
            "door": {"url": camera.url(), "model": "m", "fps": 10},
            "locked": {"url": camera.url(password="hunter2"), "model": "m"},
        }
        config = configure(tmp_path, {"m": measuring()}, sources=sources, pipelines={"stamped": STAMPING})
        with serve(config, env=ENV) as service, service.client() as client:
            door = client.subscribe("door", timeout_s=20)
            first = next_frame(door)
            assert first.outputs["shape"].tolist() == [1, 48, 64, 3]
            assert first.outputs["level"] == pytest.approx(90, abs=2)
            assert first.meta["time"] == pytest.approx(time.time(), abs=5)
            camera.size = (640, 480)
            next_frame(door, where=lambda result: result.outputs["shape"].tolist() == [1, 480, 640, 3])
            times = [result.meta["time"] for result in islice(door, 11)]
            service.expect('source "door".*now 640x480, and were 64x48')
            assert 0.8 < times[-1] - times[0] < 2.5

            clip = client.subscribe("clip", timeout_s=20)
            camera.fall_silent()
            played = [next_frame(clip) for _ in range(40)]
            for result in played:
                assert result.outputs["level"] == pytest.approx(400 * result.meta["pts"], abs=3)
            stamps = [result.outputs["timestamp"] for result in played]
            assert all(a < b for a, b in pairwise(stamps)) and 1.7 < stamps[-1] - stamps[0] < 5

            until(lambda: stream_status(client, "locked").get("failing") == "upstream")
            status = " ".join(output("status", "--connect", service.endpoint).split())
            assert 'stream "locked" has no input: http://***@127.0.0.1' in status and "401" in status
            assert service.metric("inferlane_stream_requests_total", stream="locked", outcome="upstream") >= 3

            again = next_frame(door, where=lambda result: result.meta["time"] > times[-1] + 4)
            assert again.epoch == first.epoch
            commands = [child.cmdline() for child in psutil.Process(service.pid).children()]
            seen = f"{service.log}{status}{client.status()}{service.get('/metrics')}{commands}"
            assert "hunter2" not in seen and "s3cret" not in seen

            assert service.stop() == 0
            last = list(clip)
            assert [result.seq for result in last] == list(range(played[-1].seq + 1, last[-1].seq + 1))


def test_sources_follow_the_configuration_and_outlive_their_processes(tmp_path):
    write_video(tmp_path / "clip.mp4")
    keys, clip = Keys(tmp_path), {"url": "clip.mp4", "model": "m"}
    config = configure(tmp_path, {"m": measuring()}, security=keys.security)

    def edit(**sources):
        write_config(tmp_path, models=MODELS, security=keys.security, sources=sources)
        service.popen.send_signal(signal.SIGHUP)

    with serve(config) as service, service.client(**keys.keywords("clients/door")) as client:
        results = client.subscribe("a", follow=True, timeout_s=20)
        edit(a=clip)
        first = next_frame(results)
        edit(b=clip | {"model": "n"})
        service.expect('source "b": no model or pipeline is called "n".*refused')
        edit(b=clip | {"url": "rtsp://me:${NOT_SET}@127.0.0.1/main"})
        service.expect('source "b": its url uses ..NOT_SET., which is not set.*refused')
        refused_at = time.time()
        assert next_frame(results, where=lambda r: r.meta["time"] > refused_at).epoch == first.epoch

        os.kill(only_connector(service, client), signal.SIGKILL)
        second = next_frame(results, where=lambda result: result.epoch != first.epoch)
        edit(a=clip | {"fps": 5})
        next_frame(results, where=lambda result: result.epoch != second.epoch)
        pid = only_connector(service, client)
        edit()
        until(lambda: not is_running(pid) and stream_status(client, "a")["ended_s"] is not None)
        assert "unauthorized" not in service.log


def test_a_source_detects_by_its_own_settings_and_a_sink_names_the_classes(tmp_path):
    picture = Image.new("RGB", (320, 192))
    picture.paste("white", (48, 32, 64, 48))
    picture.paste("grey", (128, 64, 144, 80))
    picture.save(tmp_path / "scene.png")
    scene, strict = {"url": "scene.png", "model": "m", "fps": 2}, {"min_score": 0.9}
    nodes = {"find": {"model": "m", "detect": strict}}
    pipeline = {
        "inputs": ["images"],
        "outputs": {"boxes": "find.boxes", "index": "find.index"},
        "nodes": nodes,
    }
    sources = {
        "all": scene | {"detect": True},
        "best": scene | {"detect": strict},
        "piped": scene | {"model": "p"},
    }
    config = configure(tmp_path, {"m": ultralytics_detector()}, sources=sources, pipelines={"p": pipeline})
    with serve(config) as service, service.client() as client:
        found = {name: next_frame(client.subscribe(name, timeout_s=20)) for name in sources}
        records = {
            name: json.loads(message_of(name, result, Labels(client).of(result), 1 << 20).payload)
            for name, result in found.items()
        }
    for name in "best", "piped":
        assert records[name]["outputs"]["boxes"] == [pytest.approx([48, 32, 64, 48], abs=0.01)]
        assert records[name]["labels"] == ["square"]
    assert len(records["all"]["labels"]) == len(records["all"]["outputs"]["boxes"]) > 1


def test_a_source_says_when_it_has_no_broker(tmp_path, sockets, caplog):
    caplog.set_level(logging.INFO)
    config = SourceConfig(url=str(write_video(tmp_path / "clip.mp4")), model="m")
    endpoint, stopping = f"{sockets}/clients", threading.Event()
    with Client(endpoint, unavailable_after_s=0.3) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_source, "door", config, client, stopping)
        try:
            until(lambda: "frames are dropped: unavailable: no broker answers" in caplog.text)
            with serve(configure(tmp_path, {"m": measuring()}), bind=endpoint):
                until(lambda: "a broker answers again" in caplog.text)
        finally:
            stopping.set()
        running.result(10)


def test_the_gateway_runs_sources_with_its_keys(tmp_path):
    write_video(tmp_path / "clip.mp4")
    keys, clip = Keys(tmp_path), {"url": "../clip.mp4", "model": "m"}
    (own := tmp_path / "gateway").mkdir()
    with (
        serve(configure(tmp_path, {"m": measuring()}, security=keys.security)) as service,
        service.client(**keys.keywords("clients/door")) as client,
        Process(
            "gateway",
            write_config(own, sources={"a": clip}),
            *("--connect", service.endpoint, *keys.flags("clients/door")),
        ) as gateway,
    ):
        a, b = (client.subscribe(name, timeout_s=20) for name in "ab")
        next_frame(a)
        write_config(own, sources={"b": clip})
        next_frame(b)
        assert not any(result.missed for result in a)
        pid = only_connector(gateway, client)
        assert gateway.stop() == 0
        assert not any(result.missed for result in b) and not is_running(pid)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ({"model": "n"}, 'no model or pipeline is called "n"'),
        ({"url": "${NOT_SET}"}, "not set in the environment"),
        ({"url": "ftp://me:hunter2@127.0.0.1/a"}, "must start with one of rtsp://"),
        ({"url": "rtsp:/me:hunter2@127.0.0.1/a"}, "is not a file"),
    ],
)
def test_check_refuses_a_source_that_cannot_work(tmp_path, source, why):
    sources = {"door": {"url": "rtsp://me:hunter2@127.0.0.1/a", "model": "m"} | source}
    error = refusal("check", configure(tmp_path, {"m": measuring()}, sources=sources))
    assert 'source "door"' in error and why in error and "hunter2" not in error


def test_check_refuses_a_sink_that_cannot_work(tmp_path):
    sinks = {"out": {"url": "redis://:${NOT_SET}@127.0.0.1", "streams": ["door"]}}
    assert 'sink "out": its url uses' in refusal(
        "check", configure(tmp_path, {"m": measuring()}, sinks=sinks)
    )


@pytest.mark.external
def test_a_sink_has_every_result_once_after_a_kill_an_edit_and_a_stop(tmp_path):
    write_video(tmp_path / "clip.mp4")
    with Valkey(tmp_path) as valkey:
        sink = {"url": valkey.url(), "streams": ["door"]}
        with serve(configure(tmp_path, {"m": measuring()}, sinks={"out": sink})) as service:
            with service.client() as client:
                pid, door = only_connector(service, client), client.subscribe("door", timeout_s=20)
                sources = {"door": {"url": "clip.mp4", "model": "m"}}
                write_config(tmp_path, models=MODELS, sources=sources, sinks={"out": sink})
                valkey.until_seq("door", 10)
                os.kill(pid, signal.SIGKILL)
                write_config(tmp_path, models=MODELS, sources=sources, sinks={"out": sink | {"retry_s": 9}})
                service.expect('sink "out" changed')
                valkey.until_seq("door", len(valkey.records("door")) + 30)
                assert service.stop() == 0
                sent = [result.seq for result in door]
            assert ranges(valkey.records("door")) == sent == list(range(len(sent)))


@pytest.mark.external
def test_the_gateway_stops_its_sink_after_its_source(tmp_path):
    (own := tmp_path / "gateway").mkdir()
    sources = {"door": {"url": write_video(own / "clip.mp4"), "model": "m"}}
    with Valkey(tmp_path) as valkey, serve(configure(tmp_path, {"m": measuring()})) as service:
        config = write_config(own, sources=sources, sinks={"out": {"url": valkey.url(), "streams": ["door"]}})
        with service.client() as client, Process("gateway", config, "--connect", service.endpoint) as gateway:
            valkey.until_seq("door", 10)
            assert gateway.stop() == 0
            assert ranges(valkey.records("door")) == list(range(stream_status(client, "door")["published"]))


@pytest.mark.external
def test_a_real_rtsp_camera_is_back_within_ten_seconds(tmp_path):
    port, password = free_port(), "s3cret@#!"
    small, large = (write_video(tmp_path / f"{w}.mp4", 100, size=(w, 240)) for w in (320, 640))
    sources = {
        "door": {"url": f"rtsp://me:${{SECRET}}@127.0.0.1:{port}/main", "model": "m", "fps": 5},
        "locked": {"url": f"rtsp://me:hunter2@127.0.0.1:{port}/main", "model": "m"},
    }
    config = configure(tmp_path, {"m": measuring()}, sources=sources)
    with serve(config, env=ENV | {"SECRET": password}) as service, service.client() as client:
        door = client.subscribe("door", timeout_s=20)

        def back(width):
            returned = time.time()
            result = next_frame(door, where=lambda result: result.meta["time"] > returned)
            assert time.time() - returned < 10 and result.outputs["shape"][2] == width
            return result.epoch

        def wait_down():
            until(lambda: stream_status(client, "door").get("failing") == "upstream")

        wait_down()
        with rtsp_camera(tmp_path, port, small, password):
            epoch = back(320)
            service.expect('source "locked".*401')
        wait_down()
        with rtsp_camera(tmp_path, port, large, password) as server:
            assert back(640) == epoch
            with frozen(server.pid):
                wait_down()
            assert back(640) == epoch
        assert "hunter2" not in service.log and "s3cret" not in service.log
