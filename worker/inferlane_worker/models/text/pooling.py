"""Turns a batch's token vectors into one vector for each text."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.model_info import Port, TextInfo
from inferlane_schemas.wire.text import SCORE, TOKENS
from inferlane_worker.models.model import ExecutionError, Model
from inferlane_worker.models.text_recipe import IDS, MASK, POSITIONS, TYPES, TextRecipe
from inferlane_worker.models.verdict import Verdict


def _pooled(info: TextInfo, output: Array, lengths: Array) -> Array:
    """`output` is [N,S,D] with padding after each row's length, or has no axis of tokens."""
    output = output.astype(np.float32, copy=False)
    if info.output == SCORE:
        return output.reshape(len(output))
    if info.pooling != "none" and output.shape[1] < lengths.max():
        raise ExecutionError(
            f"it gives {output.shape[1]} vectors for {lengths.max()} tokens, which cannot be pooled"
        )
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


def pooling_model(model: Model, recipe: TextRecipe) -> Model:
    """The same graph, with the outputs that text gets."""

    def run(feed: Mapping[str, Array]) -> list[Array]:
        mask = feed[MASK] if MASK in feed else np.ones_like(feed[IDS])
        lengths = np.count_nonzero(mask, axis=1).astype(np.int64)
        return [_pooled(recipe.info, model.run(feed)[recipe.output], lengths), lengths]

    inputs = tuple(port for port in model.inputs if port.name in (IDS, MASK, TYPES, POSITIONS))
    names, verdict, outputs = (
        tuple(port.name for port in inputs),
        model.verdict,
        (recipe.info.output, TOKENS),
    )
    has_rows = {*names} <= {*verdict.row_inputs} and model.outputs[recipe.output].name in verdict.row_outputs
    batched = verdict.batched and has_rows and not verdict.other_axes
    return replace(
        model,
        config=structs.replace(model.config, padding=None, images={}, check_inputs=False),
        inputs=inputs,
        outputs=tuple(Port(name, "", None) for name in outputs),
        verdict=Verdict(batched, verdict.reason, names, outputs, verdict.fixed_rows if batched else None),
        run=run,
        samples=(),
        text=None,
    )
