"""Chooses the file that says how a model's frames are prepared, and the input that it applies to."""

from collections.abc import Mapping, Sequence

from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.recipe import Recipe
from inferlane_worker.images.target import resolve
from inferlane_worker.loading.makers import huggingface, timm, ultralytics
from inferlane_worker.models.files.side_files import CONFIG, PREPROCESSOR, PROCESSOR, SideFile

# What transformers and Ultralytics call the input of an export.
_HUGGING_FACE_INPUT = "pixel_values"
_USUAL_INPUTS = (_HUGGING_FACE_INPUT, "images")


def find_recipes(
    metadata: Mapping[str, str],
    files: Mapping[str, SideFile],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
) -> dict[str, Recipe]:
    """The makers' recipes, by the name of the input that each applies to."""
    ports = [port for port in inputs if _takes_images(port)]
    ports = [port for port in ports if port.name in _USUAL_INPUTS][:1] or ports
    found = {port.name: recipe for port in ports if (recipe := _recipe(metadata, files, port, outputs))}
    if len(ports) > 1:
        fault = f"it does not say which of the inputs {', '.join(quoted(p.name) for p in ports)} it is for"
        return {name: Recipe(recipe.origin, fault=fault) for name, recipe in found.items()}
    return found


def _takes_images(port: Port) -> bool:
    try:
        resolve(port, ImageConfig())
    except ValueError:
        return False
    return not port.optional


def _recipe(
    metadata: Mapping[str, str], files: Mapping[str, SideFile], port: Port, outputs: Sequence[Port]
) -> Recipe | None:
    if ultralytics.is_export(metadata):
        return ultralytics.recipe(metadata, port, outputs)
    config = files.get(CONFIG, SideFile(CONFIG))
    model_type = config.content.get("model_type")
    for file in (files[name] for name in (PROCESSOR, PREPROCESSOR) if name in files):
        if file.fault:
            return Recipe(file.name, fault=file.fault)
        settings = file.content if file is files.get(PREPROCESSOR) else file.content.get("image_processor")
        if isinstance(settings, dict):
            return huggingface.recipe(file.name, settings, model_type, port)
    if config.fault:
        return Recipe(config.name, fault=config.fault)
    if settings := timm.settings_in(config.content):
        return timm.recipe(config.name, settings, port)
    if model_type and port.name == _HUGGING_FACE_INPUT:
        return Recipe(config.name, fault=f"it is a Hugging Face model's, but its {PREPROCESSOR} is missing")
    return None
