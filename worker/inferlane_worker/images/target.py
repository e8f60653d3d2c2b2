"""The tensor that images become: what the model fixes, what the configuration adds, and the defaults."""

from dataclasses import dataclass

import numpy as np

from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.config.tables import ImageConfig, Interpolation, Resize
from inferlane_schemas.wire.images import MAX_PIXELS
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.images.rules import Rule

# The grey with which YOLO models are trained.
_DEFAULT_FILL = 114
# A std from this up to 1 was probably published for pixels from 0 to 1. A smaller one is taken as deliberate:
# 1/257, for example, stretches the levels to 16 bits.
_LEAST_PASTED_STD = 0.05


@dataclass(frozen=True, eq=False)
class Target:
    dtype: str
    color: str
    channels_first: bool
    # None where the axis follows the image.
    width: int | None
    height: int | None
    resize: Resize
    # If set, the rule sizes the image, and overrides the other fields.
    rule: Rule | None
    multiple_of: int
    crop_fraction: float
    fill: int
    interpolation: Interpolation
    antialias: bool
    # One for each channel, on the scale of pixel levels (0 to 255).
    mean: Array
    std: Array
    # [channel, level]: the model's value for each of the 256 levels. Mean, std and dtype are all in here.
    values: Array

    def row_shape(self, width: int, height: int) -> tuple[int, int, int]:
        channels = len(self.values)
        return (channels, height, width) if self.channels_first else (height, width, channels)


def resolve(port: Port, config: ImageConfig, rule: Rule | None = None) -> Target:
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
    step = config.multiple_of or 1
    if (width or step) * (height or step) > MAX_PIXELS:
        raise ValueError(f"width, height and multiple_of ask for more than {MAX_PIXELS} pixels")
    mean, std = _mean_and_std(port, config, count)
    return Target(
        dtype=port.dtype,
        color=color,
        channels_first=channels_first,
        width=width,
        height=height,
        resize="stretch" if config.resize == "auto" else config.resize,
        rule=rule,
        multiple_of=step,
        crop_fraction=config.crop_fraction or 1.0,
        fill=_DEFAULT_FILL if config.fill is None else config.fill,
        interpolation="linear" if config.interpolation == "auto" else config.interpolation,
        antialias=bool(config.antialias),
        mean=mean,
        std=std,
        values=_values(port, mean, std),
    )


def numbers(values: Array) -> str:
    """A value for each channel, as a table would give them."""
    texts = [f"{value:.6g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"


def _mean_and_std(port: Port, config: ImageConfig, channels: int) -> tuple[Array, Array]:
    floating = DTYPES[port.dtype].kind == "f"
    mean, std = config.mean, config.std
    if mean is None and std is None:
        mean, std = (128 if port.dtype == "int8" else 0), (255 if floating else 1)
    means = _per_channel("mean", 0 if mean is None else mean, channels)
    stds = _per_channel("std", 1 if std is None else std, channels)
    _check_scale(means, stds, floating)
    return means, stds


def _check_scale(mean: Array, std: Array, floating: bool) -> None:
    """Refuse numbers that were published for pixels from 0 to 1."""
    small_mean = ((mean >= 0) & (mean < 1)).all() and mean.any()
    small_std = ((std >= _LEAST_PASTED_STD) & (std < 1)).all()
    # A quantised input's scale and zero point can make either of them small.
    if (small_mean or small_std) if floating else (small_mean and small_std):
        right_mean = mean * 255 if small_mean else mean
        right_std = std * 255 if (std <= 1).all() else std
        raise ValueError(
            f"mean = {numbers(mean)} and std = {numbers(std)} are for pixels from 0 to 1, but levels go "
            f"from 0 to 255; write mean = {numbers(right_mean)} and std = {numbers(right_std)}"
        )


def _values(port: Port, mean: Array, std: Array) -> Array:
    dtype = DTYPES[port.dtype]
    with np.errstate(all="ignore"):
        values = (np.arange(256) - mean[:, None]) / std[:, None]
        if not np.isfinite(values.astype(dtype) if dtype.kind == "f" else values).all():
            raise ValueError(f"mean and std must give finite {port.dtype} values; std cannot be 0")
    if dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(values, dtype)


def _per_channel(key: str, value: float | list[float], channels: int) -> Array:
    given = np.atleast_1d(value)
    if len(given) not in (1, channels):
        raise ValueError(f"{key} has {len(given)} values for {channels} channel(s); give one for each")
    return np.broadcast_to(given, channels)
