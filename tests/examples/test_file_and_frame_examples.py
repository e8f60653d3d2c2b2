"""The examples for files, photos and cameras, run as their instructions say."""

import os
import re
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from inferlane import Frame
from inferlane_cli.commands.demo import MODEL
from tests.support import real_models
from tests.support.graphs import assert_same, bare
from tests.support.paths import ROOT
from tests.support.service import Process, frozen, output, serve, until

EXAMPLES = ROOT / "examples"
PYTHON = [sys.executable]


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "mnist"
    output(EXAMPLES / "raw_digits" / "write_digits.py", folder, command=PYTHON)
    return folder


@pytest.fixture(scope="module")
def digits(mnist):
    with serve(mnist / "digits.onnx") as service:
        yield service


def test_raw_digits_become_raw_scores(digits, mnist, tmp_path):
    output("send", "digits", mnist, "--output", tmp_path, "--format", "raw", "--connect", digits.endpoint)

    run, written = bare(MODEL), sorted(tmp_path.iterdir())
    assert len(written) == 10 and written[0].name in (EXAMPLES / "raw_digits" / "README.md").read_text()
    for source, path in zip(sorted(mnist.glob("*.raw")), written, strict=True):
        scores = np.fromfile(path, "<f4")
        assert_same(scores, run({"x": np.fromfile(source, "<f4").reshape(1, 1, 28, 28)})["probabilities"][0])
        assert scores.argmax() == int(source.stem[-1])


def test_cameras_drop_frames_while_the_worker_stalls_and_account_for_each(digits):
    def ended(outcome):
        sample = rf'^inferlane_requests_total{{.*outcome="{outcome}".*}} (\S+)'
        return sum(map(float, re.findall(sample, digits.get("/metrics")[1], re.MULTILINE)))

    (pid,), before = digits.worker_pids(), ended("ok")
    with Process(EXAMPLES / "cameras.py", digits.endpoint, command=PYTHON) as cameras:
        until(lambda: ended("ok") > before)
        with frozen(pid):
            until(lambda: ended("dropped"))
        assert cameras.wait() == 0
        fates = {
            line.partition(":")[0]: {kind: int(count) for count, kind in re.findall(r"(\d+) (\w+)", line)}
            for line in cameras.log.splitlines()
        }
    assert {name: sum(counts.values()) for name, counts in fates.items()} == {
        "door": 10,
        "yard": 60,
        "road": 240,
    }
    assert sum(counts.get("dropped", 0) for counts in fates.values()) == ended("dropped")
    for counts in fates.values():
        assert counts.keys() <= {"read", "misread", "dropped"}
        assert counts.get("misread", 0) <= 4 <= counts["read"]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A copy of examples/resnet, built, with a folder of photos."""
    folder = shutil.copytree(EXAMPLES / "resnet", tmp_path_factory.mktemp("example") / "resnet")
    environment = os.environ | {"HF_HUB_CACHE": str(real_models.HUB_CACHE)}
    output("build.py", command=PYTHON, cwd=folder, env=environment, timeout=800)
    (folder / "photos").mkdir()
    for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"):
        shutil.copy(real_models.photo(name), folder / "photos")
    return folder


@pytest.fixture(scope="module")
def resnet(example):
    with serve(example / "resnet.toml") as service:
        yield service


@pytest.mark.external
@pytest.mark.timeout(900)
def test_resnet_names_what_is_in_the_photos(example, resnet):
    lines = output("classify.py", "photos", resnet.endpoint, command=PYTHON, cwd=example).splitlines()
    flags = ["--top", 5, "--labels", "labels.json", "--connect", resnet.endpoint]
    sent = output("send", "resnet", "photos", *flags, cwd=example).splitlines()

    assert len(lines) == 4 * 6
    best = {
        Path(source).stem: line.split(None, 1)[1]
        for source, line in zip(lines[::6], lines[1::6], strict=True)
    }
    assert re.search("cat|tabby", best["chelsea"]) and best["coffee"] == "espresso"
    for line, label in zip(sent, best.values(), strict=True):
        assert line.split(None, 2)[2].startswith(label)


def as_1080p_nv12(photo):
    i420 = cv2.cvtColor(cv2.resize(cv2.imread(str(photo)), (1920, 1080)), cv2.COLOR_BGR2YUV_I420)
    return np.vstack([i420[:1080], i420[1080:].reshape(2, -1).T.reshape(540, 1920)])


@pytest.mark.external
@pytest.mark.timeout(900)
@pytest.mark.parametrize("interpolation", ["area", "linear"])
def test_nv12_frames_give_the_same_class_as_converting_first(example, interpolation):
    config = example / f"{interpolation}.toml"
    config.write_text((example / "resnet.toml").read_text().replace('"area"', f'"{interpolation}"'))
    buffers = [as_1080p_nv12(photo) for photo in sorted((example / "photos").iterdir())]
    with serve(config) as service, service.client() as client:
        (result,) = client.map("resnet", [[Frame.from_buffer(data, "nv12", 1920, 1080) for data in buffers]])

    how = {"area": cv2.INTER_AREA, "linear": cv2.INTER_LINEAR}[interpolation]
    middles = [cv2.cvtColor(data, cv2.COLOR_YUV2RGB_NV12)[27:1053, 447:1473] for data in buffers]
    pixels = np.stack([cv2.resize(middle, (224, 224), interpolation=how) for middle in middles])
    x = ((pixels - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]).transpose(0, 3, 1, 2)
    expected = bare(example / "resnet50.onnx")({"x": x.astype(np.float32)})["y"]
    assert result.transforms["x"][0].source == (447, 27, 1026, 1026)
    assert result.outputs["y"].argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
