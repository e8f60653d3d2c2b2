"""Videos and cameras for tests, on loopback."""

import base64
import io
import re
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image

from tests.support.graphs import parse
from tests.support.programs import program
from tests.support.service import until

PASSWORD = "s3cret@/#:%41"


def measuring():
    """A model that gives a frame's mean level and its shape."""
    return parse(
        "(uint8[1,H,W,3] x) => (float level, int64[4] shape)"
        "{ f = Cast<to=1>(x) \n level = ReduceMean<keepdims=0>(f) \n shape = Shape(x) }"
    )


def write_video(path, frames=10, rate=20, size=(64, 48), **options):
    """H.264, in which frame i has the grey level 20 * i, modulo 250. Every tenth frame is a key frame."""
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream("libx264", rate, {"g": "10", "sc_threshold": "0", "crf": "5"})
        stream.width, stream.height = size
        for index in range(frames):
            pixels = np.full((size[1], size[0], 3), 20 * index % 250, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode():
            self._reply(401, {"WWW-Authenticate": 'Basic realm="camera"'})
        elif self.path == "/live":
            self._reply(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
            with suppress(OSError):
                self._stream(camera, camera.generation)
        elif (body := camera.files.get(self.path)) is None:
            self._reply(404, {})
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            self._reply(206, {"Content-Length": len(part := body[int(span[1]) : int(span[2]) + 1])})
            self.wfile.write(part)
        else:
            self._reply(200, {"Content-Length": len(body)})
            self.wfile.write(body)

    def _stream(self, camera, generation):
        while not camera.closing.wait(0.02):
            if camera.generation == generation:
                Image.new("RGB", camera.size, (90, 90, 90)).save(picture := io.BytesIO(), "JPEG")
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % picture.tell()
                self.wfile.write(head + picture.getvalue() + b"\r\n")

    def _reply(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class HttpCamera(ThreadingHTTPServer):
    """Serves MJPEG at /live, at up to 50 frames a second, and `files` by path. All need the password."""

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme = "https" if certificate else "http"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.size, self.files, self.generation = (64, 48), {}, 0
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def url(self, path="/live", password="${CAMERA_PASSWORD}"):
        return f"{self.scheme}://me:{password}@127.0.0.1:{self.server_port}{path}"

    def fall_silent(self):
        """The open connections stay open, and get nothing more."""
        self.generation += 1

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def _running(*command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def rtsp_server(folder, port, password, settings=""):
    """mediamtx, which gives the user `me` whatever is published to it. Leaving kills it."""
    (file := folder / "mediamtx.yml").write_text(
        f"""
        rtspAddress: 127.0.0.1:{port}
        rtspTransports: [tcp]
        readTimeout: 60s
        rtmp: no
        hls: no
        webrtc: no
        srt: no
        paths: {{all_others: }}
        authInternalUsers:
          - {{user: any, permissions: [{{action: publish}}]}}
          - {{user: me, pass: "{password}", permissions: [{{action: read}}]}}
        """.replace("\n        ", "\n")
        + settings
    )
    with _running(program("mediamtx"), file, cwd=folder) as server:
        until(lambda: _listens(port))
        yield server


def rtsp_publisher(port, path, video):
    """ffmpeg, sending `video` to an `rtsp_server` in a loop, without decoding it. Leaving kills it."""
    play = [program("ffmpeg"), "-v", "fatal", "-re", "-stream_loop", "-1", "-i", video, "-c", "copy"]
    return _running(*play, "-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://127.0.0.1:{port}/{path}")


@contextmanager
def rtsp_camera(folder, port, video, password, settings=""):
    """mediamtx, playing `video` in a loop at rtsp://me:PASSWORD@127.0.0.1:PORT/main. Leaving kills it."""
    with rtsp_server(folder, port, password, settings) as server, rtsp_publisher(port, "main", video):
        yield server


def next_frame(results, timeout_s=20, where=lambda result: True):
    """The next result that has outputs, and meets the condition."""
    until = time.monotonic() + timeout_s
    for result in results:
        if not result.error and where(result):
            return result
        assert time.monotonic() < until, result.error
    raise AssertionError("the stream ended")
