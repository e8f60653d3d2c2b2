"""Which pixels of a frame go where in the tensor."""

from collections.abc import Sequence

from inferlane_schemas.wire.images import Box, Transform
from inferlane_worker.images.rules import Area, ByEdges, ResizeThenCrop, Size, ThinBars
from inferlane_worker.images.target import Target


def fixed_size(target: Target) -> Size | None:
    """The tensor's width and height, unless they depend on the image."""
    if target.width and target.height and not isinstance(target.rule, ThinBars):
        return target.width, target.height
    return None


def tensor_sizes(target: Target, boxes: Sequence[Box]) -> list[Size]:
    """The width and height that each row of one request needs."""
    sizes = [_tensor_size(target, box) for box in boxes]
    if isinstance(target.rule, ThinBars) and len(set(sizes)) > 1:
        return [target.rule.full] * len(boxes)
    return sizes


def _tensor_size(target: Target, box: Box) -> Size:
    """A free axis keeps the image's proportions; with two, the image keeps its size."""
    if isinstance(target.rule, ByEdges | ThinBars):
        return target.rule.size(box)
    scale = 1.0
    if target.width:
        scale = target.width / box.width
    elif target.height:
        scale = target.height / box.height
    step = target.multiple_of
    return (
        target.width or step * _pixels(box.width * scale / step),
        target.height or step * _pixels(box.height * scale / step),
    )


def place(target: Target, box: Box, width: int, height: int) -> Transform:
    """How `box` is fitted into a tensor of this size."""
    source, canvas = box, Box(0, 0, width, height)
    if isinstance(target.rule, ResizeThenCrop):
        left, top, right, bottom = target.rule.area(box)
        across, down = _pixels(right - left), _pixels(bottom - top)
        x, y = min(round(left), box.x + box.width - across), min(round(top), box.y + box.height - down)
        source = Box(x, y, across, down)
    elif isinstance(target.rule, ThinBars):
        canvas = _in_middle(canvas, *target.rule.picture(box))
    elif target.resize == "letterbox":
        canvas = _centred(canvas, box, 1)
    elif target.resize == "center_crop":
        source = _centred(box, canvas, target.crop_fraction)
    return Transform(source, canvas)


def exact_source(target: Target, box: Box, source: Box) -> Area:
    """The source that `place` gave for `box`, before it was rounded to whole pixels."""
    if isinstance(target.rule, ResizeThenCrop):
        return target.rule.area(box)
    return source.x, source.y, source.x + source.width, source.y + source.height


def _centred(outer: Box, proportions: Box, fraction: float) -> Box:
    """The largest box with these proportions in the middle of `outer`, shrunk to `fraction` each way."""
    scale = fraction * min(outer.width / proportions.width, outer.height / proportions.height)
    return _in_middle(outer, _pixels(proportions.width * scale), _pixels(proportions.height * scale))


def _in_middle(outer: Box, width: int, height: int) -> Box:
    return Box(outer.x + (outer.width - width) // 2, outer.y + (outer.height - height) // 2, width, height)


def _pixels(length: float) -> int:
    return max(1, round(length))
