"""A model's classes: their names, and for a detector its kind and its `detect` table, checked at load."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from inferlane_schemas.arrays.topk import declared_classes
from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.detection.decoding import count_classes
from inferlane_schemas.detection.layouts import image_size
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.detection import NO_KIND, Detect, asked_by, class_numbers
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.loading.inspection import Inspection
from inferlane_worker.loading.makers.detectors import find_kind
from inferlane_worker.loading.makers.labels import Shape, find_labels, labels_from
from inferlane_worker.loading.samples import Sample


class Classes(NamedTuple):
    detect: Detect
    labels: tuple[str, ...]
    # Why labels that were found are not used.
    note: str | None


def find_classes(
    config: ModelConfig,
    inspection: Inspection,
    outputs: Sequence[Port],
    shapes: Sequence[Shape],
    sample: Sample | None,
) -> Classes:
    """Raises SetupError."""
    files, detect = (inspection.metadata, inspection.side_files), asked_by(config.detect) or Detect()
    found = find_kind(*files, [len(shape or ()) for shape in shapes])
    if not (kind := detect.kind or found) and config.detect:
        raise SetupError(NO_KIND)
    if {kind, found} == {"detr", "rfdetr"}:
        raise SetupError(f'its config.json makes it a detector of the kind "{found}"; remove detect.kind')
    try:
        count = None if kind or len(shapes[0] or ()) > 2 else declared_classes(outputs)
        sizes = [
            size for array in (sample.feed.values() if sample else ()) if (size := image_size(array.shape))
        ]
        if kind and sample and sizes and (config.detect or config.labels):
            named = {port.name: array for port, array in zip(outputs, sample.outputs, strict=False)}
            count = count_classes(kind, named, *sizes[0], inspection.metadata)
        labels, note = (
            (labels_from(config.labels, count), None) if config.labels else find_labels(*files, shapes)
        )
        class_numbers(detect.classes or (), labels)
    except ValueError as error:
        raise SetupError(str(error)) from None
    return Classes(structs.replace(detect, kind=kind), labels, note)
