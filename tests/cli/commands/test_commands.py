"""`send`, `consume`, `status`, `check` and `keygen`."""

import json
import stat
import subprocess
import tomllib
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import inferlane
from tests.support import models
from tests.support.graphs import assert_same, mlp, save
from tests.support.models import assert_outputs, rows
from tests.support.paths import ROOT
from tests.support.rig import request
from tests.support.service import COMMAND, Process, cli, output, refusal, until

INPUTS = rows(3)


@pytest.fixture
def files(tmp_path):
    """A .npy file, a .npz file, and one row without its batch axis."""
    paths = [tmp_path / name for name in ("a.npy", "b.npz", "c.npy")]
    np.save(paths[0], INPUTS[0])
    np.savez(paths[1], x=INPUTS[1])
    np.save(paths[2], INPUTS[2][0])
    return paths


def records(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def test_the_command_and_the_package_give_the_projects_version():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert output("--version") == f"inferlane {declared}\n"
    assert inferlane.__version__ == declared


def test_send_and_consume_print_the_same_json(service, files, run_mlp):
    connect = ["--connect", service.endpoint, "--json"]
    with Process("consume", "files", *connect) as consumer:
        consumer.expect("subscribed")
        sent = records(output("send", "mlp", *files, "--stream", "files", *connect))
        assert consumer.wait() == 0
        assert records(consumer.log) == sent
    assert [(r["stream"], r["seq"], r["error"]) for r in sent] == [("files", seq, None) for seq in range(3)]
    for record, x in zip(sent, INPUTS, strict=True):
        assert_same(np.float32(record["outputs"]["y"]), run_mlp({"x": x})["y"])


def test_send_ranks_scores_and_writes_files(service, files, tmp_path, run_mlp):
    options = ["--top", 2, "--output", tmp_path / "out", "--json", "--connect", service.endpoint]
    for record, x in zip(records(output("send", "mlp", *files, *options)), INPUTS, strict=True):
        expected = run_mlp({"x": x})
        (top,) = record["top"]
        assert [rank["index"] for rank in top] == np.argsort(-expected["y"][0])[:2].tolist()
        assert top[0]["score"] == pytest.approx(expected["y"].max(), rel=1e-4)
        with np.load(*record["files"]) as written:
            assert_outputs(dict(written), expected)


def test_send_reports_each_bad_file_and_sends_the_rest(service, files, tmp_path):
    np.save(tmp_path / "double.npy", np.zeros((1, 8)))
    (tmp_path / "text.npy").write_text("not an array")
    bad = [tmp_path / name for name in ("double.npy", "text.npy", "absent.npy")]
    done = cli("send", "mlp", files[0], *bad, files[1], "--connect", service.endpoint)
    assert done.returncode == 1
    assert [line.partition(" [1,3]")[0] for line in done.stdout.splitlines()] == [
        f"{path}: y float32" for path in files[:2]
    ]
    errors = done.stderr.splitlines()
    assert [line.partition(": error: ")[0] for line in errors] == list(map(str, bad))
    assert "convert with astype" in errors[0] and "numpy.save" in errors[1]


def test_send_names_the_nearest_model(service, files):
    assert 'did you mean "mlp"?' in refusal("send", "mpl", *files, "--connect", service.endpoint)


def test_commands_without_a_broker_say_how_to_start_one(files, sockets):
    with ExitStack() as stack:
        commands = (["status"], ["send", "mlp", *files], ["consume", "door"])
        for process in [stack.enter_context(Process(*c, "--connect", f"{sockets}/nobody")) for c in commands]:
            assert process.wait() == 1
            (error,) = process.log.splitlines()
            assert f"no broker answers at {sockets}/nobody; start one with `inferlane serve`" in error


def test_consume_replays_several_streams_and_keeps_their_names_as_text(service, client, tmp_path):
    names = ["../../up\x1b[2J", "[bold]yard\n/"]
    for name in names:
        with client.stream("mlp", name) as stream:
            for x in INPUTS:
                stream.send(x)
        assert len(list(stream.results())) == 3
    folder = tmp_path / "deep" / "down"
    text = output("consume", *names, "--from-seq", 1, "--output", folder, "--connect", service.endpoint)
    assert len(text.splitlines()) == 4 and "\x1b" not in text
    assert [path.parent for path in tmp_path.rglob("*.npz")] == [folder] * 4
    table = output("status", "--connect", service.endpoint)
    assert "[bold]yard\\n/" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("command", "started"),
    [(["consume", "silent"], "subscribed"), (["status", "--watch", "--json"], "\n.*\n")],
)
def test_ctrl_c_ends_a_waiting_command_quietly(service, command, started):
    with Process(*command, "--connect", service.endpoint, start_new_session=True) as process:
        process.expect(started)
        process.press_ctrl_c()
        assert process.wait() in (0, 130)


def test_ctrl_c_ends_send_and_withdraws_its_requests(puppet, puppet_rig, tmp_path):
    np.save(tmp_path / "x.npy", request())
    command = ["send", "puppet", tmp_path / "x.npy", "--connect", puppet.endpoint]
    with puppet_rig.busy(puppet), Process(*command, start_new_session=True) as process:
        until(lambda: puppet.status()["pending"] == 2)
        process.press_ctrl_c()
        assert process.wait() == 130
        until(lambda: puppet.status()["pending"] == 1)


def test_ctrl_c_ends_check_quietly(tmp_path):
    def loading():
        children = psutil.Process(process.pid).children()
        return any("numpy" in part.path for child in children for part in child.memory_maps())

    with Process("check", save(mlp(), tmp_path), start_new_session=True) as process:
        until(loading, 60)
        process.press_ctrl_c()
        assert process.wait() == 130


def test_ctrl_c_ends_check_quietly_while_a_child_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\nif '--multiprocessing-fork' in sys.orig_argv: os.killpg(0, signal.SIGINT)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Process("check", save(mlp(), tmp_path), start_new_session=True) as process:
        assert process.wait() == 130
        assert not process.log.strip()


def test_a_closed_pipe_ends_send_quietly(service, files):
    command = [*COMMAND, "send", "mlp", *[files[0]] * 1000, "--json", "--connect", service.endpoint]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["seq"] == 0
        process.stdout.close()
        assert process.stderr.read() == b""


def test_status_shows_models_workers_and_providers(service):
    status = json.loads(output("status", "--json", "--connect", service.endpoint))
    assert status["ready"]
    assert [w["pid"] for w in status["workers"]] == service.worker_pids()
    assert {w["providers"]["mlp"] for w in status["workers"]} == {"CPUExecutionProvider"}
    text = output("status", "--connect", service.endpoint)
    for expected in (" CPU ", "x: float32 [N,8]", "batched, up to 256 rows", "unbatched: "):
        assert expected in text


def test_check_gives_each_verdict_and_its_reason(tmp_path):
    paths = [save(mlp(), tmp_path, "mlp"), save(models.requantised(), tmp_path, "requantised")]
    first, second = output("check", *paths).split("\nrequantised, version")
    assert "x: float32 [N,8]" in first and "batched, up to 256 rows: rows are independent" in first
    assert "unbatched: " in second and "DynamicQuantizeLinear" in second


def test_check_goes_on_after_a_bad_model(tmp_path):
    done = cli("check", tmp_path / "absent.onnx", save(mlp(), tmp_path, "mlp"), "--json")
    assert done.returncode == 1
    assert "absent.onnx does not exist" in done.stderr
    assert [(report["name"], report["batched"]) for report in records(done.stdout)] == [("mlp", True)]


def test_keygen_keeps_secrets_private_and_never_overwrites(tmp_path):
    output("keygen", "clients/door", "--output", tmp_path)
    secret = tmp_path / "clients" / "door.key_secret"
    content = secret.read_text()
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    assert "secret-key" in content and "secret-key" not in secret.with_suffix(".key").read_text()
    assert "exists" in refusal("keygen", "clients/door", "--output", tmp_path)
    assert secret.read_text() == content
