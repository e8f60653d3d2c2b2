"""ONNX's protobuf classes, without importing the `onnx` package.

That import takes about a second, most of it in registering dtypes that cannot be served, and every worker
would spend it before its first answer. The generated module needs only protobuf, so it is run by itself.
protobuf gives it the same classes as it gives `onnx`, whichever comes first.
"""

import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from inferlane_schemas.arrays.tensors import Array

__all__ = ["AttributeProto", "GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]


def _generated_module() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    path = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = importlib.util.spec_from_file_location("onnx_ml_pb2", path) if path and path.exists() else None
    if spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    _module = _generated_module()
    AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto = (
        getattr(_module, name) for name in __all__
    )

_ATTRIBUTE_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
}
# The dtype of `raw_data`, and the field that is used in its absence. float16 is read as raw bits.
_TENSOR_FIELDS: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("<f4", "float_data"),
    TensorProto.DOUBLE: ("<f8", "double_data"),
    TensorProto.FLOAT16: ("<u2", "int32_data"),
    TensorProto.INT64: ("<i8", "int64_data"),
    TensorProto.INT32: ("<i4", "int32_data"),
    TensorProto.INT8: ("i1", "int32_data"),
    TensorProto.UINT8: ("u1", "int32_data"),
    TensorProto.BOOL: ("u1", "int32_data"),
}


def attribute_value(attribute: AttributeProto) -> Any:
    field = _ATTRIBUTE_FIELDS[attribute.type]
    value = getattr(attribute, field)
    return list(value) if field in ("floats", "ints", "strings") else value


def tensor_content(tensor: TensorProto) -> Array | None:
    """A constant's elements, unless they are in another file or of a rare type."""
    if tensor.data_type not in _TENSOR_FIELDS or tensor.data_location == TensorProto.EXTERNAL:
        return None
    dtype, field = _TENSOR_FIELDS[tensor.data_type]
    flat = np.frombuffer(raw, dtype) if (raw := tensor.raw_data) else np.array(getattr(tensor, field), dtype)
    return flat.reshape(tuple(tensor.dims))


def make_node(
    operator: str, inputs: Iterable[str], output: str, **attributes: int | Sequence[int]
) -> NodeProto:
    node = NodeProto(op_type=operator, input=inputs, output=[output], name=output)
    for name, value in attributes.items():
        if isinstance(value, int):
            node.attribute.add(name=name, type=AttributeProto.INT, i=value)
        else:
            vector = TensorProto(data_type=TensorProto.INT64, dims=[len(value)], int64_data=value)
            node.attribute.add(name=name, type=AttributeProto.TENSOR, t=vector)
    return node


def one_node_model(operator: str, inputs: Iterable[str]) -> ModelProto:
    """A model for trying a device. The caller declares its inputs, and the type of its one output."""
    graph = GraphProto(name="trial", node=[make_node(operator, inputs, "y")], output=[{"name": "y"}])
    return ModelProto(ir_version=8, opset_import=[{"domain": "", "version": 13}], graph=graph)


def declare_floats(value: ValueInfoProto, shape: Iterable[int | str]) -> None:
    value.ClearField("type")
    value.type.tensor_type.elem_type = TensorProto.FLOAT
    for size in shape:
        axis = value.type.tensor_type.shape.dim.add()
        setattr(axis, "dim_value" if isinstance(size, int) else "dim_param", size)
