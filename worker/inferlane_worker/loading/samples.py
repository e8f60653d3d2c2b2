"""Makes up inputs that a model accepts."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING
from inferlane_worker.models.model import Execute, ExecutionError
from inferlane_worker.models.signature import spatial_axes

Shapes = dict[str, tuple[int, ...]]

# Sizes for free axes. Image models often need a multiple of 32, or the size they were trained at.
_IMAGE_LENGTHS = (64, 32, 224, 48, 28, 256, 3, 1)
_OTHER_LENGTHS = (16, 7, 32, 64, 128, 1024, 4, 3, 2, 1)
_MAX_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Sample:
    feed: Feed
    outputs: list[Array]


def find_samples(
    run: Execute,
    ports: Sequence[Port],
    row_axes: Mapping[str, int],
    size: tuple[int, int] | None = None,
    usual: Shapes | None = None,
) -> Iterator[Sample]:
    """Feeds that run, no two with the same shapes. Each free axis among `row_axes` has one row.

    `usual` has shapes that the device is known to take, which are the last to be tried.
    """
    required = [port for port in ports if not port.optional]
    guesses = _guesses(required, row_axes, size)
    if usual and guesses and not size:
        known = {
            p.name: _one_row(usual[p.name], p, row_axes.get(p.name)) for p in required if p.name in usual
        }
        guesses += [shapes] if (shapes := guesses[0] | known) not in guesses else []
    with contextlib.suppress(TimeoutError):
        for shapes in guesses:
            # One is a valid id, mask, length and divisor nearly everywhere; zero is the next best guess.
            for integer in (1, 0) if any("int" in port.dtype for port in required) else (1,):
                rng = np.random.default_rng(0)
                feed = {port.name: _plain(port.dtype, shapes[port.name], integer, rng) for port in required}
                try:
                    outputs = run(feed)
                except ExecutionError:
                    continue
                yield Sample(feed, outputs)
                break


def _one_row(shape: tuple[int, ...], port: Port, row_axis: int | None) -> tuple[int, ...]:
    is_free = row_axis is not None and not (port.shape and isinstance(port.shape[row_axis], int))
    return tuple(1 if is_free and axis == row_axis else size for axis, size in enumerate(shape))


def _guesses(
    ports: Sequence[Port], row_axes: Mapping[str, int], size: tuple[int, int] | None
) -> list[Shapes]:
    images = any(len(port.shape or ()) >= 4 for port in ports)
    guesses: list[Shapes] = []
    for length in _IMAGE_LENGTHS if images else _OTHER_LENGTHS:
        for channels in (length, 3, 1):
            shapes = {p.name: _shape(p, row_axes.get(p.name), length, channels, size) for p in ports}
            if shapes not in guesses and sum(map(prod, shapes.values())) <= _MAX_ELEMENTS:
                guesses.append(shapes)
    return guesses


def _shape(
    port: Port, row_axis: int | None, length: int, channels: int, size: tuple[int, int] | None
) -> tuple[int, ...]:
    declared = ("?", "?") if port.shape is None else port.shape
    guess = {}
    if len(declared) == 4 and all(isinstance(axis, str) for axis in declared[1:]):
        guess[1] = channels
    if row_axis is not None:
        guess[row_axis] = 1
    if size and (axes := spatial_axes(port)):
        guess.update(zip(axes, size, strict=True))
    return tuple(axis if isinstance(axis, int) else guess.get(i, length) for i, axis in enumerate(declared))


def _plain(dtype: str, shape: tuple[int, ...], integer: int, rng: np.random.Generator) -> Array:
    if dtype == STRING:
        return np.full(shape, "1", dtype=object)
    if dtype == "bool" or "int" in dtype:
        return np.full(shape, integer, dtype=dtype)
    return np.asarray(rng.uniform(0.1, 1.0, shape), dtype=dtype)
