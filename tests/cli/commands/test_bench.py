"""`inferlane bench`."""

import json
import math
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest

from inferlane_cli.commands.bench import load
from inferlane_cli.commands.bench.feeds import feeds_for
from inferlane_cli.commands.bench.sweep import highest_rate, summarize, sweep
from inferlane_cli.commands.bench.target import Target
from inferlane_schemas.errors import SetupError
from tests.support.graphs import mlp, normal, save
from tests.support.service import cli, output
from tests.support.text_models import text_folder
from tests.support.tuning import error_of, invoke

BRIEF = ["--seconds", 0.02]


def test_a_configuration_is_served_privately_whatever_it_would_listen_on(tmp_path):
    save(mlp(rows=4), tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        (tmp_path / "service.toml").write_text(f"""
            models.fixed.path = "model.onnx"
            broker = {{ bind = "tcp://{address}", worker_bind = "tcp://{address}", metrics = "{address}" }}
            gateway.http = "{address}"
            security.key = "absent.key_secret"
        """)
        flags = [*BRIEF, "--workers", 1, "--deadline-ms", 60_000, "--plot", "sweep.svg"]
        lines = output("bench", "service.toml", *flags, cwd=tmp_path).splitlines()
    assert lines[0] == "fixed, 1 worker, made-up x float32 [1,8]"
    assert "p99 ms" in lines[3] and all("100.0%" in line for line in lines[4:11])
    capacity = lines[1].split()[1]
    assert lines[-2] == f"highest rate with 99% answered within 60000 ms: {capacity} requests a second"
    assert "99th percentile" in (tmp_path / "sweep.svg").read_text()


def test_a_running_service_that_meets_no_deadline(service, tmp_path):
    np.save(tmp_path / "rows.npy", normal(5, 8))
    flags = [*BRIEF, "--samples", tmp_path, "--deadline-ms", 0.001, "--json"]
    done = cli("bench", "mlp", "--connect", service.endpoint, *flags)
    assert (done.returncode, done.stderr) == (1, "")
    report = json.loads(done.stdout)
    assert (report["model"], report["workers"], report["highest_rate"]) == ("mlp", 2, None)
    assert [step["on_time"] for step in report["steps"]] == [0] * 7


def test_a_broken_model_is_reported_as_serve_would(tmp_path):
    (tmp_path / "broken.onnx").write_text("<html>")
    assert "is a web page" in error_of("bench", tmp_path / "broken.onnx", "--workers", 1)


def test_a_text_model_takes_lines_of_text(tmp_path):
    (lines := tmp_path / "texts.txt").write_text("a\nb a\n")
    report = invoke("bench", text_folder(tmp_path), "--workers", 1, "--samples", lines, *BRIEF).stdout
    assert "2 samples in turn" in report


def test_files_are_sent_a_row_at_a_time_and_bad_ones_are_named(client, tmp_path):
    np.save(good := tmp_path / "good.npy", normal(5, 8))
    np.save(wide := tmp_path / "wide.npy", normal(1, 9))
    target = Target(client, "mlp")
    np.testing.assert_array_equal(feeds_for(target, [good])[0], normal(5, 8)[:, None])
    with pytest.raises(SetupError, match=r"wide\.npy: .*make axis 1 of size 8"):
        feeds_for(target, [good, wide])
    with pytest.raises(SetupError, match=r"absent\.npy"):
        feeds_for(target, [tmp_path / "absent.npy"])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["resnet"], "add --connect"),
        (["m.onnx", "--plot", "sweep.txt"], "end the plot's name in .png"),
        (["m.onnx", "--model", "other"], 'no model is called "other"'),
        (["m.onnx", "--secret-key", "k"], "keys are for a running service"),
    ],
)
def test_mistakes(arguments, advice):
    assert advice in error_of("bench", *arguments)


def test_flags_for_a_private_service_are_refused_with_a_running_one(service):
    assert "private service" in error_of("bench", "mlp", "--connect", service.endpoint, "--workers", 1)


@pytest.mark.parametrize("flag", ["--seconds", "--deadline-ms"])
@pytest.mark.parametrize("value", ["0", "nan", "inf"])
def test_numbers_are_checked(flag, value):
    assert invoke("bench", "m.onnx", flag, value).exit_code == 2


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setattr("inferlane_cli.output.plotting.find_spec", lambda _: None)
    assert "pip install 'inferlane[plot]'" in error_of("bench", "m.onnx", "--plot", "sweep.png")


def test_a_stall_in_sending_counts_against_every_request_that_was_due(client):
    def stalling_stream(*arguments, **options):
        stream = client.stream(*arguments, **options)
        send, stalls = stream.send, [0.1]
        stream.send = lambda feed: (stalls and time.sleep(stalls.pop()), send(feed))
        return stream

    due = np.linspace(0, 0.05, 20)
    measurement = load.offer(
        Target(SimpleNamespace(stream=stalling_stream), "mlp"), [normal(1, 8)], due, None
    )
    assert not measurement.failures
    assert np.all(measurement.latencies >= 0.1 - due) and np.all(measurement.lags[1:] >= 0.1 - due[1:])


def test_the_schedule_has_the_rate_and_is_uneven():
    due = load.schedule(5000, 2)
    gaps = np.diff(due)
    assert (len(due), due[-1]) == (10_000, pytest.approx(2))
    assert gaps.min() > 0 and gaps.std() == pytest.approx(gaps.mean(), rel=0.05)


def step(rate, latencies, deadline_ms=10):
    return summarize(rate, load.Measurement(np.array(latencies), np.zeros(1), {}, 1.0), deadline_ms, None)


def test_unanswered_requests_are_not_left_out_of_the_figures():
    figures = step(100, [0.001] * 90 + [0.02] * 8 + [math.inf] * 2)
    assert (figures.p90_ms, figures.p99_ms, figures.on_time, figures.answered_rate) == (1, None, 0.9, 98)


@pytest.mark.parametrize(("knee", "found"), [(50, None), (610, 600), (990, 981.25), (5000, 1000)])
def test_the_sweep_closes_in_on_the_knee_and_never_answers_beyond_capacity(knee, found):
    steps = list(sweep(lambda rate: step(rate, [0.001 if rate <= knee else 1]), capacity=1000))
    assert highest_rate(steps, 1000) == found
