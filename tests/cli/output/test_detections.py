"""Detections as lines, from outputs that a pipeline's own functions may have shaped."""

from types import SimpleNamespace

import numpy as np
import pytest

from inferlane_cli.output.printing import Printer
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.model_info import ModelInfo, Port

FOUND = {"boxes": np.float32([[1, 2, 3, 4]] * 2), "score": np.float32([0.5, 0.25]), "index": np.int64([1, 0])}


@pytest.fixture
def printer(tmp_path):
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    return Printer(None, tmp_path / "names.txt", None, "npz", False, detect=True)


def show(printer, **outputs):
    return printer.show(
        SimpleNamespace(outputs=FOUND | outputs, stream=None, seq=0, meta=None, error=None), "a", ""
    )


def test_rows_are_named_and_an_id_that_is_not_one_for_each_box_is_another_output(printer, capsys):
    show(printer, row=np.int64([0, 1]), id=np.int64([7, 8, 9]))
    assert capsys.readouterr().out.splitlines() == [
        "a row 0: dog 0.50 [1, 2, 3, 4]",
        "a row 1: cat 0.25 [1, 2, 3, 4]",
        "a: id int64 [3] [7 8 9]",
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [("boxes", np.zeros((2, 5))), ("score", np.zeros(3)), ("index", np.zeros(2)), ("score", [np.zeros(2)])],
)
def test_outputs_of_another_layout_fail_that_result(printer, capsys, name, value):
    assert show(printer, **{name: value}) == [] and printer.failures == 1
    assert f'but "{name}" is' in capsys.readouterr().err


def test_names_that_do_not_fit_are_refused(printer):
    outputs = (Port("output0", "float32", (1, 84, 8400)),)
    with pytest.raises(SetupError, match="2 names, which does not fit"):
        printer.names.check_detector(ModelInfo("m", "v", "", (), outputs, True, "", 1, None), "yolo-generic")
    with pytest.raises(SetupError, match="the model gave class 2"):
        show(printer, index=np.int64([2, 0]))
