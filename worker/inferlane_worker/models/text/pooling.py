"""Turns a batch's token vectors into one vector for each text."""

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.model_info import TextInfo
from inferlane_schemas.wire.text import SCORE


def pooled(info: TextInfo, output: Array, lengths: Array) -> Array:
    """`output` is [N,S,D] with padding after each row's length, or has no axis of tokens."""
    output = output.astype(np.float32, copy=False)
    if info.output == SCORE:
        return output.reshape(len(output))
    # Padding is cut off, and not multiplied by zero, since its vectors may hold NaN.
    rows = (row[:length] for row, length in zip(output, lengths.tolist(), strict=True))
    match info.pooling:
        case "mean":
            output = np.stack([row.sum(axis=0) for row in rows]) / lengths[:, None].astype(np.float32)
        case "max":
            output = np.stack([row.max(axis=0) for row in rows])
        case "cls":
            output = output[:, 0].copy()
        case "last":
            output = output[np.arange(len(output)), lengths - 1]
    if info.normalize:
        output = output / np.maximum(np.linalg.norm(output, axis=1, keepdims=True), 1e-12)
    return output
