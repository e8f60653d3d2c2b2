"""Image files, video files and raw YUV, as frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from inferlane.frame import Frame
from inferlane_schemas.images import (
    JPEG_START,
    PNG_START,
    Matrix,
    Range,
    RawFormat,
    frame_bytes,
    plane_shapes,
)
from inferlane_schemas.vision import vision_extra

if TYPE_CHECKING:
    from av import VideoFrame

# FFmpeg's numbers for the matrices that a Frame can name; 2 is "not stated".
_MATRICES: dict[int, Matrix] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2


def read_image(path: Path) -> Frame:
    """JPEG and PNG travel as they are, whatever the suffix says. Other formats are decoded here."""
    data = path.read_bytes()
    if not data:
        raise ValueError("the file is empty")
    if data.startswith((JPEG_START, PNG_START)):
        return Frame.encoded(data)
    with vision_extra("reading images other than JPEG and PNG"):
        from inferlane_schemas.photos import Photo
    pixels = Photo(data, any_format=True).pixels()
    return Frame.gray(pixels) if pixels.shape[2] == 1 else Frame.rgb(pixels)


def read_yuv(
    path: Path, size: tuple[int, int] | None, format: RawFormat, matrix: Matrix, range: Range
) -> Iterator[Frame]:
    if size is None or min(size) < 1:
        raise ValueError("raw video has no header; give its width and height as the size")
    length, real = frame_bytes(format, *size), path.stat().st_size
    if not real or real % length:
        raise ValueError(
            f"expected {length} bytes, or a multiple, for {size[0]}x{size[1]} {format} frames, got {real}; "
            "check the size and pixel format"
        )
    with path.open("rb") as file:
        while data := file.read(length):
            yield Frame.from_buffer(data, format, *size, matrix=matrix, range=range)


def read_video(path: Path) -> Iterator[Frame]:
    with vision_extra("reading video"):
        import av
    if not path.stat().st_size:
        raise ValueError("the video file is empty")
    try:
        # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can send it elsewhere.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise ValueError("the file has no video")
            frame = None
            for frame in container.decode(video=0):
                yield _as_frame(frame)
            if frame is None:
                raise ValueError("the video has no frames")
    except av.FFmpegError as error:
        raise ValueError(f"cannot decode the video: {error.strerror}") from None


def _as_frame(frame: "VideoFrame") -> Frame:
    """The decoder's own planes where a Frame can describe them, else upright RGB."""
    matrix = _MATRICES.get(frame.colorspace)
    turns = round(frame.rotation / 90) % 4
    if turns or not matrix or frame.format.name not in ("yuv420p", "yuvj420p"):
        return Frame.rgb(np.rot90(frame.to_ndarray(format="rgb24"), turns))
    shapes = plane_shapes("i420", frame.width, frame.height).values()
    y, u, v = (
        np.frombuffer(cast(bytes, plane), np.uint8).reshape(rows, plane.line_size)[:, :columns]
        for plane, (rows, columns, _) in zip(frame.planes, shapes, strict=True)
    )
    full = frame.color_range == _FULL_RANGE or frame.format.name == "yuvj420p"
    return Frame.i420(y, u, v, matrix=matrix, range="full" if full else "limited")
