"""`send --output TABLE` and `--resume`, with real processes that are stopped part of the way through."""

import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.audio import tone, write_wav
from tests.support.detectors import ultralytics_detector
from tests.support.fixtures import PATIENT
from tests.support.graphs import parse
from tests.support.models import configure, echo, write_config
from tests.support.service import COMMAND, cli, refusal, serve, until
from tests.support.text_models import MAX_TOKENS, embedding_of, encoder, score_of, text_folder

ROWS = 600
CROSS_ENCODER = {"architectures": ["BertForSequenceClassification"]}
SUM = """(float[N,M] x, float[N,1] before) => (float[N,1] y, float[N,1] after) {
    size = Abs(x) own = ReduceSum(size, one) after = Add(before, own) y = Identity(after) }"""
MODELS = {
    "pairs": echo(shape="[N,2]"),
    "twin": echo(shape="[N,2]"),
    "yolo": (ultralytics_detector(), {"detect": {"min_score": 0.7}}),
    "sum": (parse(SUM, one=[1]), {"state": {"before": "after"}}),
}
WINDOWS = {
    "inputs": ["x"],
    "outputs": {"y": "echo.y"},
    "nodes": {"echo": {"model": "pairs", "inputs": {"x": "x"}}},
    "windows": {"x": {"size": 7, "axis": 0}},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    config = configure(tmp_path_factory.mktemp("jobs"), MODELS, pipelines={"weeks": WINDOWS}, broker=PATIENT)
    with serve(config) as service:
        yield service


@pytest.fixture(autouse=True)
def in_a_folder_with_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{n:03d},{n},{'oops' if n == 2 else 0.5}" for n in range(ROWS)]
    Path("in.csv").write_text("\n".join(["key,a,b", *rows]))


@pytest.fixture
def send(service):
    def send(*arguments, status=0):
        """The sources that this run added to the table."""
        done = cli("send", *arguments, "--json", "--connect", service.endpoint)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return [json.loads(line)["meta"]["source"] for line in done.stdout.splitlines()]

    return send


@contextmanager
def part_way(service, *arguments, rows=10):
    """A job that has written some rows, and cannot finish because nobody reads what it prints."""
    command = [*COMMAND, "send", *map(str, arguments), "--json", "--connect", service.endpoint]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as process:
        try:
            for _ in range(rows):
                assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


def table(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def answered(service, model):
    return sum(service.model(model)["outcomes"].values())


JOB = ("pairs", "in.csv", "--id-column", "key", "--output")


@pytest.mark.parametrize(("name", "how"), [("out.jsonl", signal.SIGKILL), ("out.parquet", signal.SIGINT)])
def test_a_resumed_table_equals_an_unbroken_one(service, send, name, how):
    send(*JOB, f"whole/{name}", status=1)
    rows = table(f"whole/{name}")
    assert [(row["source"], row["id"]) for row in rows] == [
        (f"in.csv:{n + 2}", f"{n:03d}") for n in range(ROWS)
    ]
    assert [row.get("y") for row in rows] == [None if n == 2 else [n, 0.5] for n in range(ROWS)]
    assert [row["error"]["code"] for row in rows if row["error"]] == ["upstream"]

    with part_way(service, *JOB, name) as process:
        assert "another send" in refusal("send", *JOB, name, "--resume", "--connect", service.endpoint)
        process.send_signal(how)
        process.communicate()
    kept = Path(f"{name}.partial").read_bytes().count(b"\n")
    with Path(f"{name}.partial").open("ab") as journal:
        journal.write(b'{"source":"torn","error":null}')
    assert 10 <= kept < ROWS and not Path(name).exists()

    assert send(*JOB, name, "--resume", status=1) == [row["source"] for row in rows[kept:]]
    assert Path(name).read_bytes() == Path("whole", name).read_bytes()
    assert send(*JOB, name, "--resume", status=1) == [] and table(name) == rows
    assert not Path(f"{name}.partial").exists()


def test_nothing_is_lost_to_a_changed_job(service, send):
    def refused(*arguments):
        return refusal("send", *arguments, "--connect", service.endpoint)

    with part_way(service, *JOB, "out.jsonl"):
        pass
    journal, job, source = Path("out.jsonl.partial"), Path(".out.jsonl.job"), Path("in.csv")
    before, resume = journal.read_bytes(), (*JOB, "out.jsonl", "--resume")

    assert "is unfinished; add --resume" in refused(*JOB, "out.jsonl")
    assert "--top was not given, and is now 1" in refused(*resume, "--top", 1)
    assert "the model was pairs" in refused("twin", *resume[1:])
    source.write_text(source.read_text().replace("599,599", "599,598"))
    assert "the input files" in refused(*resume)
    job.write_text(job.read_text().replace('"format":2', '"format":1'))
    assert "has format 1" in refused(*resume)
    assert journal.read_bytes() == before

    assert len(send(*JOB, "out.jsonl", "--overwrite", status=1)) == ROWS
    assert "exists; add --overwrite" in refused(*JOB, "out.jsonl")
    assert "one of the inputs" in refused("pairs", "out.jsonl", "--output", "out.jsonl", "--overwrite")
    assert table("out.jsonl")[-1]["y"] == [598, 0.5]


def test_a_wrong_command_leaves_the_table_alone(service, send):
    def refused(*arguments):
        return refusal("send", "pairs", *arguments, "--connect", service.endpoint)

    Path("bad.csv").write_text("a,b\n1,x\n2,y\n")
    Path("good.csv").write_text("a,b\n1,2\n")
    assert 'bad.csv:2: column "b"' in refused("bad.csv", "--output", "out.jsonl")
    assert not list(Path().glob("*out*"))
    send("pairs", "bad.csv", "good.csv", "--output", "out.jsonl", "--resume", status=1)
    rows = table("out.jsonl")
    assert [(row["source"], row.get("y")) for row in rows] == [
        ("bad.csv:2", None),
        ("bad.csv:3", None),
        ("good.csv:2", [1, 2]),
    ]
    again = ("--output", "out.jsonl", "--overwrite")
    assert "nope.csv: no such file" in refused("good.csv", "nope.csv", *again)
    assert 'no column is called "c"' in refused("good.csv", "--column", "c", *again)
    assert table("out.jsonl") == rows
    assert ".jsonl or .parquet, not .csv" in refused("good.csv", "--output", "out.csv")


def test_a_table_among_its_inputs_is_not_one_of_them(service, send):
    Path("rows").mkdir()
    Path("rows/a.jsonl").write_text("[1, 2]\n")
    job = ("pairs", "rows", "--output", Path("rows/out.jsonl").absolute())
    assert "leaving out" not in cli("send", *job, "--connect", service.endpoint).stderr
    assert send(*job, "--resume") == [] and [row["y"] for row in table("rows/out.jsonl")] == [[1, 2]]
    over_input = ("pairs", "rows", "--output", "rows/a.jsonl", "--overwrite")
    assert "one of the inputs" in refusal("send", *over_input, "--connect", service.endpoint)


def test_a_failure_of_the_service_is_not_kept_as_a_rows_error(service, send):
    stopped = refusal("send", *JOB, "out.jsonl", "--deadline-ms", 0.001, "--connect", service.endpoint)
    assert "deadline_exceeded" in stopped and not Path("out.jsonl").exists()
    send(*JOB, "out.jsonl", "--resume", status=1)
    assert [row["id"] for row in table("out.jsonl") if row["error"]] == ["002"]


def test_another_version_of_the_model_stops_the_job_and_cannot_resume_it(tmp_path):
    with serve(configure(tmp_path, {"pairs": MODELS["pairs"]}, broker=PATIENT)) as own:
        with part_way(own, *JOB, "out.jsonl") as process:
            version = own.model("pairs")["info"]["version"]
            configure(
                tmp_path, {"pairs": parse("(float[N,2] x) => (float[N,2] y) { y = Neg(x) }")}, broker=PATIENT
            )
            own.popen.send_signal(signal.SIGHUP)
            until(lambda: own.model("pairs")["info"]["version"] != version)
            assert b"version changed" in process.communicate()[1]
        assert all(row["y"][1] == 0.5 for row in table("out.jsonl.partial") if not row["error"])
        assert f"version was {version}" in refusal(
            "send", *JOB, "out.jsonl", "--resume", "--connect", own.endpoint
        )


@pytest.mark.parametrize("name", ["pairs", "piped"])
def test_the_errors_of_another_version_stop_the_job_too(tmp_path, name):
    pipelines = {"piped": {key: value for key, value in WINDOWS.items() if key != "windows"}}
    failing = parse("(float[N,2] x) => (float[N,2] y) { i = Cast<to = 7>(x) y = GatherElements(x, i) }")
    keys = {"pipelines": pipelines, "broker": PATIENT}
    job = (name, *JOB[1:], "out.jsonl")
    with (
        serve(configure(tmp_path, {"pairs": MODELS["pairs"]}, **keys)) as own,
        part_way(own, *job) as process,
    ):
        version = own.model(name)["info"]["version"]
        configure(tmp_path, {"pairs": (failing, {"batching": "off"})}, **keys)
        own.popen.send_signal(signal.SIGHUP)
        until(lambda: own.model(name)["info"]["version"] != version)
        assert b"version changed" in process.communicate()[1]
    assert sum(bool(row["error"]) for row in table("out.jsonl.partial")) == 1


def test_state_is_rebuilt_from_the_start_of_the_file(service, send):
    for name in "ab":
        write_wav(Path(f"{name}.wav"), tone(1, 8000), 8000)
    job = ("sum", "a.wav", "b.wav", "--chunk", 80, "--output")
    send(*job, "whole.jsonl")
    with part_way(service, *job, "out.jsonl", rows=110):
        pass
    until(lambda: not service.model("sum")["queued"] and not service.held())
    before = answered(service, "sum")
    assert 0 < len(send(*job, "out.jsonl", "--resume")) <= 90
    assert table("out.jsonl") == table("whole.jsonl") and 100 <= answered(service, "sum") - before < 200


def test_windows_keep_their_places(service, send):
    job = ("weeks", *JOB[1:])
    send(*job, "whole.jsonl", status=1)
    lines = Path("whole.jsonl").read_text().splitlines(keepends=True)
    Path("whole.jsonl.partial").write_text("".join(lines[:10]))
    Path("whole.jsonl").unlink()
    assert len(send(*job, "whole.jsonl", "--resume", status=1)) == ROWS - 10
    assert Path("whole.jsonl").read_text() == "".join(lines)


def test_detections_of_a_folder_resume(service, send):
    Path("photos").mkdir()
    Path("photos/labels.txt").write_text("not an input\n")
    Path("photos/0.png").write_bytes(b"")
    for n in range(1, 40):
        pixels = np.zeros((640, 640), np.uint8)
        pixels[32:64, 32 * (n % 8) : 32 * (n % 8) + 32] = 255
        Image.fromarray(pixels).save(f"photos/{n}.png")
    job = ("yolo", "photos", "--detect", "--output", "out.parquet")
    with part_way(service, *job, rows=3):
        pass
    assert 0 < len(send(*job, "--resume", status=1)) <= 37
    empty, *rows = table("out.parquet")
    assert "empty" in empty["error"]["message"] and empty["detections"] is None
    assert [(row["source"], [(d["label"], d["box"]) for d in row["detections"]]) for row in rows] == [
        (f"photos/{n}.png", [("square", [32 * (n % 8), 32, 32 * (n % 8) + 32, 64])]) for n in range(1, 40)
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_top_scores_of_rows_and_of_a_tensor(send, name):
    Path("a.jsonl").write_text("[1, 2]\n")
    Path("names.txt").write_text("no\nyes\n")
    np.save("b.npy", np.float32([[4, 3], [5, 6]]))
    send("pairs", "a.jsonl", "b.npy", "--top", 1, "--labels", "names.txt", "--output", name)
    tops = [[(t["label"], t["score"], t.get("row") or 0) for t in row["top"]] for row in table(name)]
    assert tops == [[("yes", 2, 0)], [("no", 4, 0), ("yes", 6, 1)]]


def test_a_folder_stays_a_folder_whatever_its_suffix(send):
    np.save("b.npy", np.float32([[4, 3]]))
    send("pairs", "b.npy", "--output", "out.jsonl/")
    assert np.load("out.jsonl/000000-b.npz")["y"].tolist() == [[4, 3]]


def test_text_models(tmp_path):
    prompts = {"prompts": {"ask": "q : "}}
    text_folder(tmp_path / "embed", config_sentence_transformers=prompts)
    text_folder(tmp_path / "rank", encoder(scores=True), pooling=None, config=CROSS_ENCODER)
    Path("in.txt").write_text(f"a b\n{'c ' * MAX_TOKENS}\nд 家\n")
    with serve(write_config(tmp_path, models={name: {"path": name} for name in ("embed", "rank")})) as own:

        def rows(model, *flags):
            cli(
                "send",
                model,
                "in.txt",
                *flags,
                "--output",
                "t.parquet",
                "--overwrite",
                "--connect",
                own.endpoint,
            )
            return table("t.parquet")

        first, long, last = rows("embed", "--prompt", "ask")
        assert long["error"]["code"] == "too_large"
        expected = [embedding_of("q : a b"), embedding_of("q : д 家")]
        np.testing.assert_allclose([first["embedding"], last["embedding"]], expected, atol=1e-5)
        first, long, _ = rows("rank", "--query", "x y", "--truncate")
        assert first["score"] == pytest.approx(score_of("x y", "a b"), abs=1e-5) and not long["error"]
        assert "for a cross-encoder" in refusal(
            "send", "embed", "in.txt", "--query", "q", "--connect", own.endpoint
        )
