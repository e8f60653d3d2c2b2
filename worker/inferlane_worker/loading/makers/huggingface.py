"""A preprocessor_config.json, read as the image processors of transformers read it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.images.rules import ByEdges, Size
from inferlane_worker.loading.makers import fitting
from inferlane_worker.loading.makers.processors import PROCESSORS, Processor

# By Pillow's number for each.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "linear", 3: "cubic", 4: "area"}
_READ_BY_ALL = {
    "do_resize",
    "resample",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "max_size",
    "pad_size",
}
# From this size up, ConvNeXt's processor stretches the image and crops nothing.
_CONVNEXT_STRETCHES = 384

# One number, a height and a width, or edges by their names.
Lengths = fitting.Length | fitting.Pair | dict[str, fitting.Length | None]


class _Sizing(msgspec.Struct):
    size: Lengths
    do_resize: bool = True
    do_center_crop: bool = False
    crop_size: Lengths = 224
    crop_pct: fitting.Fraction = 1.0
    max_size: fitting.Length = 1333
    use_square_size: bool = False
    do_pad: bool = False
    pad_size: Lengths | None = None


class _Values(msgspec.Struct):
    image_mean: fitting.Levels | None = None
    image_std: fitting.Levels | None = None
    do_rescale: bool = True
    rescale_factor: Annotated[float, msgspec.Meta(gt=0)] = 1 / 255
    do_normalize: bool = True
    do_flip_channel_order: bool = False


def recipe(origin: str, content: Mapping[str, Any], model_type: object, port: Port) -> Recipe:
    # A switch that is null is off, and any other null means the default.
    given = {key: value for key, value in content.items() if value is not None}
    given |= {key: False for key in content.keys() - given.keys() if key.startswith("do_")}
    name = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
    processor = _processor(name, model_type)
    if processor:
        read = processor.defaults.keys() | _READ_BY_ALL
        given = processor.defaults | {key: value for key, value in given.items() if key in read}

    def sizing() -> fitting.Keys:
        if processor:
            return _sizing(msgspec.convert(given, _Sizing), processor)
        if name:
            raise ValueError(f"Inferlane cannot follow its processor, {quoted(name)}")
        raise ValueError("it has no image_processor_type, and no config.json names a known model_type")

    return fitting.recipe_from(
        origin,
        port,
        sizing,
        lambda: _filter(given.get("resample", 2)),
        lambda: _values(msgspec.convert(given, _Values)),
    )


def names(config: Mapping[str, Any]) -> Any:
    listed = msgspec.convert(config.get("id2label") or {}, dict[int, str | int], str_keys=True)
    # transformers makes up such names for a model that was given none.
    return {} if all(name == f"LABEL_{index}" for index, name in listed.items()) else listed


def _processor(name: str, model_type: object) -> Processor | None:
    if name:
        return PROCESSORS.get(re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name))
    return next((each for each in PROCESSORS.values() if model_type in each.model_types), None)


def _sizing(sizing: _Sizing, processor: Processor) -> fitting.Keys:
    if not sizing.do_resize:
        raise ValueError("do_resize is false, so it does not say how frames are sized")
    edges = _edges(sizing.size, square=processor.sizing == "square")
    if processor.sizing == "detr" and isinstance(sizing.size, int):
        edges["longest_edge"] = sizing.max_size
    shorter, exact = edges.get("shortest_edge"), _exact(edges)
    if sizing.use_square_size and shorter:
        exact = shorter, shorter
    if sizing.do_pad and sizing.pad_size and not (exact and exact == _exact(_edges(sizing.pad_size, True))):
        raise ValueError("Inferlane cannot pad the right and the bottom of an image, as its pad_size asks")

    if processor.sizing == "convnext" and shorter:
        if shorter >= _CONVNEXT_STRETCHES:
            return fitting.stretch((shorter, shorter))
        return fitting.resize_then_crop(int(shorter / sizing.crop_pct), (shorter, shorter))
    if processor.sizing == "detr" and shorter and "longest_edge" in edges:
        return {"rule": ByEdges(shorter, edges["longest_edge"], processor.step)}
    if sizing.do_center_crop:
        resized = exact or (shorter if processor.sizing == "shorter" else None)
        if resized and (crop := _exact(_edges(sizing.crop_size, square=True))):
            return fitting.resize_then_crop(resized, crop)
    elif exact and processor.sizing != "convnext":
        return fitting.stretch(exact)
    cropped = f"a crop_size of {sizing.crop_size}" if sizing.do_center_crop else "no crop"
    raise ValueError(f"Inferlane cannot follow its size of {sizing.size} with {cropped}")


def _edges(lengths: Lengths, square: bool) -> dict[str, int]:
    if isinstance(lengths, dict):
        return {name: length for name, length in lengths.items() if length}
    if isinstance(lengths, list):
        return {"height": lengths[0], "width": lengths[1]}
    return {"height": lengths, "width": lengths} if square else {"shortest_edge": lengths}


def _exact(edges: dict[str, int]) -> Size | None:
    return (edges["width"], edges["height"]) if edges.keys() == {"width", "height"} else None


def _filter(number: object) -> fitting.Keys:
    if not isinstance(number, int) or number not in _FILTERS:
        raise ValueError(f"its resample is {number!r}, and Inferlane has Pillow's filters 0 to 4")
    return {"interpolation": _FILTERS[number], "antialias": True}


def _values(values: _Values) -> fitting.Keys:
    mean: fitting.Levels = 0.0
    std: fitting.Levels = 1.0
    if values.do_normalize and values.image_mean is not None and values.image_std is not None:
        mean, std = values.image_mean, values.image_std
    keys = fitting.normalised(mean, std, values.rescale_factor if values.do_rescale else 1)
    return keys | {"color": "bgr"} if values.do_flip_channel_order else keys
