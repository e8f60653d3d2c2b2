"""A detector's outputs as the rows that Frigate expects, with Frigate's class numbers and suppression."""

import numpy as np

from inferlane.detection import decode, nms
from inferlane_gateway import log
from inferlane_schemas.arrays.tensors import Array

ROWS = 20
# Frigate's own detectors suppress at this overlap and across classes, so that a car is not also a truck.
_MAX_IOU = 0.4
# As many detections as RF-DETR gives.
_RFDETR_LIMIT = 300

Metadata = tuple[tuple[str, str], ...]


def rows_for(kind: str, outputs: dict[str, Array], width: int, height: int, metadata: Metadata) -> Array:
    """Class, score, y1, x1, y2 and x2, from 0 to 1. Raises ValueError if the outputs are of another kind."""
    if kind == "ssd":
        found = _finished(outputs)
    else:
        boxes = _boxes(kind, outputs, width, height, metadata)
        found = boxes[:, [5, 4, 1, 0, 3, 2]] / [1, 1, height, width, height, width]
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


def _boxes(kind: str, outputs: dict[str, Array], width: int, height: int, metadata: Metadata) -> Array:
    if kind != "rfdetr":
        max_iou = None if kind == "yolonas" else _MAX_IOU
        [boxes] = decode(
            kind, outputs, width, height, max_iou=max_iou, per_class=False, limit=ROWS, metadata=metadata
        )
        return boxes
    # Frigate's label maps for RF-DETR start at the second column, since COCO has no class 0.
    [boxes] = decode(kind, outputs, width, height, limit=_RFDETR_LIMIT, metadata=metadata)
    boxes[:, 5] -= 1
    if (unnumbered := boxes[:, 5] < 0).any():
        log.warning(
            "left out an object of an RF-DETR model's first class, for which Frigate has no number; "
            "train the model with its classes numbered from 1"
        )
        boxes = boxes[~unnumbered]
    return boxes[nms(boxes[:, :4], boxes[:, 4], max_iou=_MAX_IOU, limit=ROWS)]
