"""Works out the sizes that each free axis will be sent, for a device that must know them beforehand."""

from collections.abc import Mapping

from msgspec.structs import replace

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices.tensorrt import Profile, Ranges, profile_for
from inferlane_worker.images.recipe import recipes_for
from inferlane_worker.loading.inspection import Inspection
from inferlane_worker.models.model import Model
from inferlane_worker.models.signature import spatial_axes
from inferlane_worker.models.text_recipe import IDS, MASK, POSITIONS, TYPES, TextRecipe

# An engine sets memory aside for its largest batch, so this is less than other devices allow.
_DEFAULT_ROWS = 32
# Kernels are chosen for this many tokens.
_USUAL_TOKENS = 128


def plan_shapes(
    config: ModelConfig, inspection: Inspection, on_cpu: Model | None, options: Mapping[str, str]
) -> tuple[Profile, ModelConfig]:
    """The profile, and the configuration with batches that keep within it. Raises SetupError."""
    verdict, sizes = inspection.verdict, config.batch_sizes
    row_axes = verdict.axes(verdict.row_inputs) if verdict.batched else {p.name: 0 for p in inspection.inputs}
    rows = max(sizes) if sizes else config.max_batch or _DEFAULT_ROWS
    # The trials of batching need three rows, and those of a freed axis need six.
    most = max(rows, 6 if inspection.exported else 3)
    ranges = dict.fromkeys(row_axes.items(), (1, rows, most))
    profile = profile_for(inspection.inputs, {**ranges, **_lengths(config, inspection, on_cpu)}, options)
    profiled = [(name, axis) for name, axis in row_axes.items() if profile.most.get(name)]
    if not verdict.batched or verdict.fixed_rows or not profiled or config.batching == "off":
        return profile, config
    least = max(profile.least[name][axis] for name, axis in profiled)
    most = min(profile.most[name][axis] for name, axis in profiled)
    if least > 1 or (sizes and rows > most):
        raise SetupError(
            f"its TensorRT profile has {least} to {most} rows, and must have 1 to {rows if sizes else most}"
        )
    is_given = "trt_profile_max_shapes" in options and not config.max_batch
    return profile, config if sizes else replace(config, max_batch=most if is_given else min(rows, most))


def _lengths(config: ModelConfig, inspection: Inspection, on_cpu: Model | None) -> Ranges:
    ranges = {}
    recipes = recipes_for(on_cpu.inputs, on_cpu.recipes, config.images) if on_cpu else {}
    for port in inspection.inputs:
        name, padding, text = port.name, config.padding, on_cpu and on_cpu.text
        table = recipes[name].config if name in recipes else None
        prepared = [(table.height, table.width)] if table and table.height and table.width else []
        if (axes := spatial_axes(port)) and (image_sizes := config.image_sizes or prepared):
            for axis, lengths in zip(axes, zip(*image_sizes, strict=True), strict=True):
                ranges[name, axis] = (min(lengths), max(lengths), max(lengths))
        elif isinstance(text, TextRecipe) and name in (IDS, MASK, TYPES, POSITIONS):
            most = max([text.info.max_tokens, *((padding and padding.buckets) or ())])
            ranges[name, 1] = (1, min(_USUAL_TOKENS, most), most)
        elif padding and padding.buckets and name in (padding.inputs or [name]):
            ranges[name, padding.axis] = (1, max(padding.buckets), max(padding.buckets))
    return ranges
