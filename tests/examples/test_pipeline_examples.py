import subprocess
import sys

import numpy as np
import pytest

from examples.sensors.run import TEMPERATURE, VIBRATION
from tests.support import plain_ocr
from tests.support.paths import ROOT
from tests.support.service import serve

EXAMPLES = ROOT / "examples"


def printed(example, service):
    command = [sys.executable, EXAMPLES / example / "run.py", service.endpoint]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=90
    ).stdout.splitlines()


def test_two_sensors_are_scored_over_a_sliding_window():
    with serve(EXAMPLES / "sensors/service.toml") as service:
        lines = printed("sensors", service)
    shaking = [VIBRATION[50 * k : 50 * k + 100] for k in range(9)]
    scores = [
        np.linalg.norm(v) / 300**0.5 * TEMPERATURE[5 * k : 5 * k + 10].sum() / 400
        for k, v in enumerate(shaking)
    ]
    assert lines == [f"{1 + k / 2} s: {score:.4f}" for k, score in enumerate(scores)]


@pytest.mark.external
@pytest.mark.timeout(600)
def test_ocr_reads_what_a_plain_script_reads():
    page, read_page = plain_ocr.fetch_page(), plain_ocr.reader(threads=1)
    pages = [page, page[:, ::-1, ::-1].copy(), np.full_like(page, 255)]
    upright, upside_down, blank = expected = [read_page(each) for each in pages]
    assert upright[0][1] == upside_down[-1][1] == "Region-based segmentation"
    assert upright[5][1] == "histogram of grey values:" and blank == []
    with serve(EXAMPLES / "ocr/service.toml") as service, service.client() as client:
        assert printed("ocr", service) == [f"{box} {text}" for box, text in upright]
        assert [plain_ocr.lines_of(result.outputs) for result in client.map("ocr", pages)] == expected
