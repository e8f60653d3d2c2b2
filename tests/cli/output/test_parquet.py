"""Rows of every kind of output, through the journal's lines to Parquet."""

import numpy as np
import pyarrow.parquet as pq

from inferlane_cli.output.table import parquet


def written(path, *rows):
    lines = [parquet.encode({"source": "s", "error": None} | row) for row in rows]
    parquet.write_parquet(lambda: lines, path)
    return pq.read_table(path)


def test_outputs_keep_their_types_and_values(tmp_path):
    row = {
        "big": np.array(2**64 - 1, np.uint64),
        "half": np.float16([np.inf, 0.5]),
        "flags": np.array([[True], [False]]),
        "words": np.array(["007", "家"], object),
        "wave": np.complex64([1 + 2j]),
        "none": np.zeros((0, 4), np.float32),
    }
    table = written(tmp_path / "t.parquet", {}, row)
    assert str(table.schema.field("half").type.value_type) == "float"
    assert {name: table[name].to_pylist() for name in row} == {
        "big": [None, 2**64 - 1],
        "half": [None, [np.inf, 0.5]],
        "flags": [None, [[True], [False]]],
        "words": [None, ["007", "家"]],
        "wave": [None, [[1, 2]]],
        "none": [None, []],
    }


def test_a_column_holds_rows_of_different_ranks_and_types_across_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    table = written(tmp_path / "t.parquet", {"y": np.int32([1, 2])}, {"y": np.float32([[0.5], [4]])})
    assert table["y"].to_pylist() == [[[1, 2]], [[0.5], [4]]]
    assert pq.ParquetFile(tmp_path / "t.parquet").num_row_groups == 2
