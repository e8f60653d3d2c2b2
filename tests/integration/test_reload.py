"""A model's file changes while it is being served."""

import hashlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.graphs import bare, mlp, save
from tests.support.models import affine, assert_outputs, rows
from tests.support.service import fails, serve, until

(X,) = rows(1)


def version_of(model):
    return hashlib.sha256(model.SerializeToString()).hexdigest()[:12]


@contextmanager
def load(client):
    """Keep requests in flight, and collect their results."""
    results, done = [], threading.Event()

    def feeds():
        while not done.wait(0.002):
            yield from [X] * 3

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(lambda: [results.append(result) for result in client.map("mlp", feeds())])
        try:
            until(lambda: results)
            yield results
        finally:
            done.set()
        reader.result()


def test_a_replaced_file_takes_over_and_a_broken_one_is_refused_with_no_failed_request(tmp_path):
    old, new, newest = (mlp(seed=seed) for seed in range(3))
    path = save(old, tmp_path, "mlp")

    def wait_for(model):
        until(lambda: [w["versions"]["mlp"] for w in client.status()["workers"]] == [version_of(model)] * 2)
        until(lambda: results[-1].version == version_of(model))

    with serve(path, workers=2) as service, service.client() as client, load(client) as results:
        pids = service.worker_pids()
        save(new, tmp_path, "next").replace(path)
        wait_for(new)

        path.write_bytes(newest.SerializeToString()[:400])
        until(lambda: f"Version {version_of(new)} goes on serving" in service.log)
        until(lambda: service.metric("inferlane_reload_failed", model="mlp"))
        assert list(client.status()["reload_errors"]) == ["mlp"]
        assert "partly copied" in service.log
        assert next(client.map("mlp", [X])).version == version_of(new)

        save(newest, tmp_path, "mlp")
        wait_for(newest)
        assert service.metric("inferlane_model_workers", version=version_of(newest)) == 2
        assert service.worker_pids() == pids
        until(lambda: not service.metric("inferlane_reload_failed"))

    expected = {version_of(model): bare(model)({"x": X}) for model in (old, new, newest)}
    assert [(result.seq, result.error) for result in results] == [(seq, None) for seq in range(len(results))]
    distinct = {(result.version, result.outputs["y"].tobytes()): result for result in results}.values()
    assert {result.version for result in distinct} == expected.keys()
    for result in distinct:
        assert_outputs(result.outputs, expected[result.version])


def test_sighup_reloads_an_unchanged_file_and_a_deleted_one_serves_on(tmp_path, run_mlp):
    path = save(mlp(), tmp_path, "mlp")
    with serve(path) as service, service.client() as client, load(client) as results:
        service.popen.send_signal(signal.SIGHUP)
        service.expect(f'model "mlp" reloaded: version {version_of(mlp())}')
        path.unlink()
        service.expect("does not exist.*goes on serving")
        assert_outputs(client.infer("mlp", X), run_mlp({"x": X}))
    assert not any(result.error for result in results)


def test_a_new_version_s_inputs_are_checked_as_it_declares_them(tmp_path):
    with serve(save(mlp(), tmp_path, "mlp")) as service, service.client() as client:
        client.infer("mlp", X)
        save(affine(), tmp_path, "mlp")
        until(lambda: service.model("mlp")["info"]["version"] == version_of(affine()))
        with fails("invalid_input", r"expected float32 \[N,3\]"):
            client.infer("mlp", X)
        assert_outputs(client.infer("mlp", X[:, :3]), bare(affine())({"x": X[:, :3]}))
