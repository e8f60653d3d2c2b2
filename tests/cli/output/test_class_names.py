"""The names that `--top` prints, for each way in which a result and its model can reach the command."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from inferlane import InferenceError
from inferlane_cli.output.printing import Printer
from inferlane_schemas.arrays.topk import top_tensors
from inferlane_schemas.errors import UNAVAILABLE, SetupError
from inferlane_schemas.wire.model_info import ModelInfo, Port
from inferlane_worker.models.description import sendable_labels

SCORES = {"label": np.int64([2]), "y": np.float32([[1, 2, 3]])}
RANKED = top_tensors(SCORES, 3)
PETS = ("cat", "", "fox")


def model(name="pets", labels=PETS, shape=("N", 3), version="v1"):
    outputs = (Port("label", "int64", ("N",)), Port("y", "float32", shape))
    return ModelInfo(name, version, "CPUExecutionProvider", (), outputs, True, "", 8, None, labels)


def service(*models, stream_on="pets"):
    """A client whose broker serves these models."""
    status = {
        "models": [{"info": None}, *({"info": msgspec.to_builtins(info)} for info in models)],
        "streams": [{"name": "door", "model": stream_on}],
    }
    return SimpleNamespace(status=lambda timeout_s: status)


@pytest.fixture
def consumed(capsys, tmp_path):
    def consumed(client, outputs, labels=None):
        if labels:
            (tmp_path / "labels.txt").write_text(labels)
        printer = Printer(2, labels and tmp_path / "labels.txt", None, "npz", False)
        printer.names.use_client(client)
        fields = {"stream": "door", "seq": 0, "epoch": "e", "version": "v1", "meta": None, "error": None}
        printer.show(SimpleNamespace(outputs=outputs, **fields), None, "")
        return capsys.readouterr().out.removeprefix("door 0: ").rstrip()

    return consumed


@pytest.mark.parametrize("outputs", [SCORES, RANKED], ids=["whole", "ranked"])
def test_the_model_names_its_classes_unless_a_file_does(consumed, outputs):
    client = service(model("twin", ("a", "b", "c")), model())

    assert consumed(client, outputs) == "2 fox (3)  1 (2)"
    assert consumed(client, outputs, "ash\nbirch\ncedar\n") == "2 cedar (3)  1 birch (2)"


@pytest.mark.parametrize(
    "client",
    [
        service(model(labels=("person", "car"))),
        service(model(version="v2")),
        service(model(), model("twin", ("a", "b", "c")), stream_on=None),
    ],
    ids=["not the classes of this output", "since reloaded", "one of two"],
)
def test_names_that_may_belong_to_something_else_are_not_shown(consumed, client):
    assert consumed(client, SCORES) == "2 (3)  1 (2)"


@pytest.mark.parametrize("with_file", [False, True])
def test_names_that_were_too_many_to_send_are_announced_once(with_file, capsys, tmp_path):
    labels, note = sendable_labels(tuple(letter * 20_000 for letter in "abc"))
    (path := tmp_path / "labels.txt").write_text("ash\nbirch\ncedar\n")
    printer = Printer(2, path if with_file else None, None, "npz", False)
    printer.names.use_client(
        service(msgspec.structs.replace(model(labels=labels), notes=("another note", note)))
    )

    for epoch in "aab":
        fields = {"stream": "door", "seq": 0, "epoch": epoch, "version": "v1", "meta": None, "error": None}
        printer.show(SimpleNamespace(outputs=RANKED, **fields), None, "")

    warning = (
        'warning: model "pets": no labels are sent to clients: the 3 labels take 60009 bytes, and the limit '
        "is 32768; for names, give --labels a file of them\n"
    )
    assert capsys.readouterr().err == ("" if with_file else warning)


def test_results_are_shown_while_no_broker_answers(consumed):
    def status(timeout_s):
        raise InferenceError(UNAVAILABLE, "no broker answers")

    assert consumed(SimpleNamespace(status=status), SCORES) == "2 (3)  1 (2)"


@pytest.mark.parametrize(
    ("outputs", "shape", "labels", "reason"),
    [
        (SCORES, ("N", "C"), "none\nash\nbirch\ncedar\n", "4 names, but the model has 3 classes"),
        (RANKED, ("N", 3, 1), "none\nash\nbirch\ncedar\n", "4 names, but the model has 3 classes"),
        (RANKED, ("N", "C"), "ash\nbirch\n", "2 names, but the model gave class 2"),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused(consumed, outputs, shape, labels, reason):
    with pytest.raises(SetupError, match=reason):
        consumed(service(model(shape=shape)), outputs, labels)


@pytest.mark.parametrize(
    ("info", "top"), [(model(), 2), (model(shape=("N", "C")), None), (model(labels=(), shape=("N", "C")), 2)]
)
def test_the_worker_ranks_unless_only_the_whole_output_can_count_the_classes(info, top):
    assert Printer(2, None, None, "npz", False).leave_top_to_worker(info) == top
