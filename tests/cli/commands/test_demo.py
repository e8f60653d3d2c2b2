"""The demo and the examples, from the checkout and from an installation outside it."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from inferlane_cli.commands.demo import DATA, MODEL
from tests.support.graphs import bare
from tests.support.paths import ROOT
from tests.support.service import Process, is_running, output, until

PYTHON = [sys.executable]


def assert_demo(text):
    with np.load(DATA / "digits.npz") as data:
        x, labels = (data["images"] / np.float32(255)).reshape(-1, 1, 28, 28), data["labels"]
    accuracy = (bare(MODEL)({"x": x})["probabilities"].argmax(axis=1) == labels).mean()
    assert f"accuracy  {accuracy:.1%} on {len(labels)} held-out digits" in text
    assert "all in order" in text
    assert int(re.search(r"(\d+) at most", text)[1]) > 1
    suggested = [shlex.split(line) for line in text.splitlines() if line.startswith("  inferlane ")]
    assert Path(suggested[0][2]).is_file() and Path(suggested[2][3]).is_file()


def test_the_demo_reports_what_it_measured(tmp_path):
    assert_demo(output("demo", cwd=tmp_path, timeout=110))
    assert not list(tmp_path.iterdir())


def test_ctrl_c_during_the_demo_leaves_nothing_running():
    with Process("demo", start_new_session=True) as demo:
        until(lambda: psutil.Process(demo.pid).children(recursive=True)[2:], 90)
        started = psutil.Process(demo.pid).children(recursive=True)
        demo.press_ctrl_c()
        assert demo.wait() in (0, 130)
        until(lambda: not any(is_running(process.pid) for process in started))


def test_the_examples_are_short_and_work_together(service):
    producer, consumer = (ROOT / "examples" / name for name in ("producer.py", "consumer.py"))
    assert all(len(path.read_text().splitlines()) < 30 for path in (producer, consumer))
    digits = bare(MODEL)({"x": np.load(DATA / "sample.npy")})["probabilities"].argmax(axis=1)
    with Process(consumer, service.endpoint, command=PYTHON) as reader:
        reader.expect("subscribed")
        produced = output(producer, DATA / "sample.npy", service.endpoint, command=PYTHON)
        assert reader.wait() == 0
        assert produced.splitlines() == [f"{n} {digit}" for n, digit in enumerate(digits)]
        assert reader.log.splitlines()[1:] == [f"{n} {{'page': {n}}} {d}" for n, d in enumerate(digits)]


@pytest.mark.external
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        output("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, command=PYTHON, cwd=ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    output("-m", "venv", tmp_path / "venv", command=PYTHON, timeout=300)
    programs = tmp_path / "venv" / "bin"
    install = ["install", "--no-compile", "-c", ROOT / "constraints.txt", requirement]
    output(*install, command=[programs / "pip"], timeout=600)
    text = output("demo", command=[programs / "inferlane"], cwd=tmp_path, timeout=120)
    assert_demo(text)
    assert f"inferlane serve {tmp_path}" in text
