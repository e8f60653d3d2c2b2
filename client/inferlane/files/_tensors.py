"""Tensor files: .npy, .npz, ONNX .pb, and bytes with no header."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inferlane_schemas.arrays.tensors import DTYPES, Array
from inferlane_schemas.errors import choices, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import describe

Shape = Sequence[int | str]


def read_numpy(path: Path) -> dict[str, Array]:
    """The arrays by name; one that was saved without a name has the empty one."""
    with path.open("rb") as file:
        start = file.read(6)
    try:
        if start == b"\x93NUMPY":
            return {"": np.asarray(np.load(path, mmap_mode="r"))}
        if not start.startswith(b"PK"):
            raise ValueError(f"it starts with {start!r}; write it with numpy.save or numpy.savez")
        with path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        if "mmap length" in str(error):
            raise ValueError("the file is cut short: it has fewer bytes than its header says") from None
        if "object" in str(error).lower():
            raise ValueError("it holds Python objects, which are never loaded; save numbers or str") from None
        raise ValueError(f"not a readable numpy file: {error}") from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("expected an archive of arrays; write it with numpy.savez")
    return {"": arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays


def read_proto(path: Path) -> tuple[str, Array]:
    """A serialised ONNX TensorProto, and the name that it gives itself."""
    from onnx import TensorProto, numpy_helper

    data = path.read_bytes()
    try:
        tensor = TensorProto.FromString(data)
        if tensor.data_location == TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return tensor.name, numpy_helper.to_array(tensor)
    # protobuf and onnx share no exception type.
    except Exception as error:
        raise ValueError(f"not a readable ONNX tensor: {error}") from None


def read_raw(path: Path, port: Port | None, shape: Shape | None, dtype: str | None) -> Array:
    """Little-endian values in C order. The dtype and shape are as given, or else those of the model's input.

    The file's size settles the free axis, if there is one.
    """
    declared = port.shape if port else None
    dtype = dtype or (port.dtype if port else None)
    if shape is None:
        shape = declared
    elif declared and len(shape) == len(declared) - 1 and all(map(_is_fixed, shape)):
        shape = (declared[0], *shape)
    if shape is None or dtype is None:
        raise ValueError(
            "the file has no header, and the model does not say what it holds; give shape and dtype"
        )
    if dtype not in DTYPES:
        raise ValueError(f"a file with no header cannot hold {quoted(dtype)}; {choices(dtype, DTYPES)}")
    sizes = [int(size) if _is_fixed(size) else -1 for size in shape]
    if sizes.count(-1) > 1:
        raise ValueError(
            f"{describe(dtype, shape)} has several free axes and the file no header; give a shape"
        )
    unit = abs(math.prod(sizes)) * DTYPES[dtype].itemsize
    size = path.stat().st_size
    if not size or not unit or (size % unit if -1 in sizes else size != unit):
        expected = f"{unit} bytes, or a multiple," if -1 in sizes else f"{unit} bytes"
        raise ValueError(
            f"expected {expected} for {describe(dtype, shape)}, got {size}; check shape and dtype"
        )
    return np.asarray(np.memmap(path, DTYPES[dtype], "r")).reshape(sizes)


def converted(array: Array, dtype: str) -> Array:
    """The same values in another dtype. Floats may be rounded, but no value may change beyond that."""
    if dtype not in DTYPES:
        raise ValueError(f"cannot convert to {quoted(dtype)}; {choices(dtype, DTYPES)}")
    target = DTYPES[dtype]
    if array.dtype == target:
        return array
    if array.dtype.kind not in ("biufc" if target.kind == "c" else "biuf"):
        raise ValueError(f"cannot convert {array.dtype.name} to {dtype}; save real numbers")
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if target.kind in "fc":
            changed = np.isfinite(array) & ~np.isfinite(result)
        else:
            # The way back is exact for large integers, and the direct comparison sees a change of sign.
            changed = (result.astype(array.dtype) != array) | (result != array)
    if changed.any():
        raise ValueError(f"cannot convert to {dtype}, which does not hold the value {array[changed].flat[0]}")
    return result


def _is_fixed(size: int | str) -> bool:
    return isinstance(size, int) and size >= 0
