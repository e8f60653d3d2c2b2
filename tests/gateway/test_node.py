"""The Node.js examples, which share no code with the project."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

from tests.support.graphs import assert_same, normal
from tests.support.models import write_config
from tests.support.paths import ROOT
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import Process, broker, serve, until

pytestmark = [
    pytest.mark.external,
    pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="needs Node.js"),
]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples") / "node"
    source = ROOT / "examples" / "node"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder


def results(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def test_a_producer_feeds_a_consumer(gateway, examples, mlp):
    # More than the consumer's first credit, with one bad request among them.
    xs = normal(1500, 1, 8)
    lines = [json.dumps(x) for x in xs.tolist()]
    lines[7] = "[[1, 2]]"
    with Process(examples / "consumer.mjs", "node", gateway.endpoint, command=["node"]) as consumer:
        consumer.expect("subscribed")
        command = ["node", examples / "producer.mjs", "mlp", "node", gateway.endpoint]
        sent = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True)
        assert consumer.popen.wait(30) == 0
        seen = results(consumer.log)
    assert seen == results(sent.stdout)
    assert [result["seq"] for result in seen] == list(range(len(xs)))
    assert seen.pop(7)["error"]["code"] == "invalid_input"
    assert_same(np.float32([result["outputs"]["y"] for result in seen]), mlp(np.delete(xs, 7, 0)[:, 0]))


def test_both_outlive_a_broker(examples, models, mlp, tmp_path):
    endpoint = f"ipc://{tmp_path}/b"
    with (
        Process(examples / "consumer.mjs", "again", endpoint, command=["node"]) as consumer,
        Process(examples / "producer.mjs", "mlp", "again", endpoint, command=["node"]) as producer,
    ):
        with broker(models / "config.toml", bind=endpoint) as without_workers:
            consumer.expect("subscribed")
            producer.popen.stdin.write(json.dumps(normal(1, 8).tolist()).encode())
            producer.popen.stdin.close()
            until(lambda: without_workers.status()["pending"])
        with serve(models / "mlp.onnx", bind=endpoint):
            assert (producer.popen.wait(30), consumer.popen.wait(30)) == (0, 0)
        [result] = results(producer.log)
        assert results(consumer.log) == [result]
    assert_same(np.float32([result["outputs"]["y"]]), mlp(normal(1, 8)))


def test_the_producer_carries_its_state_to_the_next_broker(examples, tmp_path):
    nodes = {
        "held": step("hold", "x", options={"folder": tmp_path}),
        "sum": step("running_sum", "held", state=True),
    }
    config, endpoint = write_config(tmp_path, pipelines={"sum": pipeline(nodes)}), f"ipc://{tmp_path}/b"
    for value in (1, 2):
        (tmp_path / f"release-{value}").touch()
    with Process(examples / "producer.mjs", "sum", "sums", endpoint, command=["node"]) as producer:
        with serve(config, bind=endpoint) as first:
            producer.popen.stdin.write(b"[1]\n[2]\n[4]\n")
            producer.popen.stdin.close()
            producer.expect('"seq":1')
            first.stop(signal.SIGKILL)
        (tmp_path / "release-4").touch()
        with serve(config, bind=endpoint):
            assert producer.popen.wait(30) == 0
        assert [result["outputs"]["y"] for result in results(producer.log)] == [[1], [3], [7]]
