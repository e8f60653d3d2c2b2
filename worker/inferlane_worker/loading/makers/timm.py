"""The config.json of a timm model, read as `timm.data.create_transform` reads it for evaluation."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.loading.makers import fitting

_FILTERS = {
    "nearest": "nearest",
    "bilinear": "linear",
    "bicubic": "cubic",
    "box": "area",
    "lanczos": "lanczos",
}


class _Sizing(msgspec.Struct):
    # Channels, height and width.
    input_size: tuple[fitting.Length, fitting.Length, fitting.Length]
    test_input_size: tuple[fitting.Length, fitting.Length, fitting.Length] | None = None
    crop_pct: fitting.Fraction = 0.875
    test_crop_pct: fitting.Fraction | None = None
    crop_mode: str = "center"


class _Values(msgspec.Struct):
    mean: fitting.Levels = msgspec.field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: fitting.Levels = msgspec.field(default_factory=lambda: [0.229, 0.224, 0.225])


def settings_in(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if the file is not timm's. Older ones have the settings at the top level."""
    settings = config.get(
        "pretrained_cfg", config if config.keys() >= {"architecture", "input_size"} else None
    )
    if not isinstance(settings, dict):
        return None
    return {key: value for key, value in settings.items() if value is not None}


def recipe(origin: str, settings: dict[str, Any], port: Port) -> Recipe:
    return fitting.recipe_from(
        origin,
        port,
        lambda: _sizing(msgspec.convert(settings, _Sizing), port),
        lambda: _filter(str(settings.get("interpolation", "bicubic"))),
        lambda: fitting.normalised(*msgspec.structs.astuple(msgspec.convert(settings, _Values))),
    )


def names(config: Mapping[str, Any]) -> Any:
    """Each class by its description, such as "tench", or else by its name, such as "n01440764"."""
    settings = (settings_in(config) or {}) | dict(config)
    listed = settings.get("label_names") or settings.get("labels") or []
    described = msgspec.convert(settings.get("label_descriptions") or {}, dict[str, str])
    listed = msgspec.convert(listed, dict[int, str | int] | list[str | int], str_keys=True)
    numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
    return {index: described.get(str(name), name) for index, name in numbered}


def _sizing(sizing: _Sizing, port: Port) -> fitting.Keys:
    (_, height, width), fraction = sizing.input_size, sizing.crop_pct
    # Many models score best at a second, larger size. An export at that size gets its crop too.
    if (test := sizing.test_input_size) and (width, height) != fitting.fixed_axes(port) == (test[2], test[1]):
        (_, height, width), fraction = test, sizing.test_crop_pct or fraction
    resized = math.floor(width / fraction), math.floor(height / fraction)
    if sizing.crop_mode == "squash":
        return fitting.resize_then_crop(resized, (width, height), half_to_even=True)
    if sizing.crop_mode == "center" and width == height:
        return fitting.resize_then_crop(resized[0], (width, height), half_to_even=True)
    raise ValueError(f"Inferlane cannot follow its crop_mode {quoted(sizing.crop_mode)} at {width}x{height}")


def _filter(name: str) -> fitting.Keys:
    if name not in _FILTERS:
        raise ValueError(f"its interpolation {quoted(name)} is none of {', '.join(_FILTERS)}")
    return {"interpolation": _FILTERS[name], "antialias": True}
