"""What the ONNX metadata of Ultralytics and YOLOv5 says about a head. Its values are Python literals."""

from collections.abc import Mapping
from functools import lru_cache

from inferlane.detection._heads import Declared, WrongHead
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.metadata import read_literal

_OTHER_TASKS = ("segment", "pose", "obb", "classify")
_literal = lru_cache(maxsize=64)(read_literal)


def read_metadata(metadata: Mapping[str, str]) -> Declared:
    task = metadata.get("task", "detect")
    if task in _OTHER_TASKS or (task != "detect" and metadata.get("author") == "Ultralytics"):
        raise WrongHead(f"its metadata gives the task {quoted(task)}; use a model that was made to detect")
    if metadata.get("head") == "RTDETRDecoder":
        raise WrongHead("its metadata names Ultralytics' RT-DETR head, which is not supported")
    names, arguments, end_to_end = (_literal(metadata.get(key, "")) for key in ("names", "args", "end2end"))
    # An export with nms=True gives finished boxes too.
    if isinstance(arguments, dict) and arguments.get("nms") is True:
        end_to_end = True
    return Declared(
        classes=len(names) if names and isinstance(names, dict | list) else None,
        end_to_end=end_to_end if isinstance(end_to_end, bool) else None,
        by_ultralytics=metadata.keys() >= {"stride", "names"},
    )
