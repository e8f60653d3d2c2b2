"""Tensors as a pipeline passes them from node to node: a description, and bytes that it never reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from inferlane_broker.capacity.leases import Leased
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_schemas.wire.common import TensorSpec


class Tensor(NamedTuple):
    """`place` is set if the tensor lies in shared memory: its producer's, or that of the node's worker."""

    spec: TensorSpec
    part: Buffer
    place: Leased | None = None

    def plain(self) -> Tensor:
        """The same tensor without its role."""
        spec = self.spec
        return Tensor(TensorSpec(spec.name, spec.dtype, spec.shape, spec.image), self.part, self.place)


class Bundle:
    """The tensors of a task or a result, kept as the three lists that those need."""

    __slots__ = ("frame_bytes", "parts", "places", "specs")

    def __init__(self) -> None:
        self.specs: list[TensorSpec] = []
        self.parts: Parts = []
        self.places: list[Leased | None] = []
        self.frame_bytes = 0

    def add(self, tensor: Tensor, name: str, role: str | None = None) -> None:
        spec = tensor.spec
        self.specs.append(
            TensorSpec(name, spec.dtype, spec.shape, spec.image, spec.role if role is None else role)
        )
        self.parts.append(tensor.part)
        self.places.append(tensor.place)
        if spec.image:
            self.frame_bytes += len(tensor.part)

    def passed_on(self, answered: Iterable[Tensor], passed: Iterable[int | None]) -> Iterator[Tensor]:
        """A node's outputs, with these bytes in each that `passed` gives an index for."""
        for tensor, index in zip(answered, passed, strict=False):
            yield tensor if index is None else Tensor(tensor.spec, self.parts[index], self.places[index])


Ports = dict[str, list[Tensor]]
