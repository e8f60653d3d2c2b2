"""Chooses the decoder for a kind of detector, and keeps the best of its boxes.

Each head is decoded as its makers' own code does. Heads of different makers can have the same shape, so each
decoder checks what it can, and refuses outputs that would give plausible but wrong boxes.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection import detr, yolo
from inferlane_schemas.detection.heads import Candidates, Declared, Head, WrongHead, read_metadata, require
from inferlane_schemas.detection.suppression import nms
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.sizes import describe

# Frigate's value, for heads that give many boxes for one object.
_DEFAULT_IOU = 0.4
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
    names = list(outputs) if isinstance(outputs, Mapping) else []
    given = outputs.values() if isinstance(outputs, Mapping) else outputs
    arrays = [given] if isinstance(given, np.ndarray) else [np.asarray(array) for array in given]
    return Decoder(settings, names, width, height, dict(metadata)).decode(arrays)


class Decoder:
    """`decode`, for the outputs of one model at one size. Raises ValueError."""

    def __init__(
        self, settings: Settings, names: list[str], width: int, height: int, metadata: Mapping[str, str]
    ) -> None:
        if (kind := settings.kind) not in _KINDS:
            raise ValueError(f"no kind of detector is called {quoted(kind)}; {choices(kind, _KINDS)}")
        if not (width > 0 and height > 0):
            raise ValueError(f"width and height must be those of the model's input, got {width} and {height}")
        self._settings, self._metadata = settings, metadata
        self._about = (names, width, height, settings.min_score)
        self._far_corner = np.array([width, height, width, height], np.float32)

    @cached_property
    def _declared(self) -> Declared:
        return read_metadata(self._metadata)

    def decode(self, outputs: Sequence[Array]) -> list[NDArray[np.float32]]:
        kind = self._settings.kind
        try:
            with np.errstate(all="ignore"):
                head = Head(list(map(_as_floats, outputs)), *self._about, self._declared, set())
                return list(map(self._best, _KINDS[kind][0](head)))
        except WrongHead as fault:
            raise _not_of_kind(kind, outputs, fault) from None

    def _best(self, candidates: Candidates) -> NDArray[np.float32]:
        (boxes, scores, classes, has_duplicates), settings = candidates, self._settings
        rows = np.empty((len(scores), 6), np.float32)
        rows[:, :4], rows[:, 4], rows[:, 5] = boxes, scores, classes
        clipped = np.minimum(np.maximum(rows[:, :4], 0), self._far_corner)
        is_wanted = (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])
        is_wanted &= scores >= settings.min_score
        if not math.isfinite(rows.sum()):
            is_wanted &= np.isfinite(rows).all(axis=1)
        if settings.classes is not None:
            is_wanted &= np.isin(rows[:, 5], list(settings.classes))
        [wanted] = is_wanted.nonzero()
        # The makers suppress before they clip, which would change the overlaps.
        found, max_iou = rows.take(wanted, 0), settings.max_iou
        if len(found) < 2 or max_iou == 1 or (max_iou is None and not has_duplicates):
            kept = (-found[:, 4]).argsort(kind="stable")[: settings.limit]
        else:
            overlap = settings.default_iou if max_iou is None else max_iou
            groups = found[:, 5] if settings.per_class else None
            kept = nms(found[:, :4], found[:, 4], max_iou=overlap, classes=groups, limit=settings.limit)
        rows[:, :4] = clipped
        return rows.take(wanted.take(kept), 0)


def _as_floats(output: Array) -> Array:
    require(output.dtype.kind in "fiu")
    return output.astype(np.float32, copy=False)


def count_classes(
    kind: str, outputs: Mapping[str, Array], width: int, height: int, metadata: Mapping[str, str]
) -> int | None:
    """How many classes a detector has, if its outputs for a made-up image show that.

    Raises ValueError if their shapes are not of that kind. Their values prove nothing.
    """
    arrays = [array.astype(np.float32) for array in outputs.values() if array.dtype.kind in "fiu"]
    head = Head(arrays, list(outputs), width, height, 2.0, read_metadata({}), set())
    with np.errstate(all="ignore"):
        try:
            head = head._replace(declared=read_metadata(metadata))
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
