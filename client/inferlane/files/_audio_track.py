"""A file's sound track as an unbroken run of mono float32 samples at one rate. Needs the vision extra."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition

from inferlane.files._containers import packets_of
from inferlane_schemas.arrays.tensors import Array

# Timestamps wander by up to a packet's length. FFmpeg's resampler fills holes from this size on, too.
_HOLE_S = 0.1
# In MPEG and Ogg streams, ffmpeg takes a longer step for a clock that was set anew.
_CLOCK_RESET_S = 10
# A stated length may count the encoder's delay and padding, which are not decoded.
_SLACK_S = 0.25
# The formats whose header states the length. For others, FFmpeg estimates it, and can be far off.
_STATING = {"aiff", "au", "caf", "flac", "matroska", "mov", "w64", "wav", "wv"}
# The formats without timestamps. Those that FFmpeg makes up can be wrong after a change of sample rate.
_UNTIMED = {"aac", "ac3", "eac3", "mp3"}


class Damage(NamedTuple):
    time_s: float
    packets: int


class Track:
    """Attributes other than `rate` and `stated_s` follow the progress of `pieces`.

    Attributes:
        rate: The samples a second of `pieces`.
        stated_s: The length that the file's header states, or 0.
        start_s: When the sound starts, on the clock of the file's video frames.
        time_s: How much of the sound has been read.
    """

    def __init__(self, container: InputContainer, rate: int | None) -> None:
        if not container.streams.audio:
            raise ValueError("the file has no sound")
        if (best := container.streams.best("audio")) is None or not best.codec_context:
            raise ValueError("cannot decode the audio: its codec, sample rate or channels are unknown")
        self._container, self._stream = container, cast(AudioStream, best)
        self._has_video = any(
            not video.disposition & Disposition.attached_pic for video in container.streams.video
        )
        self.rate = rate or self._stream.codec_context.sample_rate
        self.stated_s = self._stated_s()
        self.start_s = self.time_s = 0.0
        # The timestamp that corresponds to a `time_s` of 0.
        self._origin_s: float | None = None
        self._last_packet_is_short = False

    @property
    def cut_short(self) -> bool:
        return self._last_packet_is_short or self.time_s < self.stated_s - _SLACK_S

    def pieces(self) -> Iterator[Array | Damage]:
        """The samples in order. Silence fills holes in the timestamps, so later samples keep their time."""
        mixer, lost, samples = _Mixer(self.rate), 0, 0
        for frame in self._frames():
            if frame is None:
                lost += 1
                continue
            if lost:
                yield Damage(self.start_s + self.time_s, lost)
            if missing := round(self._hole_before(frame, after_damage=bool(lost)) * self.rate):
                yield from mixer.flush()
                for done in range(0, missing, self.rate):
                    yield np.zeros(min(self.rate, missing - done), np.float32)
            self.time_s += missing / self.rate + frame.samples / frame.sample_rate
            lost = 0
            for piece in mixer.mix(frame):
                samples += len(piece)
                yield piece
        for piece in mixer.flush():
            samples += len(piece)
            yield piece
        if self.time_s and not samples:
            raise ValueError(f"the audio lasts {1000 * self.time_s:.2g} ms, which is too short to resample")
        if not samples:
            raise ValueError("the audio cannot be decoded" if lost else "the audio has no samples")
        if lost:
            yield Damage(self.start_s + self.time_s, lost)

    def _stated_s(self) -> float:
        container, stream = self._container, self._stream
        name = container.format.name.partition(",")[0]
        # An MP3 file states its length in the same header as its encoder's delay.
        if name not in _STATING and not (name == "mp3" and stream.start_time):
            return 0.0
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0

    def _frames(self) -> Iterator[av.AudioFrame | None]:
        """Every frame that can be decoded, and None for each packet that cannot."""
        try:
            for packet in packets_of(self._container, self._stream):
                self._last_packet_is_short = packet.is_corrupt
                yield from self._decode(packet)
        except av.FFmpegError:
            yield from self._decode(None)
            yield None
        else:
            yield from self._decode(None)

    def _decode(self, packet: "av.Packet[AudioStream] | None") -> list[av.AudioFrame | None]:
        try:
            return list(self._stream.codec_context.decode(packet))
        except av.FFmpegError:
            return [None]

    def _hole_before(self, frame: av.AudioFrame, after_damage: bool) -> float:
        """The seconds of sound that are missing before this frame."""
        container, unit = self._container, self._stream.time_base
        if frame.pts is None or not unit:
            return 0.0
        stamp = float(frame.pts * unit) - (container.start_time or 0) / av.time_base
        if self._origin_s is None:
            self._origin_s = stamp - self.time_s
            self.start_s = max(0.0, self._origin_s) if self._has_video else 0.0
        hole = stamp - self._origin_s - self.time_s
        if container.format.name in _UNTIMED and not after_damage:
            longest = 0.0
        elif container.format.flags & cast(int, Flags.ts_discont.value):
            longest = float(_CLOCK_RESET_S)
        else:
            longest = max(_CLOCK_RESET_S, (container.duration or 0) / av.time_base - self.time_s)
        if not -_HOLE_S <= hole <= longest:
            # Recordings were joined, or the timestamp is wrong. Either way the sound just goes on.
            self._origin_s += hole
            return 0.0
        return hole if hole > (0 if after_damage else _HOLE_S) else 0.0


class _Mixer:
    """Resamples frames, and averages their channels.

    FFmpeg's own downmix is no average: for float output it gives 0.707 times the sum of two channels, and it
    leaves out the LFE channel.
    """

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._resampler: av.AudioResampler | None = None
        self._source: tuple[str, str, int] | None = None

    def mix(self, frame: av.AudioFrame) -> Iterator[Array]:
        # The format may change within a file, as in a broadcast or where recordings were joined.
        if (source := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._source:
            yield from self.flush()
        if self._resampler is None:
            self._resampler, self._source = av.AudioResampler("flt", rate=self._rate, threads=1), source
        yield from map(_averaged, self._resampler.resample(frame))

    def flush(self) -> Iterator[Array]:
        """The last samples, which the resampler's filter holds back."""
        resampler, self._resampler = self._resampler, None
        yield from map(_averaged, resampler.resample(None) if resampler else ())


def _averaged(frame: av.AudioFrame) -> Array:
    mono: Array = frame.to_ndarray().reshape(-1, frame.layout.nb_channels).mean(axis=1, dtype=np.float32)
    return mono
