from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from inferlane.files import read_inputs

X = np.arange(24, dtype="<f4").reshape(4, 2, 3)


def port(name, dtype, shape):
    return {"name": name, "dtype": dtype, "shape": shape}


PORT = port("x", "float32", ("N", 2, 3))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_one(source, *arguments, **options):
    (item,) = read_inputs([source], *arguments, **options)
    return item


def test_each_format_gives_the_same_tensor():
    np.save("a.npy", X)
    np.savez("b.npz", X)
    X.tofile("c.BIN")
    X.tofile("d.raw")
    Path("e.pb").write_bytes(numpy_helper.from_array(X, "other").SerializeToString())
    Path("notes.txt").write_text("not a tensor")
    Path("._a.npy").write_text("left by macOS")

    items = list(read_inputs(["."], [PORT]))

    assert [item.source for item in items] == ["a.npy", "b.npz", "c.BIN", "d.raw", "e.pb"]
    for item in items:
        np.testing.assert_array_equal(item.feed, X, strict=True)


def test_several_inputs_come_from_an_archive_or_an_onnx_test_set():
    ports = [PORT, port("y", "int64", ("N",))]
    np.savez("both.npz", x=X, y=np.arange(4))
    np.save("one.npy", X)
    Path("set").mkdir()
    for index, array in enumerate([X, np.arange(4)]):
        Path(f"set/input_{index}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())

    for source in ("both.npz", "set"):
        np.testing.assert_equal(read_one(source, ports).feed, {"x": X, "y": np.arange(4)})
    assert "the model takes x, y" in read_one("one.npy", ports).error


def test_one_row_gains_its_batch_axis_and_many_can_be_split():
    np.save("row.npy", X[0])
    np.save("rows.npy", X)

    assert read_one("row.npy", [PORT]).feed.shape == (1, 2, 3)
    parts = [(item.source, item.feed.tolist()) for item in read_inputs(["rows.npy"], rows=3)]
    assert parts == [("rows.npy#0", X[:3].tolist()), ("rows.npy#3", X[3:].tolist())]


@pytest.mark.parametrize(
    ("inputs", "options", "shape"),
    [
        (None, {"shape": (-1, 6), "dtype": "int32"}, (4, 6)),
        ([port("x", "float32", ("N", "H", "W"))], {"shape": (3, 4)}, (2, 3, 4)),
        ([port("x", "float32", (1, "S"))], {}, (1, 24)),
    ],
)
def test_the_size_of_a_headerless_file_settles_one_axis(inputs, options, shape):
    X.tofile("x.bin")

    assert read_one("x.bin", inputs, **options).feed.shape == shape


@pytest.mark.parametrize(
    ("size", "shape", "text"),
    [
        (23, ("N", 2, 3), "expected 24 bytes, or a multiple, for float32 [N,2,3], got 23"),
        (0, ("N", 2, 3), "got 0"),
        (48, (1, 2, 3), "expected 24 bytes for float32 [1,2,3], got 48"),
        (48, ("N", "S"), "several free axes"),
        (48, None, "give shape and dtype"),
    ],
)
def test_a_headerless_file_of_the_wrong_size_is_refused(size, shape, text):
    Path("x.bin").write_bytes(bytes(size))

    assert text in read_one("x.bin", [port("x", "float32", shape)]).error


def test_each_bad_file_is_reported_and_the_rest_go_on():
    np.save("good.npy", X)
    np.savez("good.npz", X)
    np.save("pickle.npy", np.array([{}]))
    for suffix in ("npy", "npz"):
        Path(f"short.{suffix}").write_bytes(Path(f"good.{suffix}").read_bytes()[:-30])
    for name in ("text.npy", "text.pb", "text.dat"):
        Path(name).write_text("1,2,3")
    reasons = {
        "missing.npy": "no such file",
        "*.png": "found no",
        "missing/%d.npy": "No such file",
        "pickle.npy": "Python objects",
        "short.npy": "cut short",
        "short.npz": "not a readable numpy file",
        "text.npy": "numpy.save",
        "text.pb": "not a readable ONNX tensor",
        "text.dat": "suffix",
    }

    *bad, good = read_inputs([*reasons, "good.npy"])

    for item, (source, reason) in zip(bad, reasons.items(), strict=True):
        assert (item.source, item.feed) == (source, None)
        assert reason in item.error
    assert good.error is None


@pytest.mark.parametrize(
    ("source", "names"),
    [("n%03d.npy", ["002", "010", "1000"]), ("n?*.npy", ["002", "9", "010", "1000"]), ("n[1].npy", ["[1]"])],
)
def test_patterns_are_read_in_the_order_of_their_numbers(source, names):
    for name in {"1000", "010", "9", "002", *names}:
        np.save(f"n{name}.npy", X)

    assert [item.source for item in read_inputs([source])] == [f"n{name}.npy" for name in names]


def test_a_file_is_read_only_when_its_turn_comes():
    np.save("first.npy", X)
    items = read_inputs(["first.npy", "second.npy"])
    next(items)
    np.save("second.npy", X + 1)

    np.testing.assert_array_equal(next(items).feed, X + 1)


def test_one_path_needs_no_list(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))

    assert [item.feed.tolist() for item in read_inputs(tmp_path / "a.npy")] == [[1, 1]]


def test_inputs_of_another_form_are_refused():
    with pytest.raises(ValueError, match="name, dtype and shape"):
        next(read_inputs("a.npy", ["x"]))


def test_dtype_converts_tensor_files_but_not_the_arrays_for_other_inputs():
    doubles = (X.astype(float) / 3).astype(">f8")
    np.save("a.npy", doubles)
    np.savez("b.npz", x=doubles, ids=np.arange(4))

    parts = [item.feed for item in read_inputs("a.npy", [PORT], dtype="float32", rows=3)]
    both = read_one("b.npz", [PORT, port("ids", "int64", ("N",))], dtype="float32").feed

    for got in (np.concatenate(parts), both["x"]):
        np.testing.assert_array_equal(got, doubles.astype(np.float32), strict=True)
    np.testing.assert_array_equal(both["ids"], np.arange(4), strict=True)
    assert read_one("a.npy", [PORT]).feed.dtype == ">f8"


@pytest.mark.parametrize(
    ("values", "dtype", "text"),
    [
        ([np.inf, np.nan, 1e300], "float32", "does not hold the value 1e+300"),
        ([1.0, 0.5], "uint8", "does not hold the value 0.5"),
        ([np.nan], "int64", "does not hold the value nan"),
        ([255, 256], "uint8", "does not hold the value 256"),
        ([-1], "uint64", "does not hold the value -1"),
        ([0, 1, 2], "bool", "does not hold the value 2"),
        ([1j], "float32", "cannot convert complex128"),
        (["1"], "float32", "cannot convert str"),
        ([1.0], "flaot32", 'did you mean "float32"'),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(values, dtype, text):
    np.save("a.npy", values)

    assert text in read_one("a.npy", dtype=dtype).error
