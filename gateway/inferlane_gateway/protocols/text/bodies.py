"""The bodies of responses, in the form that `respond` writes no faster than a caller reads."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from inferlane_gateway.memory.spool import Bytes, StoredResponse
from inferlane_gateway.protocols.oip.bodies import PIECE_BYTES
from inferlane_schemas.arrays.tensors import Array

_encode = msgspec.json.encode
# The most text that a float takes with its comma, and that the keys around a vector take.
_FLOAT_BYTES, _ITEM_BYTES = 25, 64


class JsonBody:
    """JSON that is already encoded."""

    has_binary = False
    binary_bytes = 0

    def __init__(self, data: Bytes) -> None:
        self.text_bytes: int | None = len(data)
        self._data = data

    def take_whole(self) -> bytes:
        data, self._data = self._data, b""
        return bytes(data)

    def store(self, keep: Callable[[Sequence[Bytes]], StoredResponse]) -> None:
        data, self._data = self._data, b""
        self._stored = keep([data])

    def text_pieces(self) -> Iterator[bytes]:
        return self._read(PIECE_BYTES)

    def pieces(self) -> Iterator[bytes]:
        return self.text_pieces()

    def _read(self, step: int) -> Iterator[bytes]:
        size = self._stored.size
        return (self._stored.read(start, min(size, start + step)) for start in range(0, size, step))


class _ManyEmbeddings(JsonBody):
    """Keeps the vectors as bytes and makes their text a piece at a time, since it is five times as large."""

    def __init__(self, head: dict[str, object], vectors: Array, as_base64: bool, piece_rows: int) -> None:
        super().__init__(vectors.reshape(-1).view(np.uint8).data)
        self.text_bytes = None
        self._head, self._as_base64 = head, as_base64
        self._piece_rows, self._width = piece_rows, vectors.shape[1]

    def text_pieces(self) -> Iterator[bytes]:
        yield _encode(self._head)[:-1] + b',"data":['
        for number, data in enumerate(self._read(4 * self._width * self._piece_rows)):
            vectors = np.frombuffer(data, "<f4").reshape(-1, self._width)
            first = number * self._piece_rows
            yield b"," * bool(number) + _encode(_items(vectors, self._as_base64, first))[1:-1]
        yield b"]}"


def embeddings_body(head: dict[str, object], vectors: Array, as_base64: bool) -> JsonBody:
    """The keys of `head`, and `data` with the rows of `vectors`, which is contiguous float32."""
    piece_rows = max(1, PIECE_BYTES // (_FLOAT_BYTES * vectors.shape[1] + _ITEM_BYTES))
    if len(vectors) > piece_rows:
        return _ManyEmbeddings(head, vectors, as_base64, piece_rows)
    return JsonBody(_encode({**head, "data": _items(vectors, as_base64, 0)}))


def _items(vectors: Array, as_base64: bool, first: int) -> list[dict[str, object]]:
    rows = [b64encode(row.tobytes()).decode() for row in vectors] if as_base64 else vectors.tolist()
    return [
        {"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows, first)
    ]
