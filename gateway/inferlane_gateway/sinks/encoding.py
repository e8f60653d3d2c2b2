"""A result as JSON, for sinks and for the commands' `--json`."""

from typing import Any

import msgspec
import numpy as np

from inferlane import Result


def _jsonable(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, msgspec.msgpack.Ext):
        return {"code": value.code, "data": value.data}
    return [value.real, value.imag] if isinstance(value, complex) else repr(value)


def result_json(record: dict[str, Any], result: Result) -> bytes:
    """The record's fields, then those that say where the result came from."""
    record = record | {"transforms": result.transforms, "epoch": result.epoch, "version": result.version}
    try:
        try:
            return msgspec.json.encode(record, enc_hook=_jsonable)
        except TypeError:
            # msgpack has map keys that JSON lacks.
            return msgspec.json.encode(record | {"meta": repr(record["meta"])}, enc_hook=_jsonable)
    except RecursionError:
        return msgspec.json.encode(record | {"meta": "nested too deeply"}, enc_hook=_jsonable)
