"""What the ONNX metadata of Ultralytics and YOLOv5 says about a head. Its values are Python literals."""

import ast
from collections.abc import Mapping
from functools import lru_cache

from inferlane.detection._heads import Declared, WrongHead
from inferlane_schemas.errors import quoted

_OTHER_TASKS = ("segment", "pose", "obb", "classify")
_MAX_LITERAL_CHARACTERS = 1 << 20


@lru_cache(maxsize=64)
def _literal(text: str) -> object:
    """None for any other text, as other makers may use the same keys in their own way."""
    try:
        return ast.literal_eval(text) if len(text) <= _MAX_LITERAL_CHARACTERS else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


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
    )
