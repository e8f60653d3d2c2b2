"""A detector's outputs as boxes in the pixels of the frames that were sent, for requests with `detect`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import astuple

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.detection.decoding import Settings, decode_with
from inferlane_schemas.detection.layouts import SIZES_INPUT, image_size
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, choices, quoted
from inferlane_schemas.wire.common import Signature
from inferlane_schemas.wire.detection import CANNOT_DETECT, NO_KIND, Detect
from inferlane_worker.models.model import Model

_DEFAULTS = Detect(min_score=0.25, limit=300, per_class=True)
# For heads that give many boxes for one object.
_DEFAULT_IOU = 0.45


def class_numbers(classes: Iterable[int | str], labels: Sequence[str]) -> frozenset[int]:
    """Several classes may share a name. Raises ValueError."""
    numbers = set()
    for each in classes:
        if isinstance(each, int):
            if labels and each >= len(labels):
                raise ValueError(f"detect.classes has {each}, but its classes are 0 to {len(labels) - 1}")
            numbers.add(each)
        elif named := {i for i, label in enumerate(labels) if label and label.casefold() == each.casefold()}:
            numbers |= named
        else:
            known = list(filter(None, labels))
            advice = choices(each, known) if known else "give numbers, or set labels to a file of names"
            raise ValueError(f"detect.classes has {quoted(each)}, but no class has that name; {advice}")
    return frozenset(numbers)


def _refusal(model: Model, reason: object) -> InferenceError:
    return InferenceError(INVALID_INPUT, f"model {quoted(model.name)} {CANNOT_DETECT}: {reason}")


def settings_for(model: Model, asked: Detect) -> Settings:
    """Raises InferenceError."""
    layers = zip(*map(astuple, (asked, model.detect, _DEFAULTS)), strict=True)
    kind, min_score, max_iou, classes, limit, per_class = (
        next((each for each in values if each is not None), None) for values in layers
    )
    if not kind:
        raise _refusal(model, NO_KIND)
    assert min_score is not None and limit
    try:
        numbers = class_numbers(classes, model.labels) if classes else None
    except ValueError as error:
        raise _refusal(model, error) from None
    return Settings(kind, min_score, max_iou, _DEFAULT_IOU, bool(per_class), limit, numbers)


def detections(
    model: Model,
    asked: Detect,
    inputs: Signature,
    outputs: Mapping[str, Array],
    transforms: Sequence[Array],
    sizes: Array | None,
) -> dict[str, Array]:
    """One package's boxes. `transforms` are those of its frames, if it had any. Raises InferenceError."""
    images = {
        size for spec in inputs if spec.name not in model.slot_names and (size := image_size(spec.shape))
    }
    if len(images) != 1 or len(transforms) > 1:
        raise _refusal(model, "it must take exactly one image, with four axes")
    width, height = images.pop()
    if sizes is not None and not (sizes.shape[-1:] == (2,) and (sizes == (width, height)).all()):
        raise _refusal(model, f"{SIZES_INPUT} must be the input's own size, [{width}, {height}]")
    try:
        found = decode_with(settings_for(model, asked), outputs, width, height, model.metadata)
    except ValueError as error:
        raise _refusal(model, error) from None
    rows = np.repeat(np.arange(len(found), dtype=np.int64), [len(each) for each in found])
    table = np.concatenate([np.empty((0, 6), np.float32), *found])
    boxes = table[:, :4]
    if transforms:
        if len(found) > len(transforms[0]):
            raise _refusal(model, f"it gives boxes for {len(found)} images, but got {len(transforms[0])}")
        boxes = _in_frames(boxes, transforms[0][rows])
    # A box may lie wholly on a letterbox's bar.
    seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    index = table[seen, 5].astype(np.int64)
    return {"boxes": boxes[seen], "score": table[seen, 4], "index": index, "row": rows[seen]}


def _in_frames(boxes: Array, transforms: Array) -> Array:
    """Each box by its own transform, and clipped to what the model saw of the frame."""
    source_start, source_size, target_start, target_size = (
        np.tile(pair, 2) for pair in np.split(transforms, 4, axis=1)
    )
    share = ((boxes - target_start) / target_size).clip(0, 1)
    return np.asarray(share * source_size + source_start, np.float32)
