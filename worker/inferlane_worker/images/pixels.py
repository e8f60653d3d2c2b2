"""The work on pixels. Planes shrink first, so that colour and scaling touch only what the model will see."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from inferlane_schemas.images import Box, ImageSpec, Matrix, Range, Transform
from inferlane_schemas.tensors import Array
from inferlane_worker.images.target import Target

# The worker's threads belong to the model.
cv2.setNumThreads(1)

_INTERPOLATIONS = {
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "cubic": cv2.INTER_CUBIC,
    "nearest": cv2.INTER_NEAREST_EXACT,
}
# The shares of red and blue in luma.
_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# Looking up only moves values, so any dtype can pass as one of its size that OpenCV knows.
_STAND_INS = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.float64}
# OpenCV's warps address pixels with 16 bits.
_LARGEST_WARP = 32_000


def prepare(
    planes: Sequence[Array], image: ImageSpec, transform: Transform, target: Target, out: Array
) -> None:
    """Fill `out`, one row of the input, from the [H,W,C] planes of the pixels that were sent."""
    source, canvas, sent = transform.source, transform.target, image.sent
    box = Box(source.x - sent.x, source.y - sent.y, source.width, source.height)
    size, how = (canvas.width, canvas.height), _INTERPOLATIONS[target.config.interpolation]
    luma = planes[0][box.y : box.y + box.height, box.x : box.x + box.width]
    if len(planes) == 1:
        order = "gray" if luma.shape[2] == 1 else "bgr" if image.format == "bgr" else "rgb"
        picture = _resized(luma, size, how)
        if (order == "gray") != (target.color == "gray"):
            picture, order = _recoloured(picture, order), target.color
        reverse = order != target.color
    else:
        picture, reverse = _from_yuv(luma, planes[1:], box, size, how, image, target.color), False

    height, width = out.shape[1:] if target.channels_first else out.shape[:2]
    if size != (width, height):
        bars = (canvas.y, height - canvas.y - canvas.height, canvas.x, width - canvas.x - canvas.width)
        picture = cv2.copyMakeBorder(picture, *bars, cv2.BORDER_CONSTANT, value=[target.config.fill] * 3)
    _store(picture, reverse, target, out)


def _resized(plane: Array, size: tuple[int, int], how: int) -> Array:
    return plane if plane.shape[1::-1] == size else cv2.resize(plane, size, interpolation=how)


def _recoloured(picture: Array, order: str) -> Array:
    codes = {"gray": cv2.COLOR_GRAY2RGB, "rgb": cv2.COLOR_RGB2GRAY, "bgr": cv2.COLOR_BGR2GRAY}
    return cv2.cvtColor(picture, codes[order])


def _from_yuv(
    luma: Array,
    chroma: Sequence[Array],
    box: Box,
    size: tuple[int, int],
    how: int,
    image: ImageSpec,
    color: str,
) -> Array:
    matrix = _yuv_matrix(image.matrix, image.range, color)
    if color == "gray":
        return cv2.transform(_resized(luma, size, how), matrix)
    # An image that grows is converted before it does: that is the side with fewer pixels.
    converted = size if size[0] * size[1] < box.width * box.height else (box.width, box.height)
    planes = [_resized(luma, converted, how), *(_chroma(plane, box, converted, how) for plane in chroma)]
    yuv = np.empty((converted[1], converted[0], 3), np.uint8)
    cv2.mixChannels(planes, [yuv], (0, 0, 1, 1, 2, 2))
    return _resized(cv2.transform(yuv, matrix), size, how)


def _chroma(plane: Array, box: Box, size: tuple[int, int], how: int) -> Array:
    """The chroma under `box` at `size`. An odd edge of the box cuts a sample in half."""
    left, top = box.x % 2, box.y % 2
    part = plane[box.y // 2 : (box.y + box.height + 1) // 2, box.x // 2 : (box.x + box.width + 1) // 2]
    rows, columns = part.shape[:2]
    if size != (box.width, box.height):
        if (2 * columns, 2 * rows) == (box.width, box.height):
            return _resized(part, size, how)
        if how == cv2.INTER_LINEAR and max(rows, columns, *size) < _LARGEST_WARP:
            across, down = box.width / size[0] / 2, box.height / size[1] / 2
            to_part = np.array([[across, 0, (across + left - 1) / 2], [0, down, (down + top - 1) / 2]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(part, to_part, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    doubled = cv2.resize(part, (2 * columns, 2 * rows), interpolation=cv2.INTER_NEAREST)
    return _resized(doubled[top : top + box.height, left : left + box.width], size, how)


@cache
def _yuv_matrix(matrix: Matrix, range: Range, color: str) -> Array:
    """Takes (Y, U, V, 1) to the channels of `color`; for grey, takes (Y, 1)."""
    black, luma_gain, chroma_gain = (16, 255 / 219, 255 / 224) if range == "limited" else (0, 1, 1)
    if color == "gray":
        return np.array([[luma_gain, -black * luma_gain]], np.float32)
    red, blue = _WEIGHTS[matrix]
    green = 1 - red - blue
    to_red, to_blue = 2 * (1 - red), 2 * (1 - blue)
    linear = np.array([[1, 0, to_red], [1, -to_blue * blue / green, -to_red * red / green], [1, to_blue, 0]])
    linear *= (luma_gain, chroma_gain, chroma_gain)
    affine = np.column_stack([linear, -linear @ (black, 128, 128)])
    return np.ascontiguousarray(affine if color == "rgb" else affine[::-1], np.float32)


def _store(picture: Array, reverse: bool, target: Target, out: Array) -> None:
    stand_in = _STAND_INS[out.itemsize]
    tables, out = target.values.view(stand_in), out.view(stand_in)
    if target.channels_first:
        channels = cv2.split(picture)
        for channel, table, plane in zip(channels[::-1] if reverse else channels, tables, out, strict=True):
            cv2.LUT(channel, table, plane)
    else:
        picture = cv2.cvtColor(picture, cv2.COLOR_BGR2RGB) if reverse else picture
        cv2.LUT(picture, np.ascontiguousarray(tables.T[None]), out)
