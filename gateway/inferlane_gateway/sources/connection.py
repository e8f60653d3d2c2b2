"""One connection to a camera, or one pass through a recording. This module needs the vision extra."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import av
from av.container import InputContainer

from inferlane.files._containers import SILENT_S, opened, opened_device, opened_url, packets_of
from inferlane.files._video import chosen_stream
from inferlane.files._video_times import Clock
from inferlane_gateway.sources.backlog import Backlog, Waiting
from inferlane_gateway.sources.location import is_device
from inferlane_gateway.sources.timing import Playback

# FFmpeg makes up the times of these formats, at 25 frames a second.
_UNTIMED = ("mpjpeg", "mjpeg", "jpeg_pipe")


def opened_source(location: Path | str) -> AbstractContextManager[InputContainer]:
    if isinstance(location, str):
        return opened_url(location)
    return opened_device(location) if is_device(location) else opened(location, "video")


class Connection:
    """Reads packets on a thread of its own while the block runs."""

    def __init__(self, container: InputContainer, location: Path | str) -> None:
        """Raises ValueError if there is no video."""
        self.stream = chosen_stream(container)
        self.clock = Clock(container, self.stream)
        is_file = isinstance(location, Path) and not is_device(location)
        # A recording has an end, and then plays again.
        self.is_recording = is_file or bool(container.duration)
        self.is_timed = is_file or container.format.name not in _UNTIMED
        # HLS brings seconds of video at once, even from a camera.
        self._playback = Playback() if self.is_recording or container.format.name == "hls" else None
        self._container = container
        self._backlog: Backlog[av.Packet[Any]] = Backlog()
        self._lock = threading.Lock()
        # True when packets have come, and False after the last. A Condition would cost several times as much.
        self._news: SimpleQueue[bool] = SimpleQueue()
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._read, name="packets", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        # The container must outlive the thread that reads it.
        self._closing.set()
        self._thread.join()

    @property
    def has_newer(self) -> bool:
        return bool(self._backlog)

    def packets(self) -> Iterator["Waiting[av.Packet[Any]]"]:
        """Yield packets until the end. Raises what the reading raised."""
        goes_on = True
        while goes_on:
            goes_on = self._news.get()
            while self._backlog:
                with self._lock:
                    waiting = self._backlog.take() if self._backlog else None
                if waiting:
                    yield waiting
        try:
            if self._error:
                raise self._error
        finally:
            # Its traceback leads back here, and that cycle would keep the decoder's megabytes for long.
            self._error = None

    def _read(self) -> None:
        packets = self._video_packets()
        try:
            for packet in self._paced(packets, self._playback) if self._playback else packets:
                with self._lock:
                    self._backlog.add(packet, packet.size, packet.is_keyframe, time.monotonic())
                if self._news.empty():
                    self._news.put(True)
        except Exception as error:
            self._error = error
        self._news.put(False)

    def _video_packets(self) -> Iterator["av.Packet[Any]"]:
        """The container's own time limit starts again with each packet, be it sound or half a frame."""
        asked_at = time.monotonic()
        for packet in packets_of(self._container, *self._container.streams):
            if self._closing.is_set():
                return
            if time.monotonic() - asked_at >= SILENT_S:
                raise ValueError(f"no video came for {SILENT_S:g} s")
            if packet.stream is self.stream:
                self.clock.splice(packet)
                yield packet
                asked_at = time.monotonic()

    def _paced(self, packets: Iterator["av.Packet[Any]"], playback: Playback) -> Iterator["av.Packet[Any]"]:
        position_s, period_s = 0.0, float(self.clock.period)
        for packet in packets:
            if packet.dts is not None and packet.time_base:
                position_s = float(packet.dts * packet.time_base)
            self._closing.wait(playback.wait_s(position_s, time.monotonic()))
            yield packet
            position_s += period_s
        # The last frame lasts a period too, before the recording starts again.
        self._closing.wait(playback.wait_s(position_s, time.monotonic()))
