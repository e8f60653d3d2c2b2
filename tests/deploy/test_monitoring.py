"""The dashboard and the alert rules, against the metrics that a broker really exports."""

import json
import math
import re
import runpy
import subprocess
import threading
import urllib.parse
import urllib.request
from contextlib import contextmanager

import pytest
import yaml

from tests.support import models
from tests.support.broker_rig import BrokerRig, metric_families
from tests.support.graphs import mlp
from tests.support.paths import ROOT
from tests.support.programs import program
from tests.support.service import Process, serve, until

GRAFANA, ALERTS = ROOT / "deploy/grafana", ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = GRAFANA / "dashboards/inferlane.json"
BOARD = json.loads(DASHBOARD.read_text())
QUERIES = [
    (panel["title"], target["expr"]) for panel in BOARD["panels"] for target in panel.get("targets", ())
]
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def exported():
    families = metric_families(BrokerRig())
    return {family.name + ("_total" if family.type == "counter" else "") for family in families}


def test_panels_and_rules_name_only_metrics_that_exist():
    text = " ".join([*(query for _, query in QUERIES), *(rule["expr"] for rule in RULES)])
    names = re.findall(r"inferlane_(?!broker_process)\w+", text)
    assert len(names) > 40
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in names} <= exported()


def test_the_manual_lists_every_metric_and_alert():
    manual = (ROOT / "docs/metrics.md").read_text()
    names = [*(name.removeprefix("inferlane_") for name in exported()), *(rule["alert"] for rule in RULES)]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_every_alert_has_a_case_where_it_fires_and_one_where_it_does_not():
    tests = yaml.safe_load(ALERTS.with_name("alerts_test.yml").read_text())["tests"]
    cases = {(case["alertname"], bool(case["exp_alerts"])) for t in tests for case in t["alert_rule_test"]}
    assert cases == {(rule["alert"], fires) for rule in RULES for fires in (False, True)}
    assert all(rule["annotations"]["action"] for rule in RULES)


def test_grafana_is_provisioned_with_what_compose_mounts_and_runs():
    services = yaml.safe_load((ROOT / "deploy/compose/compose.yaml").read_text())["services"]
    (provider,) = yaml.safe_load((GRAFANA / "provisioning/dashboards/inferlane.yml").read_text())["providers"]
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/prometheus.yml").read_text())[
        "datasources"
    ]
    assert f"../grafana/dashboards:{provider['options']['path']}:ro" in services["grafana"]["volumes"]
    url = urllib.parse.urlsplit(source["url"])
    assert services[url.hostname]["ports"][0].endswith(f":{url.port}")


@pytest.mark.external
def test_the_dashboard_is_what_its_source_builds():
    assert runpy.run_path(str(GRAFANA / "build.py"))["build"]() == DASHBOARD.read_text()


def promtool(*arguments, **options):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.external
def test_alerts_fire_when_they_should():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", ALERTS.with_name("alerts_test.yml"))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """A model and a pipeline, each with a stream that fails now and then; one has a consumer."""
    pipeline = {"inputs": ["x"], "outputs": {"y": "n.y"}, "nodes": {"n": {"model": "mlp"}}}
    config = models.configure(
        tmp_path_factory.mktemp("loaded"),
        {"mlp": (mlp(), {"batch_sizes": [4, 8]})},
        pipelines={"chain": pipeline},
    )
    stopping = threading.Event()

    def produce():
        streams = [
            client.stream("mlp", 'door "1"\n', results=False),
            client.stream("chain", "门", results=False),
        ]
        while not stopping.wait(0.02):
            for stream in streams:
                for x in models.rows(5):
                    stream.send(x)
                stream.skip(error="no frame")

    with serve(config, workers=2) as service, service.client() as client:
        subscription = client.subscribe("门")
        producer = threading.Thread(target=produce)
        producer.start()
        try:
            next(iter(subscription))
            yield service
        finally:
            stopping.set()
            producer.join()


@pytest.mark.external
def test_promtool_accepts_the_metrics(loaded):
    until(lambda: "inferlane_stream_lag_seconds{" in loaded.get("/metrics")[1])
    promtool("check", "metrics", input=loaded.get("/metrics")[1])


@contextmanager
def prometheus(folder, target):
    job = {"job_name": "inferlane", "static_configs": [{"targets": [target]}]}
    settings = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = folder / "prometheus.yml"
    config.write_text(json.dumps({"global": settings, "rule_files": [str(ALERTS)], "scrape_configs": [job]}))
    flags = (
        f"--config.file={config}",
        f"--storage.tsdb.path={folder}/data",
        "--web.listen-address=127.0.0.1:0",
    )
    with Process(*flags, command=[program("prometheus")]) as server:
        address = server.expect(r'Listening on" .*?address=(127\.0\.0\.1:[1-9]\d*)')[1]
        server.expect("ready to receive web requests")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(path, **fields):
            url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(fields)}"
            with opener.open(url, timeout=10) as response:
                return json.load(response)["data"]

        yield ask


@pytest.mark.external
def test_every_dashboard_query_returns_data_from_a_real_prometheus(loaded, tmp_path):
    target = loaded.http.removeprefix("http://")
    with prometheus(tmp_path, target) as ask:

        def values(query):
            return [float(series["value"][1]) for series in ask("query", query=query)["result"]]

        def empty(broker, model):
            def filled(query):
                return (
                    query.replace("$broker", broker)
                    .replace("$model", model)
                    .replace("$__rate_interval", "1m")
                )

            return {title for title, query in QUERIES if not any(map(math.isfinite, values(filled(query))))}

        until(lambda: sum(values("count_over_time(up[1m])")) >= 3, 60)
        assert empty(".*", ".*") == set()
        assert empty(target, "mlp") == {"Pipeline nodes, p99"}
        assert empty("another broker", ".*") == {title for title, _ in QUERIES} - {"Workers"}

        for variable in BOARD["templating"]["list"][1:]:
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            found = ask(f"label/{label}/values", **{"match[]": metric})
            assert found == {"broker": [target], "model": ["chain", "mlp"]}[variable["name"]]
        assert ask("label/stream/values") == [r'door "1"\n', "门"]

        def health():
            return [rule["health"] for rule in ask("rules")["groups"][0]["rules"]]

        until(lambda: health() == ["ok"] * len(RULES), what=health)
        assert ask("alerts")["alerts"] == []
