"""What a stream gives back for each request."""

from typing import Any

import msgspec

from inferlane._received import ReceivedOutcome
from inferlane.transform import Transform
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import INVALID_INPUT, InferenceError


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
        """The model's outputs by name. Empty after a skip and most errors. A pipeline's may be lists."""
        if self._outputs is None:
            self._outputs = self._received.outputs(self._seq - self._received.outcome.seq)
        return self._outputs

    @property
    def error(self) -> InferenceError | None:
        """Why the request failed, or None."""
        failure = self._received.outcome.error
        return InferenceError(failure.code, failure.message) if failure else None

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
        """What the producer passed as `meta`, or None. Raises `InferenceError` if it is not msgpack."""
        outcome = self._received.outcome
        if not (packed := outcome.meta and outcome.meta[self._seq - outcome.seq]):
            return None
        try:
            return msgspec.msgpack.decode(packed)
        except (msgspec.DecodeError, RecursionError, TypeError, UnicodeDecodeError) as error:
            raise InferenceError(INVALID_INPUT, f"the producer's metadata is not msgpack: {error}") from None

    @property
    def stream(self) -> str | None:
        """The name of the request's stream, or None if it has no name."""
        return self._received.stream

    @property
    def epoch(self) -> str:
        """Tells apart the times that a stream was opened under one name; `seq` starts at 0 in each."""
        return self._received.outcome.epoch

    @property
    def version(self) -> str | None:
        """The hash of the model's files that gave the outputs or the error, or None if no model did."""
        return self._received.outcome.version or None

    @property
    def missed(self) -> bool:
        """True if this consumer can no longer get the real outcome. `error.code` is then `dropped`."""
        return self._received.missed

    @property
    def _bytes(self) -> int:
        return self._received.size // self._received.outcome.count

    def __repr__(self) -> str:
        if error := self.error:
            return f"Result(seq={self._seq}, error={error!r})"
        outputs = ", ".join(
            f"{t.name!r}: {t.dtype}{list(t.shape)}" for t in self._received.outcome.tensors if not t.role
        )
        return f"Result(seq={self._seq}, outputs={{{outputs}}})"
