"""How one input's frames are prepared: what the model's files say, overridden by its `images` table."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import asdict

from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port, Preparation
from inferlane_worker.images.rules import Rule
from inferlane_worker.images.target import Target, numbers, resolve

# A table that sets any key of a group replaces all of the group.
_GROUPS = ({"mean", "std"}, {"width", "height"})
_SIZING_KEYS = {"resize", "width", "height", "multiple_of", "crop_fraction"}
_TABLE = "the images table"


@dataclass(frozen=True)
class Recipe:
    origin: str = "the defaults"
    config: ImageConfig = field(default_factory=ImageConfig)
    # The makers' own arithmetic, which the sizing keys of `config` come close to.
    rule: Rule | None = None
    # Why frames must be refused. `config` then holds the parts that could be followed.
    fault: str | None = None


def recipes_for(
    inputs: Sequence[Port], found: Mapping[str, Recipe], tables: Mapping[str, ImageConfig]
) -> dict[str, Recipe]:
    """A recipe for each input. `found` is what the model's own files say."""
    return {port.name: _combined(found.get(port.name), tables.get(port.name)) for port in inputs}


def _combined(found: Recipe | None, table: ImageConfig | None) -> Recipe:
    if table is None:
        return found or Recipe()
    if found is None:
        return Recipe(_TABLE, table)
    given = _set_keys(table)
    replaced = set(given).union(*(group for group in _GROUPS if group & given.keys()))
    if "interpolation" in given:
        replaced.add("antialias")
    kept = {key: value for key, value in _set_keys(found.config).items() if key not in replaced}
    # Mean and std are listed in the order of the colours, so swapping rgb and bgr reverses them.
    if {table.color, found.config.color or "rgb"} == {"rgb", "bgr"}:
        kept |= {key: value[::-1] for key, value in kept.items() if isinstance(value, list)}
    rule = None if _SIZING_KEYS & given.keys() else found.rule
    return Recipe(f"{_TABLE} over {found.origin}" if kept else _TABLE, ImageConfig(**kept, **given), rule)


def _set_keys(config: ImageConfig) -> dict[str, Any]:
    return {key: value for key, value in asdict(config).items() if value not in (None, "auto")}


def refusal(name: str, recipe: Recipe) -> str:
    """Why the input of this name takes no frames, and what to do."""
    return (
        f"{recipe.origin}: {recipe.fault}; send tensors, or say how to prepare frames in the model's "
        f"images table for {quoted(name)}"
    )


def preparations(inputs: Sequence[Port], recipes: Mapping[str, Recipe]) -> tuple[Preparation, ...]:
    """For `check` and `status`. Inputs that cannot be images are left out."""
    described = []
    for port in inputs:
        recipe = recipes[port.name]
        if recipe.fault:
            described.append(Preparation(port.name, recipe.origin, refusal=refusal(port.name, recipe)))
        elif port.shape is not None or recipe != Recipe():
            with suppress(ValueError):
                steps = _steps(resolve(port, recipe.config, recipe.rule))
                described.append(Preparation(port.name, recipe.origin, steps))
    return tuple(described)


def _steps(target: Target) -> str:
    sizing = str(target.rule or _sizing(target))
    bars = f", fill {target.fill}" if target.resize == "letterbox" else ""
    filtering = f"{'antialiased ' if target.antialias else ''}{target.interpolation}"
    return (
        f"{sizing}{bars}, {filtering}, {target.color}, mean {numbers(target.mean)}, std {numbers(target.std)}"
    )


def _sizing(target: Target) -> str:
    how: str = target.resize
    if how == "center_crop" and target.crop_fraction != 1:
        how += f" {target.crop_fraction:.4g}"
    if target.width and target.height:
        return f"{how} to {target.width}x{target.height}"
    size = "its own size"
    if target.width or target.height:
        size = f"a width of {target.width}" if target.width else f"a height of {target.height}"
    return f"{how} to {size}" + (f", in multiples of {target.multiple_of}" if target.multiple_of > 1 else "")
