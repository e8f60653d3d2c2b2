"""Which kind of detector a model is, from its metadata or its config.json."""

from collections.abc import Mapping

from inferlane_schemas.wire.detection import Kind
from inferlane_worker.loading.makers import ultralytics
from inferlane_worker.models.files.side_files import CONFIG, SideFile

# By transformers' `model_type`: heads with a softmax and a column for "no object", and heads with a sigmoid.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("detr", "table-transformer", "yolos"), "detr"),
    **dict.fromkeys(("conditional_detr", "deformable_detr", "rt_detr", "rt_detr_v2", "d_fine"), "rfdetr"),
}


def find_kind(metadata: Mapping[str, str], files: Mapping[str, SideFile], ranks: list[int]) -> Kind | None:
    """`ranks` are those of the outputs."""
    if ultralytics.is_export(metadata):
        # YOLOv5 names no task, and its classifiers have an output of two axes.
        task = metadata.get("task") or ("detect" if ranks[:1] == [3] else "")
        return "yolo-generic" if task == "detect" else None
    config = files.get(CONFIG, SideFile(CONFIG)).content
    is_detector = "ObjectDetection" in str(config.get("architectures"))
    return _KINDS.get(str(config.get("model_type"))) if is_detector else None
