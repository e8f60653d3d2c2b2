"""Asks ONNX for the output shapes of one node."""

import numpy as np
from onnx import TensorProto, checker, defs, helper, numpy_helper, shape_inference

from inferlane_worker.loading.rows.sizes import fresh
from inferlane_worker.loading.rows.values import Shape, Step


def inferred_shapes(step: Step) -> list[Shape | None]:
    """A shape for each output, None where ONNX cannot tell. Sizes that are not numbers come back fresh."""
    node = step.node
    try:
        schema = defs.get_schema(node.op_type, step.opset, "" if node.domain == "ai.onnx" else node.domain)
        types, data = {}, {}
        for position in step.given():
            value, name = step[position], node.input[position]
            dtype = _some_type(schema.inputs[min(position, len(schema.inputs) - 1)].types)
            sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
            types[name] = helper.make_tensor_type_proto(dtype, None if value.shape is None else sizes)
            known = value.items is not None and all(isinstance(item, int) for item in value.items.flat)
            if known and dtype == TensorProto.INT64:
                data[name] = numpy_helper.from_array(np.asarray(value.items, np.int64), name)
        outputs = shape_inference.infer_node_outputs(schema, node, types, data)
    except (
        defs.SchemaError,
        checker.ValidationError,
        shape_inference.InferenceError,
        IndexError,
        ValueError,
    ):
        outputs = {}
    return [
        tuple(
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else fresh()
            for axis in outputs[name].tensor_type.shape.dim
        )
        if name in outputs and outputs[name].tensor_type.HasField("shape")
        else None
        for name in node.output
    ]


def _some_type(allowed: set[str]) -> int:
    """Element types are not followed, and shapes do not depend on them."""
    for name in ("float", "int64", "uint8", "int32", "bool", "string"):
        if f"tensor({name})" in allowed:
            return int(TensorProto.DataType.Value(name.upper()))
    raise ValueError("not a tensor")
