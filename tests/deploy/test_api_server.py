"""The built manifests, before a real API server."""

import copy
import json
import signal
from urllib.parse import urlencode

import pytest
import yaml

from inferlane import Client
from tests.deploy.api_server import api_server
from tests.deploy.hosts import DEPLOY, Host, expected
from tests.deploy.manifests import Pod, named, of_kind, workloads
from tests.support.gateway import call
from tests.support.programs import program
from tests.support.service import Process, until

pytestmark = [pytest.mark.external, pytest.mark.timeout(300)]
MONITORING = DEPLOY / "kubernetes" / "monitoring"


@pytest.fixture(scope="module")
def server(tmp_path_factory, built):
    with api_server(tmp_path_factory.mktemp("cluster")) as server:
        # A dry run needs the namespace to exist, and a controller would make its account.
        server.must("apply", "--server-side", "-f", "-", objects=of_kind(built, "Namespace"))
        server.must("create", "serviceaccount", "default", "--namespace=inferlane")
        yield server


def pod_of(workload, name):
    """What the workload's controller would create."""
    metadata = {"name": name, "namespace": "inferlane", "labels": workload.labels}
    return copy.deepcopy({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": workload.pod})


def test_a_dry_run_accepts_every_object_and_every_pod(server, built):
    objects = built + [pod_of(workload, workload.name) for workload in workloads(built)]
    done = server.dry_run(objects)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("(server dry run)") == len(objects)


def test_kubectl_reads_the_folder_as_it_is_shipped(server, kustomization):
    text = server.must("apply", "--dry-run=server", "--warnings-as-errors", "-k", kustomization)
    assert "inferlane-worker-cpu" in text and "inferlane-worker-gpu" not in text


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("readinessProbe", "readynessProbe", "readynessProbe"),
        ('"runAsNonRoot": true', '"runAsNonRoot": false', 'PodSecurity "restricted'),
        ('"matchLabels": {', '"matchLabels": {"other": "label", ', "does not match template"),
        ('"mountPath": "/etc/inferlane", "name": "config"', '"mountPath": "/x", "name": "gone"', "Not found"),
    ],
)
def test_a_dry_run_refuses_a_fault(server, built, old, new, complaint):
    text = json.dumps(named(built, "StatefulSet", "inferlane-broker"), sort_keys=True)
    done = server.dry_run([json.loads(text.replace(old, new))])
    assert done.returncode and complaint in done.stderr, done.stderr


def test_the_namespace_refuses_a_pod_that_is_not_restricted(server, built):
    pod = pod_of(workloads(built)[0], "unconfined")
    del pod["spec"]["securityContext"]["seccompProfile"]
    assert 'forbidden: violates PodSecurity "restricted' in server.dry_run([pod]).stderr


def register(server, pod, name):
    """Tell the API server that this pod runs at its loopback address."""
    manifest = pod_of(pod.workload, name)
    for port in manifest["spec"]["containers"][0]["ports"]:
        port["containerPort"] = int(pod.address(port["containerPort"]).rpartition(":")[2])
    server.must("create", "-f", "-", objects=[manifest])
    status = json.dumps({"status": {"phase": "Running", "podIP": pod.ip, "podIPs": [{"ip": pod.ip}]}})
    server.must("patch", "pod", name, "-n", "inferlane", "--subresource=status", "--type=merge", "-p", status)


def test_prometheus_finds_the_brokers_and_answers_the_autoscaler(server, built, keys, tmp_path):
    prometheus, host = program("prometheus-kubernetes"), Host(tmp_path / "prometheus")
    pods = {workload.name: Pod(workload, tmp_path / workload.name) for workload in workloads(built)}
    for name, pod in pods.items():
        register(server, pod, f"{name}-0")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(server.kubeconfig)
    host.write("/prometheus.yml", yaml.safe_dump(config))
    flags = [
        f"--config.file={host.path('/prometheus.yml')}",
        f"--storage.tsdb.path={host.path('/data')}",
        f"--web.listen-address={host.address(9090)}",
    ]

    def ask(path, **parameters):
        status, reply = call(host.address(9090), "GET", f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, reply
        return reply["data"]

    [rule] = yaml.safe_load((MONITORING / "adapter-values.yaml").read_text())["rules"]["external"]
    [metric] = {
        entry["external"]["metric"]["name"]
        for scaler in of_kind(built, "HorizontalPodAutoscaler")
        for entry in scaler["spec"]["metrics"]
    }
    # The adapter fills in its template like this.
    query = rule["metricsQuery"].replace("<<.Series>>", metric)
    query = query.replace("<<.LabelMatchers>>", 'namespace="inferlane"')

    broker = pods["inferlane-broker"]
    with broker.start() as process, Process(*flags, command=[prometheus]) as scraper:
        broker.wait_for(*broker.probe("liveness"), process)
        host.wait_for(9090, "/-/ready", scraper)
        [idle] = until(lambda: ask("query", query=query)["result"], 60)
        assert float(idle["value"][1]) == 0
        assert [target["labels"] for target in ask("targets")["activeTargets"]] == [
            {"job": "inferlane", "namespace": "inferlane", "instance": "inferlane-broker-0"}
        ]
        assert {series["__name__"] for series in ask("series", **{"match[]": rule["seriesQuery"]})} == {
            metric
        }

        # With no worker, a request waits in the queue.
        client = Client(
            f"tcp://{broker.address(5570)}",
            secret_key=keys / "clients/app.key_secret",
            broker_key=keys / "broker.key",
        )
        try:
            client.submit("digits", expected()[0], deadline_ms=90_000)
            until(lambda: float(ask("query", query=query)["result"][0]["value"][1]) > 1, 60)
        finally:
            client.close(timeout_s=0)
            process.stop(signal.SIGKILL)
