"""Refuses an index that is out of range, for providers that would answer it with zeros or another row.

Only the CPU provider is sure to fail there. Indices that come from an input, as token ids do, can be checked
before the execution. Those that the graph computes cannot.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import quoted
from inferlane_worker.models.files.protos import GraphProto, NodeProto, TensorProto
from inferlane_worker.models.model import Execute, ExecutionError

# Each takes a table and then indices, which count along its `axis`.
_LOOKUPS = {"Gather", "GatherElements", "ScatterElements"}
_KEEP_VALUES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_KEEP_SHAPE = {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear"}
_INDEX_TYPES: dict[int, str] = {TensorProto.INT32: "int32", TensorProto.INT64: "int64"}


class Lookup(NamedTuple):
    # The input that holds the indices, and the types that they are cast to on their way.
    indices: str
    casts: tuple[str, ...]
    # The tensor that is indexed: an input, or else a constant of this shape.
    table: str
    shape: tuple[int, ...]
    axis: int


def find_lookups(graph: GraphProto) -> tuple[Lookup, ...]:
    """The lookups whose indices come from an input. Subgraphs are left out, because they need not run."""
    nodes = [node for node in graph.node if node.domain in ("", "ai.onnx") and node.output]
    made_by = {node.output[0]: node for node in nodes}
    inputs = {value.name for value in graph.input}
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    constants = (node for node in nodes if node.op_type == "Constant")
    shapes |= {n.output[0]: tuple(a.t.dims) for n in constants for a in n.attribute if a.name == "value"}
    found = []
    for node in nodes:
        if node.op_type in _LOOKUPS and len(node.input) > 1:
            table, _ = _origin(node.input[0], made_by, _KEEP_SHAPE)
            indices, steps = _origin(node.input[1], made_by, _KEEP_VALUES | {"Cast"})
            casts = [_INDEX_TYPES.get(_number(step, "to"), "") for step in steps if step.op_type == "Cast"]
            if indices in inputs and all(casts) and (table in shapes or table in inputs):
                axis = _number(node, "axis")
                found.append(Lookup(indices, tuple(casts), table, shapes.get(table, ()), axis))
    return tuple(dict.fromkeys(found))


def _origin(
    name: str, made_by: Mapping[str, NodeProto], through: Collection[str]
) -> tuple[str, list[NodeProto]]:
    """The tensor that `name` comes from by way of these operators, and their nodes in the order they run."""
    steps: list[NodeProto] = []
    # The graph has not been checked yet, and may have a cycle.
    while (
        (node := made_by.get(name)) and node.op_type in through and node.input and len(steps) < len(made_by)
    ):
        name = node.input[0]
        steps.append(node)
    return name, steps[::-1]


def _number(node: NodeProto, key: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == key), 0)


def checking_indices(run: Execute, lookups: Sequence[Lookup]) -> Execute:
    def checking(feed: Mapping[str, Array]) -> list[Array]:
        for lookup in lookups:
            _check(lookup, feed)
        return run(feed)

    return checking if lookups else run


def _check(lookup: Lookup, feed: Mapping[str, Array]) -> None:
    shape = feed[lookup.table].shape if lookup.table in feed else lookup.shape
    indices = feed.get(lookup.indices)
    if indices is None or indices.dtype.kind not in "biuf" or not -len(shape) <= lookup.axis < len(shape):
        return
    # Within a chain, they may lie on the device.
    indices = np.asarray(indices)
    with np.errstate(invalid="ignore"):
        for dtype in lookup.casts:
            indices = indices.astype(dtype, copy=False)
    count = shape[lookup.axis]
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -count <= index < count:
            raise ExecutionError(
                f"input {quoted(lookup.indices)} has the index {index}, which is out of bounds: "
                f"{quoted(lookup.table)} takes {-count} to {count - 1}"
            )
