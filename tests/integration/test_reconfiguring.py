"""The configuration, or a folder of models, changes while it is being served."""

import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil

from tests.support.graphs import mlp, parse, save
from tests.support.keys import Keys
from tests.support.models import affine, rows, write_config
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import ANY_PORT, broker, codes, fails, serve, until, worker

X = np.ones((1, 3), np.float32)
RENAMED = parse("(float[N,3] x) => (float[N,3] z) { z = Neg(x) }")


@contextmanager
def steady_load(client, model):
    """No request may fail while the block runs. Gives the first value of each result so far."""
    values, done = [], threading.Event()

    def call():
        while not done.wait(0.005):
            values.append(client.infer(model, X)["y"].item(0))

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call)
        try:
            yield values
        finally:
            done.set()
        calling.result()


def served(client):
    return [model["name"] for model in client.status()["models"] if model["ready"]]


def errors(client):
    return client.status()["reload_errors"]


def edit(folder, models, **tables):
    """Write the configuration alone. Each model's file has the model's name."""
    return write_config(
        folder, models={name: {"path": f"{name}.onnx", **keys} for name, keys in models.items()}, **tables
    )


def test_models_and_pipelines_are_added_changed_and_removed_while_the_rest_serve(tmp_path):
    for name, scale in (("kept", 2.0), ("extra", 5.0)):
        save(affine(scale), tmp_path, name)

    def scaled(by):
        return {"p": pipeline({"m": {"model": "extra"}, "f": step("scale", "m", options={"by": by})})}

    with (
        serve(edit(tmp_path, {"kept": {}})) as service,
        service.client() as client,
        steady_load(client, "kept"),
    ):
        pids = service.worker_pids()
        windowed = {"w": pipeline({"m": {"model": "kept"}}, windows={"x": {"size": 2, "axis": 0}})}
        edit(tmp_path, {"kept": {}, "extra": {}}, pipelines=scaled(1) | windowed)
        until(lambda: served(client) == ["extra", "kept", "p", "w"])
        # With one request pending at a time, a window fills only if the client has heard that there is one.
        assert [len(r.outputs.get("y", ())) for r in client.map("w", [X] * 2, max_pending=1)] == [0, 2]

        with steady_load(client, "p") as values:
            until(lambda: values)
            edit(tmp_path, {"kept": {}, "extra": {"workers": 1}}, pipelines=scaled(10))
            until(lambda: values[-1] == 60)
            until(lambda: sorted(len(w["providers"]) for w in client.status()["workers"]) == [1, 1, 1])
        assert set(values) == {6, 60}

        edit(tmp_path, {"kept": {}})
        until(lambda: service.worker_pids() == pids and len(client.status()["models"]) == 1)
        for name in ("extra", "p"):
            with fails("unknown_model", "has been removed"):
                client.infer(name, X)
        assert service.get("/readyz")[0] == 200 and errors(client) == {}


def test_no_request_meets_one_node_as_it_was_and_another_as_it_is(tmp_path):
    def undoing(by):
        """Only the two functions and the two models of one edit together give 3."""
        for name, factor in (("up", by), ("down", 1 / by)):
            model = parse("(float[N,3] x) => (float[N,3] y) { y = Mul(x, by) }", by=np.float32(factor))
            save(model, tmp_path, f"{name}-{by}")
        nodes = {
            "up": {"model": "up"},
            "f": step("scale", "up", options={"by": 3 * by}),
            "wait": step("sleep", "f", options={"ms": 30}),
            "g": step("scale", "wait", options={"by": 1 / by}),
            "down": {"model": "down", "inputs": ["g"]},
        }
        models = {"up": {"path": f"up-{by}.onnx"}, "down": {"path": f"down-{by}.onnx", "workers": 1}}
        return edit(tmp_path, models, pipelines={"p": pipeline(nodes)})

    with serve(undoing(2)) as service, service.client() as client, steady_load(client, "p") as values:
        undoing(8)
        service.expect('function "p/g" reloaded')
        count = len(values)
        until(lambda: len(values) > count + 5)
    assert set(values) == {3}


def test_a_load_that_hangs_holds_up_no_other_change(tmp_path):
    (tmp_path / "steps.py").write_text(
        "import pathlib, time\npathlib.Path(__file__).with_name('begun').touch()\ntime.sleep(600)"
    )
    save(affine(), tmp_path, "m")
    impatient = (
        "import inferlane_cli.reloading.trial_loads as t; t.PATIENCE_S = 0.1\n"
        "from inferlane_cli.main import main; main()"
    )
    with (
        serve(edit(tmp_path, {"m": {}}), command=[sys.executable, "-c", impatient]) as service,
        service.client() as client,
        steady_load(client, "m") as values,
    ):
        hanging = pipeline({"f": {"function": "steps:f", "outputs": ["y"]}}, folder=tmp_path)
        edit(tmp_path, {"m": {}}, pipelines={"p": hanging})
        until((tmp_path / "begun").exists)
        save(affine(5.0), tmp_path, "m")
        until(lambda: values[-1] == 6)
        text = "(float[N,3] x) => (float[N,3] y) { i = Cast<to=7>(x) j = Add(i, far) y = Gather(table, j) }"
        save(parse(text, far=np.int64(10**6), table=np.zeros(2, np.float32)), tmp_path, "m")
        assert "fails on inputs that its last version took" in until(lambda: errors(client))["m"]
        edit(tmp_path, {"m": {}})
        until(lambda: len(psutil.Process(service.pid).children()) == 1)


def test_a_bad_edit_is_refused_whole_and_a_change_that_needs_a_restart_says_so(tmp_path):
    for name in ("kept", "good"):
        save(affine(), tmp_path, name)
    config = edit(tmp_path, {"kept": {}})
    with serve(config) as service, service.client() as client, steady_load(client, "kept"):
        config.write_text("[models")
        until(lambda: "not valid TOML" in errors(client).get("(configuration)", ""))
        edit(tmp_path, {"kept": {"path": "~nobody-at-all/kept.onnx"}})
        until(lambda: "a user who does not exist" in errors(client).get("(configuration)", ""))
        edit(tmp_path, {"good": {}, "kept": {"path": "late.onnx"}}, broker={"max_streams": 99})
        until(lambda: "late.onnx does not exist" in errors(client).get("(configuration)", ""))
        assert served(client) == ["kept"]
        assert service.metric("inferlane_reload_failed", model="(configuration)") == 1

        save(affine(), tmp_path, "late")
        until(lambda: served(client) == ["good", "kept"])
        until(lambda: "broker.max_streams needs a restart" in errors(client)["(configuration)"])


def test_a_file_that_no_longer_fits_is_refused_until_its_pipeline_is_edited(tmp_path):
    def taking(output):
        return {"p": pipeline({"n": {"model": "m"}}, outputs={"y": f"n.{output}"})}

    save(affine(), tmp_path, "m")
    config = edit(tmp_path, {"m": {}}, pipelines=taking("y"))
    with serve(config, workers=2) as service, service.client() as client, steady_load(client, "p") as values:
        save(mlp(), tmp_path, "m")
        assert (
            "its callers send float32 [N,3], and it would take float32 [N,8]"
            in until(lambda: errors(client))["m"]
        )
        save(RENAMED, tmp_path, "m")
        until(lambda: 'has no output "y"' in errors(client)["m"])
        assert set(values) == {3}
        edit(tmp_path, {"m": {}}, pipelines=taking("z"))
        until(lambda: values[-1] == -1 and not errors(client))


def test_a_repository_is_watched_for_models_and_versions(tmp_path):
    def put(name, number, model):
        (folder := tmp_path / name / str(number)).mkdir(parents=True)
        return save(model, folder)

    put("m", 2, affine(2.0)), put("broken", 1, affine()).write_text("no model")
    with serve(tmp_path) as service, service.client() as client, steady_load(client, "m") as values:
        put("m", 10, affine(10.0)), put("new", 1, affine())
        until(
            lambda: served(client) == ["m", "new"] and values[-1] == 11 and list(errors(client)) == ["broken"]
        )
        assert service.model("m")["info"]["repository_version"] == 10
        assert service.get("/readyz")[0] == 200

        away = tmp_path.rename(tmp_path.with_name("away"))
        until(lambda: "does not exist" in errors(client).get("(configuration)", ""))
        away.rename(tmp_path)
        put("m", 11, affine()).write_text("no model")
        shutil.rmtree(tmp_path / "new"), shutil.rmtree(tmp_path / "broken")
        until(lambda: list(errors(client)) == ["m"] and served(client) == ["m"])
        assert service.model("m")["info"]["repository_version"] == 10 and values[-1] == 11


def test_a_lone_broker_and_worker_follow_the_file_too(tmp_path):
    for name in ("kept", "extra"):
        save(affine(), tmp_path, name)
    config = edit(tmp_path, {"kept": {}})
    with broker(config) as service, worker(service, config) as process, service.client() as client:
        client.wait_ready(timeout_s=90)
        with steady_load(client, "kept"):
            edit(
                tmp_path,
                {"kept": {}, "extra": {}},
                pipelines={"p": pipeline({"n": step("ScaleBesideAThread")})},
            )
            until(lambda: served(client) == ["extra", "kept", "p"])
            assert client.infer("p", X)["y"].tolist() == [[2, 2, 2]]
            (tmp_path / "extra.onnx").write_text("no model")
            assert "goes on serving" in until(lambda: errors(client))["extra"]
        assert process.stop(signal.SIGTERM) == 0


def test_a_lone_worker_goes_back_to_the_version_that_fits_its_broker_s_pipeline(tmp_path):
    model = save(affine(), tmp_path, "m")
    config = edit(tmp_path, {"m": {}}, pipelines={"p": pipeline({"n": {"model": "m"}})})
    with broker(config) as service, worker(service, model), service.client() as client:
        client.wait_ready(timeout_s=90)
        with steady_load(client, "p") as values:
            save(RENAMED, tmp_path, "m")
            config.write_text("")
            until(lambda: errors(client).keys() == {"m", "(configuration)"} and served(client) == ["m", "p"])
        assert set(values) == {3} and 'has no output "y"' in errors(client)["m"]


def test_keys_are_admitted_and_removed(tmp_path):
    keys, (x,) = Keys(tmp_path), rows(1)
    with (
        serve(keys.config, "--worker-bind", ANY_PORT) as service,
        service.client(**keys.keywords("clients/door")) as door,
    ):
        door.infer("mlp", x)
        shutil.copy(tmp_path / "stranger.key", tmp_path / "clients")
        with service.client(**keys.keywords("stranger")) as stranger:
            until(lambda: codes(stranger.map("mlp", [x])) == ["ok"])
        (junk := tmp_path / "clients" / "junk.key").write_text("no key")
        (tmp_path / "clients" / "door.key").unlink()
        until(lambda: codes(door.map("mlp", [x])) == ["unauthorized"])
        assert "no longer among the clients" in service.log
        junk.unlink()
        with service.client(**keys.keywords("stranger")) as stranger:
            assert stranger.infer("mlp", x)["y"].shape == (1, 3)
            with worker(service, save(mlp(), tmp_path, "other"), *keys.flags("workers/gpu")) as process:
                stranger.wait_ready("other", 90)
                edit(tmp_path, {"mlp": {}}, security=keys.security | {"workers": []})
                assert process.wait() == 1 and "unauthorized" in process.log
