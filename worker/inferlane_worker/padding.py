"""Lets requests of different lengths share a batch: which axes grow, to what, and which shrink again."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_schemas.layout import STRING
from inferlane_schemas.tensors import Array
from inferlane_worker.model import Model, RunError

# Without configured buckets: lengths up to this share one, and each next is this much longer.
_SHORTEST_BUCKET = 8
_BUCKET_GROWTH = 1.25


@dataclass(frozen=True)
class Padding:
    axis: int
    values: Mapping[str, float]
    # The axis of each output that is cut back to the request's own length.
    trim: Mapping[str, int]
    buckets: tuple[int, ...]

    def bucket(self, length: int) -> int:
        """The longest length that shares a batch with this one."""
        if self.buckets:
            return next((bucket for bucket in self.buckets if bucket >= length), length)
        bucket = _SHORTEST_BUCKET
        while bucket < length:
            bucket = math.ceil(bucket * _BUCKET_GROWTH)
        return bucket

    def trimmed(self, name: str, output: Array, length: int) -> Array:
        axis = self.trim.get(name)
        return output if axis is None else output[(slice(None),) * axis + (slice(length),)]


def padding_for(model: Model) -> Padding | None:
    """Resolve the model's `padding` table, or raise `SetupError`."""
    config = model.config.padding
    if config is None:
        return None
    if not model.verdict.batched:
        raise _refusal(model, f"the model runs unbatched ({model.verdict.reason}); remove the table")
    free = {
        port.name: port.shape and port.shape[config.axis]
        for port in model.inputs
        if port.name in model.verdict.row_inputs
        and port.dtype != STRING
        and (
            port.shape is None or (len(port.shape) > config.axis and isinstance(port.shape[config.axis], str))
        )
    }
    if not free:
        raise _refusal(model, f"no input is free on axis {config.axis}; set axis to the one that varies")
    names = config.inputs or list(free)
    values = config.value if isinstance(config.value, dict) else dict.fromkeys(names, config.value)
    for name in [*names, *values]:
        if name not in (known := names if name not in names else free):
            raise _refusal(
                model, f"{quoted(name)} is not an input padded on axis {config.axis}; {choices(name, known)}"
            )
    if config.trim is None:
        symbols = {free[name] for name in names}
        trim = {
            port.name: axis
            for port in model.outputs
            for axis, size in enumerate(port.shape or ())
            if axis and size in symbols and port.name in model.verdict.row_outputs
        }
    else:
        trim = config.trim if isinstance(config.trim, dict) else dict.fromkeys(config.trim, config.axis)
    for name in trim:
        if name not in model.verdict.row_outputs:
            advice = choices(name, model.verdict.row_outputs)
            raise _refusal(model, f"trim names {quoted(name)}, which is no output with rows; {advice}")
    fills = {name: values.get(name, 0) for name in names}
    padding = Padding(config.axis, fills, trim, tuple(sorted(config.buckets or ())))
    if model.samples and model.config.batching == "auto":
        _check_harmless(model, padding)
    return padding


def _check_harmless(model: Model, padding: Padding) -> None:
    feed = model.samples[0]
    length = feed[next(iter(padding.values))].shape[padding.axis]
    longer = dict(feed)
    advice = 'check axis, value and trim, or set batching = "on" to accept it'
    try:
        for name, value in padding.values.items():
            widths = [(0, length if axis == padding.axis else 0) for axis in range(feed[name].ndim)]
            longer[name] = np.pad(feed[name], widths, constant_values=value)
        pairs = zip(model.outputs, model.run(feed), model.run(longer), strict=True)
    except (RunError, OverflowError) as error:
        raise _refusal(model, f"a padded trial input fails ({error}); {advice}") from None
    for port, alone, padded in pairs:
        if padding.trim.get(port.name, -1) >= padded.ndim:
            raise _refusal(model, f"output {quoted(port.name)} has no axis {padding.trim[port.name]} to trim")
        if not _same(alone, padding.trimmed(port.name, padded, length)):
            raise _refusal(
                model, f"output {quoted(port.name)} changes when a trial input is padded; {advice}"
            )


def _same(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return bool(np.array_equal(a, b))
    tolerance = 1e-2 if a.dtype == np.float16 else 1e-3
    scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True))


def _refusal(model: Model, text: str) -> SetupError:
    return SetupError(f"model {quoted(model.name)} padding: {text}")
