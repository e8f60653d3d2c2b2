"""Named values, each a tensor or a list of them, as a flat signature and back.

A list is a marker tensor with the role `list`, then one tensor of the same name for each of its members.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from inferlane_schemas.arrays.tensors import pack
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_schemas.wire.common import LIST, MEMBER, Signature, TensorSpec


def values_of(tensors: Iterable[tuple[TensorSpec, Any]]) -> dict[str, Any]:
    """The values by name. A list's failed member is None. Transforms and timings are left out."""
    values: dict[str, Any] = {}
    members: list[Any] = []
    for spec, array in tensors:
        if not spec.role:
            values[spec.name] = array
        elif spec.role == LIST:
            members = values[spec.name] = []
        elif spec.role.startswith(MEMBER):
            members.append(array if spec.role == MEMBER else None)
    return values


def pack_values(
    values: Mapping[str, Any],
    as_lists: bool = False,
    pack: Callable[[str, Any], tuple[TensorSpec, Buffer]] = pack,
) -> tuple[Signature, Parts]:
    specs: list[TensorSpec] = []
    parts: Parts = []
    for name, value in values.items():
        if as_lists:
            specs.append(TensorSpec(name, "uint8", (0,), None, LIST))
            parts.append(b"")
        for item in value if as_lists else [value]:
            spec, data = pack(name, item)
            specs.append(TensorSpec(name, spec.dtype, spec.shape, spec.image, MEMBER) if as_lists else spec)
            parts.append(data)
    return tuple(specs), parts
