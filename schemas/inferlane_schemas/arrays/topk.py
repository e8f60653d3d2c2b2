"""The highest scores of each row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inferlane_schemas.arrays.tensors import DTYPES, Array, dtype_name
from inferlane_schemas.errors import INVALID_INPUT, InferenceError
from inferlane_schemas.wire.model_info import Port

# The start of the entry in `ModelInfo.notes` that says why a model's classes have no names.
NO_LABELS = "no labels"


class Ranked(NamedTuple):
    position: int
    score: float


def top_k(scores: Array, k: int) -> list[list[Ranked]]:
    """Each row's `k` highest scores, highest first, and every further one that ties with the last.

    Rows lie on the first axis and the other axes are flattened; a tensor with fewer than two axes is one
    row. Equal scores are in the order of their positions. NaN is not a score, and is left out.
    """
    if k < 1:
        raise InferenceError(INVALID_INPUT, f"top must be at least 1, got {k}")
    if scores.dtype.kind not in "biuf":
        raise InferenceError(INVALID_INPUT, f"top needs an output of real numbers, got {dtype_name(scores)}")
    return [_top_of_row(row.ravel(), k) for row in np.atleast_2d(scores)]


def _top_of_row(row: Array, k: int) -> list[Ranked]:
    positions = np.flatnonzero(~np.isnan(row))
    if len(positions) > k:
        positions = np.flatnonzero(row >= np.partition(row[positions], -k)[-k])
    ranked = map(Ranked, positions.tolist(), row[positions].tolist())
    return sorted(ranked, key=lambda entry: -entry.score)


def top_tensors(outputs: Mapping[str, Array], k: int) -> dict[str, Array]:
    """The top of the first output of floats (else of small integers), as `index` and `score` [rows, places].

    Ties make some rows longer than others; the shorter ones end in an index of -1 and a score of NaN.
    """
    scores = _scores(outputs)
    rows = top_k(scores, k)
    shape = (len(rows), max(map(len, rows), default=0))
    index, score = np.full(shape, -1, np.int64), np.full(shape, np.nan, np.result_type(scores, np.float32))
    for number, row in enumerate(rows):
        if row:
            index[number, : len(row)], score[number, : len(row)] = zip(*row, strict=True)
    return {"index": index, "score": score}


def _position_of_scores(dtypes: Sequence[np.dtype[Any]]) -> int | None:
    # Quantised scores are narrow integers. Wide ones are labels or counts, which mean nothing ranked.
    floats = [i for i, dtype in enumerate(dtypes) if dtype.kind == "f"]
    narrow = [i for i, dtype in enumerate(dtypes) if dtype.kind in "iu" and dtype.itemsize <= 2]
    return next(iter(floats or narrow), None)


def _scores(outputs: Mapping[str, Array]) -> Array:
    arrays = list(outputs.values())
    if (position := _position_of_scores([array.dtype for array in arrays])) is None:
        raise InferenceError(INVALID_INPUT, "top needs an output of scores, and there is none; leave top out")
    return arrays[position]


def count_classes(outputs: Mapping[str, Array]) -> int:
    """The number of scores in each row that `top_tensors` ranks."""
    return math.prod(np.atleast_2d(_scores(outputs)).shape[1:])


def declared_classes(ports: Sequence[Port]) -> int | None:
    """What `count_classes` gives for the outputs of a model, if their declared shapes settle it."""
    position = _position_of_scores([DTYPES.get(port.dtype, np.dtype(object)) for port in ports])
    if position is None or not (shape := ports[position].shape):
        return None
    row = shape[1:] or shape
    sizes = [size for size in row if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(row) else None


def is_ranking(outputs: Mapping[str, Array]) -> bool:
    """Whether these have the form that `top_tensors` gives."""
    if outputs.keys() != {"index", "score"}:
        return False
    index, score = outputs["index"], outputs["score"]
    return (
        index.dtype == np.int64 and score.dtype.kind == "f" and index.ndim == 2 and index.shape == score.shape
    )


def shortened(ranking: Mapping[str, Array], k: int) -> dict[str, Array]:
    """The top `k` of what `top_tensors` gave for another `k`."""
    top = top_tensors({"score": ranking["score"]}, k)
    index = np.take_along_axis(ranking["index"], top["index"], axis=1)
    return {"index": np.where(top["index"] < 0, -1, index), "score": top["score"]}
