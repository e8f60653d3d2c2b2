import re
import sys

import av
import numpy as np
import pytest

from benchmarks.cameras import plain
from benchmarks.cameras.detector import detector
from benchmarks.common import serving
from inferlane.files._video_frames import as_frame
from tests.support import real_models
from tests.support.graphs import save
from tests.support.paths import ROOT
from tests.support.programs import program
from tests.support.service import output

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


def run(*flags):
    for name in ("ffmpeg", "mediamtx"):
        program(name)
    arguments = ["-m", "benchmarks.cameras", *flags]
    return output(*arguments, command=[sys.executable], cwd=ROOT, timeout=500)


def test_the_plain_script_finds_the_boxes_that_the_service_finds(tmp_path):
    model = detector(clip := real_models.clip("bigbuckbunny.mp4"))
    with av.open(str(clip)) as container:
        frame = next(container.decode(video=0))
    boxes, _, classes = plain.detect(plain.load(save(model, tmp_path)), frame)
    with serving({"detector": model}, workers=1) as service, service.client() as client:
        found = client.infer("detector", as_frame(frame), detect=True)

    # The two sides sample chroma differently, so boxes near the lowest score come and go.
    is_same = (np.abs(boxes[:, None] - found["boxes"]).max(axis=2) < 4) & (classes[:, None] == found["index"])
    assert len(boxes) > 5 and is_same.sum() >= 0.7 * max(is_same.shape)


def test_a_short_run_finds_boxes_on_both_sides_and_overloads_the_detector():
    printed = run("--cameras", 6, "--cpu-turns", 1, "--turns", 1, "--seconds", 3)
    assert [float(count) > 1 for count in re.findall(r"(\S+) boxes a frame", printed)] == [True, True]
    assert float(re.search(r"ratio (\S+)", printed)[1]) > 0
    assert printed.count("the oldest result") == 2 and "'dropped'" in printed


def test_a_short_memory_run_has_outages_and_gets_every_camera_back():
    printed = run("--cameras", 2, "--only", "memory", "--minutes", 0.15)
    assert "every camera returned" in printed and "'upstream'" in printed
    assert min(map(int, re.findall(r"sources (\d+)", printed))) > 20
