"""Tells float rounding from a changed answer.

Each value is judged on its own scale, because one output can hold pixel coordinates beside probabilities.
A value near zero is often the difference of larger numbers and keeps their rounding error, so it is judged
on the scale of the values around it.
"""

import math

import numpy as np

from inferlane_schemas.arrays.tensors import Array

# The share of its scale by which a value may differ: with float32 arithmetic, and with the 10-bit fractions
# of float16 or TF32.
FULL_PRECISION = 1e-3
REDUCED_PRECISION = 2e-2
# bfloat16 has three bits fewer.
BF16_PRECISION = 8 * REDUCED_PRECISION

_EPSILON = float(np.finfo(np.float32).eps)
# A slice with fewer values than this does not show what size is usual in it.
_LEAST_SLICE = 16
# The mean error of a slice with fewer values than this is too much a matter of chance.
_LEAST_AVERAGED = 64
# The error of a sum of a few thousand terms, in multiples of float32's epsilon.
_NOISE_STEPS = 64


def same(expected: Array, got: Array, tolerance: float) -> bool:
    """Equal, or for floats equal within rounding. NaN and infinity must be in the same places."""
    if np.array_equal(expected, got):
        return True
    if expected.shape != got.shape or expected.dtype.kind != "f":
        return False
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], got[~finite], equal_nan=True):
        return False
    if expected.dtype == np.float16:
        tolerance = max(tolerance, REDUCED_PRECISION)
    with np.errstate(all="ignore"):
        want, have = (np.where(finite, array, 0).astype(np.float64) for array in (expected, got))
        size = np.abs(want)
        allowed = tolerance * np.maximum(size, _usual_size(size)) + _noise(size)
        return bool((np.abs(have - want) <= allowed).all())


def relative_error(expected: Array, got: Array) -> float:
    """For floats, the norm of the differences over that of the values. Otherwise the share that differ.

    It is taken for the whole, and for each large slice such as a channel, and the worst counts. So a
    detector's coordinates cannot hide its scores.
    """
    if expected.shape != got.shape:
        return math.inf
    if expected.dtype.kind != "f" or not expected.size:
        return int(np.count_nonzero(expected != got)) / max(1, expected.size)
    finite = np.isfinite(expected)
    if not (
        np.isfinite(got[finite]).all() and np.array_equal(expected[~finite], got[~finite], equal_nan=True)
    ):
        return math.inf
    with np.errstate(all="ignore"):
        want, have = (np.where(finite, array, 0).astype(np.float64) for array in (expected, got))
        # As in `_noise`, any value may be off by two epsilons.
        squares, errors = want**2, np.maximum(np.abs(have - want) - 2 * _EPSILON, 0) ** 2
        whole = max(float(squares.mean()), _EPSILON**2)
        worst = float(errors.mean()) / whole
        for axis, length in enumerate(want.shape):
            if length > 1 and want.size // length >= _LEAST_AVERAGED:
                others = tuple(other for other in range(want.ndim) if other != axis)
                scale = np.maximum(squares.mean(others), min(whole, 1.0))
                worst = max(worst, float((errors.mean(others) / scale).max()))
    return math.inf if math.isnan(worst) else math.sqrt(worst)


def _usual_size(size: Array) -> Array:
    """For each value, the lower quartile of the smallest-valued slice through it, such as its channel.

    It is never below the mean of the whole output or 1, whichever is less: a channel that is nearly all
    zeros, as after a ReLU, has the rounding errors of the others.
    """
    least = np.asarray(min(float(size.mean()), 1.0))
    usual = None
    for axis, length in enumerate(size.shape):
        if length > 1 and size.size // length >= _LEAST_SLICE:
            others = tuple(other for other in range(size.ndim) if other != axis)
            quartile = np.quantile(size, 0.25, others, keepdims=True)
            usual = quartile if usual is None else np.minimum(usual, quartile)
    return least if usual is None else np.maximum(usual, least)


def _noise(size: Array) -> float:
    """The error that any value may have: a few float32 epsilons, at 1 and at the output's usual size.

    A sigmoid, for one, is exact only to about one epsilon, however small its result.
    """
    return _EPSILON * (2 + _NOISE_STEPS * float(np.quantile(size, 0.25, method="lower")))
