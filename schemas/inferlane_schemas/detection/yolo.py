"""The heads of the YOLO family.

Most give a box for each cell of a few grids, one grid for each stride. The count of boxes therefore tells
these layouts apart, and also shows when the caller has the input's size wrong:

- YOLOv8, 9 and 11 have one box a cell: centre, size, and a score for each class.
- YOLOv5 and 7 have three boxes a cell, with an objectness before the classes that multiplies their scores.
- YOLOX and YOLOv6 have one box a cell, with an objectness.
- YOLOv10 and 26 give finished boxes, of any count: corners, score and class.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection import heads
from inferlane_schemas.detection.heads import (
    Candidates,
    Head,
    WrongHead,
    check_scores,
    corners,
    highest,
    require,
)

_STRIDES = (8, 16, 32)
# The usual strides, and then those of the published P6, P2, tiny, P3-P4 and P7 variants.
_GRIDS = (_STRIDES, (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16), (8, 16, 32, 64, 128))
# Width and height in pixels, three for each stride, as YOLOv4 and YOLOv7 are trained on COCO.
_ANCHORS = np.reshape(
    [12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401], (3, 3, 2)
)
# Ultralytics' default count of finished boxes.
_FINISHED_BOXES = 300
# Checks of what is typical for a head look at about this many cells.
_SAMPLE = 256
_NOT_SCORES = "it may be a pose, segmentation or rotated-box head, or lack its final sigmoid"


def _grid(head: Head, stride: int) -> tuple[int, int]:
    """Cells down and across. A padded convolution rounds up."""
    return -(-head.height // stride), -(-head.width // stride)


def _cells(head: Head, strides: tuple[int, ...]) -> list[int]:
    return [down * across for down, across in (_grid(head, stride) for stride in strides)]


@lru_cache(maxsize=64)
def _grid_sizes(width: int, height: int) -> tuple[int, ...]:
    """The count of cells in each of `_GRIDS`."""
    return tuple(sum(-(-height // stride) * -(-width // stride) for stride in each) for each in _GRIDS)


def _off_grid(head: Head) -> WrongHead:
    return WrongHead(
        f"an input of {head.width}x{head.height} has {sum(_cells(head, _STRIDES))} cells at strides 8, 16 "
        "and 32, and no usual grid fits these boxes; check that this size is the model's"
    )


def _check_classes(head: Head, count: int) -> None:
    require(count > 0)
    head.class_counts.add(count)
    if head.declared.classes not in (None, count):
        raise WrongHead(f"that is {count} classes, but its metadata names {head.declared.classes}")


def _typical(rows: Array) -> Array:
    """The median of each column over one image's cells, nearly all of which are background."""
    return np.asarray(np.median(np.nan_to_num(rows[:: max(1, len(rows) // _SAMPLE)]), axis=0))


def _has_objectness(rows: Array) -> bool:
    """Whether column 4 is an objectness, and not the score of the first class.

    Scores after an objectness are never trained on background, so they stay high there while the objectness
    is near 0. YOLOv6 has no use for the column, and fills it with ones.
    """
    first, best = _typical(np.column_stack([rows[:, 4], rows[:, 5:].max(axis=1, initial=0)]))
    return bool((best > 0.005 and best > 20 * first) or (rows.shape[1] > 5 and (rows[:, 4] == 1).all()))


def generic(head: Head) -> Iterator[Candidates]:
    if len(head.outputs) == len(_STRIDES):
        return _with_anchors(head)
    if [output.ndim for output in head.outputs] == [3, 4]:
        raise WrongHead("that is a segmentation head; use a model that was made to detect")
    require(len(head.outputs) == 1 and head.outputs[0].ndim == 3)
    [output] = head.outputs
    _, first, second = output.shape
    grids = _grid_sizes(head.width, head.height)
    # A raw head of one or two classes also has six columns, so on a grid the values alone do not decide.
    on_grid = first in grids or first / 3 in grids
    could_be_finished = (
        second == 6 and heads.are_whole(output[..., 5]) and (first == _FINISHED_BOXES or not on_grid)
    )
    if head.declared.end_to_end or could_be_finished:
        return _finished(head, output)
    for cells in grids:
        if second == cells:
            return _one_a_cell(head, output.transpose(0, 2, 1))
        if first == cells:
            if head.declared.classes != second - 4 and second > 5 and any(map(_has_objectness, output)):
                raise WrongHead("column 4 is an objectness, as in YOLOX and YOLOv6; use the kind yolox")
            return _one_a_cell(head, output)
        if first == 3 * cells:
            return _three_a_cell(head, output)
    raise _off_grid(head)


def _check_pixels(head: Head, rows: Array) -> None:
    """The cells' boxes cover the image, so their centres cannot all lie in its first few pixels."""
    if (
        highest(rows[:, :2]) < min(heads.MAX_SHARE, max(head.width, head.height) / 2)
        and _typical(rows[:, :4]).any()
    ):
        raise WrongHead("its boxes are not in pixels; export it with boxes in pixels")


def _one_a_cell(head: Head, output: Array) -> Iterator[Candidates]:
    _check_classes(head, output.shape[2] - 4)
    for image in output:
        scores = image[:, 4:].max(axis=1)
        check_scores(image[:, 4:], _NOT_SCORES, scores)
        _check_pixels(head, image)
        [picked] = (scores >= head.min_score).nonzero()
        rows = image[picked]
        yield Candidates(corners(rows[:, :2], rows[:, 2:4]), scores[picked], rows[:, 4:].argmax(axis=1), True)


def _three_a_cell(head: Head, output: Array) -> Iterator[Candidates]:
    _check_classes(head, output.shape[2] - 5)
    for image in output:
        check_scores(image[:, 4:], _NOT_SCORES)
        _check_pixels(head, image)
        rows = image[image[:, 4] >= head.min_score]
        yield _by_objectness(corners(rows[:, :2], rows[:, 2:4]), rows)


def _by_objectness(boxes: Array, rows: Array) -> Candidates:
    return Candidates(boxes, rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1), True)


def _finished(head: Head, output: Array) -> Iterator[Candidates]:
    require(output.shape[2] == 6)
    for image in output:
        check_scores(image[:, 4], "a finished box is x1, y1, x2, y2, score and class")
        # An export with NMS pads its boxes with zeros.
        rows = image[image[:, 4] > 0]
        if not heads.are_whole(rows[:, 5]) or (rows[:, 5] < 0).any():
            raise WrongHead("its last column does not hold class numbers")
        if (count := head.declared.classes) and highest(rows[:, 5]) >= count:
            raise WrongHead(f"it gives class {highest(rows[:, 5]):.0f}, but its metadata names {count}")
        if 0 < highest(rows[:, :4]) < heads.MAX_SHARE:
            raise WrongHead("its boxes run from 0 to 1, as in Ultralytics' RT-DETR, which is not supported")
        if (rows[:, 2:4] < rows[:, :2]).any(axis=1).sum() > len(rows) / 2:
            raise WrongHead("most of its boxes end before they begin, so they are not corners")
        yield Candidates(rows[:, :4], rows[:, 4], rows[:, 5], False)


def _with_anchors(head: Head) -> Iterator[Candidates]:
    finest_first = sorted(head.outputs, key=lambda output: -output.size)
    require(
        all(output.ndim == 4 and output.shape[:2] == finest_first[0].shape[:2] for output in finest_first)
    )
    channels = finest_first[0].shape[1]
    require(channels % 3 == 0)
    if head.declared.by_ultralytics:
        raise WrongHead("its metadata is YOLOv5's, whose anchors are not known here; export it with its grid")
    _check_classes(head, channels // 3 - 5)
    if [output.shape[2:] for output in finest_first] != [_grid(head, stride) for stride in _STRIDES]:
        raise _off_grid(head)
    for levels in zip(*finest_first, strict=True):
        boxes, picked = [], []
        for level, stride, anchors in zip(levels, _STRIDES, _ANCHORS, strict=True):
            check_scores(level, "export it with its final sigmoid, or better, with its grid")
            level = level.reshape(len(anchors), -1, *level.shape[1:])
            anchor, y, x = np.nonzero(level[:, 4] >= head.min_score)
            rows = level[anchor, :, y, x]
            centres = (rows[:, :2] * 2 - 0.5 + np.column_stack([x, y])) * stride
            boxes.append(corners(centres, (rows[:, 2:4] * 2) ** 2 * anchors[anchor]))
            picked.append(rows)
        yield _by_objectness(np.concatenate(boxes), np.concatenate(picked))


def yolox(head: Head) -> Iterator[Candidates]:
    require(len(head.outputs) == 1 and head.outputs[0].ndim == 3)
    [output] = head.outputs
    # YOLOX's own code knows the first two grids.
    strides = next((each for each in _GRIDS[:2] if sum(_cells(head, each)) == output.shape[1]), None)
    if not strides:
        raise _off_grid(head)
    _check_classes(head, output.shape[2] - 5)
    starts = np.cumsum([0, *_cells(head, strides)])
    across = np.array([_grid(head, stride)[1] for stride in strides])
    for image in output:
        check_scores(image[:, 4:], _NOT_SCORES)
        [picked] = np.nonzero(image[:, 4] >= head.min_score)
        rows = image[picked]
        # Undecoded centres are offsets of about one cell. An export may have turned them into pixels.
        if _typical(image[:, :2]).min() > heads.MAX_SHARE:
            if not _has_objectness(image):
                raise WrongHead("it has boxes in pixels and no objectness; use the kind yolo-generic")
            yield _by_objectness(corners(rows[:, :2], rows[:, 2:4]), rows)
            continue
        level = np.searchsorted(starts, picked, side="right") - 1
        y, x = np.divmod(picked - starts[level], across[level])
        in_cells = corners(rows[:, :2] + np.column_stack([x, y]), np.exp(rows[:, 2:4]))
        yield _by_objectness(in_cells * np.take(strides, level)[:, None], rows)


def yolonas(head: Head) -> Iterator[Candidates]:
    """The flat format: image, corners, score and class. The graph has suppressed duplicates already."""
    require(len(head.outputs) == 1 and head.outputs[0].ndim == 2 and head.outputs[0].shape[1] == 7)
    [rows] = head.outputs
    # On a GPU the rows are padded with class -1.
    rows = rows[np.logical_and.accumulate(rows[:, 6] >= 0)]
    explanation = "a row is image, x1, y1, x2, y2, score and class"
    check_scores(rows[:, 5], explanation)
    if not heads.are_whole(rows[:, [0, 6]]) or (last := highest(rows[:, 0])) >= 65_536:
        raise WrongHead(f"its first and last columns must number images and classes; {explanation}")
    for index in range(int(last) + 1):
        own = rows[rows[:, 0] == index]
        yield Candidates(own[:, 1:5], own[:, 5], own[:, 6], False)
