"""A function's ports with the types that its node declares, which its values are then held to."""

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from inferlane_schemas.arrays.tensors import dtype_name
from inferlane_schemas.config.port_types import declared_port
from inferlane_schemas.errors import INVALID_INPUT, MODEL_FAILED, InferenceError, quoted
from inferlane_schemas.wire.common import ANY, LIST, Signature
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import describe


def typed(ports: Iterable[Port], types: Mapping[str, str]) -> tuple[Port, ...]:
    return tuple(
        replace(declared_port(port.name, types[port.name]), optional=port.optional)
        if port.name in types
        else port
        for port in ports
    )


def _check(code: str, role: str, port: Port, dtype: str, shape: tuple[int, ...]) -> None:
    wanted = shape if port.shape is None else port.shape
    fits = len(wanted) == len(shape) and all(
        isinstance(a, str) or a == b for a, b in zip(wanted, shape, strict=True)
    )
    if port.dtype != ANY and not (port.dtype == dtype and fits):
        declared, got = describe(port.dtype, port.shape), describe(dtype, shape)
        raise InferenceError(code, f"{role} {quoted(port.name)} is declared as {declared}, but is {got}")


def check_inputs(ports: Iterable[Port], arguments: Mapping[str, object]) -> None:
    """Frames and failed members have no type to check. Raises InferenceError."""
    for port in ports:
        value = arguments.get(port.name)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, np.ndarray):
                _check(INVALID_INPUT, "input", port, dtype_name(each), each.shape)


def check_outputs(ports: Iterable[Port], tensors: Signature) -> None:
    by_name = {port.name: port for port in ports}
    for spec in tensors:
        if (port := by_name.get(spec.name)) and spec.role != LIST:
            _check(MODEL_FAILED, "output", port, "Frame" if spec.image else spec.dtype, spec.shape)
