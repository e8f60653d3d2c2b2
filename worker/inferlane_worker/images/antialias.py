"""Resizes as a model's makers do: ffmpeg's converter turns video into RGB, and Pillow resizes that.

Converting smaller planes would be faster, and within two levels of this. But on video frames, so small a
difference changed the top class of ResNet-50 nine times in a hundred.
"""

from collections.abc import Sequence

import av
import numpy as np
from PIL import Image

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import Interpolation
from inferlane_schemas.wire.images import Box, ImageSpec
from inferlane_worker.images.rules import Area, Size

_FILTERS = {
    "linear": Image.Resampling.BILINEAR,
    "area": Image.Resampling.BOX,
    "cubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "nearest": Image.Resampling.NEAREST,
}
_MATRICES = {"bt601": "ITU601", "bt709": "ITU709"}
_RANGES = {"limited": "MPEG", "full": "JPEG"}
# ffmpeg's vector code converts this many pixels of a row at once, and rounds any remainder differently.
_BLOCK = 16


def antialiased(
    planes: Sequence[Array], image: ImageSpec, box: Box, area: Area, size: Size, how: Interpolation
) -> Array:
    """`area` of the planes at `size`, with packed channels. The filter reads around it, but within `box`."""
    if len(planes) == 1:
        part = planes[0][box.y : box.y + box.height, box.x : box.x + box.width]
    else:
        part = _as_rgb(planes, image, box)
    picture = Image.fromarray(np.ascontiguousarray(part[..., 0] if part.shape[2] == 1 else part))
    left, top, right, bottom = area
    within = (left - box.x, top - box.y, right - box.x, bottom - box.y)
    return np.asarray(picture.resize(size, _FILTERS[how], within))


def _as_rgb(planes: Sequence[Array], image: ImageSpec, box: Box) -> Array:
    """Converts whole blocks around `box`, so that a pixel's colour does not depend on the crop."""
    left, top = box.x % 2, box.y % 2
    width, height = -(-(left + box.width) // _BLOCK) * _BLOCK, -(-(top + box.height) // 2) * 2
    frame = av.VideoFrame(width, height, "yuv420p")
    sources = [plane[..., channel] for plane in planes for channel in range(plane.shape[2])]
    for source, plane, step in zip(sources, frame.planes, (1, 2, 2), strict=True):
        part = source[(box.y - top) // step :, (box.x - left) // step :][: plane.height, : plane.width]
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
        rows[: part.shape[0], : part.shape[1]] = part
    matrix, levels = _MATRICES[image.matrix], _RANGES[image.range]
    rgb = frame.reformat(format="rgb24", src_colorspace=matrix, src_color_range=levels, threads=1)
    return rgb.to_ndarray()[top : top + box.height, left : left + box.width]
