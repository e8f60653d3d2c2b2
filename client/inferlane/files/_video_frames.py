"""A decoded video frame as a Frame, the way up that its display matrix says. Needs the vision extra."""

import math
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np

from inferlane_schemas.arrays.frame import Frame
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.images import Matrix, plane_shapes

# FFmpeg's numbers for the matrices that a Frame can name; 2 is "not stated".
_MATRICES: dict[int, Matrix] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2


class _Orientation(NamedTuple):
    """Any display matrix that keeps right angles: first turn the picture upside down, then rotate it."""

    flipped: bool
    degrees_clockwise: int


def as_frame(frame: av.VideoFrame) -> Frame:
    """The decoder's own planes where a Frame can describe them, else RGB."""
    matrix, orientation = _MATRICES.get(frame.colorspace), _orientation(frame)
    # At an odd size, a flip would move the chroma samples off their pixels.
    planes_can_turn = frame.width % 2 == frame.height % 2 == orientation.degrees_clockwise % 90 == 0
    if not (
        matrix and frame.format.name in ("yuv420p", "yuvj420p") and (planes_can_turn or not any(orientation))
    ):
        return Frame.rgb(_upright(frame.to_ndarray(format="rgb24"), orientation))
    shapes = plane_shapes("i420", frame.width, frame.height).values()
    y, u, v = (
        _upright(np.frombuffer(cast(bytes, plane), np.uint8).reshape(rows, -1)[:, :columns], orientation)
        for plane, (rows, columns, _) in zip(frame.planes, shapes, strict=True)
    )
    full = frame.color_range == _FULL_RANGE or frame.format.name == "yuvj420p"
    return Frame.i420(y, u, v, matrix=matrix, range="full" if full else "limited")


def _orientation(frame: av.VideoFrame) -> _Orientation:
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return _Orientation(False, 0)
    # A stored point (x, y) is shown at (a x + c y, b x + d y), with y pointing down.
    (a, b), (c, d) = np.frombuffer(data, np.int32).reshape(3, 3)[:2, :2].tolist()
    across, down = math.hypot(a, c), math.hypot(b, d)
    if not across or not down:
        return _Orientation(False, 0)
    return _Orientation(a * d < b * c, round(math.degrees(math.atan2(b / down, a / across))) % 360)


def _upright(pixels: Array, orientation: _Orientation) -> Array:
    if not any(orientation):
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
