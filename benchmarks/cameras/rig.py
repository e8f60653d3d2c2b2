"""The cameras, and a service that reads them while a consumer notes each result."""

import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.cameras.plain import FPS
from benchmarks.common import serving
from benchmarks.peers.workloads import BenchmarkError
from tests.support import real_models
from tests.support.cameras import rtsp_publisher, rtsp_server
from tests.support.programs import program
from tests.support.service import until
from tests.support.sinks import free_port

# From the last camera's first result until measuring, for the frames that piled up during start-up.
_SETTLE_S = 2.0
_PASSWORD = "benchmark"


def spread(values, style):
    """The median, with the range in brackets."""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def url_of(port, name):
    return f"rtsp://me:{_PASSWORD}@127.0.0.1:{port}/{name}"


class Cameras:
    def __init__(self, count, port, video):
        self.video, self._port = video, port
        names = [f"camera{index}" for index in range(count)]
        self.urls = {name: url_of(port, name) for name in names}
        self._stacks = {name: ExitStack() for name in names}
        self._publishers = {}

    def start(self, name):
        self.kill(name)
        publisher = rtsp_publisher(self._port, name, self.video)
        self._publishers[name] = self._stacks[name].enter_context(publisher)

    def kill(self, name):
        self._stacks[name].close()

    def silence(self, name):
        """The camera's connections stay open."""
        psutil.Process(self._publishers[name].pid).suspend()


@contextmanager
def video_server():
    """Gives a video, and the port of an RTSP server that has nothing to serve yet."""
    with tempfile.TemporaryDirectory() as folder:
        video, port = Path(folder, "camera.mp4"), free_port()
        # As cameras encode: 2 Mbit/s, no B-frames, and a key frame each second.
        encoding = f"-an -r {FPS} -c:v libx264 -preset veryfast -profile:v main -b:v 2M -bf 0 -g {FPS}"
        clip = real_models.clip("bigbuckbunny.mp4")
        subprocess.run([program("ffmpeg"), "-v", "error", "-i", clip, *encoding.split(), video], check=True)
        with rtsp_server(Path(folder), port, _PASSWORD):
            yield video, port


@contextmanager
def running_cameras(count):
    with video_server() as (video, port), ExitStack() as stack:
        cameras = Cameras(count, port, video)
        for name in cameras.urls:
            stack.callback(cameras.kill, name)
            cameras.start(name)
            # Real cameras are not in step, so spread their frames over a period and their key frames too.
            time.sleep((1 + 1 / FPS) / count)
        yield cameras


class Seen(NamedTuple):
    camera: str
    # An error's code, or "ok".
    outcome: str
    age_s: float
    boxes: int


class Watched:
    """A running service, and what its consumer gets."""

    def __init__(self, service):
        self.service, self._seen = service, []

    def consume(self, subscription):
        for result in subscription:
            outcome = result.error.code if result.error else "ok"
            age_s = time.time() - result.meta["time"] if outcome == "ok" else 0.0
            self._seen.append(Seen(result.stream, outcome, age_s, len(result.outputs.get("score", ()))))

    def working_cameras(self):
        return {seen.camera for seen in self._seen if seen.outcome == "ok"}

    def take(self):
        """The outcomes since the last call."""
        seen, self._seen = self._seen, []
        return seen

    def during(self, seconds):
        """The outcomes of the next seconds."""
        self.take()
        time.sleep(seconds)
        return list(self._seen)

    def processes(self):
        """The service's processes, by their job."""
        parent, workers = psutil.Process(self.service.pid), self.service.worker_pids()
        children = parent.children(recursive=True)
        return {
            "sources": [child for child in children if child.pid not in workers],
            "workers": [child for child in children if child.pid in workers],
            "broker": [parent],
        }


@contextmanager
def watching(cameras, model, broker=None, **source_keys):
    """Gives a `Watched` once every camera has results."""
    keys = {"model": "detector", "detect": True, **source_keys}
    sources = {name: {"url": url, **keys} for name, url in cameras.urls.items()}
    with (
        serving({"detector": model}, sources=sources, broker=broker or {}) as service,
        ThreadPoolExecutor(len(sources)) as pool,
        service.client() as client,
        ExitStack() as stack,
    ):
        watched, consumers = Watched(service), []
        for name in sources:
            stack.callback((subscription := client.subscribe(name, follow=True)).close)
            consumers.append(pool.submit(watched.consume, subscription))
        until(lambda: watched.working_cameras() == sources.keys(), 120, lambda: service.log)
        time.sleep(_SETTLE_S)
        yield watched
        for consumer in consumers:
            if consumer.done():
                raise BenchmarkError(f"a consumer stopped early: {consumer.exception()!r}")
