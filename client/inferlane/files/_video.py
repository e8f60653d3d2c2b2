"""Video files as the ffmpeg command reads them: the same stream, frames, orientation and times.

This module needs the vision extra.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
from av.codec.context import Flags
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from inferlane.files._containers import opened, opened_stdin, opened_url, packets_of
from inferlane.files._item import Item
from inferlane.files._paths import counted, log
from inferlane.files._video_frames import Orientations, as_frame
from inferlane.files._video_times import Clock, Holes
from inferlane_schemas.errors import printable

# When ffmpeg chooses a stream, the default flag counts for this many pixels.
_DEFAULT_STREAM_PIXELS = 5_000_000


def read_video(path: Path) -> Iterator[Item]:
    """An item for each frame, and one with an error for each stretch that cannot be decoded."""
    with opened(path, "video") as container:
        yield from _frames_and_damage(str(path), container)


def read_piped_video(name: str, url: str | None) -> Iterator[Item]:
    """As `read_video`, from a URL or else from standard input. The items carry `name`."""
    with opened_url(url) if url else opened_stdin() as container:
        yield from _frames_and_damage(name, container)


def chosen_stream(container: InputContainer) -> VideoStream:
    """The largest picture wins, with a bonus for the default stream. Cover art comes last."""

    def merit(stream: VideoStream) -> tuple[bool, bool, int]:
        codec = stream.codec_context
        bonus = _DEFAULT_STREAM_PIXELS if stream.disposition & Disposition.default else 0
        is_cover = bool(stream.disposition & Disposition.attached_pic)
        # The pixel format stays unknown for a stream that is declared but has no packets.
        return not is_cover, codec.format is not None, codec.width * codec.height + bonus

    if not container.streams.video:
        advice = "; give a sample rate or a chunk size to read its sound" if container.streams.audio else ""
        raise ValueError(f"the file has no video{advice}")
    if not (decodable := [stream for stream in container.streams.video if stream.codec_context]):
        raise ValueError("there is no decoder for the video's codec")
    return max(decodable, key=merit)


def _frames_and_damage(source: str, container: InputContainer) -> Iterator[Item]:
    stream = chosen_stream(container)
    clock = Clock(container, stream)
    holes, orientations = Holes(float(clock.period)), Orientations()
    count = concealed = lost = 0
    pts, where = 0.0, "at its start"
    for decoded in _decode(container, stream, clock):
        if decoded is None:
            lost += 1
            continue
        if lost:
            yield _damage(source, where, lost)
        holes.see(pts := clock.time_of(decoded), after_damage=bool(lost))
        yield Item(f"{source}#{count}", as_frame(decoded, orientations.of(decoded)), pts=pts)
        where = f"after frame {count}, at {pts:.3f} s"
        count, concealed, lost = count + 1, concealed + decoded.is_corrupt, 0
    if lost:
        yield _damage(source, where, lost)
    elif not count:
        raise ValueError("the video has no frames")
    elif end := _declared_end_s(container, stream):
        holes.see(end - float(clock.period))
    name = printable(source)
    if concealed:
        log.warning("%s: the decoder filled in damage in %d of %d frames", name, concealed, count)
    if holes.count:
        log.warning(
            "%s: no frames for %.3f s in all, first after %.3f s; it is damaged, or its frame rate varies",
            name,
            holes.total_s,
            holes.first_s,
        )


def _damage(source: str, where: str, packets: int) -> Item:
    reason = f"the video is damaged {where}: {counted(packets, 'packet')} could not be decoded"
    return Item(source, error=reason)


def _declared_end_s(container: InputContainer, stream: VideoStream) -> float | None:
    """Where a Matroska file says that the stream ends. One that is cut short gives no other sign."""
    if found := re.fullmatch(r"([0-9]+):([0-9]+):([0-9]+\.[0-9]+)", stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = map(float, found.groups())
        return 3600 * hours + 60 * minutes + seconds - (container.start_time or 0) / av.time_base
    return None


def _decode(container: InputContainer, stream: VideoStream, clock: Clock) -> Iterator[av.VideoFrame | None]:
    """Every frame that can be decoded, and None for each packet that cannot."""
    if stream.codec_context.name == "hevc":
        # Unlike the others, this decoder would silently leave out the frames that refer to a lost one.
        stream.codec_context.flags |= Flags.output_corrupt
    try:
        for packet in packets_of(container, stream):
            clock.splice(packet)
            yield from decode_packet(stream, packet)
    except av.FFmpegError as error:
        # The rest of the file cannot be read, but the decoder still holds the last frames before it.
        yield from decode_packet(stream, None)
        if isinstance(error, av.error.ExitError | ConnectionError):
            raise
        yield None
    else:
        yield from decode_packet(stream, None)


def decode_packet(
    stream: VideoStream, packet: "av.Packet[VideoStream] | None"
) -> Sequence[av.VideoFrame | None]:
    """Its frames, or one None if it is damaged. With no packet, the frames that the decoder still holds."""
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        return [None]
