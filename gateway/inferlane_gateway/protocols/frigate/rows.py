"""A detector's outputs as the rows that Frigate expects, with Frigate's class numbers and suppression."""

from typing import cast, get_args

import numpy as np
from msgspec.structs import asdict

from inferlane.detection import decode, nms
from inferlane_gateway import log
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.detection import DETECTIONS, Detect, Kind

ROWS = 20
_MIN_SCORE = 0.4
# Frigate's own detectors suppress at this overlap and across classes, so that a car is not also a truck.
_MAX_IOU = 0.4
# As many detections as RF-DETR gives.
_RFDETR_LIMIT = 300


def asked_for(kind: str) -> Detect | None:
    """How to decode this kind; None for finished rows. Raises ValueError."""
    if kind == "ssd":
        return None
    if kind not in (kinds := get_args(Kind)):
        raise ValueError(f"no kind of detector is called {quoted(kind)}; {choices(kind, kinds)}")
    known = cast(Kind, kind)
    if kind == "rfdetr":
        return Detect(known, _MIN_SCORE, limit=_RFDETR_LIMIT)
    return Detect(known, _MIN_SCORE, None if kind == "yolonas" else _MAX_IOU, limit=ROWS, per_class=False)


def rows_for(asked: Detect | None, outputs: dict[str, Array], width: int, height: int) -> Array:
    """Class, score, y1, x1, y2 and x2, from 0 to 1. Raises ValueError if the outputs are of another kind."""
    if not asked:
        found = _finished(outputs)
    else:
        boxes = _boxes(asked, outputs, width, height)
        if asked.kind == "rfdetr":
            boxes = _renumbered(boxes)
        found = boxes[:ROWS, [5, 4, 1, 0, 3, 2]] / [1, 1, height, width, height, width]
    rows = np.zeros((ROWS, 6), "<f4")
    rows[: len(found)] = found
    return rows


def _finished(outputs: dict[str, Array]) -> Array:
    first = np.asarray(next(iter(outputs.values())))
    if len(outputs) > 1 or first.shape[-1:] != (6,):
        raise ValueError("model_type ssd stands for one output [boxes,6] of finished detections")
    found: Array = first.reshape(-1, 6).astype(np.float32)
    found = found[np.isfinite(found).all(axis=1) & (found[:, 0] >= 0)]
    return found[np.argsort(-found[:, 1], kind="stable")[:ROWS]]


def _boxes(asked: Detect, outputs: dict[str, Array], width: int, height: int) -> Array:
    """A worker has decoded a model's outputs. A pipeline may give a raw head."""
    if all(port.name in outputs for port in DETECTIONS):
        return np.column_stack([outputs[name] for name in ("boxes", "score", "index")])
    options = {key: value for key, value in asdict(asked).items() if value is not None}
    [boxes] = decode(outputs=outputs, width=width, height=height, **options)
    return boxes


def _renumbered(boxes: Array) -> Array:
    """Frigate's label maps for RF-DETR start at the second column, since COCO has no class 0."""
    boxes[:, 5] -= 1
    if (unnumbered := boxes[:, 5] < 0).any():
        log.warning(
            "left out an object of an RF-DETR model's first class, for which Frigate has no number; "
            "train the model with its classes numbered from 1"
        )
        boxes = boxes[~unnumbered]
    return boxes[nms(boxes[:, :4], boxes[:, 4], max_iou=_MAX_IOU, limit=ROWS)]
