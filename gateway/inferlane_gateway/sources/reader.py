"""Decodes a source's video, connection after connection. This module needs the vision extra."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

import av

from inferlane.files._video import decode_packet
from inferlane.files._video_frames import Orientations, as_frame
from inferlane_gateway import log
from inferlane_gateway.sources.connection import Connection, opened_source
from inferlane_gateway.sources.health import Health
from inferlane_gateway.sources.sender import Sender
from inferlane_gateway.sources.timing import FrameRate
from inferlane_transport.heap import return_freed_memory

# Falling behind lasts, and one warning in this time says enough.
_WARN_EVERY_S = 60.0


class Reader:
    def __init__(self, location: Path | str, fps: float | None, health: Health, sender: Sender) -> None:
        self._location = location
        self._rate = FrameRate(fps)
        self._health = health
        self._sender = sender
        self._warn_at = 0.0
        self._size: tuple[int, ...] = ()

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            # The last decoder's frames leave holes that the next one's may not fit, so the heap would creep.
            return_freed_memory()
            try:
                with opened_source(self._location) as container:
                    self._play(Connection(container, self._location), stopping)
            except (OSError, ValueError) as error:
                why = (isinstance(error, OSError) and error.strerror) or str(error)
                stopping.wait(self._health.on_failure(why, time.monotonic()))

    def _play(self, connection: Connection, stopping: threading.Event) -> None:
        """Returns at a recording's end, and raises ValueError at a camera's."""
        started, has_frames, orientations = time.monotonic(), False, Orientations()
        with connection:
            for frame, read_at in self._decoded(connection):
                if stopping.is_set():
                    return
                now, has_frames = time.monotonic(), True
                self._health.on_frame(now)
                pts = connection.clock.time_of(frame) if connection.is_timed else read_at - started
                orientation = orientations.of(frame)
                if self._rate.wants(now, connection.has_newer):
                    self._rate.on_sent(now)
                    self._note_size(frame.width, frame.height)
                    self._sender.send(as_frame(frame, orientation), pts, read_at)
        if not has_frames:
            raise ValueError("the video ended before a frame could be decoded")
        if not connection.is_recording:
            raise ValueError("the video ended")

    def _decoded(self, connection: Connection) -> Iterator[tuple[av.VideoFrame, float]]:
        """Each frame, with the time at which the packet that released it was read."""
        stream, read_at = connection.stream, None
        decoder = stream.codec_context
        # Each thread would add a frame of delay, and many sources share the machine.
        decoder.thread_count = 1
        # Where no frame depends on another, as in MJPEG, only those to be sent are decoded.
        can_leave_out, has_decoded = decoder.codec.intra_only, False
        for packet, _, read_at, skipped in connection.packets():
            self._health.on_progress(now := time.monotonic())
            if skipped:
                decoder.flush_buffers()
                self._warn_of_lag(skipped, now)
            if can_leave_out and has_decoded and not self._rate.wants(now, connection.has_newer):
                self._health.on_frame(now)
                continue
            frames = [(frame, read_at) for frame in decode_packet(stream, packet) if frame]
            has_decoded = bool(frames)
            yield from frames
        if read_at is not None:
            yield from ((frame, read_at) for frame in decode_packet(stream, None) if frame)

    def _note_size(self, *size: int) -> None:
        if self._size and size != self._size:
            log.info("its frames are now %dx%d, and were %dx%d", *size, *self._size)
        self._size = size

    def _warn_of_lag(self, skipped: int, now: float) -> None:
        if now >= self._warn_at:
            self._warn_at = now + _WARN_EVERY_S
            log.warning(
                "decoding fell behind, and skipped %d frame(s); if this repeats, use a smaller video", skipped
            )
