"""A detector's outputs as boxes in the pixels of the frames that were sent, for requests with `detect`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection.decoding import Settings, decode_with
from inferlane_schemas.detection.layouts import SIZES_INPUT, image_size
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, quoted
from inferlane_schemas.wire.common import Signature
from inferlane_schemas.wire.detection import CANNOT_DETECT, NO_KIND, Detect, class_numbers
from inferlane_worker.models.model import Model

_DEFAULTS = Detect(min_score=0.25, limit=300, per_class=True)
# For heads that give many boxes for one object.
_DEFAULT_IOU = 0.45


def _refusal(model: Model, reason: object) -> InferenceError:
    return InferenceError(INVALID_INPUT, f"model {quoted(model.name)} {CANNOT_DETECT}: {reason}")


def _settings(model: Model, asked: Detect) -> Settings:
    keys: dict[str, Any] = {"max_iou": None}
    for layer in (_DEFAULTS, model.detect, asked):
        keys |= {key: value for key, value in asdict(layer).items() if value is not None}
    if "kind" not in keys:
        raise ValueError(NO_KIND)
    classes = keys.pop("classes", None)
    numbers = class_numbers(classes, model.labels) if classes else None
    return Settings(**keys, default_iou=_DEFAULT_IOU, classes=numbers)


class Decoding:
    """One job's boxes, in two steps. `tables` is slow, and runs with the execution. Raises InferenceError."""

    def __init__(self, model: Model, asked: Detect, inputs: Signature, sizes: Array | None = None) -> None:
        """`sizes` is the job's `SIZES_INPUT`, if it has one."""
        self._model = model
        try:
            self._settings = _settings(model, asked)
        except ValueError as error:
            raise _refusal(model, error) from None
        images = [size for spec in inputs if (size := image_size(spec.shape))]
        if len(images) != 1:
            raise _refusal(model, "it must take exactly one image, with four axes")
        self._size = width, height = images[0]
        given = np.asarray(model.config.constants.get(SIZES_INPUT, self._size) if sizes is None else sizes)
        if given.shape[-1:] != (2,) or (given != self._size).any():
            raise _refusal(model, f"{SIZES_INPUT} must be the input's own size, [{width}, {height}]")

    def tables(self, outputs: Sequence[Array]) -> Array:
        """For outputs that have a piece's units first: [units, images, limit, 6], padded with NaN."""
        model, names = self._model, [port.name for port in self._model.outputs]
        try:
            units = [
                decode_with(self._settings, dict(zip(names, each, strict=True)), *self._size, model.metadata)
                for each in zip(*outputs, strict=True)
            ]
        except ValueError as error:
            raise _refusal(model, error) from None
        tables = np.full((len(units), max(map(len, units)), self._settings.limit, 6), np.nan, np.float32)
        for unit, images in enumerate(units):
            for image, found in enumerate(images):
                tables[unit, image, : len(found)] = found
        return tables

    def detections(self, table: Array, transforms: Array | None) -> dict[str, Array]:
        """One package's outputs. `transforms` are those of its frames, if it had any."""
        rows, places = np.isfinite(table[..., 4]).nonzero()
        found = table[rows, places]
        boxes = found[:, :4]
        if transforms is not None:
            if len(rows) and rows[-1] >= len(transforms):
                raise _refusal(
                    self._model, f"it gives boxes for more images than the {len(transforms)} it got"
                )
            boxes = _in_frames(boxes, transforms[rows])
        # A box may lie wholly on a letterbox's bar.
        seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        found = found[seen]
        index, row = found[:, 5].astype(np.int64), rows[seen].astype(np.int64)
        return {"boxes": boxes[seen], "score": found[:, 4], "index": index, "row": row}


def _in_frames(boxes: Array, transforms: Array) -> Array:
    """Each box by its own transform, and clipped to what the model saw of the frame."""
    source_start, source_size, target_start, target_size = transforms.reshape(-1, 4, 1, 2).swapaxes(0, 1)
    share = np.minimum(np.maximum((boxes.reshape(-1, 2, 2) - target_start) / target_size, 0), 1)
    return np.asarray(share * source_size + source_start, np.float32).reshape(-1, 4)
