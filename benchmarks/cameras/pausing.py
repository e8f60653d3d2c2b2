"""Cameras that can pause and go on with the next frame, so that two readers can take brief turns."""

import time
from contextlib import ExitStack, contextmanager
from fractions import Fraction

import av

from benchmarks.cameras.plain import FPS
from benchmarks.cameras.rig import url_of


class PausingCameras:
    def __init__(self, urls, streams, packets):
        self.urls, self._streams, self._packets = urls, streams, packets
        self._rounds = 0

    def play(self, seconds):
        """Returns how many frames it sent. They are spread over a period, and key frames over a second."""
        started, count, rounds = time.monotonic(), len(self._streams), round(seconds * FPS)
        for step in range(rounds * count):
            time.sleep(max(0.0, started + step / count / FPS - time.monotonic()))
            camera, number = step % count, self._rounds + step // count
            data, is_key = self._packets[(number + camera) % len(self._packets)]
            packet = av.Packet(data)
            packet.stream, packet.is_keyframe = self._streams[camera], is_key
            packet.time_base, packet.pts, packet.dts = Fraction(1, FPS), number, number
            self._streams[camera].container.mux(packet)
        self._rounds += rounds
        return rounds * count


@contextmanager
def pausing_cameras(video, port, prefix, count):
    urls = {f"{prefix}{index}": url_of(port, f"{prefix}{index}") for index in range(count)}
    with av.open(str(video)) as recording, ExitStack() as stack:
        packets = [(bytes(each), each.is_keyframe) for each in recording.demux(video=0) if each.size]
        streams = []
        for name in urls:
            address = f"rtsp://127.0.0.1:{port}/{name}"
            output = stack.enter_context(av.open(address, "w", "rtsp", {"rtsp_transport": "tcp"}))
            streams.append(output.add_stream_from_template(recording.streams.video[0]))
            output.start_encoding()
        yield PausingCameras(urls, streams, packets)
