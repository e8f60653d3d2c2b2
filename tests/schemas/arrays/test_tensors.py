"""Arrays to bytes and back. Expected bytes come from `struct`."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from inferlane_schemas.arrays.tensors import pack, unpack
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.common import Limits, TensorSpec
from inferlane_schemas.wire.sizes import ITEM_BYTES, check_run, cut_parts

STRUCT_CODES = {
    "bool": "?",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex64": "f",
    "complex128": "d",
}
LAYOUTS = {
    "plain": lambda a: a,
    "rank 0": lambda a: a[1, 1, ...],
    "numpy scalar": lambda a: a[1, 1],
    "empty": lambda a: a[:0],
    "strided": lambda a: a[::2, ::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[0], (2, 4)),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")).T,
}
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


def round_trip(value):
    spec, data = pack("x", value)
    check_run((spec,), 1, [data], Limits())
    return unpack(spec, 1, data)[0, ...]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_every_dtype_and_layout_travels_little_endian_in_c_order(dtype, layout):
    array = LAYOUTS[layout](np.arange(12).reshape(3, 4).astype(dtype))
    values = [array[index].item() for index in np.ndindex(array.shape)]
    if "complex" in dtype:
        values = [part for value in values for part in (value.real, value.imag)]
    expected = struct.pack(f"<{len(values)}{STRUCT_CODES[dtype]}", *values)
    assert pack("x", array) == (TensorSpec("x", dtype, array.shape), expected)
    np.testing.assert_array_equal(round_trip(array), array.astype(dtype), strict=True)


@given(arrays.arrays(st.sampled_from(sorted(ITEM_BYTES)), SHAPES))
def test_numbers_come_back_bit_for_bit(array):
    back = round_trip(array)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@given(arrays.arrays(object, SHAPES, elements=st.text()))
def test_strings_come_back_whole(array):
    np.testing.assert_array_equal(round_trip(array), array, strict=True)


@pytest.mark.parametrize("value", [["é", ""], np.array(["é", ""]), np.array(["é".encode(), b""])])
def test_a_string_is_its_length_and_its_utf8(value):
    assert pack("x", value) == (TensorSpec("x", "string", (2,)), bytes.fromhex("02000000 c3a9 00000000"))


def test_a_trailing_nul_is_kept():
    assert round_trip(["a\0"]).tolist() == ["a\0"]


@pytest.mark.parametrize("data", ["", "010000", "05000000 61", "01000000 ff", "01000000 61 00000000"])
def test_bytes_that_are_not_the_strings_described_are_refused(data):
    with pytest.raises(InferenceError, match="expected 1 string"):
        unpack(TensorSpec("x", "string", (1,)), 1, bytes.fromhex(data))


@pytest.mark.parametrize("value", [None, [[1], [2, 3]], ["a", 1], ["\ud800"], np.zeros(1, "datetime64[s]")])
def test_what_is_no_tensor_is_refused_by_name(value):
    with pytest.raises(InferenceError, match='invalid_input: tensor "x"'):
        pack("x", value)


def test_a_misaligned_part_gives_an_aligned_array():
    array = unpack(TensorSpec("x", "float64", ()), 1, memoryview(b"." + struct.pack("<d", 1.5))[1:])
    assert (array.tolist(), array.flags.aligned) == ([1.5], True)


def test_a_run_is_cut_between_packages():
    assert [bytes(part) for part in cut_parts([b"aabbcc", b"123", b""], 3, 1, 3)] == [b"bbcc", b"23", b""]
