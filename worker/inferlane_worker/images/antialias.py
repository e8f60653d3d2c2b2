"""Resizes with Pillow's filters, with which transformers, timm and torchvision train their models."""

import numpy as np
from PIL import Image

from inferlane_schemas.image_config import Interpolation
from inferlane_schemas.images import Box
from inferlane_schemas.tensors import Array
from inferlane_worker.images.rules import Area, Size

_FILTERS = {
    "linear": Image.Resampling.BILINEAR,
    "area": Image.Resampling.BOX,
    "cubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "nearest": Image.Resampling.NEAREST,
}


def antialiased(plane: Array, box: Box, area: Area, size: Size, how: Interpolation, step: int = 1) -> Array:
    """`area` of an [H,W,1] or [H,W,3] plane, at `size`. The filter reads around the area, but within `box`.

    Both are in pixels of the frame, of which the plane has one sample for every `step` each way.
    """
    x, y = box.x // step, box.y // step
    part = plane[y : -(-(box.y + box.height) // step), x : -(-(box.x + box.width) // step)]
    left, top, right, bottom = (edge / step for edge in area)
    picture = Image.fromarray(np.ascontiguousarray(part[..., 0] if part.shape[2] == 1 else part))
    return np.array(picture.resize(size, _FILTERS[how], (left - x, top - y, right - x, bottom - y)))
