"""A model's `images` table: how a frame becomes one of its inputs."""

from typing import Annotated, Literal

from msgspec import Meta

from inferlane_schemas.config.section import Positive, Section

Resize = Literal["stretch", "letterbox", "center_crop"]
Interpolation = Literal["linear", "area", "cubic", "lanczos", "nearest"]


class ImageConfig(Section):
    """How a frame becomes one input. A key left unset comes from the model's files, or has its default."""

    resize: Literal["auto", Resize] = "auto"
    interpolation: Literal["auto", Interpolation] = "auto"
    # Resize as Pillow does: the filter widens as the image shrinks, so that every pixel counts.
    antialias: bool | None = None
    color: Literal["rgb", "bgr", "gray"] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    width: Positive | None = None
    height: Positive | None = None
    # Axes that neither the model nor this table fixes are rounded to a multiple of this.
    multiple_of: Positive | None = None
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    # The grey level of a letterbox's bars.
    fill: Annotated[int, Meta(ge=0, le=255)] | None = None
    # How much of the largest centred box a center_crop keeps, each way.
    crop_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
