"""Compares a model on a device with the same model on the CPU provider, at the precision of its file."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.models.model import Execute, ExecutionError
from inferlane_worker.models.rounding import FULL_PRECISION, relative_error, same

SKIP = "set check_outputs = false to run it unchecked"
# Ranges of integers to try in turn: token ids above the usual special ones, and a small vocabulary.
_INTEGER_RANGES = ((4, 100), (2, 8))
# So many inputs are tried as masks.
_MOST_MASKS = 4
# The CPU provider's own answer is doubtful if it passes the limit when its inputs move by this share. That
# happens where a model ranks scores that tie, or draws random numbers. A device may be so many times as far.
_NUDGE, _DOUBT = 1e-5, 4

_Trial = tuple[str, Feed, list[Array]]


def measure_error(
    on_device: Execute,
    on_cpu: Execute,
    samples: Sequence[Feed],
    outputs: Sequence[str],
    max_error: float | None,
) -> float:
    """The worst error. Without `max_error`, only float rounding is allowed. Raises SetupError."""

    def agree(want: Array, got: Array) -> bool:
        return (
            same(want, got, FULL_PRECISION) if max_error is None else relative_error(want, got) <= max_error
        )

    errors, faults = [], []
    for what, feed, expected in (trial for sample in samples[:2] for trial in _trials(on_cpu, sample)):
        try:
            answer = on_device(feed)
        except (ExecutionError, TimeoutError) as error:
            raise SetupError(f"it fails on {what} that the CPU provider takes: {error}; {SKIP}") from None
        nudged = None
        for position, (name, want, got) in enumerate(zip(outputs, expected, answer, strict=True)):
            off = relative_error(want, got)
            if agree(want, got):
                errors.append(off)
                continue
            nudged = nudged or _try(on_cpu, _nudged(feed)) or expected
            if agree(want, nudged[position]) or off > _DOUBT * relative_error(want, nudged[position]):
                faults.append((name, what, off))
    if faults:
        raise _refusal(*max(faults, key=itemgetter(2)), max_error)
    if not errors:
        raise SetupError(
            f"no trial input gives an output that can be compared with the CPU provider's; {SKIP}"
        )
    return max(errors)


def _refusal(output: str, what: str, error: float, max_error: float | None) -> SetupError:
    differs = f"on {what}, output {quoted(output)} differs from the CPU provider's"
    if error == math.inf:
        return SetupError(
            f"{differs} in its shape, or by NaN or an infinity; use another device or precision"
        )
    allowed = "float rounding" if max_error is None else f"its max_error of {max_error:g}"
    return SetupError(
        f"{differs} by {error:.2g}, which is more than {allowed}; use another device or precision, or set "
        "max_error to what you can accept (`inferlane optimize` shows the error on your own samples)"
    )


def _trials(on_cpu: Execute, sample: Feed) -> Iterator[_Trial]:
    """The sample, the same with varied values, and that with each likely mask hiding its second half."""
    if (plain := _try(on_cpu, sample)) is None:
        return
    yield "a trial input", sample, plain
    rng, varied, outputs = np.random.default_rng(0), dict(sample), None
    for name, like in sample.items():
        if "mask" in name.lower():
            varied[name] = np.ones_like(like)
            continue
        for values in _other_values(like, rng):
            if (found := _try(on_cpu, varied | {name: values})) and _are_finite(found) >= _are_finite(plain):
                varied[name], outputs = values, found
                break
    if outputs and (outputs := _try(on_cpu, varied)):
        yield "a trial input", varied, outputs
    # An input that takes other integers than 0 and 1 holds ids, unless nothing else can be the mask.
    masks = [name for name, array in sample.items() if _may_be_mask(name, array)]
    masks = [name for name in masks if varied[name].max() <= 1] or masks
    for name in sorted(masks, key=lambda name: "mask" not in name.lower())[:_MOST_MASKS]:
        mask = np.ones_like(sample[name])
        mask[..., (mask.shape[-1] + 1) // 2 :] = 0
        if outputs := _try(on_cpu, feed := varied | {name: mask}):
            yield f"a trial input with {quoted(name)} padded", feed, outputs


def _may_be_mask(name: str, like: Array) -> bool:
    is_mask = like.dtype.kind in "biu" or (like.dtype.kind == "f" and "mask" in name.lower())
    return is_mask and like.size > 0 and like.ndim > 0 and like.shape[-1] > 1


def _other_values(like: Array, rng: np.random.Generator) -> Iterator[Array]:
    if like.dtype.kind == "f":
        yield np.asarray(rng.standard_normal(like.shape), like.dtype)
    # A lone integer may be a size or a count, which would change the shapes inside the graph.
    elif like.dtype.kind in "iu" and like.size > 4:
        for low, high in _INTEGER_RANGES:
            yield np.asarray(rng.integers(low, high, like.shape), like.dtype)


def _are_finite(outputs: list[Array]) -> bool:
    return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in outputs)


def _nudged(feed: Feed) -> Feed:
    rng = np.random.default_rng(1)
    return {
        name: np.asarray(a * rng.uniform(1 - _NUDGE, 1 + _NUDGE, a.shape), a.dtype)
        if a.dtype.kind == "f"
        else a
        for name, a in feed.items()
    }


def _try(run: Execute, feed: Feed) -> list[Array] | None:
    with suppress(ExecutionError, TimeoutError):
        return run(feed)
    return None
