"""Builds a recipe from what a file says, keeping each part that can be followed and that fits the model."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.errors import printable
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.images.rules import ByEdges, ResizeThenCrop, Rule, Size, ThinBars
from inferlane_worker.images.target import numbers, resolve

Length = Annotated[int, msgspec.Meta(ge=1, le=8192)]
# A height and a width. Not a tuple: in msgspec 0.23, the union of one with `Length` crashes the process.
Pair = Annotated[list[Length], msgspec.Meta(min_length=2, max_length=2)]
Fraction = Annotated[float, msgspec.Meta(ge=0.01, le=100)]
Levels = float | list[float]
# Keys of an images table, and under "rule" the makers' own arithmetic for the size.
Keys = dict[str, Any]


def recipe_from(origin: str, port: Port, *parts: Callable[[], Keys]) -> Recipe:
    """Each part gives some keys, or raises ValueError with the reason why it cannot be followed."""
    keys: Keys = {}
    faults = []
    for part in parts:
        try:
            keys |= part()
        except (ValueError, msgspec.ValidationError) as error:
            faults.append(printable(str(error)[:300]))
    rule: Rule | None = keys.pop("rule", None)
    config = ImageConfig(**keys)
    if fault := _size_fault(port, config, rule):
        faults.append(fault)
        config, rule = replace(config, width=None, height=None), None
    if fault := _value_fault(port, config):
        faults.append(fault)
        config = replace(config, mean=None, std=None, color=None)
    return Recipe(origin, config, rule, ", and ".join(dict.fromkeys(faults)) or None)


def fixed_axes(port: Port) -> tuple[int | None, int | None]:
    """The width and the height that the model fixes."""
    target = resolve(port, ImageConfig())
    return target.width, target.height


def stretch(size: Size) -> Keys:
    return {"resize": "stretch", "width": size[0], "height": size[1]}


def resize_then_crop(resized: int | Size, crop: Size, half_to_even: bool = False) -> Keys:
    if resized == crop:
        return stretch(crop)
    width, height = (resized, resized) if isinstance(resized, int) else resized
    if crop[0] > width or crop[1] > height:
        raise ValueError(
            f"its crop of {crop[0]}x{crop[1]} is larger than the resized image, and needs padding"
        )
    return stretch(crop) | {
        "resize": "center_crop",
        "crop_fraction": max(crop[0] / width, crop[1] / height),
        "rule": ResizeThenCrop(resized, crop, half_to_even),
    }


def normalised(mean: Levels, std: Levels, scale: float = 1 / 255) -> Keys:
    """The keys for (level * scale - mean) / std."""
    # Rounding keeps a std of exactly one level from coming out just under it.
    mean, std = ((np.array(value) / scale).round(9).tolist() for value in (mean, std))
    return {"mean": mean, "std": std}


def _size_fault(port: Port, config: ImageConfig, rule: Rule | None) -> str | None:
    width, height = fixed_axes(port)
    declared = describe(port.dtype, port.shape)
    if isinstance(rule, ByEdges | ThinBars) and (width or height):
        return f"its rule ({rule}) needs a free width and height, but the input is {declared}"
    if config.width and (width not in (None, config.width) or height not in (None, config.height)):
        return f"it makes images of {config.width}x{config.height}, but the input is {declared}"
    return None


def _value_fault(port: Port, config: ImageConfig) -> str | None:
    try:
        target = resolve(port, config)
    except ValueError as error:
        return str(error)
    if config.std is not None and "int" in port.dtype and {*target.std} != {1}:
        return f"it divides levels by {numbers(target.std)}, but the input is {port.dtype}"
    return None
