"""Encodes pictures as a video, each at its own time."""

from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
from av.video.stream import VideoStream
from PIL import Image

from inferlane.files._outputs import created

# A low rate factor keeps captions sharp, and the fast presets leave the CPU to the model. Without B-frames,
# MP4 gets its length right at an uneven frame rate.
_H264 = ("libx264", {"crf": "20", "preset": "veryfast", "bf": "0"})
_VP9 = ("libvpx-vp9", {"crf": "28", "b": "0", "deadline": "realtime", "cpu-used": "8"})
# By suffix: FFmpeg's name for the container, and the encoder.
VIDEO_FORMATS = {
    ".mp4": ("mp4", _H264),
    ".m4v": ("mp4", _H264),
    ".mov": ("mov", _H264),
    ".mkv": ("matroska", _H264),
    ".ts": ("mpegts", _H264),
    ".webm": ("webm", _VP9),
}
# MPEG's clock, on which the frames of the usual rates fall exactly.
_TICK = Fraction(1, 90_000)
# Matroska counts in milliseconds, so closer frames would share a time.
_LEAST_TICKS = 90
_LONE_FRAME_TICKS = 3600
# FFmpeg's numbers for BT.709 and for the limited range.
_BT709 = _LIMITED = 1


class VideoFile:
    """The file gets its name on `close`. Methods raise OSError or `av.FFmpegError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._open = ExitStack()
        self._stream: VideoStream | None = None
        # A frame waits for the next, whose time gives its duration.
        self._held: av.VideoFrame | None = None
        self._ticks = -_LEAST_TICKS
        self._step = _LONE_FRAME_TICKS
        self._durations: dict[int | None, int] = {}

    def add(self, picture: Image.Image, time_s: float) -> None:
        """Every picture has the same size, which is even each way."""
        frame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        ticks = max(round(time_s / _TICK), self._ticks + _LEAST_TICKS)
        if self._held:
            self._step = ticks - self._ticks
            self._encode(self._held)
        frame.time_base, frame.pts = _TICK, ticks
        self._held, self._ticks = frame, ticks

    def close(self) -> None:
        with self._open:
            if self._held:
                self._encode(self._held)
                self._encode(None)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        if frame:
            self._stream = self._stream or self._start(frame)
            self._durations[frame.pts] = self._step
        assert self._stream
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, self._step)
            cast("av.container.OutputContainer", self._stream.container).mux(packet)

    def _start(self, frame: av.VideoFrame) -> VideoStream:
        format, (codec, options) = VIDEO_FORMATS[self._path.suffix.lower()]
        container = self._open.enter_context(
            av.open(self._open.enter_context(created(self._path)), "w", format)
        )
        rate = max((1 / (self._step * _TICK)).limit_denominator(1001), Fraction(1))
        stream = cast(VideoStream, container.add_stream(codec, rate, dict(options)))
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, "yuv420p"
        stream.time_base = stream.codec_context.time_base = _TICK
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT709, _LIMITED
        return stream
