"""An outcome as it came from a broker. Each `Result` is a view of one request in it."""

from msgspec.structs import replace

from inferlane.transform import Transform
from inferlane_schemas.arrays.tensors import Array, unpack
from inferlane_schemas.arrays.values import values_of
from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import TIMING, TRANSFORM, TensorSpec
from inferlane_schemas.wire.sizes import credit_bytes, cut_parts


def rest_of(outcome: Outcome, parts: Parts, seq: int) -> tuple[Outcome, Parts]:
    """The part of an outcome from `seq` on, which must lie within it."""
    seen = seq - outcome.seq
    rest = replace(outcome, seq=seq, count=outcome.count - seen, meta=outcome.meta and outcome.meta[seen:])
    return rest, cut_parts(parts, outcome.count, seen, outcome.count)


class ReceivedOutcome:
    """The outcome of a run of requests. Its payload becomes arrays only when it is read."""

    __slots__ = ("_arrays", "_parts", "outcome", "size", "stream")
    missed = False

    def __init__(self, stream: str | None, outcome: Outcome, parts: Parts) -> None:
        self.stream = stream
        self.outcome = outcome
        self.size = credit_bytes(outcome, parts)
        self._parts = parts
        self._arrays: list[tuple[TensorSpec, Array]] | None = None

    def outputs(self, index: int) -> dict[str, Array]:
        if (arrays := self._arrays) is None:
            count = self.outcome.count
            # Callers may write to what they get, as they may with onnxruntime's own results.
            arrays = self._arrays = [
                (spec, unpack(spec, count, bytearray(part) if memoryview(part).readonly else part))
                for spec, part in zip(self.outcome.tensors, self._parts, strict=True)
            ]
        if len(arrays) == 1 and not (spec := arrays[0][0]).role:
            return {spec.name: arrays[0][1][index, ...]}
        return values_of([(spec, array[index, ...]) for spec, array in arrays])

    def timings(self, index: int) -> dict[str, float]:
        return {name: float(array[index]) for name, array in self._with_role(TIMING).items()}

    def transforms(self, index: int) -> dict[str, list[Transform]]:
        return {
            name: [Transform(tuple(row[:4]), tuple(row[4:])) for row in array[index].tolist()]
            for name, array in self._with_role(TRANSFORM).items()
        }

    def _with_role(self, role: str) -> dict[str, Array]:
        tensors = zip(self.outcome.tensors, self._parts, strict=True)
        return {s.name: unpack(s, self.outcome.count, part) for s, part in tensors if s.role == role}
