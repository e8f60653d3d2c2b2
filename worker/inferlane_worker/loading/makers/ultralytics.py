"""The metadata of an Ultralytics export, read as its predictor reads it. Values are Python literals."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.metadata import read_literal
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.images.rules import Size, ThinBars
from inferlane_worker.loading.makers import fitting

ORIGIN = "the Ultralytics metadata"
_LETTERBOXED_TASKS = ("detect", "segment", "semantic", "pose", "obb")


def is_export(metadata: Mapping[str, str]) -> bool:
    """The exporter of YOLOv5 writes only `stride` and `names`."""
    return metadata.get("author") == "Ultralytics" or metadata.keys() >= {"stride", "names"}


def recipe(metadata: Mapping[str, str], port: Port, outputs: Sequence[Port]) -> Recipe:
    # YOLOv5 names no task. Its classifiers have an output of two axes, and are prepared in another way.
    task = metadata.get("task") or ("detect" if len(outputs[0].shape or ()) == 3 else "")
    # Older exports of RT-DETR name it only in their description.
    is_detr = bool(re.search("rt-?detr", metadata.get("head") or metadata.get("description", ""), re.I))
    return fitting.recipe_from(
        ORIGIN,
        port,
        lambda: _resizing(task, is_detr),
        lambda: _sizing(metadata, port, task, is_detr),
        lambda: fitting.normalised(0, 1),
    )


def names(metadata: Mapping[str, str]) -> Any:
    return _literal(metadata, "names", dict[int, str | int] | list[str | int]) if "names" in metadata else []


def _resizing(task: str, is_detr: bool) -> fitting.Keys:
    if task == "classify":
        return {"resize": "center_crop", "antialias": True}
    if task == "depth" or is_detr:
        return {"resize": "stretch"}
    if task in _LETTERBOXED_TASKS:
        return {"resize": "letterbox"}
    raise ValueError(
        f"its task {quoted(task)} is not one that Inferlane knows" if task else "it names no task"
    )


def _sizing(metadata: Mapping[str, str], port: Port, task: str, is_detr: bool) -> fitting.Keys:
    size = _size(metadata, port)
    if task == "classify":
        if size[0] != size[1]:
            return fitting.stretch(size)
        return fitting.resize_then_crop(size[0], size, half_to_even=True)
    keys: fitting.Keys = {"width": size[0], "height": size[1]}
    if task in _LETTERBOXED_TASKS and not is_detr and fitting.fixed_axes(port) == (None, None):
        stride = _literal(metadata, "stride", fitting.Length)
        keys |= {"multiple_of": stride, "rule": ThinBars(size, stride)}
    return keys


def _size(metadata: Mapping[str, str], port: Port) -> Size:
    width, height = fitting.fixed_axes(port)
    if "imgsz" not in metadata and width and height:
        return width, height
    size = _literal(metadata, "imgsz", fitting.Length | fitting.Pair)
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def _literal(metadata: Mapping[str, str], key: str, kind: Any) -> Any:
    if key not in metadata:
        raise ValueError(f"it has no {key}")
    try:
        return msgspec.convert(read_literal(metadata[key]), kind)
    except msgspec.ValidationError:
        raise ValueError(f"its {key}, {quoted(metadata[key])}, is not as Ultralytics writes it") from None
