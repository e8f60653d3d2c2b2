import json

import numpy as np
import pytest

from inferlane import Transform
from inferlane.files import write_outputs, write_transforms

OUTPUTS = {"file": np.arange(6, dtype=">f4").reshape(2, 3).T, "head/text": np.array(["é"], object)}


def test_each_format_reads_back_without_pickle(tmp_path):
    (archive,) = write_outputs(tmp_path / "new", "cam-7", OUTPUTS)
    arrays = write_outputs(tmp_path, "cam-7", OUTPUTS, "npy")
    raw, _ = write_outputs(tmp_path, "cam-7", OUTPUTS, "raw")

    with np.load(archive) as loaded:
        np.testing.assert_equal(dict(loaded), OUTPUTS)
    np.testing.assert_equal([np.load(path) for path in arrays], list(OUTPUTS.values()))
    assert [path.name for path in arrays] == ["cam-7.file.npy", "cam-7.head%2Ftext.npy"]
    assert np.fromfile(raw, "<f4").tolist() == [0, 3, 1, 4, 2, 5]


def test_any_names_give_different_files_inside_the_folder(tmp_path):
    names = ["", ".", "..", "../x", "/x", "a/b", "a%2Fb", "a.b", "a", "\0\n", "é" * 200, "é" * 201]

    for name in names:
        write_outputs(tmp_path / "out", name, dict.fromkeys(names, np.zeros(1)), "raw")

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == len(names) ** 2
    assert all(path.parent == tmp_path / "out" and path.name.isprintable() for path in files)


def test_a_folder_that_cannot_be_made_is_a_clear_error(tmp_path):
    (tmp_path / "out").touch()

    with pytest.raises(OSError, match="out"):
        write_outputs(tmp_path / "out", "a", OUTPUTS)


def test_transforms_never_outlive_their_result(tmp_path):
    path = write_transforms(tmp_path, "../a", {"x": [Transform((0, 0, 8, 4), (0, 1, 4, 2))]})

    assert path == tmp_path / "%2E%2E%2Fa.transforms.json"
    assert json.loads(path.read_text()) == {"x": [{"source": [0, 0, 8, 4], "target": [0, 1, 4, 2]}]}
    assert write_transforms(tmp_path, "../a", {}) is None
    assert not path.exists()
