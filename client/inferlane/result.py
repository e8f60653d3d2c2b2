"""What a stream gives back for each request."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from inferlane.transform import Transform
from inferlane_schemas.arrays.tensors import Array, unpack
from inferlane_schemas.arrays.values import values_of
from inferlane_schemas.errors import INVALID_INPUT, InferenceError
from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import TIMING, TRANSFORM, TensorSpec
from inferlane_schemas.wire.sizes import credit_bytes, cut_parts


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it cannot hold a value of type {type(value).__name__}")


_encode_meta = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def pack_meta(meta: object) -> bytes:
    try:
        return _encode_meta(meta)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InferenceError(
            INVALID_INPUT, f"meta: {error}; use dicts, lists, text, bytes, 64-bit numbers, booleans and None"
        ) from None


def rest_of(outcome: Outcome, parts: Parts, seq: int) -> tuple[Outcome, Parts]:
    """The part of an outcome from `seq` on, which must lie within it."""
    seen = seq - outcome.seq
    rest = replace(outcome, seq=seq, count=outcome.count - seen, meta=outcome.meta and outcome.meta[seen:])
    return rest, cut_parts(parts, outcome.count, seen, outcome.count)


class ReceivedOutcome:
    """The outcome of a run of requests. Its payload becomes arrays only when someone looks."""

    __slots__ = ("_arrays", "_frames", "missed", "outcome", "size", "stream")

    def __init__(self, stream: str | None, outcome: Outcome, parts: Parts, missed: bool = False) -> None:
        self.stream = stream
        self.outcome = outcome
        self.missed = missed
        self.size = credit_bytes(outcome, parts)
        self._frames = parts
        self._arrays: list[tuple[TensorSpec, Array]] | None = None

    def outputs(self, index: int) -> dict[str, Array]:
        if (arrays := self._arrays) is None:
            # Callers may write to what they get, as they may with onnxruntime's own results.
            arrays = self._arrays = [
                (spec, unpack(spec, self.outcome.count, bytearray(f) if memoryview(f).readonly else f))
                for spec, f in zip(self.outcome.tensors, self._frames, strict=True)
            ]
        if len(arrays) == 1 and not (spec := arrays[0][0]).role:
            return {spec.name: arrays[0][1][index, ...]}
        return values_of([(spec, array[index, ...]) for spec, array in arrays])

    def timings(self, index: int) -> dict[str, float]:
        tensors = zip(self.outcome.tensors, self._frames, strict=True)
        return {
            spec.name: float(unpack(spec, self.outcome.count, f)[index])
            for spec, f in tensors
            if spec.role == TIMING
        }

    def transforms(self, index: int) -> dict[str, list[Transform]]:
        return {
            spec.name: [
                Transform(tuple(row[:4]), tuple(row[4:]))
                for row in unpack(spec, self.outcome.count, f)[index].tolist()
            ]
            for spec, f in zip(self.outcome.tensors, self._frames, strict=True)
            if spec.role == TRANSFORM
        }

    def error(self) -> InferenceError | None:
        failure = self.outcome.error
        return InferenceError(failure.code, failure.message) if failure else None


class Result:
    """The outcome of one request: `outputs`, or else an `error`. Made by the library, never by callers."""

    __slots__ = ("_outputs", "_received", "_seq")

    def __init__(self, received: ReceivedOutcome, seq: int) -> None:
        self._received = received
        self._seq = seq
        self._outputs: dict[str, Array] | None = None

    @property
    def seq(self) -> int:
        """The request's place in its stream, from 0."""
        return self._seq

    @property
    def outputs(self) -> dict[str, Array]:
        """The model's outputs by name. Empty after an error or a skip. A pipeline's may be lists."""
        if self._outputs is None:
            self._outputs = self._received.outputs(self._seq - self._received.outcome.seq)
        return self._outputs

    @property
    def error(self) -> InferenceError | None:
        return self._received.error()

    @property
    def transforms(self) -> dict[str, list[Transform]]:
        """For each input that was sent as frames: what preparation did to each row."""
        return self._received.transforms(self._seq - self._received.outcome.seq)

    @property
    def timings(self) -> dict[str, float]:
        """For a pipeline: each node's seconds from its inputs to its outputs, waiting included."""
        return self._received.timings(self._seq - self._received.outcome.seq)

    @property
    def meta(self) -> Any:
        """What the producer passed as `meta`."""
        outcome = self._received.outcome
        if not (packed := outcome.meta and outcome.meta[self._seq - outcome.seq]):
            return None
        try:
            return msgspec.msgpack.decode(packed)
        except (msgspec.DecodeError, RecursionError, TypeError, UnicodeDecodeError) as error:
            raise InferenceError(INVALID_INPUT, f"the producer's metadata is not msgpack: {error}") from None

    @property
    def stream(self) -> str | None:
        return self._received.stream

    @property
    def epoch(self) -> str:
        """Tells apart the times that a stream was opened under one name; `seq` starts at 0 in each."""
        return self._received.outcome.epoch

    @property
    def version(self) -> str | None:
        """A hash of the model file that gave the outputs."""
        return self._received.outcome.version or None

    @property
    def missed(self) -> bool:
        """This consumer fell too far behind to be given the outcome. `error.code` is then `dropped`."""
        return self._received.missed

    def __repr__(self) -> str:
        if error := self.error:
            return f"Result(seq={self._seq}, error={error!r})"
        outputs = ", ".join(
            f"{t.name!r}: {t.dtype}{list(t.shape)}" for t in self._received.outcome.tensors if not t.role
        )
        return f"Result(seq={self._seq}, outputs={{{outputs}}})"


def bytes_of(result: Result) -> int:
    return result._received.size // result._received.outcome.count


def results_of(received: ReceivedOutcome | None) -> Iterable[Result]:
    if received is None:
        return ()
    return map(
        Result, repeat(received), range(received.outcome.seq, received.outcome.seq + received.outcome.count)
    )
