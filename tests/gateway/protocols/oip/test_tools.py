"""Outside programs as callers."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.support.graphs import assert_same, normal
from tests.support.paths import ROOT

pytestmark = pytest.mark.external
DOCS = ROOT / "docs" / "gateway.md"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_as_the_docs_show_it(gateway, mlp):
    [script] = re.findall(r"```sh\n(curl .*?)```", DOCS.read_text(), re.DOTALL)
    script = script.replace("127.0.0.1:8000", gateway.at["http"]).replace("\ncurl", "\necho\ncurl")
    environment = os.environ | {"no_proxy": "*"}
    done = subprocess.run(["sh", "-ec", script], capture_output=True, check=True, env=environment)
    metadata, response = map(json.loads, done.stdout.splitlines())
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 8]}]
    assert_same(np.float32([response["outputs"][0]["data"]]), mlp(np.arange(1, 9, dtype=np.float32)[None]))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_a_large_body_in_chunks(gateway, mlp):
    x = normal(12_000, 8)
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]})
    command = ["curl", "-sf", "--noproxy", "*", "-XPOST", "-T-", f"{gateway.at['http']}/v2/models/mlp/infer"]
    response = json.loads(
        subprocess.run(command, input=body.encode(), capture_output=True, check=True).stdout
    )
    assert_same(np.float32(response["outputs"][0]["data"]).reshape(-1, 3), mlp(x))


@pytest.mark.parametrize("mode", ["http", "grpc", "grpc --streaming --async"])
def test_perf_analyzer_measures_a_model(gateway, perf_analyzer, mode):
    transport, *flags = mode.split()
    before = gateway.status()["received"]
    window = ("--measurement-interval", "300", "--stability-percentage", "999", "--concurrency-range", "4")
    done = perf_analyzer("-m", "mlp", "-i", transport, "-u", gateway.at[transport], *window, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    counted = int(re.search(r"Request count: (\d+)", done.stdout)[1])
    assert 0 < counted <= gateway.status()["received"] - before
