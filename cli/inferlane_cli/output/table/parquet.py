"""A table as Parquet. That format cannot be appended to, so it is made from the finished journal.

The journal holds each array's dtype, shape and bytes, which JSON's lists would not keep. One pass over it
finds the columns' types, and a second writes the rows in groups.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from inferlane_cli.output.table.rows import OWN_COLUMNS, Row
from inferlane_schemas.arrays.tensors import Array, pack, unpack
from inferlane_schemas.wire.common import TensorSpec

# Of the journal, for each group of rows. Converting a group takes several times as much memory.
_GROUP_BYTES = 4 << 20

_CLASS = [("index", pa.int64()), ("label", pa.string()), ("score", pa.float64())]
_BOX = pa.list_(pa.int64())
_OWN_TYPES = {
    "source": pa.string(),
    "id": pa.string(),
    "pts": pa.float64(),
    "error": pa.struct([("code", pa.string()), ("message", pa.string())]),
    "top": pa.list_(pa.struct([*_CLASS, ("row", pa.int64())])),
    "detections": pa.list_(
        pa.struct([*_CLASS, ("box", pa.list_(pa.float64())), ("id", pa.int64()), ("row", pa.int64())])
    ),
    "transforms": pa.list_(pa.struct([("input", pa.string()), ("source", _BOX), ("target", _BOX)])),
}


class _Packed(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


def encode(row: Row) -> bytes:
    """A line of the journal."""
    return msgspec.json.encode(row, enc_hook=_packed)


def _packed(array: Array) -> _Packed:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    # Few readers of Parquet know float16.
    spec, data = pack("", array.astype(np.float32) if array.dtype == np.float16 else array)
    return _Packed(spec.dtype, spec.shape, data)


def _unpacked(value: object) -> Array:
    packed = msgspec.convert(value, _Packed)
    return unpack(TensorSpec("", packed.dtype, packed.shape), 1, packed.data)[0, ...]


def write_parquet(lines: Callable[[], Iterable[bytes]], path: Path) -> None:
    own, outputs = _survey(lines())
    fields = [(name, _OWN_TYPES[name]) for name in OWN_COLUMNS if name in own]
    fields += [(name, _nested_type(*kind)) for name, kind in outputs.items()]
    schema = pa.schema(fields)
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for rows in _groups(lines()):
            columns = [
                pa.array([_cell(row.get(field.name), outputs.get(field.name)) for row in rows], field.type)
                for field in schema
            ]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


_Kind = tuple[np.dtype[Any], int]


def _survey(lines: Iterable[bytes]) -> tuple[set[str], dict[str, _Kind]]:
    """The table's own columns that occur, and for each output a dtype and a rank that hold all its values."""
    own = {"source", "error"}
    seen: dict[str, set[tuple[str, int]]] = {}
    for line in lines:
        for name, value in msgspec.json.decode(line).items():
            if name in OWN_COLUMNS:
                own.add(name)
            else:
                seen.setdefault(name, set()).add((value[0], len(value[1])))
    return own, {
        name: (
            np.result_type(*(object if dtype == "string" else dtype for dtype, _ in kinds)),
            max(rank for _, rank in kinds),
        )
        for name, kinds in seen.items()
    }


def _nested_type(dtype: np.dtype[Any], rank: int) -> Any:
    kind = pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype)
    for _ in range(rank):
        kind = pa.list_(kind)
    return kind


def _groups(lines: Iterable[bytes]) -> Iterator[list[Row]]:
    rows, size = [], 0
    for line in lines:
        rows.append(msgspec.json.decode(line))
        if (size := size + len(line)) >= _GROUP_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _cell(value: object, kind: _Kind | None) -> object:
    if value is None or kind is None:
        return value
    array, (dtype, rank) = _unpacked(value), kind
    if array.dtype != dtype:
        array = array.astype(str if dtype.kind == "O" else dtype)
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    return array if rank == 1 and dtype.kind in "iuf" else array.tolist()
