"""What an API server cannot see: whether the manifests agree with the program, and with each other."""

import re
from contextlib import ExitStack

import pytest

from inferlane import Client
from tests.deploy import hosts
from tests.deploy.manifests import Pod, named, of_kind, selects, workloads
from tests.support.service import until

CONFIG = "/etc/inferlane/inferlane.toml"
LISTENERS = {
    "broker": {"clients": "bind", "workers": "worker_bind", "metrics": "metrics"},
    "worker": {"health": "health"},
    "gateway": {"http": "http", "grpc": "grpc"},
}


@pytest.mark.parametrize("word", ["--helth=0.0.0.0:1", "--broker"])
def test_the_parser_refuses_a_faulty_command_line(word):
    assert hosts.parse(["worker", CONFIG, "--threads=2"])["threads"] == 2
    with pytest.raises(Exception, match=word.partition("=")[0]):
        hosts.parse(["worker", CONFIG, word])


def test_each_named_port_is_where_its_command_listens(objects):
    assert {workload.arguments[0] for workload in workloads(objects)} == LISTENERS.keys()
    for workload in workloads(objects):
        listeners = LISTENERS[workload.arguments[0]]
        listening = {name: workload.flags[flag].removeprefix("tcp://") for name, flag in listeners.items()}
        assert listening == {name: f"0.0.0.0:{port}" for name, port in workload.ports.items()}


def test_each_service_leads_to_the_ports_of_one_workload(objects):
    for service in (entry["spec"] for entry in of_kind(objects, "Service")):
        [workload] = [w for w in workloads(objects) if service["selector"].items() <= w.labels.items()]
        assert {port["targetPort"]: port["port"] for port in service["ports"]} == workload.ports


def test_workers_and_gateways_find_every_broker_before_it_is_ready(objects):
    [broker] = workloads(objects, "broker")
    name = broker.manifest["spec"]["serviceName"]
    service = named(objects, "Service", name)["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    for command, flag, port in (("worker", "broker", "workers"), ("gateway", "connect", "clients")):
        for workload in workloads(objects, command):
            assert list(workload.flags[flag]) == [f"tcp://{name}:{broker.ports[port]}"]


def test_a_pod_has_time_to_drain_and_memory_for_its_queue(objects, tmp_path):
    for workload in workloads(objects):
        config = hosts.config_from(workload.files[CONFIG], tmp_path)
        pause = workload.container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        assert workload.pod["terminationGracePeriodSeconds"] > pause + hosts.stop_takes_s(
            workload.arguments, config
        )
        held = {"broker": config.broker.max_queue_mb, "gateway": config.gateway.max_pending_mb}
        number, unit = re.fullmatch(
            r"(\d+)([MG])i", workload.container["resources"]["limits"]["memory"]
        ).groups()
        assert int(number) * {"M": 1, "G": 1024}[unit] >= 2 * held.get(workload.arguments[0], 0)


def test_a_pod_is_confined_and_can_read_only_its_own_secret_key(objects):
    for workload in workloads(objects):
        assert workload.pod["securityContext"]["runAsNonRoot"]
        assert workload.container["securityContext"]["readOnlyRootFilesystem"]
        assert not workload.flags.get("insecure")
        secret = [path for path, text in workload.files.items() if "secret-key" in text]
        assert secret == [f"/run/inferlane/keys/{workload.arguments[0]}.key_secret"]
    for entry in of_kind(objects, "ConfigMap"):
        assert "secret-key" not in "".join(entry["data"].values()) and "token" not in entry["data"]


def test_each_workload_has_a_disruption_budget_of_its_own(objects):
    covered = [
        [
            workload.name
            for workload in workloads(objects)
            if selects(budget["spec"]["selector"], workload.labels)
        ]
        for budget in of_kind(objects, "PodDisruptionBudget")
    ]
    assert sorted(covered) == sorted([workload.name] for workload in workloads(objects))


def test_only_an_autoscaler_counts_the_workers(objects):
    scaled = [
        entry["spec"]["scaleTargetRef"]["name"] for entry in of_kind(objects, "HorizontalPodAutoscaler")
    ]
    assert sorted(scaled) == sorted(workload.name for workload in workloads(objects, "worker"))
    assert not any("replicas" in workload.manifest["spec"] for workload in workloads(objects, "worker"))


def reachable(objects, namespace, labels):
    """The names of the ports that the network policies open to a pod."""

    def is_peer(peer):
        here = {"matchLabels": {"kubernetes.io/metadata.name": "inferlane"}}
        inside = selects(peer.get("namespaceSelector", here), {"kubernetes.io/metadata.name": namespace})
        return inside and selects(peer.get("podSelector", {}), labels)

    ports = set()
    for workload in workloads(objects):
        policies = [entry["spec"] for entry in of_kind(objects, "NetworkPolicy")]
        policies = [policy for policy in policies if selects(policy["podSelector"], workload.labels)]
        if not policies:
            ports |= workload.ports.keys()
        for rule in (rule for policy in policies for rule in policy.get("ingress", ())):
            if "from" not in rule or any(map(is_peer, rule["from"])):
                ports |= {port["port"] for port in rule["ports"]} & workload.ports.keys()
    return ports


def test_the_network_policies_open_each_port_to_its_users_alone(objects):
    public = {"http", "grpc"}
    for command, more in (("worker", {"workers"}), ("gateway", {"clients"}), ("broker", set())):
        for workload in workloads(objects, command):
            assert reachable(objects, "inferlane", workload.labels) == public | more
            assert reachable(objects, "shop", workload.labels) == public
    assert reachable(objects, "shop", {"inferlane/client": "true"}) == public | {"clients"}
    assert reachable(objects, "monitoring", {}) == public | {"metrics"}
    assert reachable(objects, "inferlane", {}) == public


@pytest.mark.external
def test_gpu_workers_ask_for_a_gpu_and_the_cuda_image(built):
    found = {
        workload.flags["device"]: (
            workload.container["image"].partition(":")[0],
            workload.container["resources"]["limits"].get("nvidia.com/gpu"),
        )
        for workload in workloads(built, "worker")
    }
    assert found == {"cpu": ("inferlane", None), "cuda:0": ("inferlane-cuda", 1)}


def test_the_pods_serve_as_local_processes(objects, keys, tmp_path):
    [broker], [gateway] = workloads(objects, "broker"), workloads(objects, "gateway")
    [worker] = [workload for workload in workloads(objects, "worker") if workload.flags["device"] == "cpu"]
    brokers = [Pod(broker, tmp_path / f"broker-{n}") for n in range(broker.manifest["spec"]["replicas"])]
    gateway, worker = Pod(gateway, tmp_path / "gateway"), Pod(worker, tmp_path / "worker")
    with ExitStack() as stack:
        running = {pod: stack.enter_context(pod.start(brokers)) for pod in (*brokers, gateway)}
        for pod, process in running.items():
            pod.wait_for(*pod.probe("liveness"), process)
        assert [pod.get(*pod.probe("readiness")) for pod in brokers] == [503, 503]
        assert gateway.get(*gateway.probe("startup")) != 200

        running[worker] = stack.enter_context(worker.start(brokers))
        for pod, process in running.items():
            for kind in ("startup", "liveness", "readiness"):
                pod.wait_for(*pod.probe(kind), process)
        endpoints = [f"tcp://{pod.address(broker.ports['clients'])}" for pod in brokers]
        with Client(
            endpoints, secret_key=keys / "clients/app.key_secret", broker_key=keys / "broker.key"
        ) as client:
            hosts.assert_client_is_served(client)
        http = gateway.address(gateway.workload.ports["http"])
        hosts.assert_http_is_served(http, keys / "token")

        assert running[brokers[0]].stop() == 0
        hosts.assert_http_is_served(http, keys / "token")
        assert worker.get(*worker.probe("readiness")) == 200

        assert running[worker].stop() == 0
        until(lambda: brokers[1].get(*brokers[1].probe("readiness")) == 503)
        assert gateway.get(*gateway.probe("readiness")) == 200
        assert (running[gateway].stop(), running[brokers[1]].stop()) == (0, 0)
    # These have no volume to write to.
    assert not any(pod.has_written for pod in (*brokers, gateway))
