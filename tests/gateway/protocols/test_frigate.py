import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import zmq

from tests.support import graphs
from tests.support.fixtures import PATIENT
from tests.support.forked_workers import children
from tests.support.gateway import FrigateDetector, detector, serve_with_gateway
from tests.support.models import configure
from tests.support.rig import Rig
from tests.support.service import ANY_PORT, frozen, until

WHITE = np.ones((1, 3, 32, 64), np.float32)
# The second of the model's three boxes overlaps the first.
SEEN = np.zeros((20, 6), np.float32)
SEEN[:2] = [[1, 0.9, 6 / 32, 12 / 64, 10 / 32, 20 / 64], [0, 0.7, 20 / 32, 40 / 64, 28 / 32, 56 / 64]]
LOADED = {"model_available": True, "model_loaded": True}


@pytest.fixture
def frigate(gateway):
    with FrigateDetector(gateway.at["frigate"]) as frigate:
        assert frigate.ask("yolo.onnx") == LOADED
        yield frigate


def test_detections_are_scaled_suppressed_and_best_first(frigate):
    graphs.assert_same(frigate.detect(WHITE), SEEN)
    assert not frigate.detect(WHITE * 0.4).any()


def test_many_detectors_each_get_their_own_results(gateway):
    def run(brightness):
        with FrigateDetector(gateway.at["frigate"]) as frigate:
            frigate.ask("yolo")
            return [frigate.detect(WHITE * brightness)[0, 1] for _ in range(20)]

    levels = np.linspace(0.5, 1, 24, dtype=np.float32)
    with ThreadPoolExecutor(len(levels)) as pool:
        graphs.assert_same(np.array(list(pool.map(run, levels))), np.tile(levels[:, None] * 0.9, 20))


def test_a_repeated_handshake_loads_nothing(frigate, gateway):
    assert [frigate.ask(name) for name in ("yolo", "yolo.onnx")] == [LOADED, LOADED]
    assert frigate.upload("yolo.onnx", b"other") == {"model_saved": True, "model_loaded": True}
    graphs.assert_same(frigate.detect(WHITE), SEEN)
    assert gateway.log.count('model "yolo" on cpu') == 1 and "reloaded" not in gateway.log


def test_errors_are_answered_with_zeros_and_counted(frigate, gateway):
    def errors():
        [model] = (model for model in gateway.status()["models"] if model["name"] == "yolo")
        return sum(count for outcome, count in model["outcomes"].items() if outcome != "ok")

    before, header = errors(), {"shape": WHITE.shape, "dtype": "float32", "model_type": "yologeneric"}
    replies = [
        frigate.detect(WHITE.astype(np.uint8)),
        frigate.detect(WHITE, "rfdetr"),
        frigate.detect(WHITE, "ssd"),
        frigate.detect(WHITE, "novel"),
        frigate.detect(WHITE[0]),
        frigate.rows(frigate.exchange(header)),
        frigate.rows(frigate.exchange(header, b"short")),
        frigate.rows(frigate.exchange(header | {"dtype": "object"}, WHITE.tobytes())),
        frigate.rows(frigate.exchange("no header", b"")),
    ]
    assert not np.any(replies)
    until(lambda: errors() == before + len(replies))
    graphs.assert_same(frigate.detect(WHITE), SEEN)


def test_with_several_models_a_connection_is_made_to_name_one(gateway):
    with FrigateDetector(gateway.at["frigate"]) as frigate:
        frigate.socket.rcvtimeo = 200
        with pytest.raises(zmq.Again):
            frigate.detect(WHITE)


@pytest.fixture(scope="module")
def stoppable(tmp_path_factory):
    """A service whose worker a test may stop, with a model for each test."""
    rig = Rig(tmp_path_factory.mktemp("frigate"))
    models = {"flat_100": (detector(), {"batch_sizes": [1]}), "batched": detector()}
    config = configure(rig.folder, models, broker=PATIENT)
    with serve_with_gateway(config, "--frigate", ANY_PORT, command=rig.command) as service:
        yield service, rig


def test_a_detection_is_withdrawn_if_frigate_gives_up_and_answered_if_it_waits(stoppable):
    def outcomes():
        model = service.model("flat_100")
        return {outcome: count for outcome, count in model["outcomes"].items() if count}

    service, rig = stoppable
    logged = len(service.log)
    with FrigateDetector(service.at["frigate"]) as patient:
        assert patient.ask("flat_100") == LOADED
        graphs.assert_same(patient.detect(WHITE), SEEN)
        [worker], runs = service.worker_pids(), len(rig.executions("flat_100"))
        os.kill(worker, signal.SIGSTOP)
        try:
            # As Frigate does by default: wait 200 ms, then close the connection and make another.
            for given_up in range(1, 4):
                with FrigateDetector(service.at["frigate"]) as frigate:
                    assert frigate.ask("flat_100") == LOADED
                    frigate.socket.rcvtimeo = 200
                    with pytest.raises(zmq.Again):
                        frigate.detect(WHITE)
                    until(lambda: service.status()["pending"] == 1)
                until(lambda: outcomes() == {"ok": 1, "deadline_exceeded": given_up}, what=outcomes)  # noqa: B023
            threading.Timer(0.4, os.kill, (worker, signal.SIGCONT)).start()
            graphs.assert_same(patient.detect(WHITE), SEEN)
        finally:
            os.kill(worker, signal.SIGCONT)
        assert outcomes() == {"ok": 2, "deadline_exceeded": 3}
        # On waking, the worker may begin the first of the three before it reads that all were withdrawn.
        assert len(rig.executions("flat_100")) - runs in (1, 2)
        assert service.log[logged:].count("request_timeout_ms") == 1


def test_a_detection_is_withdrawn_although_one_that_came_with_it_is_still_awaited(stoppable):
    def outcomes():
        return {outcome: count for outcome, count in service.model("batched")["outcomes"].items() if count}

    service, _ = stoppable
    with FrigateDetector(service.at["frigate"]) as patient:
        [worker] = service.worker_pids()
        [gateway] = {child.pid for child in children(service.pid)} - {worker}
        assert patient.ask("batched") == LOADED
        graphs.assert_same(patient.detect(WHITE), SEEN)
        with frozen(worker):
            with FrigateDetector(service.at["frigate"]) as hasty:
                assert hasty.ask("batched") == LOADED
                # The gateway then finds both detections at once.
                with frozen(gateway):
                    for frigate in (patient, hasty):
                        frigate.socket.rcvtimeo = 50
                        with pytest.raises(zmq.Again):
                            frigate.detect(WHITE)
                until(lambda: service.status()["pending"] == 2)
            until(lambda: outcomes() == {"ok": 1, "deadline_exceeded": 1}, 5, what=outcomes)
        until(lambda: outcomes() == {"ok": 2, "deadline_exceeded": 1}, what=outcomes)


def test_uploads_are_off_by_default(gateway):
    with FrigateDetector(gateway.at["frigate"]) as frigate:
        assert frigate.ask("new.onnx")["model_available"] is False
        reply = frigate.upload("new.onnx", detector().SerializeToString())
    assert (reply["model_saved"], reply["model_loaded"]) == (False, False)
    assert "frigate_uploads" in gateway.log


def test_a_dfine_model_is_told_the_size_and_needs_no_handshake(tmp_path):
    text = """(uint8[N,32,64,3] images, int64[N,2] orig_target_sizes)
        => (int64[1,1] labels, float[N,1,4] boxes, float[1,1] scores) {
        sizes = Cast<to=1>(orig_target_sizes) both = Concat<axis=1>(sizes, sizes) row = Unsqueeze(both, axis)
        boxes = Mul(row, shares) labels = Identity(label) scores = Identity(score) }"""
    model = graphs.parse(text, axis=[1], shares=[0.1, 0.2, 0.5, 0.8], label=[[3]], score=[[0.6]])
    graphs.save(model, tmp_path)
    config = tmp_path / "config.toml"
    config.write_text('models.model.path = "model.onnx"\ngateway.frigate_types.model = "dfine"')
    with (
        serve_with_gateway(config, "--frigate", ANY_PORT) as service,
        FrigateDetector(service.at["frigate"]) as frigate,
    ):
        rows = frigate.detect(np.zeros((1, 32, 64, 3), np.uint8), "ssd")
    graphs.assert_same(rows[:2], np.float32([[3, 0.6, 0.2, 0.1, 0.8, 0.5], [0] * 6]))


def test_uploads_are_limited_confined_and_checked(tmp_path):
    config, folder = tmp_path / "config.toml", tmp_path / "uploads"
    config.write_text('[gateway]\nfrigate_uploads = "uploads"\nfrigate_max_upload_mb = 1')
    good = detector().SerializeToString()
    folder.mkdir()
    onnx.save(
        detector(), folder / "outside", save_as_external_data=True, location="weights", size_threshold=100
    )
    refused = {
        "../escape.onnx": good,
        str(tmp_path / "absolute.onnx"): good,
        "large.onnx": bytes(2 << 20),
        "outside.onnx": (folder / "outside").read_bytes(),
    }
    with (
        serve_with_gateway(config, "--frigate", ANY_PORT) as service,
        FrigateDetector(service.at["frigate"]) as frigate,
    ):
        for name, data in refused.items():
            assert frigate.upload(name, data)["model_saved"] is False
        assert frigate.ask("new.onnx")["model_available"] is False
        assert frigate.upload("new.onnx", good) == {"model_saved": True, "model_loaded": True}
        graphs.assert_same(frigate.detect(WHITE), SEEN)
        assert frigate.ask("new.onnx") == LOADED
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert files == {"config.toml", "uploads", "uploads/outside", "uploads/weights", "uploads/new.onnx"}
