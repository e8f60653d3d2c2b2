"""A detector's outputs as boxes in the pixels of the frames that were sent, for requests with `detect`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection.decoding import Decoder, Settings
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
            settings = _settings(model, asked)
        except ValueError as error:
            raise _refusal(model, error) from None
        images = [each for spec in inputs if (each := image_size(spec.shape))]
        if len(images) != 1:
            raise _refusal(model, "it must take exactly one image, with four axes")
        size = width, height = images[0]
        given = np.asarray(model.config.constants.get(SIZES_INPUT, size) if sizes is None else sizes)
        if given.shape[-1:] != (2,) or (given != size).any():
            raise _refusal(model, f"{SIZES_INPUT} must be the input's own size, [{width}, {height}]")
        try:
            self._decoder = Decoder(settings, [port.name for port in model.outputs], *size, model.metadata)
        except ValueError as error:
            raise _refusal(model, error) from None
        self._limit = settings.limit

    def tables(self, outputs: Sequence[Array]) -> Array:
        """For outputs that have a piece's units first: [units, images, limit, 6], padded with NaN."""
        try:
            units = [
                self._decoder.decode([each[unit] for each in outputs]) for unit in range(len(outputs[0]))
            ]
        except ValueError as error:
            raise _refusal(self._model, error) from None
        tables = np.empty((len(units), max(map(len, units)), self._limit, 6), np.float32)
        tables.fill(np.nan)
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
            boxes = _in_frames(boxes, transforms.astype(np.float32).take(rows, 0))
        # A box may lie wholly on a letterbox's bar.
        [seen] = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()
        found, row = found.take(seen, 0), rows.take(seen).astype(np.int64, copy=False)
        index = found[:, 5].astype(np.int64)
        return {"boxes": boxes.take(seen, 0), "score": found[:, 4], "index": index, "row": row}


def _in_frames(boxes: Array, transforms: Array) -> Array:
    """Each box by its own transform, and clipped to what the model saw of the frame."""
    source_start, source_size, target_start, target_size = transforms.reshape(-1, 4, 1, 2).swapaxes(0, 1)
    share = np.minimum(np.maximum((boxes.reshape(-1, 2, 2) - target_start) / target_size, 0), 1)
    return np.asarray(share * source_size + source_start, np.float32).reshape(-1, 4)
