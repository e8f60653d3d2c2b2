"""A decoded video frame as a Frame, the way up that its display matrix says. Needs the vision extra."""

import math
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np

from inferlane_schemas.arrays.frame import Frame, Pixels
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.images import ImageSpec, Matrix, Range

# FFmpeg's numbers for the matrices that a Frame can name; 2 is "not stated".
_MATRICES: dict[int, Matrix] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2


class Orientation(NamedTuple):
    """Any display matrix that keeps right angles: first turn the picture upside down, then rotate it."""

    flipped: bool
    degrees_clockwise: int


_UPRIGHT = Orientation(False, 0)


class Orientations:
    """A matrix in the video's own stream may come only with key frames, and then holds until the next."""

    def __init__(self) -> None:
        self._last = _UPRIGHT

    def of(self, frame: av.VideoFrame) -> Orientation:
        """Must be shown every frame of one video, in order."""
        if (side_data := frame.side_data) and (data := side_data.get("DISPLAYMATRIX")) is not None:
            self._last = _orientation(cast(bytes, data))
        elif frame.key_frame:
            self._last = _UPRIGHT
        return self._last


def as_frame(frame: av.VideoFrame, orientation: Orientation = _UPRIGHT) -> Frame:
    """The decoder's own planes where a Frame can describe them, else RGB."""
    matrix = _MATRICES.get(frame.colorspace)
    width, height, format = frame.width, frame.height, frame.format.name
    # At an odd size, a flip would move the chroma samples off their pixels.
    planes_can_turn = width % 2 == height % 2 == orientation.degrees_clockwise % 90 == 0
    is_i420 = format in ("yuv420p", "yuvj420p") and (stored := frame.planes)[0].line_size > 0
    if not (matrix and is_i420 and (planes_can_turn or orientation == _UPRIGHT)):
        return Frame.rgb(_upright(frame.to_ndarray(format="rgb24"), orientation))
    levels: Range = "full" if frame.color_range == _FULL_RANGE or format == "yuvj420p" else "limited"
    planes = [
        np.ndarray(
            (1, plane.height, plane.width, 1), np.uint8, cast(bytes, plane), 0, (0, plane.line_size, 1, 1)
        )
        for plane in stored
    ]
    if orientation == _UPRIGHT:
        # A decoder's planes need none of the checks that a caller's get.
        return Frame(Pixels(ImageSpec("i420", width, height, matrix, levels), tuple(planes)))
    y, u, v = (_upright(plane[0], orientation) for plane in planes)
    return Frame.i420(y, u, v, matrix=matrix, range=levels)


def _orientation(data: bytes) -> Orientation:
    # A stored point (x, y) is shown at (a x + c y, b x + d y), with y pointing down.
    (a, b), (c, d) = np.frombuffer(data, np.int32).reshape(3, 3)[:2, :2].tolist()
    across, down = math.hypot(a, c), math.hypot(b, d)
    if not across or not down:
        return _UPRIGHT
    return Orientation(a * d < b * c, round(math.degrees(math.atan2(b / down, a / across))) % 360)


def _upright(pixels: Array, orientation: Orientation) -> Array:
    if orientation == _UPRIGHT:
        return pixels
    if orientation.flipped:
        pixels = pixels[::-1]
    turns, rest = divmod(orientation.degrees_clockwise, 90)
    return _tilted(pixels, orientation.degrees_clockwise) if rest else np.rot90(pixels, -turns)


def _tilted(rgb: Array, degrees: int) -> Array:
    """Rotate as ffmpeg does at other than right angles: at the same size, with black in the corners."""
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("rotate", f"{degrees}*PI/180"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull().to_ndarray(format="rgb24")
