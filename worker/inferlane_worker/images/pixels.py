"""The work on pixels. Planes shrink first, so that colour and scaling touch only what the model will see."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.images import Box, ImageSpec, Transform
from inferlane_worker.images.antialias import antialiased
from inferlane_worker.images.geometry import exact_source
from inferlane_worker.images.rules import Size
from inferlane_worker.images.target import Target

# The worker's threads belong to the model.
cv2.setNumThreads(1)

_INTERPOLATIONS = {
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "cubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
    "nearest": cv2.INTER_NEAREST_EXACT,
}
# The shares of red and blue in luma.
_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# The level of black, and the gains that stretch luma and chroma to 0-255.
_RANGES = {"limited": (16, 255 / 219, 255 / 224), "full": (0, 1.0, 1.0)}
# A lookup table only copies values, so any dtype can pass as one of its size that OpenCV knows.
_STAND_INS = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}
# OpenCV's warps address pixels with 16 bits.
_LARGEST_WARP = 32_000


def prepare(
    planes: Sequence[Array], image: ImageSpec, row: Box, transform: Transform, target: Target, out: Array
) -> None:
    """Fill `out`, one row of the input, from the [H,W,C] planes of the pixels that were sent.

    `row` is the crop or the whole frame, of which the transform may show only the middle.
    """
    canvas, box = transform.target, transform.source
    if sent := image.window:
        row, box = (Box(b.x - sent.x, b.y - sent.y, b.width, b.height) for b in (row, box))
    size, how = (canvas.width, canvas.height), _INTERPOLATIONS[target.interpolation]
    blue_first, gray = image.format == "bgr", target.color == "gray"
    first = planes[0][box.y : box.y + box.height, box.x : box.x + box.width]
    if target.antialias:
        picture = antialiased(planes, image, row, exact_source(target, row, box), size, target.interpolation)
        channels = _from_packed(picture, blue_first, gray)
    elif len(planes) == 1:
        channels = _from_packed(_resized(first, size, how), blue_first, gray)
    else:
        channels = _from_yuv(first, () if gray else planes[1:], box, size, how, image)

    height, width = out.shape[1:] if target.channels_first else out.shape[:2]
    if size != (width, height) and target.channels_first and canvas.width == width:
        # Bars above and below are whole stretches of each plane, which are quickest to fill in place.
        fill, end = target.values[:, target.fill, None, None], canvas.y + canvas.height
        out[:, : canvas.y] = out[:, end:] = fill
        out = out[:, canvas.y : end]
    elif size != (width, height):
        bars = (canvas.y, height - canvas.y - canvas.height, canvas.x, width - canvas.x - canvas.width)
        channels = [cv2.copyMakeBorder(c, *bars, cv2.BORDER_CONSTANT, value=[target.fill]) for c in channels]
    _store(channels[::-1] if target.color == "bgr" else channels, target, out)


def _from_packed(picture: Array, blue_first: bool, gray: bool) -> Sequence[Array]:
    """Red, green and blue, or grey alone."""
    if picture.ndim == 2 or picture.shape[2] == 1:
        return [picture] * (1 if gray else 3)
    if gray:
        return [cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY if blue_first else cv2.COLOR_RGB2GRAY)]
    return cv2.split(picture)[:: -1 if blue_first else 1]


def _from_yuv(
    luma: Array, chroma: Sequence[Array], box: Box, size: Size, how: int, image: ImageSpec
) -> Sequence[Array]:
    """Red, green and blue, or without chroma, grey alone."""
    black, gain, chroma_gain = _RANGES[image.range]
    # An image that grows is converted before it does: that is the side with fewer pixels.
    small = size if size[0] * size[1] < box.width * box.height else (box.width, box.height)
    y = _resized(luma, small, how)

    if not chroma:
        return [_resized(cv2.addWeighted(y, gain, y, 0, -gain * black), size, how)]
    parts = [_chroma(plane, box, small, how) for plane in chroma]
    u, v = parts if len(parts) == 2 else cv2.split(parts[0])
    red, blue = _WEIGHTS[image.matrix]
    v_to_red, u_to_blue = 2 * (1 - red), 2 * (1 - blue)
    from_u, from_v = u_to_blue * blue / (1 - red - blue), v_to_red * red / (1 - red - blue)
    both = from_u + from_v
    mixed = cv2.addWeighted(u, from_u / both, v, from_v / both, 0)
    channels = []
    for plane, share in (v, v_to_red), (mixed, -both), (u, u_to_blue):
        weight = share * chroma_gain
        # A plane that is our own copy is not read again. Overwriting it keeps the work in the cache.
        into = plane if plane.base is None else None
        channel = cv2.addWeighted(y, gain, plane, weight, -gain * black - weight * 128, into)
        channels.append(channel if small == size else _resized(channel, size, how))
    return channels


def _chroma(plane: Array, box: Box, size: Size, how: int) -> Array:
    """The chroma under `box`, at `size`. An odd edge of the box cuts a sample in half."""
    left, top = box.x % 2, box.y % 2
    part = plane[box.y // 2 : (box.y + box.height + 1) // 2, box.x // 2 : (box.x + box.width + 1) // 2]
    rows, columns, channels = part.shape
    # A chroma sample stands for 2x2 pixels, which is all that linear interpolation reads of each 4x4 or more.
    nearest = how == cv2.INTER_LINEAR and box.width >= 4 * size[0] and box.height >= 4 * size[1]
    if (2 * columns, 2 * rows) == (box.width, box.height) != size:
        return _resized(part, size, cv2.INTER_NEAREST_EXACT if nearest else how)
    if nearest and max(rows, columns) <= _LARGEST_WARP:
        # Warps are slow on two channels, so U and V move as one wider value.
        area = (left / 2, top / 2, box.width / 2, box.height / 2)
        wide = _sampled(part.view(_STAND_INS[channels]), area, size, cv2.INTER_NEAREST)
        return wide.view(np.uint8).reshape(size[1], size[0], channels)
    doubled = _resized(part, (2 * columns, 2 * rows), cv2.INTER_NEAREST)
    return _resized(doubled[top : top + box.height, left : left + box.width], size, how)


def _resized(plane: Array, size: Size, how: int) -> Array:
    rows, columns = plane.shape[:2]
    if (columns, rows) == size:
        return plane
    # On one channel a warp does the work of a resize in half the time.
    one_channel = plane.size == rows * columns
    if one_channel and how == cv2.INTER_LINEAR and max(rows, columns, *size) <= _LARGEST_WARP:
        return _sampled(plane, (0, 0, columns, rows), size, how)
    return cv2.resize(plane, size, interpolation=how)


def _sampled(plane: Array, area: tuple[float, float, float, float], size: Size, how: int) -> Array:
    """Resize an area (x, y, width, height) whose edges need not lie between pixels."""
    flags = how | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, _to_plane(area, size), size, None, flags, cv2.BORDER_REPLICATE)


@lru_cache(maxsize=64)
def _to_plane(area: tuple[float, float, float, float], size: Size) -> Array:
    across, down = area[2] / size[0], area[3] / size[1]
    return np.array([[across, 0, area[0] + (across - 1) / 2], [0, down, area[1] + (down - 1) / 2]])


def _store(channels: Sequence[Array], target: Target, out: Array) -> None:
    stand_in = _STAND_INS[out.itemsize]
    if not target.channels_first:
        table = np.ascontiguousarray(target.values.T[None])
        cv2.LUT(cv2.merge(channels), table.view(stand_in), out.view(stand_in))
        return
    for channel, table, plane in zip(channels, target.values, out, strict=True):
        if target.dtype == "float32":
            # The table is a straight line, and computing that is three times as fast as looking it up.
            start, end = table.item(0), table.item(255)
            cv2.addWeighted(channel, (end - start) / 255, channel, 0, start, plane, cv2.CV_32F)
        else:
            cv2.LUT(channel, table.view(stand_in), plane.view(stand_in))
