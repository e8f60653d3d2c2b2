"""The configuration in docs/steps.md, under `inferlane serve`."""

import os
import re
import signal

import numpy as np
import pytest

from tests.support.paths import ROOT
from tests.support.service import codes, frozen, refusal, serve, until

DOCUMENTED = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "steps.md").read_text(), re.DOTALL)[1]
# The test stands in for the detector, and sends its outputs.
CONFIG = re.sub(r"nodes\.find = .*|find\.", "", DOCUMENTED).replace(
    '["frame"]', '["boxes", "score", "index", "row"]'
)


def detections(frame):
    """One person walks through the yard and its gate, and is missed in frame 7. Another stands outside."""
    boxes = np.float32([[900, 50, 940, 150], [100 + 25 * frame, 200, 140 + 25 * frame, 300]])
    boxes = boxes[: 1 if frame == 7 else 2]
    zeros = np.zeros(len(boxes), np.int64)
    return {"boxes": boxes, "score": np.full(len(boxes), 0.9, np.float32), "index": zeros, "row": zeros}


def test_ids_and_visits_survive_the_kill_of_the_workers(tmp_path):
    (config := tmp_path / "service.toml").write_text(CONFIG)
    with serve(config) as service, service.client() as client:
        stream, results = client.stream("watch"), []

        def send(frames):
            for frame in frames:
                stream.send(detections(frame), timestamp=frame / 5)

        def receive(count):
            results.extend(result for _, result in zip(range(count), stream.results(60), strict=False))

        send(range(6))
        receive(6)
        first, second = service.worker_pids()
        with frozen(first), frozen(second):
            send(range(6, 14))
            until(service.held)
            os.kill(first, signal.SIGKILL)
            os.kill(second, signal.SIGKILL)
        receive(8)

    assert codes(results) == ["ok"] * 14
    outputs = [{name: value.tolist() for name, value in result.outputs.items()} for result in results]
    assert [each["id"] for each in outputs] == [[-1, -1], *[[1, 2]] * 6, [1], *[[1, 2]] * 6]
    assert [each["count"] for each in outputs] == [[0]] * 4 + [[1]] * 8 + [[0]] * 2
    names = ("event", "event_zone", "event_id", "event_direction")
    assert {n: [each[name] for name in names] for n, each in enumerate(outputs) if each["event"]} == {
        4: [["enter"], ["yard"], [2], ["in"]],
        8: [["cross"], ["gate"], [2], ["to_left"]],
        12: [["leave"], ["yard"], [2], ["out"]],
    }


@pytest.mark.parametrize("node", ["track", "zones"])
def test_a_node_without_state_is_refused_at_start_up(tmp_path, node):
    text = re.sub(rf'(steps:{node}".*?)state = true\n', r"\1", CONFIG, count=1, flags=re.DOTALL)
    (config := tmp_path / "service.toml").write_text(text)
    assert re.search(f'{node}.*"state"', refusal("check", config))
