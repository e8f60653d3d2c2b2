"""The names of a model's classes, from its metadata or its config.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from inferlane_schemas.arrays.topk import NO_LABELS
from inferlane_schemas.errors import SetupError, printable
from inferlane_schemas.labels import read_label_file
from inferlane_worker.loading.makers import huggingface, timm, ultralytics
from inferlane_worker.models.files.side_files import CONFIG, SideFile

Shape = tuple[int | str, ...] | None
_MAX_CLASSES = 1 << 20


def find_labels(
    metadata: Mapping[str, str], files: Mapping[str, SideFile], shapes: Sequence[Shape]
) -> tuple[tuple[str, ...], str | None]:
    """The names, or else why those that were found are not used. `shapes` are those of the outputs."""
    config = files.get(CONFIG, SideFile(CONFIG))
    origin = ultralytics.ORIGIN if ultralytics.is_export(metadata) else config.name
    try:
        if ultralytics.is_export(metadata):
            return _in_order(ultralytics.names(metadata)), None
        if config.fault:
            raise ValueError(config.fault)
        names = timm.names(config.content) if timm.settings_in(config.content) else None
        labels = _in_order(names or huggingface.names(config.content))
        # DETR scores one more class, "no object", which has no name.
        is_detector = "ObjectDetection" in str(config.content.get("architectures"))
        counts = {len(labels), len(labels) + is_detector}
        if labels and not any(_may_have_classes(shape, counts) for shape in shapes):
            got = ", ".join(str(list(shape or ())) for shape in shapes[:4])
            raise ValueError(f"it names {len(labels)} classes, but the outputs are {got}")
    except (ValueError, msgspec.ValidationError) as error:
        return (), f"{NO_LABELS} from {origin}: {printable(str(error)[:300])}"
    return labels, None


def labels_from(path: Path, classes: int | None) -> tuple[str, ...]:
    """The names in the file of a model's `labels` key. Raises SetupError."""
    try:
        file = read_label_file(path)
        if classes is not None:
            file.check_count(classes)
        return _in_order(file.names)
    except OSError as error:
        raise SetupError(f"cannot read labels {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(printable(str(error))) from None


def _in_order(names: Any) -> tuple[str, ...]:
    numbered = names if isinstance(names, dict) else dict(enumerate(names))
    if any(not 0 <= index < _MAX_CLASSES for index in numbered):
        raise ValueError(f"its class numbers are not all from 0 to {_MAX_CLASSES - 1}")
    labels = (str(numbered.get(index, "")) for index in range(max(numbered, default=-1) + 1))
    # JSON and Python literals can spell half a surrogate pair, which no message can carry.
    return tuple(label.encode(errors="replace").decode() for label in labels)


def _may_have_classes(shape: Shape, counts: set[int]) -> bool:
    """Classes are on the last axis, or on the second for a map of them."""
    if shape is None:
        return True
    axes = {*shape[-1:], *(shape[1:2] if len(shape) == 4 else ())}
    return any(isinstance(size, str) or size in counts for size in axes)
