"""Tensors in, batched inference, ordered results out."""

import sys
import time

import numpy as np
import pytest

from tests.support.graphs import assert_same, mlp, save
from tests.support.models import DTYPES, assert_outputs, rows
from tests.support.service import output, script, serve

KEEP = """
    import sys
    import numpy as np
    from inferlane import Client

    def keep(results):
        results = list(results)
        np.savez(sys.argv[2], seq=[r.seq for r in results], y=[r.outputs["y"] for r in results])
"""
PRODUCER = """
    with Client(sys.argv[1]) as client:
        with client.stream("mlp", "door") as stream:
            for x in np.load(sys.argv[3]):
                stream.send({"x": x})
        keep(stream.results())
"""
CONSUMER = """
    with Client(sys.argv[1]) as client:
        results = client.subscribe("door")
        print("subscribed")
        keep(results)
"""


def test_3000_requests_through_two_workers_reach_producer_and_consumer(tmp_path, run_mlp):
    inputs = rows(3000)
    np.save(tmp_path / "inputs.npy", inputs)
    with (
        serve(save(mlp(), tmp_path, "mlp"), workers=2, fresh=True) as service,
        script(KEEP + CONSUMER, service.endpoint, tmp_path / "consumed") as consumer,
    ):
        consumer.expect("subscribed")
        with script(KEEP + PRODUCER, service.endpoint, tmp_path / "produced", tmp_path / "inputs.npy") as p:
            assert (p.wait(), consumer.wait()) == (0, 0)

        expected = np.array([run_mlp({"x": x})["y"] for x in inputs])
        for name in ("produced.npz", "consumed.npz"):
            with np.load(tmp_path / name) as kept:
                assert kept["seq"].tolist() == list(range(3000))
                assert_same(kept["y"], expected)
        assert service.metric("inferlane_requests_total") == 3000
        assert service.metric("inferlane_requests_total", model="mlp", outcome="ok") == 3000
        assert service.metric("inferlane_request_duration_seconds_count", model="mlp") == 3000
        assert service.metric("inferlane_batch_rows_sum", model="mlp") == 3000
        assert service.metric("inferlane_batch_rows_count", model="mlp") < 1500
        assert service.metric("inferlane_queue_requests", model="mlp") == 0
        assert service.metric("inferlane_workers", model="mlp", device="cpu") == 2


def extremes(dtype):
    if dtype == "object":
        return np.array([["", "naïve 東京", "a\0b\0", "x" * 70_000]], object)
    if dtype == "bool":
        return np.array([[True, False, False, True]])
    if dtype.startswith("float"):
        return np.array([[np.finfo(dtype).min, np.finfo(dtype).smallest_subnormal, np.inf, np.nan]], dtype)
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]], dtype)


@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(lambda a: a, id="plain"),
        pytest.param(lambda a: a[:0], id="no rows"),
        pytest.param(lambda a: a[:, :0], id="no columns"),
        pytest.param(lambda a: np.tile(a, (5, 1))[::2, ::-2], id="strided"),
        pytest.param(lambda a: np.asfortranarray(np.tile(a, (3, 1))), id="column-major"),
        pytest.param(lambda a: a.astype(a.dtype.newbyteorder(">")), id="big-endian"),
    ],
)
def test_every_dtype_comes_back_exactly(client, arrange):
    feeds = [{f"{d}_in": arrange(np.roll(extremes(d), shift)) for d in DTYPES} for shift in range(4)]
    for feed, result in zip(feeds, client.map("dtypes", feeds), strict=True):
        assert result.error is None
        for dtype in DTYPES:
            np.testing.assert_array_equal(
                result.outputs[f"{dtype}_out"], feed[f"{dtype}_in"].astype(dtype), strict=True
            )


def test_a_tensor_of_rank_0_stays_one(client):
    for value in (np.float32(1.5), np.array(2.5, np.float32)):
        assert_outputs(client.infer("scalar", value), {"y": np.asarray(value)})


def test_a_request_larger_than_a_batch_is_split_and_joined(client, run_mlp):
    x = np.concatenate(rows(1000))
    assert_outputs(client.infer("mlp", x), run_mlp({"x": x}))


def test_health_and_readiness_are_served(service):
    assert [service.get(path)[0] for path in ("/healthz", "/readyz", "/metrics", "/")] == [200, 200, 200, 404]


def test_importing_the_client_loads_no_heavy_library():
    source = "import sys; from inferlane import *; import inferlane.files; print(*sys.modules)"
    loaded = set(output("-c", source, command=[sys.executable]).split())
    assert "inferlane" in loaded
    assert not loaded & {"onnxruntime", "onnx", "cv2", "av", "PIL"}


@pytest.mark.parametrize("calls", [0, 10])
def test_an_idle_or_rarely_called_service_uses_almost_no_cpu(tmp_path, calls):
    with serve(save(mlp(), tmp_path, "mlp")) as service, service.client() as client:
        client.infer("mlp", np.concatenate(rows(256)))
        before, own, started = service.cpu_seconds(), time.process_time(), time.monotonic()
        for tick, x in enumerate(rows(10)):
            if tick < calls:
                client.infer("mlp", x)
            time.sleep(0.2)
        allowed = 0.1 * (time.monotonic() - started)
        assert service.cpu_seconds() - before < allowed
        assert time.process_time() - own < allowed
