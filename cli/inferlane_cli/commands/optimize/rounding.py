"""Rounds a layer's weights so that its outputs, not the weights themselves, move least.

Weights are rounded one input at a time. The weights not yet rounded compensate for each error, as far as
the real inputs are correlated. This is the method of GPTQ (Frantar and others, 2022).
"""

import numpy as np

from inferlane_schemas.arrays.tensors import Array

# Inputs compensate for each other within blocks of this many; the time grows with its square.
_BLOCK = 576
_DAMPING = 0.01


def compensated(weights: Array, patches: Array, limit: int) -> Array:
    """Integers within ±limit for `weights` [outputs, inputs], already scaled. `patches` is [rows, inputs]."""
    rounded = np.empty(weights.shape, np.int8)
    for start in range(0, weights.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        rounded[:, block] = _block(weights[:, block], patches[:, block], limit)
    return rounded


def _block(weights: Array, patches: Array, limit: int) -> Array:
    patches = patches / (np.abs(patches).max() or 1)
    moments = (patches.T @ patches).astype(np.float64)
    power = moments.diagonal().copy()
    # With few rows, apparent correlations are mostly chance.
    damping = _DAMPING + 0.25 * len(power) / len(patches)
    moments += np.diag(damping * power + 1e-4 * power.mean() + 1e-12)
    # The inputs that matter most go first, while many are left to compensate for them.
    order = np.argsort(-power)
    spread = np.linalg.cholesky(np.linalg.inv(moments[np.ix_(order, order)])).astype(np.float32)
    wanted = weights.T[order]
    errors, rounded = np.empty(wanted.shape, np.float32), np.empty(wanted.shape, np.int8)
    for index, column in enumerate(order):
        value = wanted[index] - spread[index, :index] @ errors[:index]
        rounded[column] = np.rint(value).clip(-limit, limit)
        errors[index] = (value - rounded[column]) / spread[index, index]
    return rounded.T
