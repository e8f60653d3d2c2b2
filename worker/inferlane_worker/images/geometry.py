"""Which pixels of a frame go where in the tensor."""

from inferlane_schemas.images import Box, Transform
from inferlane_worker.images.target import Target


def tensor_size(target: Target, box: Box) -> tuple[int, int]:
    """Width and height. A free axis keeps the image's proportions; with two, the image keeps its size."""
    scale = 1.0
    if target.width:
        scale = target.width / box.width
    elif target.height:
        scale = target.height / box.height
    step = target.config.multiple_of
    return (
        target.width or step * _pixels(box.width * scale / step),
        target.height or step * _pixels(box.height * scale / step),
    )


def place(target: Target, box: Box, width: int, height: int) -> Transform:
    """How `box` is fitted into a tensor of this size."""
    source, canvas = box, Box(0, 0, width, height)
    if target.config.resize == "letterbox":
        canvas = _centred(canvas, box, 1)
    elif target.config.resize == "center_crop":
        source = _centred(box, canvas, target.config.crop_fraction)
    return Transform(source, canvas)


def _centred(outer: Box, proportions: Box, fraction: float) -> Box:
    """The largest box with these proportions in the middle of `outer`, shrunk to `fraction` each way."""
    scale = fraction * min(outer.width / proportions.width, outer.height / proportions.height)
    width, height = _pixels(proportions.width * scale), _pixels(proportions.height * scale)
    return Box(outer.x + (outer.width - width) // 2, outer.y + (outer.height - height) // 2, width, height)


def _pixels(length: float) -> int:
    return max(1, round(length))
