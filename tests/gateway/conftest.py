import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support import graphs
from tests.support.fixtures import sockets  # noqa: F401
from tests.support.gateway import EVERYTHING, detector, serve_with_gateway

CONFIG = """
[gateway]
max_request_mb = 4
imagezmq_model = "colour"

[models]
mlp.path = "mlp.onnx"
mixed.path = "mixed.onnx"
colour.path = "colour.onnx"
yolo.path = "yolo.onnx"
pairs = { path = "mlp.onnx", batch_sizes = [2], batch_strategy = "upper", max_wait_ms = 600000 }
"""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    mixed = """(string[N] text, uint8[N] small, float16[N] half, bool[N] flag)
        => (string[N] same, uint8[N] small2, float16[N] half2, bool[N] opposite) {
        same = Identity(text) small2 = Identity(small) half2 = Identity(half) opposite = Not(flag) }"""
    colour = "(float[N,3,8,8] x) => (float[N,3] y) { y = ReduceMean<keepdims=0>(x, axes) }"
    graphs.save(graphs.mlp(), folder, "mlp")
    graphs.save(graphs.parse(mixed), folder, "mixed")
    graphs.save(graphs.parse(colour, axes=[2, 3]), folder, "colour")
    graphs.save(detector(), folder, "yolo")
    (folder / "config.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="session")
def gateway(models):
    """The model `pairs` holds a request until a second one comes."""
    with serve_with_gateway(models / "config.toml", *EVERYTHING) as service:
        yield service


@pytest.fixture(scope="session")
def mlp():
    run = graphs.bare(graphs.mlp())
    return lambda x: run({"x": x})["y"]


@pytest.fixture(scope="session")
def perf_analyzer():
    program = Path(sysconfig.get_path("scripts"), "perf_analyzer")
    libraries = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_runtime", "lib")
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries), "no_proxy": "*"}

    def run(*arguments):
        return subprocess.run([program, *arguments], capture_output=True, text=True, env=environment)

    if not program.exists() or "Version" not in (done := run("--version")).stdout + done.stderr:
        pytest.skip("needs perf-analyzer, and the system's libb64")
    return run
