"""The tensor that images become: what the model fixes, what the configuration adds, and the defaults."""

from dataclasses import dataclass

import numpy as np

from inferlane_schemas.image_config import ImageConfig
from inferlane_schemas.images import MAX_PIXELS
from inferlane_schemas.layout import describe
from inferlane_schemas.model_info import Port
from inferlane_schemas.tensors import DTYPES, Array


@dataclass(frozen=True, eq=False)
class Target:
    config: ImageConfig
    dtype: str
    color: str
    channels_first: bool
    # None where the axis follows the image.
    width: int | None
    height: int | None
    # [channel, level]: the model's value for each of the 256 levels. Mean, std and dtype are all in here.
    values: Array

    def row_shape(self, width: int, height: int) -> tuple[int, int, int]:
        channels = len(self.values)
        return (channels, height, width) if self.channels_first else (height, width, channels)


def resolve(port: Port, config: ImageConfig) -> Target:
    """Raises ValueError if the input takes no images, or the configuration contradicts it."""
    declared = describe(port.dtype, port.shape)
    shape = ("N", "?", "?", "?") if port.shape is None else port.shape
    if len(shape) != 4 or port.dtype not in DTYPES or DTYPES[port.dtype].kind not in "iuf":
        raise ValueError(f"images need an input of numbers with 4 axes, NCHW or NHWC, but it is {declared}")
    _, first, middle, last = (size if isinstance(size, int) else None for size in shape)
    if config.layout:
        channels_first = config.layout == "nchw"
    else:
        channels_first = first == 3 or (last != 3 and (first == 1 or (last != 1 and first is None)))
    channels, height, width = (first, middle, last) if channels_first else (last, first, middle)
    if channels not in (1, 3, None):
        layout = f" as {config.layout}" if config.layout else ""
        raise ValueError(f"images have 1 or 3 channels, which does not fit {declared}{layout}")

    color = config.color or ("gray" if channels == 1 else "rgb")
    count = 1 if color == "gray" else 3
    if channels not in (count, None):
        raise ValueError(f'color = "{color}" has {count} channel(s), but the input is {declared}')
    for key, fixed, wanted in (("width", width, config.width), ("height", height, config.height)):
        if fixed is not None and wanted not in (fixed, None):
            raise ValueError(f"{key} = {wanted}, but the input is {declared}; remove {key}")
    width, height = width or config.width, height or config.height
    if (width or config.multiple_of) * (height or config.multiple_of) > MAX_PIXELS:
        raise ValueError(f"width, height and multiple_of ask for more than {MAX_PIXELS} pixels")
    return Target(config, port.dtype, color, channels_first, width, height, _values(port, config, count))


def _values(port: Port, config: ImageConfig, channels: int) -> Array:
    dtype = DTYPES[port.dtype]
    mean, std = config.mean, config.std
    if mean is None and std is None:
        mean, std = (128 if port.dtype == "int8" else 0), (255 if dtype.kind == "f" else 1)
    offset = _per_channel("mean", 0 if mean is None else mean, channels)
    scale = _per_channel("std", 1 if std is None else std, channels)
    with np.errstate(all="ignore"):
        values = (np.arange(256) - offset) / scale
        if not np.isfinite(values.astype(dtype) if dtype.kind == "f" else values).all():
            raise ValueError(f"mean and std must give finite {port.dtype} values; std cannot be 0")
    if dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(values, dtype)


def _per_channel(key: str, value: float | list[float], channels: int) -> Array:
    numbers = np.atleast_1d(value)
    if len(numbers) not in (1, channels):
        raise ValueError(f"{key} has {len(numbers)} values for {channels} channel(s); give one for each")
    return np.broadcast_to(numbers[:, None], (channels, 1))
