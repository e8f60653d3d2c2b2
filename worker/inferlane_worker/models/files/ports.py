"""A graph's inputs and outputs as ports. Refuses the types that no message can carry."""

from collections.abc import Sequence
from typing import Any

from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import ITEM_BYTES, STRING
from inferlane_worker.models.files.protos import ModelProto, TensorProto, ValueInfoProto

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_CONTAINERS = {
    "sequence_type": "a sequence",
    "map_type": "a map",
    "optional_type": "an optional",
    "sparse_tensor_type": "a sparse tensor",
}


def input_ports(proto: ModelProto) -> tuple[Port, ...]:
    graph = proto.graph
    defaults = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    ports = []
    for value in graph.input:
        if value.name not in defaults:
            ports.append(_port("input", value))
        # Before IR version 4 every weight had to be listed as an input, and cannot be replaced.
        elif proto.ir_version >= 4 and _servable(_dtype(value)):
            ports.append(_port("input", value, optional=True))
    return tuple(ports)


def declared_outputs(proto: ModelProto) -> dict[str, Port]:
    """The outputs whose type the file states. The runtime infers the others."""
    return {v.name: _port("output", v) for v in proto.graph.output if v.type.WhichOneof("value")}


def output_ports(declared: dict[str, Port], inferred: Sequence[Any]) -> tuple[Port, ...]:
    """Complete the declared outputs with what the runtime inferred, which shows unknown rank as a scalar."""
    ports = []
    for output in inferred:
        dtype = output.type.removeprefix("tensor(").removesuffix(")")
        dtype = _NUMPY_NAMES.get(dtype, dtype)
        _check_dtype("output", output.name, dtype)
        shape = tuple("?" if size is None else size for size in output.shape)
        stated = declared.get(output.name)
        ports.append(Port(output.name, dtype, shape or (stated.shape if stated else None)))
    return tuple(ports)


def _dtype(value: ValueInfoProto) -> str:
    number = value.type.tensor_type.elem_type
    if number not in TensorProto.DataType.values():
        return f"number {number}"
    name = TensorProto.DataType.Name(number).lower()
    return _NUMPY_NAMES.get(name, name)


def _servable(dtype: str) -> bool:
    return dtype in ITEM_BYTES or dtype == STRING


def _check_dtype(side: str, name: str, dtype: str) -> None:
    if not _servable(dtype):
        raise SetupError(
            f"{side} {quoted(name)} has type {dtype}, which numpy lacks; "
            f"export the model with a Cast to or from float32 at that {side}"
        )


def _port(side: str, value: ValueInfoProto, optional: bool = False) -> Port:
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        raise SetupError(
            f"{side} {quoted(value.name)} is {_CONTAINERS.get(kind or '', 'of no known type')}, and only "
            f"tensors can be served; export the model with a tensor at that {side}"
        )
    dtype = _dtype(value)
    _check_dtype(side, value.name, dtype)
    if not value.type.tensor_type.HasField("shape"):
        return Port(value.name, dtype, None, optional)
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or "?"
        for axis in value.type.tensor_type.shape.dim
    )
    return Port(value.name, dtype, shape, optional)
