"""Chooses the decoder for a kind of detector, and keeps the best of its boxes.

Each head is decoded as its makers' own code does. Heads of different makers can have the same shape, so each
decoder checks what it can, and refuses outputs that would give plausible but wrong boxes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection import detr, yolo
from inferlane_schemas.detection.heads import Candidates, Head, WrongHead, read_metadata, require
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.sizes import describe

# Frigate's value, for heads that give many boxes for one object.
_DEFAULT_IOU = 0.4
# NMS compares about this many pairs of boxes in one step.
_PAIRS = 8192
# For each kind: its decoder, and the outputs that it expects.
_KINDS = {
    "yolo-generic": (
        yolo.generic,
        "[N,4+classes,cells] or its transpose, [N,3*cells,5+classes], [N,boxes,6], "
        "or three of [N,3*(5+classes),H,W]",
    ),
    "yolox": (yolo.yolox, "[N,cells,5+classes]"),
    "yolonas": (yolo.yolonas, "[boxes,7]"),
    "dfine": (detr.dfine, "labels [N,boxes], corners [N,boxes,4] and scores [N,boxes]"),
    "rfdetr": (detr.rfdetr, "boxes [N,queries,4] and logits [N,queries,classes]"),
    "detr": (detr.detr, "logits [N,queries,classes+1] and boxes [N,queries,4]"),
}


class Settings(NamedTuple):
    """As the arguments of `decode`. Without `max_iou`, only heads with duplicates have `default_iou`."""

    kind: str
    min_score: float
    max_iou: float | None
    default_iou: float
    per_class: bool
    limit: int
    classes: Collection[int] | None = None


def decode(
    kind: str,
    outputs: Mapping[str, Array] | Sequence[Array] | Array,
    width: int,
    height: int,
    *,
    min_score: float = 0.4,
    max_iou: float | None = None,
    per_class: bool = True,
    limit: int = 100,
    metadata: Mapping[str, str] | Iterable[tuple[str, str]] = (),
) -> list[NDArray[np.float32]]:
    """For each image, its detections as rows of (x1, y1, x2, y2, score, class), best first.

    Args:
        kind: `yolo-generic`, `yolox`, `yolonas`, `dfine`, `rfdetr` or `detr`.
        outputs: The model's outputs, in its order.
        width: The width of the model's input. Boxes are in that input's pixels, and clipped to it.
        height: The height of the model's input.
        min_score: The lowest score to keep.
        max_iou: As for `nms`. By default 0.4 where the model's makers suppress boxes, and else none are.
        per_class: A box suppresses only boxes of its own class.
        limit: The most boxes for one image.
        metadata: The ONNX file's metadata, which makes the checks stricter.

    Raises `ValueError` if the kind is unknown, or the outputs are not of that kind.
    """
    settings = Settings(kind, min_score, max_iou, _DEFAULT_IOU, per_class, limit)
    return decode_with(settings, outputs, width, height, dict(metadata))


def decode_with(
    settings: Settings,
    outputs: Mapping[str, Array] | Sequence[Array] | Array,
    width: int,
    height: int,
    metadata: Mapping[str, str],
) -> list[NDArray[np.float32]]:
    if (kind := settings.kind) not in _KINDS:
        raise ValueError(f"no kind of detector is called {quoted(kind)}; {choices(kind, _KINDS)}")
    if not (width > 0 and height > 0):
        raise ValueError(f"width and height must be those of the model's input, got {width} and {height}")
    decoder = _KINDS[kind][0]
    names = list(outputs) if isinstance(outputs, Mapping) else []
    given = outputs.values() if isinstance(outputs, Mapping) else outputs
    arrays = [given] if isinstance(given, np.ndarray) else [np.asarray(array) for array in given]
    with np.errstate(all="ignore"):
        try:
            if any(array.dtype.kind not in "fiu" for array in arrays):
                raise WrongHead
            numbers = [array.astype(np.float32, copy=False) for array in arrays]
            head = Head(numbers, names, width, height, settings.min_score, read_metadata(metadata))
            candidates = list(decoder(head))
        except WrongHead as fault:
            raise _not_of_kind(kind, arrays, fault) from None
        return [_best(each, settings, width, height) for each in candidates]


def _best(candidates: Candidates, settings: Settings, width: int, height: int) -> NDArray[np.float32]:
    boxes, scores, classes, has_duplicates = candidates
    rows = np.empty((len(scores), 6), np.float32)
    rows[:, :4], rows[:, 4], rows[:, 5] = boxes, scores, classes
    clipped = np.minimum(np.maximum(rows[:, :4], 0), (width, height, width, height))
    is_visible = clipped[:, 2:] > clipped[:, :2]
    is_wanted = (
        is_visible[:, 0] & is_visible[:, 1] & (scores >= settings.min_score) & np.isfinite(rows).all(1)
    )
    if settings.classes is not None:
        is_wanted &= np.isin(rows[:, 5], list(settings.classes))
    # The makers suppress before they clip, which would change the overlaps.
    rows, clipped, max_iou = rows[is_wanted], clipped[is_wanted], settings.max_iou
    if len(rows) < 2 or max_iou == 1 or (max_iou is None and not has_duplicates):
        kept = (-rows[:, 4]).argsort(kind="stable")[: settings.limit]
    else:
        overlap = settings.default_iou if max_iou is None else max_iou
        groups = rows[:, 5] if settings.per_class else None
        kept = nms(rows[:, :4], rows[:, 4], max_iou=overlap, classes=groups, limit=settings.limit)
    rows[:, :4] = clipped
    return rows[kept]


def count_classes(
    kind: str, outputs: Mapping[str, Array], width: int, height: int, metadata: Mapping[str, str]
) -> int | None:
    """How many classes a detector has, if its outputs for a made-up image show that.

    Raises ValueError if their shapes are not of that kind. Their values prove nothing.
    """
    arrays = [array.astype(np.float32) for array in outputs.values() if array.dtype.kind in "fiu"]
    head = Head(arrays, list(outputs), width, height, 2.0, read_metadata({}))
    with np.errstate(all="ignore"):
        try:
            head = replace(head, declared=read_metadata(metadata))
            require(len(arrays) == len(outputs))
            list(_KINDS[kind][0](head))
        except WrongHead as fault:
            if not fault.args:
                raise _not_of_kind(kind, outputs.values(), fault) from None
    return min(head.class_counts, default=head.declared.classes)


def _not_of_kind(kind: str, arrays: Iterable[Array], fault: WrongHead) -> ValueError:
    got = ", ".join(describe(array.dtype.name, array.shape) for array in arrays) or "nothing"
    text = f"a {kind} model gives {_KINDS[kind][1]}; this one gives {got}"
    return ValueError(f"{text}: {fault}" if fault.args else text)


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_iou: float = 0.4,
    classes: ArrayLike | None = None,
    limit: int | None = None,
) -> NDArray[np.intp]:
    """The indices, best first, of the boxes (x1, y1, x2, y2) that no better kept box overlaps too much.

    Too much is an intersection over union above `max_iou`. `scores` and `classes` have a value for each box.
    With `classes`, a box suppresses only boxes of its own class. At most `limit` boxes are kept.
    """
    left = (-np.asarray(scores, np.float64)).argsort(kind="stable")
    corners = np.asarray(boxes, np.float64).reshape(len(left), 4).T
    areas = (corners[2] - corners[0]) * (corners[3] - corners[1])
    groups = None if classes is None else np.asarray(classes)
    most, kept = len(left) if limit is None else limit, list[int]()
    # A call to numpy costs more than a box does, so the best few are compared with all others at once.
    while len(left) and len(kept) < most:
        count = max(1, _PAIRS // len(left))
        apart = _are_apart(corners[:, left], areas[left], count, max_iou)
        if groups is not None:
            apart |= groups[left[:count], None] != groups[left]
        stays = np.ones(len(left), bool)
        for place, box in enumerate(left[:count].tolist()):
            if stays[place] and len(kept) < most:
                kept.append(box)
                stays &= apart[place]
        left = left[count:][stays[count:]]
    return np.array(kept, np.intp)


def _are_apart(corners: Array, areas: Array, count: int, max_iou: float) -> Array:
    """Compares the first `count` boxes with all. The first axis of `corners` has x1, y1, x2 and y2."""
    first, other = corners[:, :count, None], corners[:, None]
    sides = np.maximum(np.minimum(first[2:], other[2:]) - np.maximum(first[:2], other[:2]), 0)
    shared = sides[0] * sides[1]
    return np.asarray(shared <= max_iou * (areas[:count, None] + areas - shared))
