"""Writes a model's `constants` into its graph, where the batching rules and the runtime both see them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING, describe
from inferlane_worker.models.files.protos import AttributeProto, ModelProto, NodeProto, TensorProto


def write_constants(proto: ModelProto, inputs: Sequence[Port], constants: Mapping[str, Any]) -> None:
    """Replace each of these inputs with a Constant node. Raises SetupError if a value does not fit."""
    graph = proto.graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    for port in inputs:
        if port.name in constants:
            array = _array(port, constants[port.name])
            tensor = TensorProto(data_type=types[port.name], dims=array.shape)
            if port.dtype == STRING:
                tensor.string_data.extend(text.encode() for text in array.flat)
            else:
                tensor.raw_data = array.tobytes()
            value = AttributeProto(name="value", type=AttributeProto.TENSOR, t=tensor)
            graph.node.insert(0, NodeProto(op_type="Constant", output=[port.name], attribute=[value]))
    # An optional input's default goes with it.
    for entries in (graph.input, graph.initializer):
        for index in reversed(range(len(entries))):
            if entries[index].name in constants:
                del entries[index]


def _array(port: Port, value: Any) -> Array:
    def refusal(fix: str) -> SetupError:
        shown = printable(json.dumps(value, default=str)[:80])
        where = f"input {quoted(port.name)} is {describe(port.dtype, port.shape)}"
        return SetupError(f"{where}, which constant {shown} does not fit; {fix}")

    items = np.array(value, dtype=object)
    if any(isinstance(item, list) for item in items.flat):
        raise refusal("give its lists equal lengths")
    if not all(_holds(port.dtype, item) for item in items.flat):
        raise refusal(f"write {_values_of(port.dtype)}")
    array = items if port.dtype == STRING else items.astype(DTYPES[port.dtype])
    if port.shape is None:
        return array
    fixed = [size for size in port.shape if isinstance(size, int)]
    if not array.ndim and len(fixed) == len(port.shape):
        return np.broadcast_to(array, fixed)
    sizes = zip(port.shape, array.shape, strict=False)
    if array.ndim != len(port.shape) or any(isinstance(want, int) and want != got for want, got in sizes):
        raise refusal("write nested lists of that shape" if port.shape else "write one value, without a list")
    return array


def _holds(dtype: str, item: object) -> bool:
    if dtype in (STRING, "bool"):
        return isinstance(item, str if dtype == STRING else bool)
    if isinstance(item, bool) or not isinstance(item, int | float):
        return False
    if "int" in dtype:
        return np.iinfo(dtype).min <= item <= np.iinfo(dtype).max and item == int(item)
    return not float(np.finfo(dtype).max) < abs(item) < float("inf")


def _values_of(dtype: str) -> str:
    if "int" in dtype:
        return f"whole numbers from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"
    return {STRING: "text in quotes", "bool": "true or false"}.get(dtype, f"numbers in the range of {dtype}")
