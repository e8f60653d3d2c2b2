"""What a call for embeddings and a call for reranking share: keys, decoding, and the check of a result."""

from collections.abc import Sized
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from inferlane import InferenceError
from inferlane_gateway.protocols.oip.reading import INLINE_BYTES
from inferlane_gateway.protocols.oip.responses import Body
from inferlane_gateway.protocols.oip.tensors import JSON_STRING, invalid
from inferlane_schemas.arrays.tensors import Array, Feed, dtype_name
from inferlane_schemas.errors import MODEL_FAILED, TOO_LARGE, quoted
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.sizes import describe
from inferlane_schemas.wire.text import COUNT_TOKENS, MAX_TEXT_BYTES, MAX_TEXTS, TOKENS, TRUNCATE

Positive = Annotated[int, Meta(ge=1)]
_Keys = TypeVar("_Keys", bound="CommonKeys")
# As many 32-bit tokens as a worker takes in one request.
_MAX_TOKENS = MAX_TEXT_BYTES // 4
# The most strings, and the most lists and objects. It leaves room for documents with several other keys.
_MAX_OBJECTS = 32 * MAX_TEXTS
_TRUE, _FALSE = np.array(True), np.array(False)


class CommonKeys(Struct, kw_only=True, forbid_unknown_fields=True):
    """An unknown key is refused, since it may ask for another answer than the one that would be given."""

    model: str
    truncate: bool | None = None
    deadline_ms: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    # As in Cohere's API, 0 is the default and the highest.
    priority: Annotated[int, Meta(ge=0, lt=2**31)] | None = None


class Call(Protocol):
    """One decoded request. Its constructor takes the body, and raises InferenceError."""

    @property
    def keys(self) -> CommonKeys: ...

    def take_feed(self, info: ModelInfo) -> Feed:
        """Check the call against its model. Return the inputs and forget them, so that they can be freed."""

    def response(self, outputs: dict[str, Any]) -> Body: ...


def decode(decoder: msgspec.json.Decoder[_Keys], body: bytearray, what: str) -> _Keys:
    try:
        if len(body) > INLINE_BYTES:
            _check_value_count(body)
        return decoder.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise invalid(f"the body is not {what}: {str(error)[:300]}") from None


def _check_value_count(body: bytearray) -> None:
    """Refuse a mass of short values before decoding, since each takes many times its text as an object."""
    # The pattern takes linear time only on well-formed JSON, which this checks without building anything.
    msgspec.json.decode(body, type=Raw)
    outline, strings = JSON_STRING.subn(b"", body, _MAX_OBJECTS + 1)
    containers = outline.count(b"[") + outline.count(b"{")
    if max(strings, containers) > _MAX_OBJECTS or outline.count(b",") > _MAX_TOKENS + _MAX_OBJECTS:
        limits = f"{MAX_TEXTS} texts or {_MAX_TOKENS} tokens"
        raise InferenceError(TOO_LARGE, f"the body has too many values; send at most {limits} at a time")


def check_count(texts: Sized, key: str) -> None:
    if len(texts) > MAX_TEXTS:
        message = f"{key} has {len(texts)} texts, and the limit is {MAX_TEXTS}; send fewer at a time"
        raise InferenceError(TOO_LARGE, message)


def options(info: ModelInfo, truncate: bool | None) -> Feed:
    """The inputs beside the text. Without `truncate`, the model's own setting applies."""
    feed: Feed = {COUNT_TOKENS: _TRUE} if info.text else {}
    if truncate is not None:
        feed[TRUNCATE] = _TRUE if truncate else _FALSE
    return feed


def checked_output(model: str, outputs: dict[str, Any], name: str, rows: int, rank: int) -> Array:
    """The output as float32. A pipeline may return anything, and a model may overflow."""
    value, where = outputs.get(name), f"output {quoted(name)} of model {quoted(model)}"
    if not isinstance(value, np.ndarray):
        raise InferenceError(MODEL_FAILED, f"{where} is not one tensor")
    if value.dtype.kind != "f" or value.ndim != rank or len(value) != rows or (rows and not value.size):
        expected = f"floats of shape [{rows}{',D' * (rank - 1)}]"
        got = describe(dtype_name(value), value.shape)
        raise InferenceError(MODEL_FAILED, f"{where}: expected {expected}, got {got}")
    floats = np.ascontiguousarray(value, "<f4")
    if not np.isfinite(floats).all():
        raise InferenceError(MODEL_FAILED, f"{where} holds NaN or infinity")
    return floats


def token_count(outputs: dict[str, Any]) -> int:
    """0 for a pipeline that has no output `tokens`."""
    counts = outputs.get(TOKENS)
    return sum(counts.ravel().tolist()) if isinstance(counts, np.ndarray) and counts.dtype.kind in "iu" else 0
