"""Boxes from the raw outputs of object detectors, for clients, pipeline functions and the gateway."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.layout import describe
from inferlane_schemas.tensors import Array

__all__ = ["decode", "nms"]

# For one image: corner boxes in pixels, scores and classes.
_Candidates = tuple[Array, Array, Array]
_Decoder = Callable[[list[Array], int, int, float], Iterator[_Candidates]]

_STRIDES = (8, 16, 32)
# Width and height in pixels, three for each stride, as YOLOv4 and YOLOv7 are trained on COCO.
_ANCHORS = np.reshape(
    [12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401], (3, 3, 2)
)


def decode(
    kind: str,
    outputs: Mapping[str, Array] | Sequence[Array] | Array,
    width: int,
    height: int,
    *,
    min_score: float = 0.4,
    max_iou: float = 0.4,
    per_class: bool = True,
    limit: int = 100,
) -> list[NDArray[np.float32]]:
    """For each image, its detections as rows of (x1, y1, x2, y2, score, class), best first.

    `kind` is `yolo-generic`, `yolox`, `yolonas`, `dfine` or `rfdetr`. `outputs` are the model's, in its
    order. `width` and `height` are those of the model's input, and boxes are in its pixels, clipped to it.
    Raises ValueError if the outputs are not of that kind.
    """
    if kind not in _DECODERS:
        raise ValueError(f"no kind of detector is called {quoted(kind)}; {choices(kind, _DECODERS)}")
    given = outputs.values() if isinstance(outputs, Mapping) else outputs
    arrays = [given] if isinstance(given, np.ndarray) else [np.asarray(array) for array in given]
    decoder, expected = _DECODERS[kind]
    with np.errstate(all="ignore"):
        try:
            numbers = [a.astype(np.float32, copy=False) for a in arrays]
            candidates = list(decoder(numbers, width, height, min_score))
        except (ValueError, IndexError):
            got = ", ".join(describe(array.dtype.name, array.shape) for array in arrays)
            raise ValueError(f"a {kind} model gives {expected}; this one gives {got}") from None
        images = []
        for boxes, scores, classes in candidates:
            rows = np.column_stack([boxes, scores, classes]).astype(np.float32)
            rows = rows[(scores >= min_score) & np.isfinite(rows).all(axis=1)]
            rows[:, :4] = rows[:, :4].clip(0, [width, height, width, height])
            rows = rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]
            groups = rows[:, 5] if per_class else None
            images.append(rows[nms(rows[:, :4], rows[:, 4], max_iou=max_iou, classes=groups, limit=limit)])
    return images


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_iou: float = 0.4,
    classes: ArrayLike | None = None,
    limit: int | None = None,
) -> NDArray[np.intp]:
    """The indices, best first, of the boxes (x1, y1, x2, y2) that no better kept box overlaps too much.

    With `classes`, a box suppresses only boxes of its own class.
    """
    left = np.argsort(-np.asarray(scores, np.float64), kind="stable")
    x1, y1, x2, y2 = np.asarray(boxes, np.float64).reshape(len(left), 4).T
    areas = (x2 - x1) * (y2 - y1)
    groups = None if classes is None else np.asarray(classes)
    kept: list[int] = []
    while len(left) and (limit is None or len(kept) < limit):
        best, left = left[0], left[1:]
        kept.append(best)
        across = np.minimum(x2[left], x2[best]) - np.maximum(x1[left], x1[best])
        down = np.minimum(y2[left], y2[best]) - np.maximum(y1[left], y1[best])
        shared = np.maximum(across, 0) * np.maximum(down, 0)
        apart = shared <= max_iou * (areas[left] + areas[best] - shared)
        left = left[apart if groups is None else apart | (groups[left] != groups[best])]
    return np.array(kept, np.intp)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def _cells(width: int, height: int) -> list[int]:
    return [(width // stride) * (height // stride) for stride in _STRIDES]


def _yolo(outputs: list[Array], width: int, height: int, min_score: float) -> Iterator[_Candidates]:
    if len(outputs) == len(_STRIDES):
        yield from _yolo_with_anchors(outputs, min_score)
        return
    [output] = outputs
    _, first, second = output.shape
    anchors = sum(_cells(width, height))
    if first == anchors or (second != anchors and first > second > 4) or first <= 4:
        output = output.transpose(0, 2, 1)
    for image in output:
        scores = image[4:].max(axis=0)
        rows = image[:, (picked := scores >= min_score)].T
        yield _corners(rows[:, :2], rows[:, 2:4]), scores[picked], rows[:, 4:].argmax(axis=1)


def _yolo_with_anchors(outputs: list[Array], min_score: float) -> Iterator[_Candidates]:
    finest_first = sorted(outputs, key=lambda output: -output.size)
    for heads in zip(*finest_first, strict=True):
        found = []
        for head, stride, anchors in zip(heads, _STRIDES, _ANCHORS, strict=True):
            _, down, across = head.shape
            head = head.reshape(len(anchors), -1, down, across)
            scores = head[:, 4] * head[:, 5:].max(axis=1)
            anchor, y, x = np.nonzero(scores >= min_score)
            rows = head[anchor, :, y, x]
            centres = (rows[:, :2] * 2 - 0.5 + np.column_stack([x, y])) * stride
            boxes = _corners(centres, (rows[:, 2:4] * 2) ** 2 * anchors[anchor])
            found.append((boxes, scores[anchor, y, x], rows[:, 5:].argmax(axis=1)))
        boxes, scores, classes = map(np.concatenate, zip(*found, strict=True))
        yield boxes, scores, classes


def _yolox(outputs: list[Array], width: int, height: int, min_score: float) -> Iterator[_Candidates]:
    [output] = outputs
    starts = np.cumsum([0, *_cells(width, height)])
    _require(output.ndim == 3 and output.shape[1] == starts[-1])
    for image in output:
        [picked] = np.nonzero(image[:, 4] >= min_score)
        rows, level = image[picked], np.searchsorted(starts, picked, side="right") - 1
        strides = np.take(_STRIDES, level)
        y, x = np.divmod(picked - starts[level], width // strides)
        boxes = _corners(rows[:, :2] + np.column_stack([x, y]), np.exp(rows[:, 2:4])) * strides[:, None]
        yield boxes, rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)


def _yolonas(outputs: list[Array], width: int, height: int, min_score: float) -> Iterator[_Candidates]:
    [rows] = outputs
    _require(rows.ndim == 2 and rows.shape[1] == 7)
    rows = rows[np.logical_and.accumulate(rows[:, 6] >= 0)]
    _require((last := rows[:, 0].max(initial=0)) < 65_536)
    for index in range(int(last) + 1):
        own = rows[rows[:, 0] == index]
        yield own[:, 1:5], own[:, 5], own[:, 6]


def _dfine(outputs: list[Array], width: int, height: int, min_score: float) -> Iterator[_Candidates]:
    labels, boxes, scores = outputs
    _require(scores.ndim == 2 and labels.shape == scores.shape and boxes.shape == (*scores.shape, 4))
    yield from zip(boxes, scores, labels, strict=True)


def _rfdetr(outputs: list[Array], width: int, height: int, min_score: float) -> Iterator[_Candidates]:
    all_boxes, all_logits = outputs
    _require(all_logits.ndim == 3 and all_boxes.shape == (*all_logits.shape[:2], 4))
    for boxes, logits in zip(all_boxes, all_logits, strict=True):
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        corners = _corners(boxes[:, :2], boxes[:, 2:]) * [width, height, width, height]
        yield corners, powers[:, 1:].max(axis=1) / powers.sum(axis=1), powers[:, 1:].argmax(axis=1)


_DECODERS: dict[str, tuple[_Decoder, str]] = {
    "yolo-generic": (_yolo, "[N,4+classes,boxes], its transpose, or three of [N,3*(5+classes),H,W]"),
    "yolox": (_yolox, "[N,cells,5+classes], with the cells of strides 8, 16 and 32"),
    "yolonas": (_yolonas, "[boxes,7]"),
    "dfine": (_dfine, "labels [N,boxes], corners [N,boxes,4] and scores [N,boxes]"),
    "rfdetr": (_rfdetr, "boxes [N,boxes,4] and logits [N,boxes,1+classes]"),
}
